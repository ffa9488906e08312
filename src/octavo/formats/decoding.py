"""What the formats' readers share: validating a layer's tensors, and merging them into one `Quantized` weight."""

import math
import re
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from octavo.checkpoint.quant_config import unreadable
from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store, Stored
from octavo.checkpoint.views import Quantized
from octavo.errors import MisplacedTensorError, MissingTensorError, OctavoError
from octavo.families.known import CONV1D_TYPES
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight

Shapes = Sequence[tuple[int, ...]]
_EXPONENTS = torch.uint8, torch.float8_e8m0fnu


def is_transposed(source: Source, layer: str) -> bool:
    """Whether it is a Conv1D layer. The head and the embedding of such a model are not."""
    return source.config.get("model_type") in CONV1D_TYPES and bool(re.search(r"\.\d+\.", layer))


def contradiction(detail: str, kind: type[OctavoError] = OctavoError) -> OctavoError:
    return kind(
        f"This checkpoint's config contradicts its tensors: {detail}. Check that they belong together, or quantize the "
        "original again."
    )


def require(store: Store, name: str, shapes: Shapes = (), dtype: torch.dtype | None = None) -> Stored:
    """The tensor, which must have one of these shapes. If none is given, it must be a matrix."""
    stored = store.get(name)
    if stored is None:
        layer = name.rpartition(".")[0]
        others = {key for key in store if key.startswith(f"{layer}.")} - {f"{layer}.weight", f"{layer}.bias"}
        is_absent = name.endswith("_scale") and not others
        raise contradiction(f"{name} is missing", MissingTensorError if is_absent else OctavoError)
    if not shapes and len(stored.shape) != 2:
        raise unreadable(f"a quantized tensor that is not a matrix ({name})")
    if shapes and stored.shape not in shapes:
        raise contradiction(f"{name} has the shape {list(stored.shape)}, not {list(shapes[0])}", MisplacedTensorError)
    if dtype not in (None, stored.dtype):
        raise contradiction(f"{name} is {stored.dtype}, not {dtype}")
    return stored


def optional(store: Store, name: str, shapes: Shapes) -> Stored | None:
    return require(store, name, shapes) if name in store else None


def finite(stored: Stored) -> Tensor:
    values = stored.read()
    if not values.float().isfinite().all():
        raise _not_finite(stored)
    return values


def scales(stored: Stored) -> Tensor:
    """Weight scales as numbers, even if they are stored as exponents."""
    if stored.dtype not in _EXPONENTS:
        return finite(stored)
    values = from_exponents(stored.read())
    if not values.isfinite().all():
        raise _not_finite(stored)
    return values


def from_exponents(exponents: Tensor) -> Tensor:
    """E8M0 is a power of two with a bias of 127, or NaN for 255. bfloat16 holds each exactly."""
    return exponents.view(torch.float8_e8m0fnu).bfloat16()


def to_exponents(scales: Tensor) -> Tensor:
    return scales.float().to(torch.float8_e8m0fnu).view(torch.uint8)


def _not_finite(stored: Stored) -> OctavoError:
    return OctavoError(f"{stored.name} in {stored.file} is not finite. Quantize the original again.")


def positive(stored: Stored) -> Tensor:
    values = finite(stored)
    if not (values > 0).all():
        raise OctavoError(f"{stored.name} in {stored.file} is not positive. Quantize the original again.")
    return values


def has_nonzero(stored: Stored | None) -> bool:
    """False also for a tensor that is absent, or whose values have not been downloaded."""
    return bool(stored and stored.readable and stored.read().any())


def even_group_size(width: int, size: int | None) -> int | None:
    """Some tools let a row's last group be short. Smaller groups with repeated scales are equivalent, and uniform."""
    return math.gcd(width, size) if size else None


def expand(values: Tensor, shape: tuple[int, int], rows: int, columns: int) -> Tensor:
    """Repeat scales or zero points that each cover `rows` by `columns` weights, to [N, groups of `even_group_size`]."""
    starts = torch.arange(0, shape[1], math.gcd(shape[1], columns))
    grid = values.reshape(math.ceil(shape[0] / rows), -1)
    return grid[torch.arange(shape[0]) // rows][:, starts // columns]


def group_order(g_idx: Stored | None, size: int) -> Tensor | None:
    """Each column's group, or None if the groups are consecutive columns."""
    if g_idx is None or not g_idx.readable:
        return None
    groups, consecutive = g_idx.read().long(), torch.arange(g_idx.shape[0]) // size
    if not torch.equal(groups.sort().values, consecutive):
        raise contradiction(f"{g_idx.name} does not make groups of {size}")
    return None if torch.equal(groups, consecutive) else groups


def merge_layer(
    source: Source,
    store: Store,
    layer: str,
    suffixes: Iterable[str],
    scheme: Scheme,
    shape: tuple[int, int],
    weight: Callable[[], QuantizedWeight],
) -> None:
    """Replace whichever `layer.suffix` tensors the store has with one `Quantized` under `layer.weight`."""
    file, *_ = [store.pop(name).file for suffix in suffixes if (name := f"{layer}.{suffix}") in store]
    key, transposed = f"{layer}.weight", is_transposed(source, layer)
    if transposed:
        shape = shape[::-1]
    store[key] = Quantized(
        file, key, shape, float_dtype(source), None, scheme=scheme, weight=weight, transposed=transposed
    )


def float_dtype(source: Source) -> torch.dtype:
    name = source.config.get("dtype") or source.config.get("torch_dtype")
    return {"float16": torch.float16, "float32": torch.float32}.get(str(name), torch.bfloat16)
