"""Every decoder that transformers knows, shrunk by rule, through plain rounding and the walker."""

import pytest
import tiny
import torch
from test_walk import expected_logits, opened, walked_logits
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import octavo
from octavo.models.architecture import is_encoder

pytestmark = pytest.mark.full

SIZES = {
    **tiny.COMMON,
    "num_hidden_layers": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "rotary_dim": 8,
    "ffn_dim": 96,
    "ffn_hidden_size": 96,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "vocab_size_per_layer_input": 272,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
    "initializer_range": 0.02,
}


def shrunk(model_type):
    default = AutoConfig.for_model(model_type)
    if default.is_encoder_decoder or not getattr(default, "is_decoder", True) or is_encoder(default):
        raise ValueError("not a decoder")
    if any(isinstance(value, PreTrainedConfig) for value in vars(default).values()):
        raise ValueError("the rule does not reach nested configs")
    keys = {default.attribute_map.get(key, key): value for key, value in SIZES.items()}
    sizes = {key: value for key, value in keys.items() if key in vars(default)}
    if hasattr(default, "kv_lora_rank"):
        sizes.pop("head_dim", None)
    config = AutoConfig.for_model(model_type, **sizes)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > 3e7:
            raise ValueError("still too large")
    return config


# CPM-Ant ignores the attention mask and looks both ways, so it gives other logits for a sample in a padded batch.
@pytest.mark.parametrize("model_type", [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name != "cpmant"])
def test_it_walks_quantizes_and_loads(model_type, tmp_path, out):
    try:
        source = tiny.save_model(tmp_path / "source", shrunk(model_type))
        reference = tiny.pretrained(source)
        expected = expected_logits(reference)
    except Exception as error:
        pytest.skip(f"no tiny model that transformers runs: {error!r:.100}")
    assert tiny.error(walked_logits(opened(source)), expected) < 1e-4
    octavo.quantize(source, out, octavo.Recipe(scheme="w8a16"))
    assert 0 < tiny.typical_error(expected_logits(octavo.load(out)), expected) < 0.1
