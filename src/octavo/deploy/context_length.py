"""The context length that each engine derives from a model's files."""

from typing import Any

from octavo.deploy.config_sizes import MAX_SIZE, Sizes
from octavo.deploy.shape import Context, Contexts, Shape
from octavo.deploy.target import Target
from octavo.families.family import Family

# From this release, vLLM takes max_position_embeddings to include YaRN's factor.
YARN_INCLUDED = "0.30.0"
_FALLBACK = 2048
# vLLM takes the least of these, unless there is a model_max_length (`model_arch_config_convertor.py`).
_VLLM_KEYS = "max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length", "max_seq_length", "seq_len"
# SGLang takes the first of these (`srt/hf_transformers/common.py`).
_SGLANG_KEYS = "max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings"
_UNSCALED = "su", "longrope", "llama3", "proportional"
_YARN = "yarn", "deepseek_yarn", "deepseek_llama_scaling"


def of(shape: Shape, target: Target) -> Context:
    if target.engine == "sglang":
        return shape.contexts.sglang
    return shape.contexts.vllm if target.since(YARN_INCLUDED) else shape.contexts.older_vllm


def read(sizes: Sizes, family: Family, sentence_length: int | None) -> Contexts:
    """`sentence_length` is sentence-transformers' max_seq_length, which vLLM takes over all else."""
    if sentence_length:
        newer = older = Context(sentence_length, sentence_length)
    else:
        newer, older = (_in_vllm(sizes, family, unscaled) for unscaled in (_UNSCALED + _YARN, _UNSCALED))
    return Contexts(newer, older, _in_sglang(sizes, family))


def _in_vllm(sizes: Sizes, family: Family, unscaled: tuple[str, ...]) -> Context:
    """`_get_and_verify_max_len` in `config/model.py`."""
    length = sizes.get("model_max_length") or min(filter(None, map(sizes.get, _VLLM_KEYS)), default=_FALLBACK)
    factor, short = 1.0, 0
    for rope in _ropes(sizes) if family.rope_extends_context else ():
        kind = rope.config.get("rope_type") or rope.config.get("type")
        if kind in ("longrope", "su"):
            short = sizes.get("original_max_position_embeddings")
        elif kind not in unscaled:
            factor = _factor(rope.config, factor)
            length = rope.get("original_max_position_embeddings", length) if kind == "yarn" else length
    limit = _bounded(length * factor - family.reserved_positions)
    return Context(min(short or limit, limit), limit)


def _in_sglang(sizes: Sizes, family: Family) -> Context:
    rope = _rope(sizes).config
    is_scaled = "original_max_position_embeddings" in rope or rope.get("rope_type") == "llama3"
    length = next(filter(None, map(sizes.get, _SGLANG_KEYS)), _FALLBACK)
    # transformers keeps Gemma 3's factor with its full attention, where SGLang does not look.
    limit = _bounded(length * (1 if is_scaled or not family.rope_extends_context else _factor(rope, 1)))
    return Context(limit, limit)


def _rope(sizes: Sizes) -> Sizes:
    return sizes.part("rope_parameters" if sizes.config.get("rope_parameters") else "rope_scaling")


def _ropes(sizes: Sizes) -> list[Sizes]:
    """There is one set of parameters, or one for each type of layer."""
    rope = _rope(sizes)
    return [part for part in map(rope.part, rope.config) if part.config] or [rope]


def _factor(rope: dict[str, Any], default: float) -> float:
    factor = rope.get("factor")
    return factor if isinstance(factor, int | float) and 1 <= factor < 1e6 else default


def _bounded(length: float) -> int:
    return max(1, min(int(length), MAX_SIZE))
