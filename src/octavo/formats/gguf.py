"""GGUF with Q8_0 weights, for llama.cpp: one file, written a tensor at a time.

The folder keeps config.json and the tokenizer's files, and the file lists the source's name for each tensor.
"""

import json
import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy
import torch
from torch import Tensor

from octavo.errors import needs_extra
from octavo.formats import gguf_header, gguf_reader, gguf_vocabulary, sharding
from octavo.formats.format import Format, Item, ItemReader, Writer
from octavo.formats.gguf_reader import BLOCK, FLOATS, SCHEME, SOURCES
from octavo.formats.layout import Layout
from octavo.formats.sharding import Shard
from octavo.models import architecture
from octavo.models.model import Model
from octavo.registry import GGUF_FILE
from octavo.scheme import W8A16, Scheme

_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
# llama.cpp's name for each module of a block, without the prefix of the attention or the MLP.
_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "o_proj": "attn_output",
    **{f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"experts.*.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    **{f"shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **dict.fromkeys(("gate", "router"), "ffn_gate_inp"),
    "shared_expert_gate": "ffn_gate_inp_shexp",
}


@dataclass(frozen=True)
class _Entry:
    """One GGUF tensor."""

    keys: list[str]  # in the store: one, or one for each expert
    shape: tuple[int, ...]  # of each
    type: str
    head_dim: int  # if the rows of each head are interleaved, and otherwise 0


def _holds(scheme: Scheme) -> bool:
    """Larger groups, and whole channels, are written with their scales repeated."""
    return scheme == replace(W8A16, group_size=scheme.group_size) and (scheme.group_size or 0) % BLOCK == 0


def _obstacle(layout: Layout) -> str | None:
    with needs_extra("gguf", "Writing GGUF"):
        import gguf  # noqa: F401
    model = layout.model
    if reason := gguf_header.obstacle(model):
        return reason
    for layer in layout.layers.values():
        if (k := layer.shape[1]) % BLOCK:
            return f"Q8_0 needs input widths that {BLOCK} divides, and that of {layer.module} is {k} (--ignore it)"
    spec = gguf_vocabulary.tokenizer_json(model, architecture.tokenizer(model.source))
    if not gguf_vocabulary.pre_tokenizer_name(spec):
        return "its tokenizer splits text in a way that Octavo has no name of llama.cpp's for"
    return None


def _notes(layout: Layout) -> list[str]:
    window = gguf_header.sliding_window(layout.model)
    return [f"llama.cpp has no sliding window for this model, so its context is set to {window:,}."] if window else []


def _gguf_name(model: Model, parameter: str) -> str:
    module, _, suffix = _EXPERT.sub("*", parameter).rpartition(".")
    if in_block := re.search(r"layers\.(\d+)\.(?:(?:self_attn|mlp|block_sparse_moe)\.)?(.*)", module):
        return f"blk.{in_block[1]}.{_NAMES[in_block[2]]}.{suffix}"
    name = {model.embedding: "token_embd", model.head: "output"}.get(module, "output_norm")
    return f"{name}.{suffix}"


def _entries(layout: Layout) -> dict[str, _Entry]:
    model = layout.model
    # Except for Qwen, llama.cpp's RoPE rotates adjacent channels, where transformers' pairs a head's two halves.
    head_dim = 0 if gguf_header.architecture(model).startswith("qwen") else gguf_header.head_dim(model)
    entries: dict[str, _Entry] = {}
    # Going backwards makes a tied head appear once, under the embedding's name.
    for key, parameter in {model.stored_as[name]: name for name in reversed(model.skeleton.state_dict())}.items():
        name, stored = _gguf_name(model, parameter), model.store[key]
        if key in layout.layers:
            kind = "Q8_0"
        elif len(stored.shape) == 1 or "gate_inp" in name:
            kind = "F32"
        else:
            kind = next((kind for kind, dtype in FLOATS.items() if dtype == stored.dtype), "F32")
        entry = _Entry([], stored.shape, kind, head_dim if re.search(r"attn_[qk]\.", name) else 0)
        entries.setdefault(name, entry).keys.insert(0, key)
    return dict(reversed(entries.items()))


