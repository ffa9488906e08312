"""Float32 products for calibration and scoring, which spend nearly all their time in them."""

import platform
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn


def _is_intel() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        return "GenuineIntel" in file.read(200)
    return "Intel" in platform.processor()


# On x86, torch sends float32 to MKL, which is the quickest on Intel's CPUs and leaves AMD's wider vectors unused.
_ONEDNN = platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available() and not _is_intel()
# Below this, setting oneDNN up for a new shape costs more than it saves.
_LEAST_WORK = 1 << 24


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _ONEDNN and x.is_cpu and x.numel() * len(weight) >= _LEAST_WORK:
        return nn.functional.linear(x.contiguous().to_mkldnn(), weight, bias).to_dense()
    return nn.functional.linear(x, weight, bias)


def accelerate(block: nn.Module) -> nn.Module:
    for module in block.modules():
        if type(module) is nn.Linear:
            module.forward = partial(linear, weight=module.weight, bias=module.bias)  # type: ignore[method-assign]
    return block
