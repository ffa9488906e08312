"""The round-trip check of `convert`: both checkpoints are read again, and every tensor is compared."""

import hashlib
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo.checkpoint.store import Stored
from octavo.checkpoint.views import Quantized, transformed_view
from octavo.errors import InternalError, VerdictError
from octavo.formats.catalogue import FORMATS
from octavo.models.model import Model
from octavo.weight import QuantizedWeight

# Rounding scales to 16 bits changes a layer by at most 0.4%. More means that they have overflowed or underflowed.
MAX_WEIGHT_CHANGE = 0.01
ROWS_AT_ONCE = 4096


def compare(before: Model, after: Model, layers: Collection[str], done: Callable[[], None]) -> dict[str, Any]:
    """The measured fields of a `Conversion`. `layers` are the keys that stay quantized; `done` is called after each."""
    digest = hashlib.sha256()
    codes = scales = scales_rounded = 0
    scale_change = weight_change = 0.0
    # A format with names of its own reads back under the usual ones, which need not be the source's.
    renamed = {key: after.stored(name) for name, key in before.stored_as.items() if name in after.stored_as}
    written = renamed | after.store
    for key in layers:
        old, new = _matching_weights(key, before.store[key], written.get(key))
        digest.update(new.codes.contiguous().view(torch.uint8).numpy().data)
        expected = old.scales.float()
        changes = (new.scales.float() - expected).abs()
        codes += new.codes.numel()
        scales += changes.numel()
        scales_rounded += int((changes > 0).sum())
        if changes.any():
            values = old.dequantize()
            change = float((new.dequantize() - values).norm() / values.norm().clamp_min(1e-30))
            if not change <= MAX_WEIGHT_CHANGE:
                raise VerdictError(
                    f"The scales of {key} do not fit {new.scales.dtype}: the layer would change by {change:.1%}. Use "
                    "--format compressed-tensors without --dtype, which keeps them as they are."
                )
            scale_change = max(scale_change, float((changes / expected.abs().clamp_min(1e-30)).max()))
            weight_change = max(weight_change, change)
        done()
    loaded = set(before.stored_as.values())
    for key, stored in before.store.items():
        must_match = key not in layers and (key in loaded or key in after.store)
        if must_match and FORMATS[after.format or ""].rounds_float(before, key):
            stored = transformed_view(stored, partial(_rounded_around_one, stored.dtype), by_row=True)
        if must_match and not _same_floats(stored, written.get(key)):
            raise _changed(key)
    return {
        "codes": codes,
        "codes_sha256": digest.hexdigest(),
        "scales": scales,
        "scales_rounded": scales_rounded,
        "largest_scale_change": scale_change,
        "largest_weight_change": weight_change,
    }


def _matching_weights(key: str, before: Stored, after: Stored | None) -> tuple[QuantizedWeight, QuantizedWeight]:
    """Both weights, in the new one's group size. They may differ only in the scales of their codes."""
    if not isinstance(before, Quantized) or not isinstance(after, Quantized):
        raise _changed(key)
    new = after.weight()
    old = before.weight().regrouped(new.scheme.group_size)
    if not old or old.scheme != new.scheme or not torch.equal(old.codes.view(torch.uint8), new.codes.view(torch.uint8)):
        raise _changed(key)
    if not all(_equal(getattr(old, name), getattr(new, name)) for name in ("zeros", "input_scale", "input_zero")):
        raise _changed(key)
    return old, new


def _rounded_around_one(dtype: torch.dtype, values: Tensor) -> Tensor:
    return (values.to(dtype) + 1).float() - 1


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a.float(), b.float())


def _same_floats(old: Stored, new: Stored | None) -> bool:
    if new is None or new.shape != old.shape:
        return False
    if len(old.shape) < 2:
        return torch.equal(old.written(), new.read().to(old.dtype))
    spans = ((start, start + ROWS_AT_ONCE) for start in range(0, old.shape[0], ROWS_AT_ONCE))
    return all(torch.equal(old.rows(*span).to(old.dtype), new.rows(*span).to(old.dtype)) for span in spans)


def _changed(key: str) -> InternalError:
    return InternalError(f"{key} did not read back as it was. That is a fault in Octavo: please report it.")
