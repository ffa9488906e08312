"""How a config says that each layer is stored: in float, in one of Octavo's schemes, or in another tool's."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from octavo.checkpoint import declared_schemes, quant_config
from octavo.checkpoint.gguf_file import bits_of
from octavo.checkpoint.source import Source
from octavo.deploy import stored_names
from octavo.deploy.shape import Linear, Shape
from octavo.errors import UnreadableError
from octavo.registry import ASCEND_DESCRIPTION
from octavo.scheme import Scheme
from octavo.util.files import read_json


@dataclass(frozen=True)
class Foreign:
    """A scheme that Octavo does not read, of which only the size is known."""

    bits: int
    group_size: int | None = None
    group_bits: float = 0  # of a group's scale and zero point


# None is float.
Storage = Scheme | Foreign | None
# By a module's name, a glob, or `re:` and a pattern. `_REST` stands for the layers of the blocks that no other matches.
Listing = Mapping[str, Storage]

_REST = "Linear"
_FLOAT_KEYS = "ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert", "llm_int8_skip_modules"
# A config with one of these keys lists its MTP layers if they are float. Other formats leave them so without a word.
_DRAFT_KEYS = {"activation_scheme", "config_groups", "quant_algo"}
_MXFP4, _NVFP4 = Foreign(4, 32, 8), Foreign(4, 16, 8)


def read(source: Source, shape: Shape) -> tuple[Counter[tuple[Linear, Storage]], Storage]:
    """How many there are of each layer, with the head and the embedding if they are quantized; and the MTP layers."""
    layers = Counter[tuple[Linear, Storage]]()
    if not quant_config.is_quantized(source):
        return Counter({(layer, None): count for layer, count in shape.linears.items()}), None
    with quant_config.malformed(source, "quantized"):
        try:
            listing = schemes(source)
        except UnreadableError:
            if not (listing := _foreign(source)):
                raise
        find, rest = _finder(listing, _floats(source)), listing.get(_REST)

        def storage(layer: Linear, block: Counter[Linear], *parents: str) -> Storage:
            names = stored_names.in_block(layer, block, shape)
            return find([f"{parent}.{name}" for parent in parents for name in names], rest)

        for index, block in enumerate(shape.blocks):
            for layer, count in block.items():
                layers[layer, storage(layer, block, f"layers.{index}")] += count
        if not any(stored for _, stored in layers):  # The architecture has other names than the usual ones.
            usual = Counter(filter(None, listing.values())).most_common(1)[0][0]
            layers = Counter({(layer, usual): count for layer, count in shape.linears.items()})
        for table in shape.tables:
            if stored := find(stored_names.of_table(table), listing.get("Embedding") if table.is_embedding else None):
                layers[table, stored] = 1
        draft, block = None, shape.draft_block
        if block and isinstance(settings := quant_config.config(source), dict) and settings.keys() & _DRAFT_KEYS:
            largest = max(block, key=lambda layer: layer.n * layer.k * block[layer])
            draft = storage(largest, block, "mtp.layers.0", f"layers.{len(shape.blocks)}")
    return layers, draft


def schemes(source: Source) -> Listing:
    """Raises `UnreadableError` unless Octavo reads them all."""
    format = quant_config.format_name(source)
    with quant_config.malformed(source, format):
        if format == "compressed-tensors":
            return _by_target(quant_config.config(source), declared_schemes.group_scheme)
        if format == "modelopt":
            return {name or _REST: scheme for name, scheme in declared_schemes.modelopt_schemes(source).items()}
        usual = declared_schemes.usual_scheme(source)
        return dict.fromkeys([_REST, "lm_head"] if _has_gptq_head(quant_config.config(source)) else [_REST], usual)


def _has_gptq_head(settings: Any) -> bool:
    """As GPTQ's config says so, or AutoRound's."""
    if not isinstance(settings, dict):
        return False
    return bool(settings.get("lm_head")) or (settings.get("extra_config") or {}).get("lm_head", {}).get("bits", 16) < 16


def _by_target(settings: Any, storage: Callable[[Any], Storage]) -> Listing:
    return {target: storage(group) for group in settings["config_groups"].values() for target in group["targets"]}


def _floats(source: Source) -> list[str]:
    settings = quant_config.config(source)
    if not isinstance(settings, dict):
        return []
    entries = [entry for key in _FLOAT_KEYS for entry in settings.get(key) or ()]
    entries += [f"re:{entry[2:]}" for entry in settings.get("dynamic") or () if entry.startswith("-:")]  # GPTQModel's
    return entries


def _finder(listing: Listing, floats: list[str]) -> Callable[[list[str], Storage], Storage]:
    """Returns a function of a layer's possible names, and of its storage if none of them is listed."""
    by_storage = defaultdict[Storage, list[str]](list, {None: floats})
    for entry, storage in listing.items():
        by_storage[storage].append(entry)
    matchers = {storage: stored_names.matcher(entries) for storage, entries in by_storage.items()}
    return lambda names, rest: next((key for key, matches in matchers.items() if any(map(matches, names))), rest)


