"""Choosing the device. Every call into `torch.cuda` is here, so that tests can substitute a fake GPU."""

import gc
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from octavo.errors import OctavoError, summary
from octavo.util.progress import log, pluralize

T = TypeVar("T")

CPU = torch.device("cpu")
# Compute capabilities. Ampere is the first with bfloat16 and with tensor cores that Triton uses; Ada adds FP8.
AMPERE, ADA = (8, 0), (8, 9)
# Where Linux's NVIDIA driver lists the GPUs that this process may open.
DEVICE_FILES = Path("/dev")


def choose(name: str | torch.device, local_rank: int | None = None, local_world_size: int = 1) -> torch.device:
    """`auto`, `cpu` or `cuda[:N]`. Under torchrun, each rank of a machine takes the GPU of its local rank."""
    match = re.fullmatch(r"auto|cpu(?::0)?|cuda(?::([0-9]{1,3}))?", str(name).strip().lower())
    if not match:
        raise OctavoError(
            f"--device is {str(name)[:40]!r}. Use auto, cpu, cuda or cuda:N. The hardware that will serve the result "
            "is --gpu."
        )
    device_name, number = match[0], match[1]
    if device_name.startswith("cpu"):
        return CPU
    if reason := _why_no_gpu():
        if device_name != "auto":
            raise OctavoError(f"--device {device_name} cannot be used: {reason}, or use --device cpu.")
        if any(DEVICE_FILES.glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            log.warning("This machine's NVIDIA GPU stays idle: %s, or silence this with --device cpu.", reason)
        return CPU
    if number and local_world_size > 1:
        raise OctavoError(
            f"The ranks of one machine cannot share {device_name}. Use --device cuda, which gives each one."
        )
    count = torch.cuda.device_count()
    if number:
        index = int(number)
    elif local_rank is not None:
        index = local_rank
    else:
        index = torch.cuda.current_device()
    if index >= count:
        remedy = f"Use cuda:N with N under {count}" if number else f"Lower --nproc-per-node to {count}"
        raise OctavoError(f"There is no cuda:{index}: torch sees {pluralize(count, 'GPU')}. {remedy}.")
    return _tested_gpu(index)


def _why_no_gpu() -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
    # torch gives its reason, such as an old driver, only as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    cause = f" ({summary(Warning(caught[0].message))})" if caught else ""
    return f"torch finds no GPU{cause}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"


def _tested_gpu(index: int) -> torch.device:
    """A GPU may be listed and still be unusable: full, held by another process, or newer than torch's kernels."""
    device = _gpu(index)
    try:
        with current(device):
            ones = torch.ones(8, 8, device=device)
            # cuBLAS and cuSOLVER allocate their workspaces on first use, so use them while memory is free.
            torch.linalg.cholesky_ex(ones @ ones)[0].cpu()
    except (RuntimeError, AssertionError) as error:
        raise OctavoError(
            f"cuda:{index} does not compute ({summary(error)}). Free it, install a torch that supports it, or use "
            "--device cpu."
        ) from None
    return device


def _gpu(index: int) -> torch.device:
    return torch.device("cuda", index)


def describe(device: torch.device) -> str:
    if device == CPU:
        return f"cpu ({pluralize(torch.get_num_threads(), 'thread')})"
    return f"cuda:{device.index} ({torch.cuda.get_device_name(device)})"


@contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Make the device current, turn TF32 off, and turn running out of memory into an error with a remedy."""
    try:
        with current(device), precision(device, "ieee"):
            yield
    except torch.OutOfMemoryError as error:
        raise OctavoError(
            f"{describe(device)} ran out of memory ({summary(error).split('. GPU')[0]}). Free it, use shorter samples "
            "or a larger one, or use --device cpu."
        ) from None


def retry_on_oom(work: Callable[[], T], make_room: Callable[[], bool]) -> T:
    """Run `work` again each time that the device runs out of memory, until `make_room` returns False."""
    while True:
        try:
            return work()
        except torch.OutOfMemoryError:
            if not make_room():
                raise
        # This is outside the handler, whose traceback keeps the tensors of the failed attempt alive.
        gc.collect()


def current(device: torch.device) -> AbstractContextManager[object]:
    """Triton and pinned memory use the thread's current device, not a tensor's."""
    return nullcontext() if device == CPU else torch.cuda.device(device)


@contextmanager
def precision(device: torch.device, name: str) -> Iterator[None]:
    """Set the precision of float32 matmuls on a GPU: `ieee`, or `tf32` (10 bits of mantissa, on tensor cores)."""
    if device == CPU:
        yield
        return
    backend = torch.backends.cuda.matmul
    before, backend.fp32_precision = backend.fp32_precision, name
    try:
        yield
    finally:
        backend.fp32_precision = before


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def synchronize(device: torch.device) -> None:
    if device != CPU:
        torch.cuda.synchronize(device)


def pinned(value: Tensor, device: torch.device) -> Tensor:
    """A copy in pinned memory, which can be sent to the GPU asynchronously."""
    with current(device):
        return value.pin_memory()


def to_cpu(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Copy the tensors to the CPU, synchronizing only once."""
    copies = {name: value.to(CPU, non_blocking=True) for name, value in tensors.items()}
    synchronize(device)
    return copies


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def peak_memory(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device)


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, during which nothing may synchronize."""
    return torch.cuda.is_current_stream_capturing()


def empty_cache(device: torch.device) -> None:
    """Empty torch's memory cache, which cuSOLVER cannot allocate from."""
    if device != CPU:
        torch.cuda.empty_cache()


def is_at_least(device: torch.device, capability: tuple[int, int]) -> bool:
    return torch.cuda.get_device_capability(device) >= capability


def working_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    """The dtype of a loaded model's activations. Before Ampere bfloat16 is emulated, and float16 could overflow."""
    emulated = device == CPU or (stored is torch.bfloat16 and not is_at_least(device, AMPERE))
    return stored if stored.itemsize == 2 and not emulated else torch.float32
