"""Reading GGUF with Q8_0 weights, and undoing what llama.cpp's converter does to transformers' tensors."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from octavo.checkpoint import declared_schemes, gguf_file
from octavo.checkpoint.gguf_config import ROPE_TENSORS
from octavo.checkpoint.gguf_file import GgufTensor
from octavo.checkpoint.quant_config import unreadable
from octavo.checkpoint.source import MAX_MODULES, Source
from octavo.checkpoint.store import Store, Stored
from octavo.checkpoint.views import Quantized, transformed_view
from octavo.errors import MisplacedTensorError
from octavo.formats import decoding
from octavo.formats.format import Json
from octavo.scheme import W8A16
from octavo.weight import QuantizedWeight

# Each block of Q8_0 is a float16 scale, then this many codes.
BLOCK = 32
SCHEME = replace(W8A16, group_size=BLOCK)
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# In Octavo's own files, this key lists each tensor's name in the source, its shape, and its interleaved heads' width.
SOURCES = "octavo.source_tensors"

_PARTS = "gate", "up", "down"
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
# For each of llama.cpp's names in a block, that in transformers' files.
_MODULES = {
    "attn_norm": "input_layernorm",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PARTS},
    **{f"ffn_{part}_exps": f"mlp.experts.*.{part}_proj" for part in _PARTS},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _PARTS},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_FUSED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
_OTHER_MODULES = {
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _DELTA_NET),
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "granitemoe": {
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        **{f"ffn_{part}_exps": f"block_sparse_moe.experts.*.{part}_proj" for part in _PARTS},
    },
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        **{f"ffn_{part}_exps": f"block_sparse_moe.experts.*.w{n}" for part, n in zip(_PARTS, (1, 3, 2), strict=True)},
    },
}
# For these, llama.cpp's RoPE rotates adjacent channels, where transformers' pairs a head's two halves.
_INTERLEAVED = "llama", "mistral", "mixtral", "granite", "granitemoe"


@dataclass(frozen=True)
class _Place:
    """What one GGUF tensor is in the model."""

    key: str  # with `*` for the number of each expert in a stack
    shape: tuple[int, ...]
    # For each of the model's rows and columns, the file's.
    rows: Tensor | None = None
    columns: Tensor | None = None
    change: Callable[[Tensor], Tensor] | None = None


def read(source: Source, store: Store) -> Store:
    readers = {name: gguf_file.local_reader(source.folder / name) for name in source.gguf_files}
    model = source.gguf or gguf_file.read_headers(source.folder, readers)
    declared_schemes.require_q8_0(model, source.name)
    gguf_file.require_whole(model, source.folder)
    own, store = json.loads(model.metadata.get(SOURCES, "{}")), {}
    for name, tensor in (part for named in model.tensors.items() for part in _unfused(source.config, *named)):
        if name in own:
            key, shape, head_dim = own[name]
            place = _Place(key, tuple(shape), _halves(tensor, head_dim) if head_dim else None)
        elif found := _place(source.config, name, tensor):
            place = found
        else:
            continue
        count = math.prod(tensor.shape) // math.prod(place.shape)
        if not 0 < count <= MAX_MODULES:
            raise _misshapen(name, tensor)
        for expert in range(count):
            part = replace(tensor, offset=tensor.offset + expert * tensor.nbytes // count)
            store[place.key.replace("*", str(expert))] = _view(source, name, part, place, expert)
    return store


def _unfused(config: Json, name: str, tensor: GgufTensor) -> list[tuple[str, GgufTensor]]:
    """Recent converters join the layers of Qwen3.5's DeltaNet that share their input."""
    if not (fused := next((kind for kind in _FUSED if f".{kind}." in name), None)):
        return [(name, tensor)]
    last = config["linear_num_value_heads"] * (config["linear_value_head_dim"] if fused.startswith("attn") else 1)
    if (first := tensor.shape[0] - last) < 1:
        raise _misshapen(name, tensor)
    size, rest = tensor.nbytes // tensor.shape[0], tensor.shape[1:]
    top = replace(tensor, shape=(first, *rest), nbytes=first * size)
    bottom = replace(tensor, shape=(last, *rest), nbytes=last * size, offset=top.offset + top.nbytes)
    return [(name.replace(fused, kind), part) for kind, part in zip(_FUSED[fused], (top, bottom), strict=True)]


def _misshapen(name: str, tensor: GgufTensor) -> Exception:
    return decoding.contradiction(f"{name} has the shape {list(tensor.shape)}", MisplacedTensorError)


