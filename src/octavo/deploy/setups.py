"""The smallest set-ups of usual cards that a model fits on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from octavo.deploy import compatibility, findings, fit, parallel, variants
from octavo.deploy.fit import Fit
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.shape import split_obstacle
from octavo.deploy.target import Target
from octavo.deploy.vllm.capacity import Options

# From the smallest to the largest, with a name for `--gpu`.
CARDS = "RTX-4090", "L40S", "A100", "H100", "H200", "B200"
# Tensor and pipeline sizes, by their number of devices. A pipeline joins machines, or stands in where
# the heads do not divide.
_LAYOUTS = [
    (tp, devices // tp) for devices in (1, 2, 4, 8, 16) for tp in (parallel.MACHINE, 4, 2, 1) if tp <= devices <= 8 * tp
]
MOST_DEVICES = 16
# Gives the variant that a scheme stands for on a target, with its label and its options. None is the model as it is.
Choose = Callable[[Target, str | None], tuple[str, ModelInfo, Options]]


@dataclass(frozen=True)
class Setup:
    card: str
    target: Target
    label: str
    is_current: bool  # the model as it is, not one that `quantize` would make
    fitted: Fit
    starts: bool | None
    speed: str


def smallest(
    current: ModelInfo, cards: dict[str, Target], choose: Choose, scheme: str | None, length: int | None
) -> list[Setup]:
    """On each card, for the model as it is, and for `scheme` or else the one that suits the card."""
    found: dict[tuple[str, str], Setup] = {}
    for card, single in cards.items():
        for wanted in (lambda _: None), (lambda target: scheme or variants.suggestion(current, target)):
            if setup := next(_fitting(current, card, single, choose, wanted, length), None):
                found.setdefault((card, setup.label), setup)
    return list(found.values())


def _fitting(
    current: ModelInfo,
    card: str,
    single: Target,
    choose: Choose,
    wanted: Callable[[Target], str | None],
    length: int | None,
) -> Iterator[Setup]:
    for tp, pp in _LAYOUTS:
        target = replace(single, tp=tp, pp=pp)
        label, variant, options = choose(target, wanted(target))
        if split_obstacle(variant.shape, tp, options.vision):
            continue
        if (fitted := fit.fit(variant, target, options, length, None)).fits is False:
            continue
        verdict = compatibility.judge(variant, target, options.fp8_cache, options.vision)
        if findings.passed(notes := verdict.findings + fit.findings(fitted, variant, target)):
            yield Setup(card, target, label, variant is current, fitted, findings.starts(notes), verdict.speed)


def preferred(setups: list[Setup]) -> Setup:
    """The fewest devices, then the whole context, then the smallest card, then the smaller weights."""

    def rank(setup: Setup) -> tuple[int, bool, int, int]:
        fitted = setup.fitted
        return setup.target.devices, fitted.length < fitted.context, CARDS.index(setup.card), fitted.weights

    return min(setups, key=rank)


def flags(setup: Setup) -> list[str]:
    """Those of `octavo plan` that name it."""
    sizes = {"--tp": setup.target.tp, "--pp": setup.target.pp}
    words = ["--gpu", setup.card, *(word for flag, size in sizes.items() if size > 1 for word in (flag, str(size)))]
    return words if setup.is_current else [*words, "--scheme", setup.label]


def as_json(setup: Setup) -> dict[str, Any]:
    target = setup.target
    layout = {"hardware": target.hardware.name, "devices": target.devices, "tp": target.tp, "pp": target.pp}
    return layout | {"scheme": setup.label, **fit.figures(setup.fitted), "starts": setup.starts, "speed": setup.speed}
