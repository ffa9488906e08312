"""The formats: which one a checkpoint is in, and which can hold a plan."""

import re
from collections.abc import Collection

from octavo.errors import OctavoError, some, summary
from octavo.formats import ascend, compressed_tensors, gguf, gptq, mobilint, reading, torchao
from octavo.formats.base import Format, Plan
from octavo.models.source import GGUF_FILE, Source, fetch, weight_entry
from octavo.models.store import Store, open_store
from octavo.models.views import Quantized
from octavo.scheme import Scheme

_ALL = compressed_tensors.FORMAT, torchao.FORMAT, gptq.AUTO_ROUND, gptq.GPTQ, ascend.FORMAT, gguf.FORMAT
FORMATS = {one.name: one for one in (*_ALL, mobilint.FORMAT)}

_METHODS = {name: name for name in ("compressed-tensors", "torchao", "auto-round", "gptq")}
_METHODS |= {"auto_round": "auto-round", "intel/auto-round": "auto-round"}


def is_quantized(source: Source) -> bool:
    return bool(gptq.declared(source)) or ascend.DESCRIPTION in source.listed or _is_gguf(source)


def _is_gguf(source: Source) -> bool:
    return GGUF_FILE in source.listed and not weight_entry(source.listed)


def open_quantized(source: Source) -> tuple[Source, Format, Store]:
    """The checkpoint, downloaded, with each quantized layer as one `Quantized` in its store."""
    found = _detect(source)
    if found and found is not gguf.FORMAT:
        _read(found, source, {})  # What the config rules out is refused before any download.
    if not found and source.revision:
        source = fetch(source, weights=False)
        if not _is_gguf(source):
            raise _not_quantized(source)
    source = fetch(source)
    store = {} if _is_gguf(source) else open_store(source.folder)
    found = _detect(source) or _from_tensors(source, store)
    store = _read(found, source, store)
    if strays := _telltales(store):
        raise reading.contradiction(f"it says {found.name}, which has no tensor such as {strays[0]}")
    if not any(isinstance(stored, Quantized) for stored in store.values()):
        raise reading.contradiction(f"it says {found.name}, but no layer is quantized")
    return source, found, store


def _detect(source: Source) -> Format | None:
    if ascend.DESCRIPTION in source.listed:
        return ascend.FORMAT
    config = gptq.declared(source)
    if not config:
        return gguf.FORMAT if _is_gguf(source) else None
    config = config if isinstance(config, dict) else {}
    method = str(config.get("quant_method")).lower()
    if method in _METHODS:
        return FORMATS[_METHODS[method]]
    if (bits := 4 if config.get("load_in_4bit") else config.get("bits", 8)) != 8:
        raise reading.not_8_bit(source.name, bits)
    raise OctavoError(
        f"{source.name} is in an unknown format: its quant_method is {method[:40]!r}. Octavo reads "
        f"{', '.join(one.name for one in _ALL[:-1])}. Run `octavo quantize` on the original."
    )


def _telltales(store: Store) -> list[str]:
    return [name for name in store if re.search(r"\.(qweight|_weight_qdata|weight_scale|weight_packed)$", name)]


def _from_tensors(source: Source, store: Store) -> Format:
    """torchao's tensors describe themselves, and a model that it quantized in place is saved with no config."""
    if any(name.endswith(torchao.CODES) for name in store):
        return torchao.FORMAT
    if strays := _telltales(store):
        raise reading.contradiction(f"it declares no quantization, but there is {strays[0]}")
    raise _not_quantized(source)


def _not_quantized(source: Source) -> OctavoError:
    return OctavoError(f"{source.name} is not quantized. Run `octavo quantize` on it first.")


def _read(found: Format, source: Source, store: Store) -> Store:
    try:
        return found.read(source, store)
    except (AttributeError, ArithmeticError, LookupError, TypeError, ValueError, re.error, RecursionError) as error:
        raise OctavoError(
            f"{source.name} says that it is {found.name}, but its config is incomplete or malformed "
            f"({type(error).__name__}: {summary(error)}). Repair it, or run `octavo quantize` on the original."
        ) from None


def require_fit(target: Format, schemes: Collection[Scheme], cache: bool, plan: Plan | None = None) -> None:
    """Refuse what the format cannot hold, and name the formats that can. Without a plan, only by the schemes."""

    def obstacle(one: Format) -> str | None:
        if unheld := sorted(str(scheme) for scheme in schemes if not one.holds(scheme)):
            return f"it has no layout for {some(unheld)}"
        if not one.holds_mixes and len(names := sorted({scheme.name for scheme in schemes})) > 1:
            return f"it has no layout for a mix of {' and '.join(names)}"
        if cache and not one.holds_cache:
            return "it has no place for the scales of a KV cache"
        return one.obstacle(plan) if plan else None

    def able(one: Format) -> bool:
        try:
            return obstacle(one) is None
        except OctavoError:  # Its extra is not installed.
            return False

    if reason := obstacle(target):
        others = [one.name for one in _ALL if able(one)]
        remedy = f"Use --format {' or '.join(others)}" if others else "No format can; quantize the original again"
        raise OctavoError(f"{target.name} cannot hold this model: {reason}. {remedy}.")
