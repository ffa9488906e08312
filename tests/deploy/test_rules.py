"""Verdicts that were read in the engines' source, and the tool that says when that source has changed."""

import json
import runpy
import shlex
import sys
from pathlib import Path

import configs
import pytest
import tiny
import yaml
from configs import QWEN3_8B, QWEN3_235B, QWEN36_27B, QWEN36_35B, compressed
from damage import finding, ids
from jinja2.sandbox import ImmutableSandboxedEnvironment

import octavo
from octavo import OctavoError, Recipe
from octavo.deploy import hardware
from octavo.families import qwen3_reranker

TOOL = Path(__file__).parents[2] / "tools/compare_rules.py"
GEMMA3 = QWEN3_8B | {"model_type": "gemma3_text", "num_hidden_layers": 6}
GLM4 = QWEN3_8B | {"model_type": "glm4", "num_hidden_layers": 6}
BERT = {"model_type": "bert", "hidden_size": 384, "num_attention_heads": 12, "num_hidden_layers": 6, "vocab_size": 999}
W8A8, W8A16, FP8 = compressed("int"), compressed("int", False), compressed("float")
TORCHAO_FP8 = {
    "quant_method": "torchao",
    "quant_type": {"default": {"_type": "Float8DynamicActivationFloat8WeightConfig"}},
}
SGLANG = {"engine": "sglang"}


def with_cache(strategy):
    return FP8 | {"kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": strategy}}


