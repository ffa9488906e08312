"""The 8-bit schemes."""

from dataclasses import dataclass
from typing import Literal

SchemeName = Literal["w8a8", "w8a16", "fp8"]


@dataclass(frozen=True)
class Scheme:
    """How one layer is rounded. Without a group size, each output channel has one scale."""

    name: SchemeName | Literal["fp8a16"]
    group_size: int | None = None
    static: bool = False  # activations have one calibrated scale, where otherwise each token gets its own
    # Only other tools make what follows, and fp8a16.
    asymmetric: bool = False  # weights have zero points
    shifted: bool = False  # activations have them
    block: int | None = None  # this many rows share their scales, and activations are scaled in groups too
    reordered: bool = False  # a group's columns are not neighbours

    def __str__(self) -> str:
        size = f"block{self.block}x{self.group_size}" if self.block else f"g{self.group_size}"
        traits = (trait for trait in ("static", "asymmetric", "shifted", "reordered") if getattr(self, trait))
        return "-".join(filter(None, (self.name, size if self.group_size else "", *traits)))

    @property
    def is_fp8(self) -> bool:
        return self.name.startswith("fp8")

    @property
    def weight_only(self) -> bool:
        return self.name.endswith("a16")

    @property
    def native(self) -> bool:
        """Whether Octavo has a kernel for it."""
        plain = Scheme(self.name, self.group_size if self.weight_only else None, self.static)
        return self == plain and self.name != "fp8a16"

    def groups(self, width: int) -> int:
        """How many scales a row of this width has."""
        return width // self.group_size if self.group_size else 1

    def describe(self) -> str:
        kind = "FP8 (E4M3)" if self.is_fp8 else "int8"
        groups = f"in blocks of {self.block} by" if self.block else "in groups of"
        weights = f"{groups} {self.group_size}" if self.group_size else "per channel"
        scaled = "with one scale a layer" if self.static else "in groups" if self.block else "per token"
        activations = "16-bit activations" if self.weight_only else f"{kind.split()[0]} activations {scaled}"
        return f"{'asymmetric ' * self.asymmetric}{kind} weights {weights}, {'asymmetric ' * self.shifted}{activations}"
