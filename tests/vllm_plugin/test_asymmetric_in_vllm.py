"""Real vLLM on asymmetric activations, with its own kernel and with the plugin's."""

import expert_layouts
import modern
import pytest
import tiny
from engine import EXACT, WIDE, answers, ask, assert_vllm_agrees, attempt, distance, runnable
from foreign import with_input_symmetry
from transformers import AutoTokenizer

import octavo
from octavo import Recipe

pytestmark = [pytest.mark.engines, pytest.mark.full]
RECIPE = Recipe(asymmetric=True, samples=4)


@pytest.mark.parametrize("plugin", [True, False] if EXACT else [True])
def test_vllm_uses_the_zero_point(tmp_path, out, plugin):
    """In float32 and with one block, no other rounding hides which of the two ways vLLM took."""
    source = tiny.save(tmp_path / "source", num_hidden_layers=1, **WIDE)
    octavo.quantize(source, out, RECIPE, verify=False)
    prompt = tiny.token_ids()[0].tolist()
    (answer,) = answers(attempt([out], prompt, tmp_path, plugin=plugin, dtype="float32"))
    symmetric = with_input_symmetry(out, tmp_path / "symmetric", True)
    assert distance(answer, out, prompt) < 0.2 * distance(answer, symmetric, prompt)


def test_smollm_answers(tmp_path, out):
    octavo.quantize(tiny.SMOLLM, out, RECIPE, verify=False)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = AutoTokenizer.from_pretrained(out).apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    (answer,) = answers(attempt([out], prompt, tmp_path, plugin=not EXACT))
    assert "Paris" in answer["text"] and distance(answer, out, prompt) < 0.1


def test_symmetric_experts_beside_asymmetric_layers(tmp_path):
    sources = {name: runnable(tmp_path, name) for name in ("granitemoe", "mixtral", "qwen2_moe", "deepseek_v3")}
    clamp = {"swiglu_limit": 7.0, "rope_parameters": modern.DECODERS["gpt_oss"]["rope_parameters"]}
    sources["gpt_oss"] = expert_layouts.save(tmp_path / "float-gpt_oss", "gpt_oss", **WIDE | clamp)
    for name, source in sources.items():
        octavo.quantize(source, tmp_path / name, RECIPE, verify=False)
    prompt = tiny.token_ids()[0].tolist()
    results = ask({name: {"model": tmp_path / name} for name in sources}, prompt, tmp_path)
    for name, (checkpoint, answer, log) in results.items():
        assert answer and distance(answer, checkpoint, prompt) < 0.1, name
        assert all(f"{scheme} runs on Octavo's" in log.read_text() for scheme in ("w8a8", "w8a8-shifted")), name


def test_the_plugin_runs_another_tools_asymmetric_experts(tmp_path, out):
    octavo.quantize(runnable(tmp_path, "qwen2_moe"), out, RECIPE, verify=False)
    assert_vllm_agrees([with_input_symmetry(out, tmp_path / "all", False)], tmp_path, plugin=True)
    assert "w8a8 runs on Octavo's" not in (tmp_path / "vllm-0/0.log").read_text()
