"""The FP8 and INT8 checkpoints of NVIDIA's Model Optimizer. Octavo reads them, and does not write them."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from octavo.checkpoint import declared_schemes, quant_config
from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store
from octavo.errors import MisplacedTensorError
from octavo.formats import plain_codes
from octavo.formats.decoding import contradiction
from octavo.formats.format import Format
from octavo.scheme import Scheme


def _scheme_of(schemes: dict[str, Scheme], name: str) -> Scheme | None:
    """That of the innermost listed module that holds this layer."""
    while name and name not in schemes:
        name = name.rpartition(".")[0]
    return schemes.get(name)


def _read(source: Source, store: Store) -> Store:
    settings, schemes, store = quant_config.config(source), declared_schemes.modelopt_schemes(source), dict(store)
    if (cache := settings.get("kv_cache_quant_algo")) not in (None, "FP8"):
        raise quant_config.unreadable(f"a KV cache in {str(cache)[:20]}")
    for key in plain_codes.coded(store):
        if not (scheme := _scheme_of(schemes, key)):
            raise contradiction(f"{key} is quantized, but it is not among the quantized_layers", MisplacedTensorError)
        plain_codes.read(source, store, key, scheme)
    return store


def _floats(source: Source) -> Callable[[str], bool]:
    settings, schemes = quant_config.config(source), declared_schemes.modelopt_schemes(source)
    excluded = settings.get("exclude_modules") or settings.get("ignore") or []
    # Early releases list parts of names, and later ones globs.
    return lambda layer: (
        not _scheme_of(schemes, layer) or any(entry in layer or fnmatchcase(layer, entry) for entry in excluded)
    )


FORMAT = Format(name="modelopt", loaders=("octavo", "vllm"), read=_read, floats=_floats)
