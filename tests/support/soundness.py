"""Taking a tiny model through smoothing and GPTQ, and judging a checkpoint by its files and its logits."""

import json
import re
import shutil
from dataclasses import dataclass, field

import tiny
import torch

import octavo

CALIBRATION = [tiny.token_ids(64, seed)[0].tolist() for seed in range(4)]
# Several samples, because an early token that goes to another expert changes all the rest of its own.
SCORING = [tiny.token_ids(64, seed)[0].tolist() for seed in range(4, 7)]
MIN_SHARE = 0.9
MAX_KL = 0.01

_IN_BLOCK = re.compile(r"\.\d+\.(?!weight$)")
_IN_TOWER = re.compile(
    "^blocks|^vit|vis(ion|ual)|audio|image|video|projector|connector|perceiver|merger|aligner|sam_model"
)


@dataclass
class Outcome:
    refusal: str = ""
    share: float = 0  # of the blocks' matrix bytes, in 8 bits
    smoothed: float = 0  # as a share of the quantized layers
    gptq: float = 0  # likewise
    kl: dict[str, float] = field(default_factory=dict)  # by each program that the card says will load it
    damaged_kl: float | None = None  # of a copy that is broken on purpose
    reasons: list[str] = field(default_factory=list)  # that the summary gives for any shortfall

    @property
    def is_broken(self):
        return not all(kl < MAX_KL for kl in self.kl.values())

    @property
    def is_complete(self):
        return not self.is_broken and self.smoothed > 0 and self.gptq > 0 and self.share >= MIN_SHARE


def quantize_and_judge(source, out):
    """A fault that is not an `OctavoError` is raised, and so is any failure to reload."""
    calibration = out.with_name("calibration.jsonl")
    calibration.write_text("".join(json.dumps({"input_ids": sample}) + "\n" for sample in CALIBRATION))
    try:
        record = octavo.quantize(source, out, octavo.Recipe(method="gptq", calib=calibration), device="cpu")
    except octavo.OctavoError as error:
        return Outcome(refusal=str(error).replace(str(source), "It"))

    layers = {name for name, scheme in record["layers"].items() if scheme != "float"}

    def reached(transform):
        skipped = [item["layers"] or layers for item in record["skipped"] if item["transform"] == transform]
        return len(layers.difference(*skipped)) / len(layers)

    outcome = Outcome(share=block_share(out), smoothed=reached("smoothing"), gptq=reached("GPTQ"))
    expected = logits(tiny.pretrained(source))
    loaders = {"octavo": lambda folder: octavo.load(folder, "cpu"), "transformers": tiny.pretrained}
    outcome.kl = {name: kl(expected, logits(load(out))) for name, load in loaders.items() if name in record["loaders"]}
    outcome.damaged_kl = kl(expected, logits(octavo.load(damaged(source, out, record["tensors"]["rescaled"]), "cpu")))

    if outcome.share < MIN_SHARE and record["coverage"]["warning"]:
        outcome.reasons.append(record["coverage"]["warning"])
    lacking = {"smoothing": not outcome.smoothed, "GPTQ": not outcome.gptq}
    outcome.reasons += [
        f"No {item['transform']}: {item['reason']}." for item in record["skipped"] if lacking.get(item["transform"])
    ]
    return outcome


def damaged(source, out, rescaled):
    """A copy with a wrong fold: its norms have the smoothing backwards or, if they have little, its rows lack it."""
    original, written = tiny.tensors(source), tiny.tensors(out)
    gains = {name: original[name] for name in rescaled if name.endswith("weight") and original[name].ndim == 1}
    gains = {name: 2 * gain - written[name] for name, gain in gains.items()}
    has_wide_gain = any(len(gain) >= tiny.COMMON["hidden_size"] for gain in gains.values())
    scales = {name: tensor.clone() for name, tensor in written.items() if name.endswith("weight_scale")}
    for tensor in scales.values():
        tensor[::2] *= 4
    copy = shutil.copytree(out, out.with_name("damaged"), dirs_exist_ok=True)
    tiny.edit_tensors(copy, lambda tensors: tensors.update(gains if has_wide_gain else scales))
    return copy


def logits(model):
    return torch.cat([tiny.logits(model, torch.tensor([sample])) for sample in SCORING])


def kl(expected, actual):
    """The median over tokens, because a near tie in a random router can send a few of them to another expert.

    A random model's logits may be so flat that any others have a low KL, so they are scaled to a deviation of 1.
    """
    p, q = ((rows.double() / expected.std(-1, keepdim=True)).log_softmax(-1) for rows in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).median())


def block_share(folder):
    """From the files alone, so that it means the same for every tool."""
    matrices = [
        tensor
        for name, tensor in tiny.tensors(folder).items()
        if tensor.ndim > 1 and _IN_BLOCK.search(name) and not _IN_TOWER.search(name)
        if not name.endswith(("_scale", "bias"))
    ]
    return sum(tensor.numel() for tensor in matrices if tensor.itemsize == 1) / sum(map(torch.numel, matrices))
