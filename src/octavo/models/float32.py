"""Fast float32 forward passes, where calibration and evaluation spend nearly all their time."""

import inspect
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.integrations import sdpa_attention
from transformers.pytorch_utils import Conv1D

from octavo.models.model import linear_shape


def _is_intel() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        return "GenuineIntel" in file.read(200)
    return "Intel" in platform.processor()


# On x86, torch sends float32 to MKL, which is the fastest on Intel's CPUs but leaves AMD's wider vectors unused.
_ONEDNN = platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available() and not _is_intel()
# With fewer multiplications than this, setting oneDNN up for a new shape costs more than it saves.
_MIN_WORK = 1 << 24


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (_ONEDNN and x.is_cpu and x.dtype is torch.float32 and x.numel() * len(weight) >= _MIN_WORK):
        return nn.functional.linear(x, weight, bias)
    if torch.is_grad_enabled():
        return nn.functional.linear(x.contiguous().to_mkldnn(), weight, bias).to_dense()
    # This gives the same values without copying the input and the output, but has no gradient.
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def accelerate(block: nn.Module) -> nn.Module:
    """Every float linear layer also becomes an nn.Linear, so that its weight is [N, K] wherever it is used."""
    for name, module in list(block.named_modules()):
        if type(module) is not nn.Linear and (shape := linear_shape(module)):
            weight, bias = module.get_parameter("weight"), module.bias
            weight = nn.Parameter(weight.T.contiguous(), False) if isinstance(module, Conv1D) else weight
            module = nn.Linear(shape[1], shape[0], device="meta")
            module.weight, module.bias = weight, bias
            block.set_submodule(name, module)
        if type(module) is nn.Linear:
            module.forward = partial(linear, weight=module.weight, bias=module.bias)  # type: ignore[method-assign]
    return block


@contextmanager
def on_gpu(block: nn.Module) -> Iterator[None]:
    """Turn off two GPU fast paths of transformers that suit only 16-bit floats. It has no setting for either."""
    with ExitStack() as patches:
        # torch's only float32 kernel for GQA holds all the attention scores at once. Repeating the keys avoids it.
        patches.enter_context(patch.object(sdpa_attention, "use_gqa_in_sdpa", lambda *_: False))
        # flash-linear-attention, where it is installed, refuses float32 or rounds it.
        modeling = sys.modules[type(block).__module__]
        if rule := getattr(modeling, "torch_chunk_gated_delta_rule", None):
            patches.enter_context(patch.object(modeling, "torch_chunk_gated_delta_rule", inspect.unwrap(rule)))
        yield
