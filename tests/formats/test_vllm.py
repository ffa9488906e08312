"""Real vLLM runs our output. Octavo's plugin is off, but where the stock kernels fall short."""

import json
import re
import shlex
from itertools import compress

import own_code
import pytest
import tiny
import torch
from engine import EXACT, WIDE, WIDE_HYBRID, answers, assert_vllm_agrees, attempt, call, distance, in_vllm
from retrievers import EMBEDDER, RERANKER, SETTINGS, classifier, qwen_embedder
from transformers import AutoModelForCausalLM, AutoTokenizer, TorchAoConfig

import octavo
from octavo.families import qwen3_reranker

pytestmark = pytest.mark.engines


def test_smollm_answers_in_w8a8_and_fp8(tmp_path):
    checkpoints = [tmp_path / "w8a8", tmp_path / "fp8"]
    for out in checkpoints:
        octavo.quantize(tiny.SMOLLM, out, octavo.Recipe(scheme=out.name), verify=False)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = AutoTokenizer.from_pretrained(out).apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    for checkpoint, answer in zip(checkpoints, in_vllm(checkpoints, prompt, tmp_path), strict=True):
        assert "Paris" in answer["text"]
        assert distance(answer, checkpoint, prompt) < (0.1 if EXACT or checkpoint.name == "fp8" else 0.3)


@pytest.mark.full
def test_dense_families_and_ignored_layers(tmp_path):
    dense = "llama", "mistral", "qwen2", "qwen3", "granite", "gemma3_text", "phi3", "gpt_neox", "gpt2"
    cases = [(model_type, {}) for model_type in dense]
    cases += [("llama", {"ignore": ["layers.0.*.k_proj", "down_proj"]}), ("qwen2", {"scheme": "fp8"})]
    checkpoints = [tmp_path / f"{index}-{model_type}" for index, (model_type, _) in enumerate(cases)]
    for out, (model_type, choices) in zip(checkpoints, cases, strict=True):
        source = tiny.save(tmp_path / f"source-{out.name}", model_type, **WIDE)
        octavo.quantize(source, out, octavo.Recipe(samples=4, **choices))
    assert_vllm_agrees(checkpoints, tmp_path)


@pytest.mark.full
def test_calibrated_recipes_and_mixes(tmp_path):
    source = tiny.save(tmp_path / "source", **WIDE)
    plain = octavo.quantize(source, tmp_path / "plain", octavo.Recipe(samples=4))["verification"]["kl"]
    recipes = {
        "rotated": {"rotate": "r1r2", "method": "gptq"},
        "static": {"static": True},  # in FP8, the CPU build fails on any one activation scale with channel weights
        "grouped": {"scheme": "w8a16", "group_size": 32, "method": "autoround", "steps": 5},
        "two-schemes": {"max_kl": 0.9 * plain},
        "some-float": {"max_kl": 0.15 * plain},
        "cache": {"kv_cache": "fp8"},
    }
    fates = {}
    for name, choices in recipes.items():
        record = octavo.quantize(source, tmp_path / name, octavo.Recipe(samples=4, **choices), verify=False)
        fates[name] = {fate for layer, fate in record["layers"].items() if "layers" in layer}
    assert fates["two-schemes"] == {"w8a8", "w8a16"} and fates["some-float"] == {"w8a16", "float"}
    # The CPU build has an FP8 cache only with AVX-512. It loads the scales either way.
    cache = "fp8" if torch.backends.cpu.get_cpu_capability() == "AVX512" else "bfloat16"
    assert_vllm_agrees([tmp_path / name for name in ("rotated", "static")], tmp_path)
    assert_vllm_agrees([tmp_path / name for name in ("grouped", "two-schemes", "some-float")], tmp_path, plugin=True)
    assert_vllm_agrees([tmp_path / "cache"], tmp_path, kv_cache_dtype=cache)


