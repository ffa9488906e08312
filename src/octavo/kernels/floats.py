"""What stays in floats, on the C++ kernels: the output head, norms and attention. All compute in float32."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads
from torch.utils.dlpack import to_dlpack

from octavo import _native


class Norm(NamedTuple):
    """Divides by the root mean square, and multiplies by the gains plus the offset."""

    gains: Tensor
    offset: float
    epsilon: float


def linear(kernel: str, x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, without a float32 copy of a 16-bit weight."""
    out = torch.empty((*x.shape[:-1], len(weight)), dtype=torch.float32)
    arrays = to_dlpack(x.float().contiguous()), to_dlpack(weight.contiguous()), to_dlpack(out)
    _native.float_linear(kernel, *arrays, get_num_threads())
    return out.to(x.dtype)


def normalise(kernel: str, x: Tensor, norm: Norm) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    _native.norm(kernel, to_dlpack(x), _arrays(norm), to_dlpack(out), get_num_threads())
    return out


def rotate(
    kernel: str, projected: Tensor, norms: list[Norm], angles: tuple[Tensor, Tensor], keys: Tensor, values: Tensor
) -> None:
    """Normalise and turn the queries in place, and fill the last tokens of `keys` and `values`.

    `projected` is [batch, tokens, queries and keys and values]; keys and values are [batch, heads, length, width].
    There are two norms, the queries' and the keys', or none.
    """
    cos, sin = angles
    query_norm, key_norm = map(_arrays, norms) if norms else (None, None)
    arrays = to_dlpack(cos.contiguous()), to_dlpack(sin.contiguous()), to_dlpack(keys), to_dlpack(values)
    _native.rotate(kernel, to_dlpack(projected), query_norm, key_norm, *arrays, get_num_threads())


def attend(
    kernel: str, projected: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """As torch's `scaled_dot_product_attention`, with the heads side by side. One boolean mask serves them all."""
    (batch, tokens, width), shape = projected.shape, keys.shape
    out = projected.new_empty((batch, tokens, width - 2 * shape[1] * shape[3]))
    arrays = to_dlpack(projected), to_dlpack(keys), to_dlpack(values), None if mask is None else to_dlpack(mask)
    _native.attend(kernel, *arrays, causal, scale, to_dlpack(out), get_num_threads())
    return out


def attend_pages(
    kernel: str,
    queries: Tensor,
    cache: Tensor,
    starts: Tensor,
    lengths: Tensor,
    table: Tensor,
    scale: float,
    out: Tensor,
) -> None:
    """Causal attention on vLLM's cache, which `csrc/kernel.h` describes."""
    arrays = to_dlpack(queries), to_dlpack(cache), to_dlpack(starts), to_dlpack(lengths), to_dlpack(table.contiguous())
    _native.attend_pages(kernel, *arrays, scale, to_dlpack(out), get_num_threads())


def _arrays(norm: Norm) -> tuple[Any, float, float]:
    return to_dlpack(norm.gains), norm.offset, norm.epsilon
