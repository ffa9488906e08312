"""The 8-bit schemes."""

from dataclasses import dataclass
from typing import Literal

SchemeName = Literal["w8a8", "w8a16", "fp8"]


@dataclass(frozen=True)
class Scheme:
    """How one layer is rounded. All schemes are symmetric; without a group size, each output channel has one scale."""

    name: SchemeName
    group_size: int | None = None
    static: bool = False  # activations have one calibrated scale, where otherwise each token gets its own

    def __str__(self) -> str:
        return self.name + (f"-g{self.group_size}" if self.group_size else "") + ("-static" if self.static else "")

    def groups(self, width: int) -> int:
        """How many scales a row of this width has."""
        return width // self.group_size if self.group_size else 1

    def describe(self) -> str:
        weights = f"in groups of {self.group_size}" if self.group_size else "per channel"
        activations = "with one scale a layer" if self.static else "per token"
        return {
            "w8a8": f"int8 weights {weights}, int8 activations {activations}",
            "w8a16": f"int8 weights {weights}, 16-bit activations",
            "fp8": f"FP8 (E4M3) weights {weights}, FP8 activations {activations}",
        }[self.name]