def _shards(layout: Layout) -> list[Shard]:
    sizes = sharding.unit_sizes(layout, _tensor_bytes, whole_blocks=True)
    # Only one block, embedding or head is in memory at a time, in its float form, as codes and as Q8_0.
    return [sharding.shard_of(GGUF_FILE, sizes, peak_bytes=5 * max(sizes.values()))]


def _tensor_bytes(layout: Layout, key: str) -> int:
    layer = layout.layers.get(key)
    return math.prod(layer.shape) // BLOCK * (BLOCK + 2) if layer else layout.model.store[key].nbytes


def _write(layout: Layout, reader: ItemReader, path: Path) -> None:
    import gguf

    model, entries = layout.model, _entries(layout)
    block_of = {key: index for index, keys in enumerate(layout.block_keys) for key in keys}
    # A block is read whole, because the file holds its experts as stacks.
    read_block = lru_cache(maxsize=1)(lambda index: reader.block(sharding.Part(index, tuple(layout.block_keys[index]))))

    def item(key: str) -> Item:
        return read_block(block_of[key])[key] if key in block_of else reader.other(key)

    writer = gguf.GGUFWriter(path, gguf_header.architecture(model))
    gguf_header.add(writer, model)
    gguf_vocabulary.add(writer, model, architecture.tokenizer(model.source))
    sources = {name: [_EXPERT.sub("*", entry.keys[0]), entry.shape, entry.head_dim] for name, entry in entries.items()}
    writer.add_string(SOURCES, json.dumps(sources))
    for name, entry in entries.items():
        kind = gguf.GGMLQuantizationType[entry.type]
        shape = entry.shape
        if "_exps" in name:
            shape = len(entry.keys), *shape
        elif name.endswith("inp_shexp.weight"):
            shape = shape[1:]  # llama.cpp holds the shared expert's gate as a vector.
        count, size = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(name, shape, numpy.dtype("float32"), math.prod(shape) // count * size, kind)
    if (factors := gguf_header.rope_factors(model)) is not None:
        writer.add_tensor_info("rope_freqs.weight", factors.shape, numpy.dtype("float32"), factors.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for entry in entries.values():
            writer.write_tensor_data(torch.cat([_bytes(item(key), entry) for key in entry.keys]).numpy())
        if factors is not None:
            writer.write_tensor_data(factors.numpy())
    finally:
        writer.close()


def _bytes(item: Item, entry: _Entry) -> Tensor:
    if isinstance(item, Tensor):
        rows = item.to(FLOATS[entry.type]).reshape(len(item), -1).contiguous().view(torch.uint8)
    else:
        codes = item.codes.view(torch.uint8).unflatten(1, (-1, BLOCK))
        scales = item.regrouped(BLOCK).scales.half()
        rows = torch.cat([scales.flatten().view(torch.uint8).view(*scales.shape, 2), codes], 2).flatten(1)
    return _interleave(rows, 2, entry.head_dim // 2)


def _interleave(rows: Tensor, runs: int, length: int) -> Tensor:
    """In each head, which is `runs` runs of `length` rows, take one row from each run in turn."""
    return rows.unflatten(0, (-1, runs, length)).transpose(1, 2).flatten(0, 2) if runs * length else rows


FORMAT = Format(
    name="gguf",
    holds=_holds,
    obstacle=_obstacle,
    notes=_notes,
    holds_unused=False,
    needs_architecture=True,
    group_size=BLOCK,
    ties_tables=True,
    embedding_scheme=SCHEME,  # as in llama.cpp's own Q8_0
    scale_dtype=torch.float16,
    writer=Writer(_shards, lambda layout, shard, reader: partial(_write, layout, reader)),
    loaders=("octavo", "llama.cpp"),
    read=gguf_reader.read,
)