@pytest.mark.full
def test_other_formats_and_the_way_out_of_torchao(tmp_path):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig

    source, ignore = tiny.save(tmp_path / "source", "qwen3", **WIDE), ["layers.0.*.k_proj", "layers.1.mlp"]
    checkpoints = [tmp_path / name for name in ("torchao", "gptq", "auto-round", "converted")]
    for out in checkpoints[:-1]:
        octavo.quantize(source, out, octavo.Recipe(format=out.name, samples=4, ignore=ignore))
    config = TorchAoConfig(Int8DynamicActivationInt8WeightConfig())
    theirs = AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
    theirs.config.save_pretrained(tmp_path / "pickled")
    tiny.tokenizer().save_pretrained(tmp_path / "pickled")
    torch.save(theirs.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    octavo.convert(tmp_path / "pickled", checkpoints[-1], "compressed-tensors")
    assert_vllm_agrees(checkpoints[::3], tmp_path)
    assert_vllm_agrees(checkpoints[1:3], tmp_path, plugin=True)


@pytest.mark.full
@pytest.mark.parametrize("draft", [False, True])
def test_a_hybrid_in_a_vision_wrapper(tmp_path, out, draft):
    source = tiny.save(tmp_path / "source", "qwen3_5", **WIDE_HYBRID)
    tiny.add_draft_head(source)
    octavo.quantize(source, out, octavo.Recipe(samples=4, ignore="layers.1.mlp"))
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}} if draft else {}
    # Prefix caching with a draft head needs a kernel that the CPU build lacks.
    assert_vllm_agrees([out], tmp_path, language_model_only=True, enable_prefix_caching=False, **options)


@pytest.mark.full
def test_embedders(tmp_path):
    qwen = qwen_embedder(tmp_path / "source")
    tiny.add_pooling(qwen, word_embedding_dimension=64, pooling_mode_lasttoken=True, pooling_mode_mean_tokens=False)
    checkpoints, ids = [tmp_path / "qwen", tmp_path / "bert"], tiny.token_ids()
    for source, out in zip((qwen, EMBEDDER), checkpoints, strict=True):
        octavo.quantize(source, out, octavo.Recipe(samples=4, ignore="re:.*\\.1\\."))
    last, mean = (tiny.logits(octavo.load(out), ids) for out in checkpoints)
    answers = in_vllm(checkpoints, ids[0].tolist(), tmp_path, runner="pooling")
    for ours, answer in zip((last[-1], mean.mean(0)), answers, strict=True):
        assert torch.cosine_similarity(ours, torch.tensor(answer["embedding"]), 0) > 0.99


@pytest.mark.full
def test_the_card_lists_vllm_for_the_encoders_that_it_runs(tmp_path):
    checkpoints, ids, listed = [tmp_path / name for name in SETTINGS], tiny.token_ids(), []
    for out in checkpoints:
        changes = {"num_labels": 3, "hidden_size": 128, "max_position_embeddings": 130, "initializer_range": 0.1}
        source = classifier(tmp_path / f"source-{out.name}", out.name, **changes)
        record = octavo.quantize(source, out, octavo.Recipe(samples=4, ignore="re:.*\\.1\\."))
        listed.append("vllm" in record["loaders"])
    results = attempt(checkpoints, ids[0].tolist(), tmp_path, plugin=not EXACT, runner="pooling")
    assert [bool(answer) for answer, _ in results] == listed
    for out, (answer, _) in compress(zip(checkpoints, results, strict=True), listed):
        ours = tiny.logits(octavo.load(out), ids).softmax(-1)
        assert answer["probabilities"] == pytest.approx(ours.tolist(), abs=0.02)


@pytest.mark.full
def test_a_cross_encoder(tmp_path, out):
    octavo.quantize(RERANKER, out, octavo.Recipe(samples=4, ignore="layer.1.*.query"))
    pair = ["How do bees make honey?", "Bees turn nectar into honey in the hive."]
    expected = float(octavo.load(out)(**AutoTokenizer.from_pretrained(out)(*pair, return_tensors="pt")).logits)
    (answer,) = in_vllm([out], pair, tmp_path, runner="pooling")
    assert answer["score"] == pytest.approx(expected, abs=0.2)


