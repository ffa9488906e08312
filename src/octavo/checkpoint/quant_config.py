"""Finding a checkpoint's quantization config, and the format that it declares. This needs no torch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from octavo.checkpoint import mlx_config
from octavo.checkpoint.folder import config_sections, is_weights
from octavo.checkpoint.source import Source
from octavo.errors import OctavoError, UnreadableError, summary
from octavo.registry import FORMATS, MODELOPT_CONFIG
from octavo.util.files import read_json

FLOAT = "float"
CONFIG_KEYS = "quantization_config", "compression_config", "quantization"


def unreadable(what: str) -> OctavoError:
    return UnreadableError(
        f"This checkpoint has {what}, which Octavo does not read. Run `octavo quantize` on the original."
    )


def not_8_bit(what: str, bits: object) -> OctavoError:
    return UnreadableError(
        f"{what} is {str(bits)[:20]}-bit, and Octavo takes only 8-bit checkpoints. `octavo plan` can still size it. "
        "For anything else, run `octavo quantize` on the 16-bit original."
    )


@contextmanager
def malformed(source: Source, format: str) -> Iterator[None]:
    """Report a malformed config if the enclosed code, which assumes a well-formed one, fails on it."""
    try:
        yield
    except (AttributeError, ArithmeticError, LookupError, TypeError, ValueError, re.error, RecursionError) as error:
        raise OctavoError(
            f"{source.name} says that it is {format}, but its config is incomplete or malformed "
            f"({type(error).__name__}: {summary(error)}). Repair it, or run `octavo quantize` on the original."
        ) from None


def config(source: Source) -> Any:
    """The `quantization_config`, wherever in config.json it is. ModelOpt and AutoGPTQ have files of their own."""
    if MODELOPT_CONFIG in source.listed and (source.folder / MODELOPT_CONFIG).is_file():
        settings = read_json(source.folder / MODELOPT_CONFIG)
        return settings.get("quantization") or settings
    for section in config_sections(source.config):
        for key in CONFIG_KEYS:
            if section.get(key):
                return section[key]
    path = source.folder / "quantize_config.json"
    return {"quant_method": "gptq"} | read_json(path) if path.is_file() else None


def is_gguf(source: Source) -> bool:
    return bool(source.gguf_files)


def is_quantized(source: Source) -> bool:
    return bool(config(source) or _marked_format(source))


def _marked_format(source: Source) -> str | None:
    """The format whose marker file is there. A marker that holds weights counts only if there are no others."""
    if source.gguf:
        return "gguf"
    for name, entry in FORMATS.items():
        if entry.marker_file in source.listed and not (source.weights and is_weights(entry.marker_file)):
            return name
    return None


def has_kv_scheme(source: Source) -> bool:
    settings = config(source)
    return isinstance(settings, dict) and bool(settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo"))


def format_name(source: Source) -> str:
    """The format that the checkpoint declares, or FLOAT."""
    if marked := _marked_format(source):
        return marked
    if mlx_config.is_mlx(source.config):
        return "mlx"
    if not (settings := config(source)):
        return FLOAT
    settings = settings if isinstance(settings, dict) else {}
    # Early releases of ModelOpt name no quant_method.
    method = str(settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else None)).lower()
    for name, entry in FORMATS.items():
        if method in entry.quant_methods:
            return name
    bits = 4 if settings.get("load_in_4bit") else settings.get("bits", 8)
    if bits != 8:
        raise not_8_bit(source.name, bits)
    readable = ", ".join(name for name, entry in FORMATS.items() if entry.quant_methods or entry.marker_file)
    raise UnreadableError(
        f"{source.name} is in an unknown format: its quant_method is {method[:40]!r}. Octavo reads {readable}. Run "
        "`octavo quantize` on the original."
    )
