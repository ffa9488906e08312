"""How mlx-lm builds each architecture: its names for the tensors, and the keys that it reads from the config."""

import re
from dataclasses import dataclass, replace

from transformers import PreTrainedConfig

from octavo.checkpoint.quant_config import CONFIG_KEYS
from octavo.checkpoint.source import Source
from octavo.formats.format import Json
from octavo.models.model import Model, is_tied, owners

_LEAVES = "gate_proj", "up_proj", "down_proj"
_NUMBERED = "w1", "w3", "w2"
_PREFIX = re.compile(r"^((model|language_model|backbone)\.)*")
_WRAPPED = "language_model."
# Qwen3.5 and Qwen3-Next multiply by one plus the weight of these norms. mlx-lm holds that sum.
OFFSET_NORMS = re.compile(r"(\.(input_layernorm|post_attention_layernorm|[qk]_norm)|model\.norm)\.weight$")
CONVOLUTIONS = re.compile(r"\.conv(1d)?\.weight$")


@dataclass(frozen=True)
class Architecture:
    """The defaults are those of a model whose names are the same in both libraries."""

    root: str = "model."  # of the language model, without its head
    stack: str = "switch_mlp"  # the module that holds a block's experts
    leaves: tuple[str, str, str] = _LEAVES  # an expert's layers in transformers' files
    stacked_leaves: tuple[str, str, str] = _LEAVES  # and in mlx-lm
    renames: tuple[tuple[str, str], ...] = ()  # from the files' names to mlx-lm's
    tied: bool | None = None  # whether the head is tied, if mlx-lm does not ask the config
    sliding_window: bool = False  # whether it has one
    offset_norms: bool = False
    # It tells transformers' norms and convolutions from its own, so that those can be written unchanged.
    converts_floats: bool = False
    wrapper: str | None = None  # the model type under which alone it has this language model


_PLAIN = Architecture()
_UNTIED, _WINDOWED = Architecture(tied=False), Architecture(sliding_window=True)
_QWEN3_5 = Architecture(offset_norms=True, converts_floats=True, wrapper="qwen3_5")
_LFM2_MLP = tuple(
    (f".feed_forward.{old}.", f".feed_forward.{new}.") for old, new in zip(_NUMBERED, _LEAVES, strict=True)
)

# By the `model_type` of the language model. tests/formats/test_mlx.py runs each in mlx-lm.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"), _PLAIN),
    **dict.fromkeys(("granite", "granitemoe", "olmo2", "olmoe", "phi3", "smollm3"), _PLAIN),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4", "glm4_moe", "qwen2_moe"), _UNTIED),
    **dict.fromkeys(("gemma", "gemma2", "lfm2"), Architecture(tied=True)),
    **dict.fromkeys(("gemma3_text", "olmo3"), _WINDOWED),
    "gemma4_text": replace(_WINDOWED, stack="experts.switch_glu"),
    "gpt_oss": replace(_WINDOWED, stack="experts", tied=False),
    "lfm2_moe": Architecture(leaves=_NUMBERED, renames=_LFM2_MLP, tied=True),
    **dict.fromkeys(("minimax_m2", "mixtral"), Architecture(leaves=_NUMBERED)),
    "nemotron_h": Architecture(root="backbone.", stacked_leaves=("", "fc1", "fc2"), tied=False),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, wrapper="qwen3_5_moe"),
    "qwen3_next": Architecture(offset_norms=True),
}
# For each wrapper, where its published files have the language model, and what they call mlx-lm's vision_tower.
_QWEN_VL = "model.language_model.", "model.visual."
_WRAPPERS = {
    "gemma3": ("language_model.model.", "vision_tower."),
    "gemma4": ("model.language_model.", "model.vision_tower."),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), _QWEN_VL),
}


def architecture(source: Source) -> Architecture:
    """One that is not listed can still be read, if its names are the usual ones."""
    text = source.config.get("text_config") or source.config
    return ARCHITECTURES.get(text.get("model_type", ""), _PLAIN)


def obstacle(model: Model) -> str | None:
    config = model.skeleton.config
    text_type = config.get_text_config().model_type
    if text_type not in ARCHITECTURES or (model.language and config.model_type not in _WRAPPERS):
        return f"Octavo writes it for {', '.join(sorted({*ARCHITECTURES, *_WRAPPERS}))}, not {config.model_type}"
    if not model.head:
        return f"mlx-lm runs models that generate, and this {model.kind} has no head for the vocabulary"
    if any(len(model.store[key].shape) == 3 and "expert" in name for key, name in owners(model).items()):
        return f"its {config.model_type} needs the experts quantized, so --ignore cannot name them"
    if (tied := ARCHITECTURES[text_type].tied) not in (None, is_tied(model)):
        remedy = " (--rotate r2 keeps the tie)" if tied else ""
        return f"mlx-lm's {text_type} {'always' if tied else 'never'} ties the head to the embedding{remedy}"
    return None


def lost_window(model: Model) -> int | None:
    """The model's sliding window, if mlx-lm attends beyond it."""
    config = model.skeleton.config.get_text_config()
    size, types = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    slides = size and size < config.max_position_embeddings and "sliding_attention" in (types or ["sliding_attention"])
    return size if slides and not architecture(model.source).sliding_window else None


