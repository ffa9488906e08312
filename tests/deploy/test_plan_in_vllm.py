"""Real vLLM builds each kind of cache at a published size, without weights, and judges the plan's arithmetic."""

import pytest
import transformers
from engine import call
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import octavo

pytestmark = [pytest.mark.engines, pytest.mark.full]

MEMORY, LENGTH = 16 << 30, 2000
# Changes to transformers' default config, and the plan's parallelism.
CASES = {
    "latent": ("deepseek_v3", {"num_hidden_layers": 5}, {}),
    "indexer": ("deepseek_v32", {"num_hidden_layers": 5}, {}),
    "shared-indexers": ("glm_moe_dsa", {"num_hidden_layers": 6, "index_topk_freq": 3}, {}),
    "windows": ("gpt_oss", {"num_hidden_layers": 5}, {}),
    "chunks": ("llama4_text", {"num_hidden_layers": 8, "attention_chunk_size": 512}, {}),
    "shared": ("gemma4_text", {"num_hidden_layers": 18, "num_kv_shared_layers": 6}, {}),
    "mamba-1": ("jamba", {"num_hidden_layers": 8}, {}),
    "mamba-2": ("falcon_h1", {"num_hidden_layers": 3}, {}),
    "no-attention": ("mamba2", {"num_hidden_layers": 3}, {}),
    "deltanet": ("qwen3_next", {"num_hidden_layers": 8}, {}),
    "tp": ("qwen3_next", {"num_hidden_layers": 4}, {"tp": 2}),
    "pp": ("gpt_oss", {"num_hidden_layers": 7}, {"pp": 2}),
    "pp-hybrid": ("qwen3_next", {"num_hidden_layers": 12}, {"pp": 2}),
    "experts": ("qwen3_moe", {"num_hidden_layers": 2, "num_experts": 15}, {"tp": 2, "expert_parallel": True}),
}
IN_VLLM = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "expert_parallel": "enable_expert_parallel"}


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    folder, requests = tmp_path_factory.mktemp("sized"), []
    for name, (model_type, changes, layout) in CASES.items():
        config = transformers.AutoConfig.for_model(model_type, **changes)
        config.architectures, config.dtype = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]], "bfloat16"
        config.save_pretrained(folder / name)
        options = {"max_model_len": LENGTH} | {IN_VLLM[key]: value for key, value in layout.items()}
        requests.append({"model": folder / name, "memory": MEMORY, "options": options})
    results = call("size_vllm.py", requests, folder)
    return {name: (folder / name, *result) for name, result in zip(CASES, results, strict=True)}


@pytest.mark.parametrize("name", CASES)
def test_the_tokens_and_the_weights_are_vllms(sized, name):
    model, answer, log = sized[name]
    assert answer, octavo.check(log=log)["findings"][:1]
    planned = octavo.plan(model, "cpu:4000GB", vllm="0.32.0", kv_memory=MEMORY, max_model_len=LENGTH, **CASES[name][2])
    assert planned["kv_tokens"] == answer["tokens"]
    assert planned["weights_bytes_per_device"] == pytest.approx(max(answer["weights"]), rel=0.002)