def _place(config: Json, name: str, tensor: GgufTensor) -> _Place | None:
    """None for a tensor that is in the config instead, or that belongs to a draft head."""
    model_type, shape = config["model_type"], tensor.shape
    parts = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|)", name, re.DOTALL)
    assert parts
    block, kind, ending = parts.groups()
    is_draft = block and model_type.startswith("qwen3_5") and int(block) >= config["num_hidden_layers"]
    if name in ROPE_TENSORS or is_draft:
        return None
    modules = _MODULES | _OTHER_MODULES.get(model_type, {}) if block else _OUTER
    if kind not in modules:
        raise unreadable(f"the tensor {name[:200]}")
    key = (f"model.layers.{block}." if block else "") + modules[kind] + ending
    place = _Place(key.replace(".dt.bias", ".dt_bias"), shape[1:] if "*" in key else shape)
    if kind == "ffn_gate_inp_shexp":
        return replace(place, shape=(1, shape[-1]))
    if kind in ("attn_q", "attn_k") and model_type in _INTERLEAVED:
        head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        if shape[0] % head_dim or head_dim % 2:
            raise _misshapen(name, tensor)
        return replace(place, rows=_halves(tensor, head_dim))
    if kind.endswith("norm"):
        # These models multiply by one plus the weight, and the file holds that sum.
        has_offset = model_type.startswith(("gemma", "qwen3_5")) and kind != "ssm_norm"
        return replace(place, change=lambda gains: gains - 1) if has_offset else place
    return _in_delta_net(config, name, tensor, place) if ".linear_attn." in key else place


def _halves(tensor: GgufTensor, head_dim: int) -> Tensor:
    return torch.arange(tensor.shape[0]).view(-1, head_dim // 2, 2).mT.flatten()


def _in_delta_net(config: Json, name: str, tensor: GgufTensor, place: _Place) -> _Place:
    """transformers keeps the value heads of one key head together. llama.cpp takes one from each key head in turn."""
    keys, values, kind = config["linear_num_key_heads"], config["linear_num_value_heads"], name.split(".")[2]
    width = 1 if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else config["linear_value_head_dim"]
    before = 2 * keys * config["linear_key_head_dim"] if kind in ("attn_qkv", "ssm_conv1d") else 0
    if values % keys or tensor.shape[-1 if kind == "ssm_out" else 0] != before + values * width:
        raise _misshapen(name, tensor)
    order = torch.arange(values * width).view(-1, keys, width).transpose(0, 1).flatten()
    if kind == "ssm_out":
        if tensor.type == "Q8_0" and width % BLOCK:
            raise unreadable(f"blocks that span two heads in {name}")
        return replace(place, columns=order)
    place = replace(place, rows=torch.cat([torch.arange(before), before + order]))
    if kind == "ssm_conv1d":
        return replace(place, shape=(tensor.shape[0], 1, tensor.shape[-1]))
    return replace(place, change=lambda decay: (-decay).log()) if kind == "ssm_a" else place


def _view(source: Source, name: str, tensor: GgufTensor, place: _Place, expert: int) -> Stored:
    path, key, dtype = source.folder / tensor.file, place.key.replace("*", str(expert)), decoding.float_dtype(source)
    if tensor.type == "Q8_0":
        if len(place.shape) != 2:
            raise unreadable(f"a quantized tensor that is not a matrix ({name})")
        blocks = Stored(path, key, (place.shape[0], place.shape[1] // BLOCK, BLOCK + 2), torch.uint8, tensor.offset)
        return Quantized(path, key, place.shape, dtype, None, scheme=SCHEME, weight=partial(_read_q8_0, blocks, place))
    stored = Stored(path, key, place.shape, FLOATS[tensor.type], tensor.offset)
    view = transformed_view(stored, partial(_restore, place), by_row=place.rows is None)
    return view if key.endswith("A_log") else replace(view, dtype=dtype)


def _restore(place: _Place, values: Tensor) -> Tensor:
    values = _reordered(values, place.rows, place.columns)
    return place.change(values) if place.change else values


def _reordered(values: Tensor, rows: Tensor | None, columns: Tensor | None) -> Tensor:
    values = values if rows is None else values[rows]
    return values if columns is None else values[:, columns]


def _read_q8_0(stored: Stored, place: _Place) -> QuantizedWeight:
    blocks = _reordered(stored.read(), place.rows, None if place.columns is None else place.columns[::BLOCK] // BLOCK)
    scales = blocks[:, :, :2].contiguous().view(torch.float16)[:, :, 0]
    return QuantizedWeight(blocks[:, :, 2:].flatten(1).view(torch.int8), scales, SCHEME)
