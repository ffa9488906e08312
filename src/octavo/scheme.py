"""The 8-bit schemes. Code asks a scheme for its properties; the names are only for users and for stored records."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Element = Literal["int8", "fp8"]  # fp8 is E4M3


@dataclass(frozen=True)
class Scheme:
    """How one layer's weights and input activations are quantized."""

    weights: Element
    activations: Element | None  # None: they stay in floating point
    group_size: int | None = None  # the columns that share a scale. None: a whole output channel shares one.
    block_rows: int | None = None  # the rows that share their scales, where a scale covers a 2-D block
    static: bool = False  # the activations' scale is calibrated, instead of computed for each token
    asymmetric_weights: bool = False
    asymmetric_activations: bool = False
    float_zeros: bool = False  # an asymmetric weight's zero points need not be whole numbers, as in MLX
    act_order: bool = False  # GPTQ's g_idx says which group each column is in
    # OCP's microscaling (MX): every scale is a power of two (E8M0), and activations have the weights' groups.
    microscaled: bool = False
    prescaled: bool = False  # each input channel is multiplied by a factor first, as in ModelOpt's SmoothQuant
    # The channels' scales are all the same. That is a special case of a scale per channel, so it compares equal to one.
    per_tensor: bool = field(default=False, compare=False)

    @staticmethod
    def named(name: str, group_size: int | None = None, **properties: Any) -> "Scheme":
        """In a scheme with blocks, `group_size` is the length of both of their sides."""
        scheme = _NAMED[name]
        size = group_size or scheme.group_size
        return replace(replace(scheme, group_size=size, block_rows=size if scheme.block_rows else None), **properties)

    @property
    def name(self) -> str:
        """That of the named scheme that is most like it."""
        names = {scheme: name for name, scheme in _NAMED.items()}
        return names.get(self) or names[FP8_BLOCK if self.block_rows and self.base == FP8 else self.base]

    @property
    def base(self) -> "Scheme":
        """The simplest scheme with these element types: symmetric and dynamic, with one scale for each channel."""
        return Scheme(self.weights, self.activations)

    @property
    def for_experts(self) -> "Scheme":
        """What routed experts get in its place. vLLM's kernels for them have no static scales and no zero points."""
        return replace(self, static=False, asymmetric_activations=False)

    @property
    def is_fp8(self) -> bool:
        return self.weights == "fp8"

    @property
    def weight_only(self) -> bool:
        return self.activations is None

    @property
    def weight_granularity(self) -> Literal["channel", "group", "block"]:
        if self.block_rows:
            return "block"
        return "group" if self.group_size else "channel"

    @property
    def activation_granularity(self) -> Literal["tensor", "token", "group"]:
        if self.static:
            return "tensor"
        return "group" if self.block_rows or self.microscaled else "token"

    @property
    def input_group_size(self) -> int | None:
        """How many activations share a scale, if that is fewer than all of a token's."""
        return self.group_size if self.activations and self.activation_granularity == "group" else None

    @property
    def native(self) -> bool:
        """Whether Octavo has a kernel for it on the CPU."""
        return self.native_on_gpu or (self.base == FP8 and self.input_group_size is not None)

    @property
    def native_on_gpu(self) -> bool:
        if self.weight_only:
            return self == replace(W8A16, group_size=self.group_size)
        return self == W8A8_ASYMMETRIC or replace(self, static=False, prescaled=False) in (W8A8, FP8)

    def groups(self, width: int) -> int:
        """How many scales a row of this width has. Only a scheme with blocks may have a short last group."""
        return math.ceil(width / self.group_size) if self.group_size else 1

    def __str__(self) -> str:
        """The spelling in `octavo.json`, which later releases must keep."""
        sizes = {"channel": "", "group": f"g{self.group_size}", "block": f"block{self.block_rows}x{self.group_size}"}
        traits = {
            "static": self.static,
            "asymmetric": self.asymmetric_weights,
            "affine": self.float_zeros,
            "shifted": self.asymmetric_activations,
            "reordered": self.act_order,
            "prescaled": self.prescaled,
        }
        words = [f"mx{self.base.name}"] if self.microscaled else [self.base.name, sizes[self.weight_granularity]]
        return "-".join(filter(None, [*words, *(word for word, present in traits.items() if present)]))

    def describe(self) -> str:
        weight_scales = {
            "channel": "with one scale a layer" if self.per_tensor else "per channel",
            "group": f"in groups of {self.group_size}",
            "block": f"in blocks of {self.block_rows} by {self.group_size}",
        }
        weights = f"{'FP8 (E4M3)' if self.is_fp8 else 'int8'} weights {weight_scales[self.weight_granularity]}"
        if self.microscaled:
            weights += " with power-of-two scales"
        if self.asymmetric_weights:
            weights = f"asymmetric {weights}"
        if self.weight_only:
            return f"{weights}, 16-bit activations"
        input_scales = {"tensor": "with one scale a layer", "token": "per token", "group": "in groups"}
        activations = f"{'FP8' if self.is_fp8 else 'int8'} activations {input_scales[self.activation_granularity]}"
        if self.asymmetric_activations:
            activations = f"asymmetric {activations}"
        return f"{weights}, {activations}"


W8A8 = Scheme("int8", "int8")
W8A8_ASYMMETRIC = replace(W8A8, asymmetric_activations=True)  # each token has a zero point too
W8A16 = Scheme("int8", None)
FP8 = Scheme("fp8", "fp8")
FP8A16 = Scheme("fp8", None)
FP8_BLOCK = replace(FP8, group_size=128, block_rows=128)  # as in DeepSeek-V3
MXFP8 = replace(FP8, group_size=32, microscaled=True)

# The choices of --scheme.
SCHEMES = {"w8a8": W8A8, "w8a16": W8A16, "fp8": FP8, "fp8-block": FP8_BLOCK, "mxfp8": MXFP8}
# Octavo also reads weight-only FP8, which only other tools write.
_NAMED = SCHEMES | {"fp8a16": FP8A16}