def asymmetric():
    config = compressed("int")
    config["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8, "dynamic": True, "symmetric": False}
    return config


def mixed():
    packed = W8A16["config_groups"]["group_0"] | {"targets": ["re:.*down_proj"]}
    return W8A8 | {"config_groups": {"group_1": packed, **W8A8["config_groups"]}}


@pytest.fixture
def plan(tmp_path):
    def run(config, gpu, quantization=None, files=(), name="model", **options):
        folder = configs.save(tmp_path / name, config, quantization)
        for file, text in dict(files).items():
            (folder / file).write_text(text)
        return octavo.plan(folder, gpu, **options)

    return run


def value(result, flag):
    words = shlex.split(result["command"])
    return words[words.index(flag) + 1] if flag in words else None


@pytest.mark.parametrize(
    ("config", "quantization", "gpu", "options", "errors"),
    [
        (GEMMA3, W8A8, "T4", {}, ["float16-refused"]),
        (GLM4, W8A16, "T4", {}, ["float16-refused"]),
        (GEMMA3, None, "310P3", {}, ["float16-refused"]),
        (GEMMA3, W8A8, "A10", {}, []),
        (QWEN3_8B, None, "V100-32GB", {}, ["too-old-card"]),
        (QWEN3_8B, W8A8, "V100", {"vllm": "0.19.1"}, ["too-old-card"]),
        (QWEN3_8B, W8A8, "A100", {"driver": "550.54.15"}, ["driver-too-old"]),
        (QWEN3_8B, W8A8, "A100", {"driver": "R550", "vllm": "0.32.0"}, []),
        (QWEN3_8B, FP8, "5090", {"driver": 550, "vllm": "0.16.0"}, ["driver-too-old"]),
        (QWEN3_8B, W8A8, "A100", {"driver": "580.95"}, []),
        (QWEN3_8B, W8A8, "B300", {"vllm": "0.20.1"}, ["int8-blackwell"]),
        (QWEN3_8B, mixed(), "B200", {}, ["int8-blackwell"]),
        (QWEN3_8B, with_cache("attn_head"), "L40S", {"kv_cache": "none"}, ["per-head-scales"]),
        (QWEN3_8B, with_cache("attn_head"), "H100", {"vllm": "0.14.0"}, ["per-head-scales"]),
        (QWEN3_8B, with_cache("attn_head"), "GH200", {}, []),
        (QWEN3_8B, compressed("int", False, group_size=128, actorder="group"), "A100", {}, ["reordered-groups"]),
        (QWEN3_8B, compressed("int", False, group_size=128, actorder="group"), "A100", {"vllm": "0.26.0"}, []),
        (QWEN3_8B, compressed("int", False, group_size=128, actorder="weight"), "A100", {}, []),
        (BERT, None, "910C", {"scheme": "w8a8"}, ["ascend-encoder"]),
        (QWEN36_27B, None, "310P3-patched", {"scheme": "w8a16", "tp": 4}, []),
        (QWEN36_35B, W8A8, "H100", SGLANG, ["int8-experts"]),
        (QWEN36_35B, FP8, "A100", SGLANG, ["fp8-needs-card"]),
        (QWEN3_8B, W8A8, "T4", SGLANG, ["too-old-card"]),
        (QWEN3_8B, TORCHAO_FP8, "H100", SGLANG, ["unread-format"]),
        (QWEN3_8B, W8A8, "A100", SGLANG, []),
    ],
)
def test_verdicts(plan, config, quantization, gpu, options, errors):
    result = plan(config, gpu, quantization, **options)
    assert ids(result) == errors and result["starts"] is (not errors)


@pytest.mark.parametrize(
    ("config", "quantization", "gpu", "options", "flag", "expected"),
    [
        (QWEN3_8B, W8A8, "GB10", {}, "--linear-backend", "triton"),
        (QWEN3_8B, W8A8, "B200", {"vllm": "0.99.0"}, "--linear-backend", "triton"),
        (QWEN3_8B, W8A8, "H100", {}, "--linear-backend", None),
        (QWEN36_35B, W8A16, "H100", {}, "--moe-backend", "marlin"),
        (QWEN36_35B, compressed("int", False, group_size=128), "H100", {}, "--moe-backend", None),
        (QWEN36_35B, W8A16, "A100", {}, "--moe-backend", None),
        (QWEN3_8B | {"dtype": "float16"}, TORCHAO_FP8, "H100", {}, "--dtype", "bfloat16"),
        (
            QWEN3_8B,
            W8A8 | {"kv_cache_scheme": {"type": "float"}},
            "T4",
            {"kv_cache": "none"},
            "--kv-cache-dtype",
            "float16",
        ),
        (QWEN3_8B, with_cache("tensor"), "L4", {"kv_cache": "none"}, "--kv-cache-dtype", "bfloat16"),
        (QWEN3_8B, W8A8, "A100", {"vllm": "0.14.0", "files": {"params.json": "{}"}}, "--config-format", "hf"),
        (QWEN3_8B, W8A8, "A100", {"vllm": "0.16.0", "files": {"params.json": "{}"}}, "--config-format", None),
        (QWEN3_235B, compressed("float", block_structure=[128, 128]), "H200", SGLANG | {"tp": 8}, "--ep-size", "8"),
    ],
)
def test_a_flag_that_cures_a_fault_is_in_the_command(plan, config, quantization, gpu, options, flag, expected):
    result = plan(config, gpu, quantization, **options)
    assert value(result, flag) == expected and result["starts"] is not False


def test_the_310p_runs_eagerly_only_with_w8a16(plan):
    eager, graphs = (plan(QWEN36_27B, "310P3", tp=4, scheme=scheme)["command"] for scheme in ("w8a16", "w8a8"))
    assert "--enforce-eager" in eager and "--enforce-eager" not in graphs and "FULL_DECODE_ONLY" in graphs


def test_an_older_driver_is_sent_to_the_build_for_cuda_12(plan):
    result = plan(QWEN3_8B, "A100", W8A8, vllm="0.32.0", driver="535.129.03")
    assert "v0.32.0-cu129" in finding(result, "driver-needs-cu129")["remedy"]
    assert "R580" in finding(plan(QWEN3_8B, "A100", W8A8), "driver-unknown")["message"]


@pytest.mark.parametrize(
    ("gpu", "options", "words"),
    [
        ("A100", {"driver": "12.8"}, "nvidia-smi shows"),
        ("910B", {"driver": "580"}, "does not use"),
        ("A100-patched", {}, "only a 310P"),
        ("A100", {"engine": "tgi"}, "vllm or sglang"),
        ("cpu", SGLANG, "only on NVIDIA"),
        ("A100", SGLANG | {"vllm": "0.32.0"}, "Drop one"),
    ],
)
def test_a_target_that_makes_no_sense_is_refused(plan, gpu, options, words):
    with pytest.raises(OctavoError, match=words):
        plan(QWEN3_8B, gpu, **options)


@pytest.mark.parametrize(
    ("name", "sm", "gib"),
    [("NVIDIA GH200 480GB", 90, 94.5), ("NVIDIA GeForce RTX 3060", 86, 11.6), ("RTX 4070 SUPER", 89, 11.6),
     ("NVIDIA GB200", 100, 184), ("NVIDIA B300 SXM6", 103, 267.7), ("DGX Spark", 121, 119.6)],
)  # fmt: skip
def test_cards_by_the_names_that_their_drivers_give(name, sm, gib):
    assert (hardware.find(name).sm, hardware.find(name).memory) == (sm, int(gib * 2**30))


def test_detecting_a_card_that_shares_the_hosts_memory(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "_run", lambda *_: "NVIDIA GB10, 12.1, [N/A], 580.95.05\n")
    found = hardware.detect()
    assert (found.sm, found.driver, found.shares_memory, found.memory) == (121, 580, True, hardware.this_cpu().memory)


_ENDING = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"


@pytest.mark.parametrize(
    ("model_type", "template", "version", "parsers"),
    [
        ("qwen2", f"tools <tool_call> {_ENDING}{{{{ '<think>\\n' }}}}", None, ("hermes", "deepseek_r1")),
        ("qwen2", f"tools <tool_call> {_ENDING}", None, ("hermes", None)),
        ("qwen3", f"tools <tool_call> '<think>' {_ENDING}", None, ("hermes", None)),
        ("granite", f"tools <tool_call><function= {_ENDING}<think>", None, ("qwen3_coder", "granite_thinking_parser")),
        ("granite", f"tools <tool_call><function= {_ENDING}<think>", "0.16.0", ("qwen3_coder", "deepseek_r1")),
        ("granite", f"tools <|tool_call|> {_ENDING}", None, ("granite", None)),
    ],
)
def test_parsers_follow_the_template(plan, model_type, template, version, parsers):
    result = plan(QWEN3_8B | {"model_type": model_type}, "H100", files={"chat_template.jinja": template}, vllm=version)
    assert (value(result, "--tool-call-parser"), value(result, "--reasoning-parser")) == parsers


def test_the_rerankers_command_has_the_prompt_that_it_was_trained_on(plan):
    result = plan(QWEN3_8B | {"architectures": ["Qwen3ForCausalLM"]}, "H100", name="Qwen3-Reranker-8B")
    template = ImmutableSandboxedEnvironment().from_string(value(result, "--chat-template"))
    messages = [{"role": "query", "content": "Why {0}?"}, {"role": "document", "content": "{{ 1 }} \\n"}]
    for given in {}, {"instruction": "Find the answer"}:
        task = given.get("instruction", qwen3_reranker.TASK)
        request = f"<Instruct>: {task}\n<Query>: Why {{0}}?\n<Document>: {{{{ 1 }}}} \\n"
        assert template.render(messages=messages, **given) == qwen3_reranker.PREFIX + request + qwen3_reranker.SUFFIX
    assert json.loads(value(result, "--hf-overrides"))["classifier_from_token"] == ["no", "yes"]


def test_sglang_is_warned_of_zero_points_and_gets_no_int8_experts(plan, tmp_path):
    assert "zero-points-ignored" in ids(plan(QWEN3_8B, "A100", asymmetric(), **SGLANG), "warning")
    assert plan(QWEN36_35B, "A100", **SGLANG)["suggested_scheme"] == "w8a16"
    source = tiny.save(tmp_path / "sparse", "qwen3_moe")
    with pytest.raises(OctavoError, match="SGLang refuses w8a8 experts"):
        octavo.quantize(source, tmp_path / "out", Recipe(scheme="w8a8", gpu="A100", engine="sglang"))
    assert plan(QWEN36_35B, "A100", scheme="w8a16", **SGLANG)["starts"]


def test_a_checkpoint_for_sglang_says_how_to_start_it(quantized):
    card = (quantized(scheme="fp8", gpu="H100", engine="sglang") / "README.md").read_text()
    assert "sglang.launch_server" in card and "sglang" not in (quantized(scheme="fp8") / "README.md").read_text()


def test_the_image_suits_the_driver_and_keeps_ascends_entrypoint(plan, tmp_path):
    def service(gpu, **options):
        plan(QWEN3_8B, gpu, compose=tmp_path / "compose.yaml", overwrite=True, **options)
        return yaml.safe_load((tmp_path / "compose.yaml").read_text())["services"]["vllm"]

    assert service("H100", vllm="0.32.0", driver="550.54")["image"].endswith(":v0.32.0-cu129")
    assert service("H100", vllm="0.32.0", driver="580.95")["image"].endswith(":v0.32.0")
    assert "entrypoint" not in service("310P3") and service("310P3")["command"][:2] == ["vllm", "serve"]


def test_no_scheme_is_suggested_for_a_v100(plan):
    assert plan(QWEN3_8B, "V100")["suggested_scheme"] is None


@pytest.fixture
def tool(monkeypatch, tmp_path, capsys):
    """Runs the tool with its record in another file. Gives the exit status and the output."""
    names = runpy.run_path(str(TOOL))
    (record := tmp_path / "record.json").write_text("{}")
    names["main"].__globals__["RECORD"] = record

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(TOOL), *map(str, arguments)])
        return names["main"](), capsys.readouterr().out

    return names, run


