"""Quantized layers on the C++ kernels.

Tensors are passed as DLPack capsules. Given a tensor, the binding would request a capsule through Python, which takes
ten times as long.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads
from torch.utils.dlpack import to_dlpack

from octavo import _native
from octavo.kernels.cpu import onednn
from octavo.kernels.cpu.packing import Packed, product_name

# In the order of `csrc/kernel.h`.
ACTIVATIONS = "silu", "gelu_tanh", "gelu"
_NATIVE_DTYPES = torch.float32, torch.bfloat16


class Linear:
    """Layers that share an input, fused into one call. It quantizes the input once and concatenates the outputs."""

    def __init__(self, *parts: Packed) -> None:
        self.parts, self.width = parts, sum(part.shape[0] for part in parts)
        self.native = _native.Linear(list(map(_arrays, parts)))
        self.may_use_onednn = onednn.HAS_AMX and all(map(onednn.supports, parts))

    def __reduce__(self) -> tuple[Any, ...]:
        return Linear, self.parts

    def __call__(self, x: Tensor) -> Tensor:
        if self.may_use_onednn and onednn.has_enough_rows(x):
            return onednn.run_faster(self.parts, x, lambda: _run(self.native, x, self.width))
        return _run(self.native, x, self.width)


class Mlps:
    """One MLP, or a block's experts, in one call. Each is a pair of gate_up_proj, or only up_proj, and down_proj."""

    def __init__(self, pairs: Sequence[tuple[Linear, Linear]], activation: str) -> None:
        self.pairs, self.activation, self.width = pairs, activation, pairs[0][1].width
        natives = [(gate_up.native, down.native) for gate_up, down in pairs]
        self.native = _native.Mlps(natives, ACTIVATIONS.index(activation))

    def __reduce__(self) -> tuple[Any, ...]:
        return Mlps, (self.pairs, self.activation)

    def __call__(self, x: Tensor) -> Tensor:
        return _run(self.native, x, self.width)

    def route(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Run each expert once, on all of its tokens. An id of -1 selects no expert."""
        out = torch.empty(len(x), self.width, dtype=torch.float32)
        routing = to_dlpack(topk_ids.long().contiguous()), to_dlpack(topk_weights.float().contiguous())
        self.native.route(to_dlpack(x.float().contiguous()), *routing, to_dlpack(out), get_num_threads())
        return out.to(x.dtype)


def linear(x: Tensor, packed: Packed) -> Tensor:
    """`x @ weight.T + bias`, with the activations quantized as the scheme says."""
    return Linear(packed)(x)


def _arrays(part: Packed) -> tuple[Any, ...]:
    bias, sums = (None if tensor is None else to_dlpack(tensor) for tensor in (part.bias, part.column_sums))
    codes, scales = to_dlpack(part.codes), to_dlpack(part.scales)
    inputs = part.scheme.input_group_size or 0, part.scheme.microscaled, sums
    return part.kernel, product_name(part.scheme), codes, scales, bias, part.input_scale, *part.shape, *inputs


def _run(native: _native.Linear | _native.Mlps, x: Tensor, width: int) -> Tensor:
    if x.dtype not in _NATIVE_DTYPES:
        return _run(native, x.float(), width).to(x.dtype)
    out = x.new_empty((*x.shape[:-1], width))
    native.run(to_dlpack(x.contiguous()), to_dlpack(out), get_num_threads())
    return out
