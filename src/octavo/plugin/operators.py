"""The products as operators, which torch.compile calls and does not trace."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from octavo.deploy.target import PLUGIN_SWITCH
from octavo.kernels import cpu
from octavo.plugin import log
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": partial(nn.functional.gelu, approximate="tanh"),
}
_SCHEMES: dict[str, Scheme] = {one.name: one for one in (Scheme("w8a8"), Scheme("w8a16"), Scheme("fp8"))}


def from_words(words: Tensor, width: int) -> Tensor:
    """int8 codes from rows of int32, each of which holds four codes plus 128."""
    return (words.contiguous().view(torch.uint8)[:, :width] ^ 0x80).view(torch.int8)


@cache
def _announce(scheme: str) -> None:
    log.info("%s runs on Octavo's %s kernel. %s=0 turns that off.", scheme, cpu.chosen(), PLUGIN_SWITCH)


def pack(codes: Tensor, scales: Tensor, scheme: str, input_scale: Tensor | None = None) -> cpu.Packed:
    _announce(scheme)
    return cpu.pack(QuantizedWeight(codes, scales, _SCHEMES[scheme], input_scale))


def linear(x: Tensor, packed: cpu.Packed, bias: Tensor | None) -> Tensor:
    # An operator's dispatch takes about as long as a small product.
    if not torch.compiler.is_compiling():
        return cpu.linear(x, packed, bias)
    n, name = packed.shape[0], packed.scheme.name
    return _linear(x, packed.codes, packed.scales, bias, n, name, packed.kernel, packed.input_scale)


@torch.library.custom_op("octavo::linear", mutates_args=())
def _linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, n: int, scheme: str, kernel: str, input_scale: float
) -> Tensor:
    return cpu.linear(x, cpu.Packed(codes, scales, (n, x.shape[-1]), _SCHEMES[scheme], kernel, input_scale), bias)


@_linear.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, n: int, *rest: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], n)


# Each layer's experts, as gate and up together and then down. An operator takes no objects, so it gets a number.
LAYERS: list[list[tuple[cpu.Packed, cpu.Packed]]] = []


@torch.library.custom_op("octavo::experts", mutates_args=())
def experts(x: Tensor, weights: Tensor, choices: Tensor, layer: int, activation: str) -> Tensor:
    """Each expert runs once, on all of its tokens. A choice of -1 is an expert on another device."""
    ordered, order = choices.flatten().sort(stable=True)
    numbers, counts = (part.tolist() for part in ordered.unique_consecutive(return_counts=True))
    tokens, shares = order // choices.shape[-1], weights.flatten()[order, None].float()
    inputs, output = x.float(), torch.zeros(x.shape, dtype=torch.float32)
    for number, rows, share in zip(numbers, tokens.split(counts), shares.split(counts), strict=True):
        if number >= 0:
            first, second = LAYERS[layer][number]
            gate, up = cpu.linear(inputs[rows], first).chunk(2, 1)
            output.index_add_(0, rows, cpu.linear(ACTIVATIONS[activation](gate) * up, second).mul_(share))
    return output.to(x.dtype)


@experts.register_fake
def _(x: Tensor, *rest: object) -> Tensor:
    return x.new_empty(x.shape)
