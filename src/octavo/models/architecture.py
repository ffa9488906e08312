"""Building transformers' own classes for a checkpoint, without weights and without the checkpoint's code."""

import sys
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers import __version__ as transformers_version

from octavo.errors import OctavoError, summary
from octavo.models.source import Source


def build(source: Source) -> PreTrainedModel:
    """The float32 model, with its parameters on the meta device."""
    model_type = source.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise OctavoError(
            f"transformers {transformers_version} does not know the model_type {model_type!r} of {source.name}, and "
            "Octavo never runs a checkpoint's own code. Upgrade transformers, or use a model that it supports."
        )
    try:
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        architecture = _architecture(source, config)
        # Named here, because a config may name code on the Hub as its implementation.
        attention = "sdpa" if architecture._supports_sdpa else "eager"
        with torch.device("meta"):
            model: PreTrainedModel = architecture._from_config(
                config, dtype=torch.float32, attn_implementation=attention, experts_implementation="eager"
            )
    except OctavoError:
        raise
    except Exception as error:  # Model classes check little, so a wrong value can fail in any way.
        raise OctavoError(
            f"transformers cannot build {source.name} from its config.json ({summary(error)}). Repair the config, or "
            "upgrade transformers."
        ) from None
    _compute_buffers(model)
    return model.eval().requires_grad_(False)


def _architecture(source: Source, config: Any) -> type[PreTrainedModel]:
    named = (config.architectures or [""])[0]
    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # BERT and its kin have a causal class too, but are encoders unless their config says otherwise.
    encoder = config.is_encoder_decoder or (not getattr(config, "is_decoder", True) and "Causal" not in named)
    if causal is None or encoder or (named and not named.endswith(("CausalLM", "Model", causal.__name__))):
        raise OctavoError(
            f"{source.name} is a {named or config.model_type}, and Octavo takes decoder-only language models. Give a "
            "model that AutoModelForCausalLM loads."
        )
    return causal


def _compute_buffers(model: PreTrainedModel) -> None:
    """Rotary frequencies and the like are in no file. As in `from_pretrained`, initialisation makes them."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()


def tokenizer(source: Source) -> PreTrainedTokenizerBase:
    try:
        found: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
        # Without its files, transformers may give a tokenizer that knows only special tokens.
        if len(found) <= len(found.all_special_ids) + 1:
            raise ValueError("it has no vocabulary")
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise OctavoError(
            f"The tokenizer of {source.name} does not load ({summary(error)}). Put tokenizer.json and "
            "tokenizer_config.json in the model's folder."
        ) from None
    return found


def context_length(model: PreTrainedModel) -> int:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else sys.maxsize
