"""The form of a rule about an engine. The rules themselves are in `vllm` and in `sglang`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from packaging.version import Version

from octavo.deploy.findings import Level
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.shape import Linear
from octavo.deploy.target import NEWEST, OLDEST, SGLANG, TESTED, Target
from octavo.scheme import Scheme

# Against the 16-bit model. Weight-only kernels are "smaller": they help small batches, and cost a little in large ones.
Speed = Literal["faster", "smaller", "slower", "same", "unknown"]

# For each platform, the oldest and the newest release of vLLM that the rules cover.
_RELEASES = {"cuda": (OLDEST, NEWEST), "cpu": (TESTED, TESTED), "310p": ("0.23.0", NEWEST), "910b": ("0.23.0", NEWEST)}

# What a rule can name in `platforms` and in `formats`.
CUDA, CPU, A310P, A910B = ("cuda",), ("cpu",), ("310p",), ("910b",)
NPUS = A310P + A910B
CT, TORCHAO, ASCEND, AUTOGPTQ = ("compressed-tensors",), ("torchao",), ("ascend",), ("gptq", "auto-round")
FP8_FORMAT, MODELOPT = ("fp8",), ("modelopt",)
PACKED = CT + AUTOGPTQ
# The formats that share vLLM's FP8 kernels, and all those that run on its own kernels.
WITH_FP8 = CT + FP8_FORMAT + MODELOPT
BUILT_IN = WITH_FP8 + AUTOGPTQ
# The formats that are for another program than vLLM.
OTHER_ENGINES = {"gguf": "llama.cpp", "mobilint": "Mobilint's compiler", "mlx": "mlx-lm", "onnx": "ONNX Runtime"}

# Templates for a fault's command and remedy.
AGAIN = "octavo quantize {original} -o {new} --gpu {gpu}"
FROM_SOURCE = "octavo quantize {source} -o {new} --gpu {gpu}"
SYMMETRIC = "octavo quantize {checkpoint} -o {new} --gpu {gpu} --scheme w8a8 --no-asymmetric"
TO_FORMAT = "octavo convert {checkpoint} -o {new} --format "
TO_CT = TO_FORMAT + "compressed-tensors"
ADDED = "`plan` and `serve` add that flag."


def releases(target: Target) -> tuple[str, str]:
    """The oldest and the newest release that the rules cover for this engine and platform."""
    return (SGLANG, SGLANG) if target.engine == "sglang" else _RELEASES[target.hardware.platform]


@dataclass(frozen=True)
class Case:
    """One layer of a checkpoint on a target."""

    model: ModelInfo
    target: Target
    fp8_cache: bool
    layer: Linear
    scheme: Scheme | None  # None is float

    @property
    def sm(self) -> int:
        return self.target.hardware.sm

    @property
    def base(self) -> Scheme | None:
        return self.scheme.base if self.scheme else None

    @property
    def group(self) -> int | None:
        return self.scheme.group_size if self.scheme else None

    @property
    def static(self) -> bool:
        return bool(self.scheme and self.scheme.static)

    @property
    def asymmetric(self) -> bool:
        return bool(self.scheme and self.scheme.asymmetric_weights)

    @property
    def asymmetric_inputs(self) -> bool:
        return bool(self.scheme and self.scheme.asymmetric_activations)

    @property
    def in_blocks(self) -> bool:
        return bool(self.scheme and self.scheme.block_rows)

    @property
    def in_usual_blocks(self) -> bool:
        return bool(self.scheme and self.scheme.block_rows == self.group == 128)

    @property
    def microscaled(self) -> bool:
        return bool(self.scheme and self.scheme.microscaled)

    @property
    def per_tensor(self) -> bool:
        return bool(self.scheme and self.scheme.per_tensor)

    @property
    def parts(self) -> int:
        """The devices that the layer is divided among."""
        return self.target.expert_split if self.layer.routed else self.target.tp

    @property
    def n(self) -> int:
        """The outputs on one device. `k` is the inputs."""
        return self.layer.n // (1 if self.layer.splits_inputs or self.layer.replicated else self.parts)

    @property
    def k(self) -> int:
        return self.layer.k // (self.parts if self.layer.splits_inputs else 1)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """It applies where all of its conditions hold. An empty tuple allows everything."""

    platforms: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    schemes: tuple[Scheme | None, ...] = ()  # compared with `Scheme.base`
    routed: bool | None = None
    embedding: bool | None = False  # A quantized embedding is no matmul, so only the rules that say so apply to it.
    when: Callable[[Case], object] = lambda case: True
    # The range of releases, inclusive. None stands for that end of `releases`.
    first: str | None = None
    last: str | None = None
    # Files in the engine's source, each with the names that matter there, or a report: `path.py, name; report`.
    # tools/compare_rules.py finds the rules whose cited code has changed.
    source: str
    evidence: Literal["ran", "read", "reported"] = "read"

    def span(self, target: Target) -> tuple[str, str]:
        oldest, newest = releases(target)
        return self.first or oldest, self.last or newest

    def matches(self, case: Case) -> bool:
        first, last = self.span(case.target)
        return (
            (not self.platforms or case.target.hardware.platform in self.platforms)
            and (not self.formats or case.model.format in self.formats)
            and (not self.schemes or case.base in self.schemes)
            and self.routed in (None, case.layer.routed)
            and self.embedding in (None, case.layer.is_embedding)
            and Version(first).release <= case.target.version.release <= Version(last).release
            and bool(self.when(case))
        )


@dataclass(frozen=True, kw_only=True)
class Kernel(Rule):
    name: str
    speed: Speed


@dataclass(frozen=True, kw_only=True)
class Fault(Rule):
    """Its texts are templates, which `compatibility.py` fills."""

    id: str
    level: Level = "error"
    message: str
    remedy: str = ""
    command: str = ""
    flag: str = ""  # of the engine's, with any value, if one avoids the fault. `plan` and `serve` add it.