def names(model: Model) -> dict[str, tuple[str, int | None]]:
    """For each tensor that the model loads, mlx-lm's name and, for an expert's, its position in that stack."""
    built, towers = architecture(model.source), tuple(f"{tower}." for tower in model.towers)
    prefix = _WRAPPED if model.language or built.wrapper else ""
    result: dict[str, tuple[str, int | None]] = {}
    for key, parameter in owners(model).items():
        name, number = _PREFIX.sub("", key), None
        if parameter.startswith(towers):
            result[key] = re.sub(r"^visual\.", "vision_tower.", name), None
            continue
        if is_tied(model) and name == "lm_head.weight":  # Either side of a tie may be the one that was stored.
            name = f"{_PREFIX.sub('', model.embedding)}.weight"
        if expert := re.fullmatch(r"(.*)\.experts\.(\d+)\.(\w+)\.(\w+)", name):
            leaf = built.stacked_leaves[(_LEAVES + _NUMBERED).index(expert[3]) % 3]
            name, number = f"{expert[1]}.{built.stack}.{leaf}.{expert[4]}", int(expert[2])
        for old, new in built.renames:
            name = name.replace(old, new)
        result[key] = prefix + ("" if name.startswith("lm_head.") else built.root) + name, number
    return result


def usual_name(source: Source, name: str) -> str | None:
    """The reverse of `names`, with `*` for an expert's number. None for a tower that the config does not have."""
    built, wrapper = architecture(source), _WRAPPERS.get(source.config.get("model_type", ""))
    if stack := re.fullmatch(rf"(.*)\.{re.escape(built.stack)}\.(\w+)\.(\w+)", name):
        name = f"{stack[1]}.experts.*.{built.leaves[built.stacked_leaves.index(stack[2])]}.{stack[3]}"
    for old, new in built.renames:
        name = name.replace(new, old)
    if not wrapper:
        return None if is_tower(name) else name.removeprefix(_WRAPPED)
    language, tower = wrapper
    if language.startswith(_WRAPPED):
        return name
    if name.startswith(_WRAPPED):
        return name.replace(f"{_WRAPPED}model.", language).removeprefix(_WRAPPED)
    return name.replace("vision_tower.", tower, 1) if name.startswith("vision_tower.") else f"model.{name}"


def is_tower(name: str) -> bool:
    return bool(re.match(r"(vision|audio|multi_modal)_\w+\.|embed_(vision|audio)\.", name))


def settings(model: Model) -> Json:
    """What config.json must add for mlx-lm, which has defaults of its own and reads transformers 4's keys."""
    source, config = model.source, model.skeleton.config.get_text_config()
    stated = source.config.get("text_config") or source.config
    values = config.to_dict()
    unwanted = {*PreTrainedConfig().to_dict(), *CONFIG_KEYS}
    added = {key: value for key, value in values.items() if key not in unwanted}
    added |= _older_keys(config.model_type, values)
    added = {key: value for key, value in added.items() if key not in stated} | {"tie_word_embeddings": is_tied(model)}
    outer = {"tie_word_embeddings": is_tied(model), "vocab_size": config.vocab_size}
    if model.language:
        return outer | {"text_config": added}
    if wrapper := architecture(source).wrapper:
        text = {key: value for key, value in stated.items() if key not in CONFIG_KEYS}
        return outer | {"model_type": wrapper, "text_config": text | added}
    return added


def _older_keys(model_type: str, values: Json) -> Json:
    keys: Json = {"head_dim": values.get("head_dim") or values["hidden_size"] // values["num_attention_heads"]}
    rope = values.get("rope_parameters") or {}
    if model_type == "gemma3_text":
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        keys["sliding_window_pattern"] = [*values["layer_types"], "full_attention"].index("full_attention") + 1
    if model_type == "gemma4_text":
        full: Json = next(iter((values.get("per_layer_config") or {}).values()), {})
        keys["global_head_dim"] = full.get("head_dim", keys["head_dim"])
        keys["num_global_key_value_heads"] = full.get("num_key_value_heads")
    elif rope := rope.get("full_attention", rope):
        keys |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        keys["rope_scaling"] = None if rope["rope_type"] == "default" else rope | {"type": rope["rope_type"]}
    if model_type.startswith("qwen3_") and "linear_attention" in values.get("layer_types", []):
        keys["full_attention_interval"] = [*values["layer_types"], "full_attention"].index("full_attention") + 1
    if model_type in ("qwen3_moe", "qwen3_vl_moe_text"):
        keys |= {"num_experts": values.get("num_experts") or values["num_local_experts"]}
    if model_type == "qwen3_vl_moe_text":
        keys["norm_topk_prob"] = True
    if model_type == "lfm2":
        keys |= {"block_dim": values["hidden_size"], "block_ff_dim": values["intermediate_size"]}
    if model_type == "minimax_m2":
        keys |= {
            "shared_intermediate_size": 0,
            "rotary_dim": int(keys["head_dim"] * rope.get("partial_rotary_factor", 1)),
        }
    return keys
