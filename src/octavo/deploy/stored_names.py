"""What checkpoints call a layer, for looking it up in the lists of a quantization config without its tensors."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from itertools import combinations

from octavo.deploy.shape import EMBEDDING, HEAD, Linear, Shape

_PREFIXES = "model.language_model.", "language_model.model.", "language_model.", "model.", "backbone.", ""
_TABLES = {HEAD: ["lm_head", "head"], EMBEDDING: ["embed_tokens", "embeddings"]}
# For a layer that engines fuse, one of its parts.
_LEAVES = {
    "qkv_proj": ("q_proj",),
    "fused_qkv_a_proj": ("q_a_proj",),
    "in_proj_qkvz": ("in_proj_qkv",),
    "in_proj_qkvgfab": ("q_proj",),
    "gate_up_proj": ("gate_proj", "w1"),
    "down_proj": ("w2",),
}
_MLPS = "mlp", "feed_forward", "ffn", "mixer", "block_sparse_moe"
_RECURRENT = {"DeltaNet": ("linear_attn",), "Mamba": ("mixer", "mamba"), "convolution": ("conv",)}


def of_table(table: Linear) -> list[str]:
    return _TABLES[table.name]


def in_block(layer: Linear, block: Iterable[Linear], shape: Shape) -> list[str]:
    """Every usual spelling of its name within its block. The first routed expert stands for all."""
    leaf = layer.name.rpartition(".")[2]
    parents: Iterable[str] = "self_attn", "attn", "mixer"
    if layer.routed:
        # Experts that run beside a dense MLP, as Gemma 4's do, are not inside it.
        beside = any(other.name == "down_proj" and not other.shared for other in block)
        parents = ["experts.0", "moe.experts.0"] if beside else [f"{mlp}.experts.0" for mlp in _MLPS]
    elif layer.shared:
        parents = [f"{mlp}.shared_expert{plural}" for mlp in _MLPS for plural in ("", "s")]
    elif leaf.endswith(("up_proj", "down_proj")):
        parents = _MLPS
    elif shape.recurrent and leaf.startswith(("in_proj", "out_proj")):
        parents = _RECURRENT.get(shape.recurrent.name, parents)
    return [f"{parent}.{name}" for parent in parents for name in (leaf, *_LEAVES.get(leaf, ()))]


def matcher(entries: Iterable[str]) -> Callable[[str], bool]:
    """A test of a name that has no prefix. An entry is `re:` and a pattern, a glob, or whole parts of a name."""
    patterns, globs, plain = [], [], set()
    for entry in entries:
        bare = entry.removeprefix(next(filter(entry.startswith, _PREFIXES)))
        if entry.startswith("re:"):
            patterns.append(re.compile(entry[3:]))
        elif "*" in entry:
            globs += [fnmatch.translate(bare), fnmatch.translate(f"{bare}.*")]
        else:
            plain.add(bare)
    any_glob = re.compile("|".join(globs) or "(?!)")

    def matches(name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:stop]) for start, stop in combinations(range(len(parts) + 1), 2))
        return (
            not plain.isdisjoint(runs)
            or bool(any_glob.match(name))
            or any(pattern.match(prefix + name) for pattern in patterns for prefix in _PREFIXES)
        )

    return matches