def test_every_rule_that_was_read_cites_code_that_is_on_record(tool):
    names, _ = tool
    assert [
        rule.source for rule in names["current_rules"]() if rule.evidence == "read" and not names["citations"](rule)
    ] == []
    recorded = json.loads(TOOL.with_name("cited_code.json").read_text())
    assert recorded.keys() == set(map(str, names["rules_by_citation"]())) and all(recorded.values())


def test_the_rules_whose_cited_code_has_changed_are_listed(tool, tmp_path):
    names, run = tool
    for path, name in names["rules_by_citation"]():
        if path.startswith("vllm/"):
            (file := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            with file.open("a") as text:
                text.write(f"def {name or 'anything'}():\n    return 1\n")
    (tmp_path / "vllm/__init__.py").touch()
    assert run(tmp_path, "--record")[0] == 0

    models = tmp_path / "vllm/model_executor/models"
    (models / "lfm2.py").write_text('def Lfm2Attention():\n    """Words."""\n    return (1)  # More.\n')
    (models / "bert.py").rename(models / "elsewhere.py")
    assert run(tmp_path / "vllm")[0] == 0
    (models / "lfm2.py").write_text("def Lfm2Attention():\n    return 2\n")
    names["_parse"].cache_clear()
    (models / "gpt_oss.py").unlink()
    status, printed = run(tmp_path)
    assert status == 1 and "Lfm2Attention: changed\n  kv-scales-refused" in printed
    assert "GptOssModel: gone\n  unread-experts" in printed and printed.splitlines()[-1].startswith("2 of the")
