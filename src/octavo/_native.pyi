from typing import Any

from torch import Tensor

# A DLPack capsule, which can be passed to only one call.
_Array = Any
_Norm = tuple[_Array, float, float]
_Norms = tuple[_Norm | None, _Norm | None]
_Angles = tuple[_Array, _Array]
_DeltaNet = tuple[_Array, _Array, _Array, _Norm]
_Mask = tuple[_Array | None, bool]
_Cache = tuple[_Array, _Array, _Mask] | tuple[_Array, _Array]
_Weight = tuple[str, str, _Array, _Array, _Array | None, float, int, int, int, bool, _Array | None]

SOLVE_COLUMNS: int

class Linear:
    def __init__(self, parts: list[_Weight], /) -> None: ...
    def run(self, x: _Array, out: _Array, threads: int) -> None: ...

class Mlps:
    def __init__(self, pairs: list[tuple[Linear, Linear]], activation: int, /) -> None: ...
    def run(self, x: _Array, out: _Array, threads: int) -> None: ...
    def route(self, x: _Array, choices: _Array, shares: _Array, out: _Array, threads: int) -> None: ...

class FeedForward:
    def __init__(
        self, mlps: Mlps, router: tuple[_Array, int, bool] | None, shared: Mlps | None, shared_gate: _Array | None
    ) -> None: ...
    def run(self, x: _Array, out: _Array, threads: int) -> None: ...

class DecoderBlock:
    def __init__(
        self,
        project: Linear,
        output: Linear,
        mixer: tuple[_Norms, float, bool] | tuple[_DeltaNet, tuple[_Array, _Array]],
        feed_forward: FeedForward | None,
        norms: _Norms,
        multiplier: float,
    ) -> None: ...

def kernels() -> list[str]: ...
def limit_threads(most: int, /) -> None: ...
def set_own_threads(count: int, /) -> None: ...
def usable_threads(wanted: int, /) -> int: ...
def layout(kernel: str, scheme: str) -> tuple[int, int, int, int]: ...
def float_linear(kernel: str, x: _Array, weight: _Array, out: _Array, threads: int) -> None: ...
def norm(kernel: str, x: _Array, norm: _Norm, out: _Array, threads: int) -> None: ...
def candidates(logits: _Array, errors: _Array, x: _Array, lowered: _Array, keep: int) -> list[int]: ...
def rotate(
    kernel: str, qkv: _Array, keys: _Array, values: _Array, norms: _Norms, angles: _Angles, threads: int, /
) -> None: ...
def attend(
    kernel: str, qkv: _Array, keys: _Array, values: _Array, mask: _Mask, scale: float, out: _Array, threads: int, /
) -> None: ...
def delta_rule(
    kernel: str,
    projected: _Array,
    rates: _Array,
    steps: _Array,
    parts: _DeltaNet,
    history: _Array,
    states: _Array,
    out: _Array,
    threads: int,
) -> None: ...
def decoder_blocks(
    calls: list[tuple[DecoderBlock, _Cache]], x: _Array, angles: _Angles, out: _Array, threads: int
) -> None: ...
def encoder_block(
    project: Linear,
    output: Linear,
    mlps: Mlps,
    norms: tuple[tuple[_Array, _Array, float], tuple[_Array, _Array, float]],
    heads: int,
    scale: float,
    x: _Array,
    masking: _Mask,
    out: _Array,
    threads: int,
) -> None: ...
def attend_pages(
    kernel: str,
    queries: _Array,
    cache: _Array,
    starts: _Array,
    lengths: _Array,
    table: _Array,
    scale: float,
    out: _Array,
    threads: int,
) -> None: ...
def round_weight(
    kernel: str,
    weight: Tensor,
    dtype: int,
    scale_dtype: int,
    fp8: bool,
    narrow: bool,
    search: bool,
    codes: Tensor,
    scales: Tensor,
    threads: int,
) -> None: ...
def solve_columns(
    kernel: str,
    weights: Tensor,
    scales: Tensor,
    feedback: Tensor,
    fp8: bool,
    targets: Tensor,
    errors: Tensor,
    threads: int,
) -> None: ...
