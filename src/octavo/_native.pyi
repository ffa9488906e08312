from torch import Tensor

THREADED: bool
SOLVE_COLUMNS: int

def kernels() -> list[str]: ...
def layout(kernel: str, scheme: str) -> tuple[int, int, int]: ...
def linear(
    kernel: str,
    scheme: str,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    input_scale: float,
    out: Tensor,
    threads: int,
) -> None: ...
def sums(
    kernel: str,
    scheme: str,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: None,
    input_scale: float,
    out: Tensor,
    threads: int,
) -> None: ...
def half_linear(kernel: str, x: Tensor, weight: Tensor, bfloat16: bool, out: Tensor, threads: int) -> None: ...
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
