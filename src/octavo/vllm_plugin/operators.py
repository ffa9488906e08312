"""Our kernels as torch custom operators, which torch.compile calls without tracing them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from octavo.deploy.target import PLUGIN_SWITCH
from octavo.formats.decoding import from_exponents
from octavo.kernels import dispatch
from octavo.kernels.cpu import float_ops, matmul, packing
from octavo.scheme import FP8, MXFP8, W8A8
from octavo.vllm_plugin import log
from octavo.weight import QuantizedWeight

# Cached, because attention and the head need it at every step.
kernel = cache(dispatch.cpu_kernel)


def unpack_int32(words: Tensor, width: int) -> Tensor:
    """int8 codes from rows of int32, in which each word holds four codes that are offset by 128."""
    return (words.contiguous().view(torch.uint8)[:, :width] ^ 0x80).view(torch.int8)


@cache
def announce(part: str) -> None:
    log.info("%s runs on Octavo's %s kernel. %s=0 turns that off.", part, kernel(), PLUGIN_SWITCH)


def w8a8_weight(
    layer: Any, codes: Tensor, scales: Tensor, input_scales: Tensor | None, input_symmetric: bool = True
) -> QuantizedWeight:
    """From vLLM's parameters for a layer or an expert whose activations have the same type as its weights."""
    if scales.dtype == torch.uint8:
        return QuantizedWeight(codes, from_exponents(scales), MXFP8)
    if block := getattr(layer, "weight_block_size", None):
        scheme = replace(FP8, block_rows=block[0], group_size=block[1])
        return QuantizedWeight(codes, scales.float().repeat_interleave(block[0], 0)[: len(codes)], scheme)
    if scales.numel() < len(codes):  # One for each of the fused layers. An expert's are equally wide.
        widths = getattr(layer, "logical_widths", len(codes) // scales.numel())
        scales = scales.repeat_interleave(torch.tensor(widths))
    # vLLM's own kernels also take the largest of the fused layers' or the experts' input scales.
    input_scale = None if input_scales is None else input_scales.data.max()
    scheme = replace(W8A8 if codes.dtype == torch.int8 else FP8, asymmetric_activations=not input_symmetric)
    return QuantizedWeight(codes, scales.reshape(-1, 1), scheme, input_scale)


def pack(weight: QuantizedWeight) -> matmul.Linear:
    announce(str(weight.scheme))
    return matmul.Linear(packing.pack(weight))


def release(layer: nn.Module, name: str) -> None:
    """Free a parameter that has been repacked."""
    parameter = getattr(layer, name)
    parameter.data = parameter.data.new_empty(0)


# An operator cannot take a Python object, so it takes a handle: an index into this list.
_LAYERS: list[Any] = []


def register_layer(layer: object) -> int:
    """It must have a `width`, and be callable or, if it is a set of experts, have a `route` method."""
    _LAYERS.append(layer)
    return len(_LAYERS) - 1


def linear(x: Tensor, handle: int, bias: Tensor | None) -> Tensor:
    if bias is not None:  # It is added in float32, so that the result is rounded once.
        return (linear(x.float(), handle, None) + bias).to(x.dtype)
    # Eager calls skip torch's dispatcher, which takes about as long as a small matmul.
    return torch.ops.octavo.linear(x, handle) if torch.compiler.is_compiling() else _LAYERS[handle](x)


# `torch.library.custom_op` would be shorter, but adds several layers of Python to each call.
_LIBRARY = torch.library.Library("octavo", "DEF")


def _define(name: str, arguments: str, run: Callable[..., Tensor], width: Callable[..., int]) -> None:
    _LIBRARY.define(f"{name}(Tensor x, {arguments}) -> Tensor")
    _LIBRARY.impl(name, run, "CPU")
    torch.library.register_fake(f"octavo::{name}", lambda x, *rest: x.new_empty(*x.shape[:-1], width(rest[-1])))


def _width(handle: int) -> int:
    return _LAYERS[handle].width


def _route(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, handle: int) -> Tensor:
    return _LAYERS[handle].route(x, topk_ids, topk_weights)


_define("linear", "int handle", lambda x, handle: _LAYERS[handle](x), _width)
_define("experts", "Tensor topk_ids, Tensor topk_weights, int handle", _route, _width)
_define("head", "Tensor weight", lambda x, weight: float_ops.linear(kernel(), x, weight), len)