def _foreign(source: Source) -> Listing:
    """Empty if the config does not give the number of bits."""
    if source.gguf:
        return {_REST: Foreign(bits_of(source.gguf.main_type))}
    if ASCEND_DESCRIPTION in source.listed:
        types = read_json(source.folder / ASCEND_DESCRIPTION).items()
        widths = ((name, re.match(r"W(\d)A", str(kind))) for name, kind in types if name.endswith(".weight"))
        return {name.removesuffix(".weight"): Foreign(int(bits[1])) for name, bits in widths if bits}
    settings = quant_config.config(source)
    method = str(settings.get("quant_method")).lower()
    if "quant_algo" in settings:
        by_module = settings.get("quantized_layers") or {_REST: settings}
        return {name: _of_algorithm(entry) for name, entry in by_module.items()}
    if "config_groups" in settings:
        return _by_target(settings, _of_group)
    if method == "mxfp4":
        return {"experts": _MXFP4}
    if method == "fp8":
        narrow = "fp4" in str([settings, source.config.get("expert_dtype")])
        return {_REST: Foreign(8), "experts": _MXFP4 if narrow else Foreign(8)}
    if settings.get("load_in_4bit"):
        # bitsandbytes has a float32 scale for every 64 weights, which it can quantize in turn.
        return {_REST: Foreign(4, 64, 8.125 if settings.get("bnb_4bit_use_double_quant") else 32)}
    if settings.get("load_in_8bit"):
        return {_REST: Foreign(8)}
    if method == "torchao" and (width := re.search(r"(?i)(?:int|fp)([1-7])", json.dumps(settings["quant_type"]))):
        return {_REST: Foreign(int(width[1]), 128, 32)}
    if bits := int(settings.get("bits") or settings.get("w_bit") or 0):
        # MLX, which names no method, has a 16-bit offset where the others have a zero point.
        zero_bits = bits if "quant_method" in settings else 16
        return {_REST: _checked(bits, settings.get("group_size") or settings.get("q_group_size"), 16 + zero_bits)}
    return {}


def _of_algorithm(entry: Mapping[str, Any]) -> Foreign:
    """By ModelOpt's quant_algo."""
    algorithm = entry["quant_algo"].upper()
    bits = int(re.findall(r"(?:FP|INT|W)(\d)", algorithm)[0])
    if "NVFP4" in algorithm:
        return _NVFP4
    return Foreign(bits, 32, 8) if "MX" in algorithm else _checked(bits, entry.get("group_size"), 16)


def _of_group(group: Mapping[str, Any]) -> Foreign | None:
    """One of compressed-tensors' `config_groups`. Floats of under 8 bits have scales of one byte."""
    if not (weights := group.get("weights")):
        return None
    bits = int(weights.get("num_bits", 8))
    scale_bits = 8 if weights.get("type") == "float" else 16
    return _checked(bits, weights.get("group_size"), scale_bits + (0 if weights.get("symmetric", True) else bits))


def _checked(bits: int, group_size: Any, group_bits: int) -> Foreign:
    if not 0 < bits <= 16:
        raise ValueError(f"a weight cannot have {str(bits)[:20]} bits")
    return Foreign(bits, max(int(group_size or 0), 0) or None, group_bits)