@pytest.mark.full
def test_the_flags_on_a_qwen3_rerankers_card_give_its_own_scores(tmp_path, out):
    source = tiny.save(tmp_path / "Qwen3-Reranker", "qwen3", vocab_size=49_152, max_position_embeddings=512, **WIDE)
    (tokenizer := AutoTokenizer.from_pretrained(tiny.SMOLLM)).save_pretrained(source)
    octavo.quantize(source, out, octavo.Recipe(scheme="w8a16"), verify=False)
    words = shlex.split(re.search(r"(?m)^vllm serve .*", (out / "README.md").read_text())[0])
    flags = dict(zip(words[3::2], words[4::2], strict=True))
    assert shlex.join(words[3:]) in octavo.plan(out, "H100")["command"]

    pair = ["How do bees make honey?", "Bees turn nectar into honey in the hive."]
    text = qwen3_reranker.PREFIX + qwen3_reranker.REQUEST.format(qwen3_reranker.TASK, *pair) + qwen3_reranker.SUFFIX
    logits = tiny.logits(octavo.load(out), tokenizer(text, return_tensors="pt").input_ids)[-1]
    no, yes = logits[tokenizer.convert_tokens_to_ids(["no", "yes"])]
    options = {"runner": flags["--runner"], "hf_overrides": json.loads(flags["--hf-overrides"]), "max_model_len": 256}
    request = {"model": out, "prompt": pair, "plugin": True, "options": options}
    requests = [request | {"chat_template": flags["--chat-template"]}, request]
    prompted, bare = (torch.tensor(one["score"]).logit() for one in answers(call("run_vllm.py", requests, tmp_path)))
    assert abs(prompted - (yes - no)) < 0.05 * logits.std() < abs(bare - (yes - no))


@pytest.mark.full
def test_the_names_of_experts(tmp_path):
    """Left in float, they are written one by one under the same names."""
    checkpoints = [tmp_path / name for name in ("granitemoe", "mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe")]
    for out in checkpoints:
        changes = WIDE_HYBRID if out.name == "qwen3_5_moe" else WIDE
        source = tiny.save(tmp_path / f"source-{out.name}", out.name, saving={"save_original_format": False}, **changes)
        octavo.quantize(source, out, octavo.Recipe(samples=4, ignore="experts"))
    assert_vllm_agrees(checkpoints, tmp_path, language_model_only=True)


@pytest.mark.full
def test_models_that_need_their_own_code(tmp_path):
    """Only vLLM can run these, so it also runs the originals. The config's code is this test's own."""
    settings = {
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 128,
        "tie_word_embeddings": False,
    }
    settings |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    minicpm = {"scale_emb": 4, "scale_depth": 1.4, "dim_model_base": 128, "tie_word_embeddings": True}
    chatglm = {"num_layers": 2, "padded_vocab_size": 272, "ffn_hidden_size": 192, "kv_channels": 32, "seq_length": 128}
    chatglm |= {"multi_query_attention": True, "multi_query_group_num": 2, "add_qkv_bias": True, "original_rope": True}
    folders = []
    for name, more in {"internlm2": {}, "minicpm": minicpm, "chatglm": chatglm}.items():
        source, out = tmp_path / name, tmp_path / f"{name}-8bit"
        own_code.save_own(source, name)
        code = (
            f"from transformers import PreTrainedConfig\nclass Config(PreTrainedConfig):\n    model_type = {name!r}\n"
        )
        tiny.write(source, {"settings.py": code})
        tiny.edit_config(source, auto_map={"AutoConfig": "settings.Config"}, **settings | more)
        recipe = octavo.Recipe(
            scheme="w8a8" if EXACT else "fp8", kind="generator", ignore=["layers.0.*.w1"] * (name == "internlm2")
        )
        octavo.quantize(source, out, recipe, verify=False)
        folders += [source, out]
    found = in_vllm(folders, tiny.token_ids()[0].tolist(), tmp_path, trust_remote_code=True)
    logprobs = torch.tensor([answer["logprobs"] for answer in found])
    distances = (logprobs[1::2] - logprobs[::2]).abs().mean(1) / logprobs[::2].std(1)
    assert distances.min() > 0 and distances.max() < 0.2, distances
