import json
import shlex
import subprocess
import sys
from functools import partial

import configs
import modern
import pytest
import tiny
import torch
import yaml
from configs import AUTO_ROUND, DEEPSEEK_V3, GRANITE_8B, QWEN3_8B, QWEN36_27B, QWEN36_35B, TORCHAO, compressed
from damage import finding, ids
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo import registry, scheme
from octavo.checkpoint.source import Source
from octavo.deploy import compatibility, hardware, target
from octavo.deploy.read_shape import read_shape
from octavo.deploy.vllm import capacity
from octavo.deploy.vllm.fault_rules import FAULTS
from octavo.deploy.vllm.kernel_rules import KERNELS
from octavo.families.family import Family
from octavo.families.known import FAMILIES

GIB = 2**30


@pytest.fixture
def plan(tmp_path):
    def run(config, gpu, quantization=None, **options):
        return octavo.plan(configs.save(tmp_path / "model", config, quantization), gpu, **options)

    return run


def flags(result):
    return " ".join(shlex.split(result["command"])[3:])


def test_the_torchao_checkpoint_that_would_not_start(plan):
    # Its log's "7.24 GiB" is rounded: 3,296 blocks take 7.242.
    result = plan(QWEN3_8B, "4090", TORCHAO, vllm="0.12.0", kv_memory="7.243GiB")
    assert (result["kv_tokens"], round(result["max_concurrency"], 2)) == (52_736, 1.29)
    assert result["weights_bytes"] == pytest.approx(8.8021 * GIB, rel=0.01)
    assert result["starts"] is False and not result["estimated"]
    assert finding(result, "torchao-int-mm")["command"].endswith("--format compressed-tensors")
    as_logged = plan(QWEN3_8B, "4090", TORCHAO, vllm="0.12.0", kv_memory="7.24GiB")
    assert "52,672 to 52,752" in finding(as_logged, "rounded-memory")["message"]


def test_the_mixture_that_needed_a_patched_engine(plan):
    def on(version):
        options = {"tp": 2, "mtp": 3, "language_model_only": True, "kv_memory": "3.07GiB"}
        return plan(QWEN36_35B, "RTX 3090", AUTO_ROUND, vllm=version, **options)

    assert ids(on("0.20.1")) == ["marlin-int8-experts"] and on("0.20.1")["starts"] is False
    assert on("0.23.0")["starts"] is True
    old = on("0.20.0")
    assert (old["kv_tokens"], round(old["max_concurrency"], 2), old["padding_layers"]) == (72_896, 1.05, 3)
    assert all(figure in finding(old, "two-figures")["message"] for figure in ("72,896", "1.05x", "274,242"))
    assert on("0.23.0")["kv_tokens"] == old["usable_kv_tokens"] == 274_242
    assert flags(on("0.23.0")) == (
        "--tensor-parallel-size 2 --max-num-seqs 17 --enable-prefix-caching --language-model-only "
        '--speculative-config {"method":"mtp","num_speculative_tokens":3} '
        "--enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3"
    )
    assert "prefix-caching" not in flags(on("0.28.0"))


def test_eight_bits_for_memory_on_a_310p(plan):
    result = plan(QWEN36_27B, "310P3", tp=4, scheme="w8a16", max_model_len=262_144)
    assert result["fits"] and result["speed"] == "slower" and result["estimated"]
    assert result["kv_tokens"] == pytest.approx(832_000, rel=0.15)
    assert "patched" in finding(result, "310p-patch")["message"]
    assert "3.8 to 3.1" in finding(result, "310p-slower")["message"]
    wanted = "--quantization ascend", "--dtype float16", "--enforce-eager", "--no-enable-prefix-caching"
    assert all(flag in flags(result) for flag in wanted)
    assert result["quantize_command"].endswith("--scheme w8a16 --format ascend --dtype float16")
    assert result["schemes"]["w8a8"]["starts"] and result["tensor_parallel_sizes"] == [1, 2, 4, 8]


def test_the_misleading_warning(plan):
    result = plan(GRANITE_8B, "H100", compressed("float"), vllm="0.7.1", kv_cache="fp8")
    assert result["weights_bytes"] == pytest.approx(7.8353 * GIB, rel=0.01)
    assert "harmless" in finding(result, "mla-warning")["message"]
    assert "risk" in finding(result, "kv-scales-missing")["message"]
    assert result["starts"] is None and "--kv-cache-dtype fp8" in flags(result)


@pytest.mark.parametrize(
    ("config", "quantization", "gpu", "options", "errors", "speed"),
    [
        (QWEN3_8B, compressed("int"), "T4", {}, [], "faster"),
        (QWEN3_8B, compressed("int"), "5090", {"vllm": "0.21.0"}, ["int8-blackwell"], "unknown"),
        (QWEN3_8B, compressed("int"), "V100", {}, ["too-old-card"], "unknown"),
        (QWEN3_8B, compressed("int"), "310P", {}, ["ascend-needs-format"], "unknown"),
        (QWEN3_8B, compressed("int"), "910B", {}, [], "faster"),
        (QWEN3_8B, compressed("int"), "H100", {"tp": 3}, ["tensor-parallel"], None),
        (QWEN3_8B, compressed("int"), "T4", {"kv_cache": "fp8"}, ["fp8-cache"], None),
        (QWEN3_8B, compressed("int", symmetric=False), "H100", {}, ["no-scheme"], "unknown"),
        (QWEN3_8B, compressed("float"), "A100", {}, [], "smaller"),
        (QWEN3_8B, compressed("float"), "B200", {}, [], "faster"),
        (QWEN3_8B, compressed("int", False, group_size=256), "L4", {"vllm": "0.21.0"}, ["no-weight-only-kernel"], None),
        (QWEN36_35B, compressed("int", False, group_size=128), "H200", {"vllm": "0.24.0"}, ["grouped-experts"], None),
        (QWEN36_35B, compressed("int", False, group_size=128), "H200", {"vllm": "0.26.0"}, [], "smaller"),
        (QWEN36_35B, compressed("int", False, group_size=128), "H200", {"vllm": "0.28.0"}, ["grouped-experts"], None),
        (QWEN36_35B, compressed("int", False, group_size=128), "H200", {"tp": 8}, ["group-split"], None),
        (QWEN36_35B, compressed("int"), "H200", {"vllm": "0.16.0"}, ["too-old"], None),
        (QWEN36_35B, compressed("int"), "3090", {}, ["weights-too-large"], None),
    ],
)
def test_rules(plan, config, quantization, gpu, options, errors, speed):
    result = plan(config, gpu, quantization, **options)
    assert ids(result) == errors and result["starts"] is (not errors)
    assert speed in (None, result["speed"]) and all(entry["remedy"] for entry in result["findings"])


@pytest.mark.parametrize("version", ["0.11.0", "0.36.0", "1.0"])
def test_outside_the_known_releases_nothing_is_fine_and_nothing_is_refused(plan, version):
    for gpu, doubts in ("H100", ["unknown-release"]), ("B200", ["unknown-release", "int8-blackwell"]):
        result = plan(QWEN3_8B, gpu, compressed("int"), vllm=version)
        assert result["starts"] is None and not ids(result) and ids(result, "unknown") == doubts


@pytest.mark.parametrize("gpu", ["H100", "910B", "cpu:64GB"])
def test_a_new_scheme_or_format_is_unknown(plan, monkeypatch, gpu):
    for table in scheme.SCHEMES, scheme._NAMED:
        monkeypatch.setitem(table, "mixed", scheme.Scheme("int8", "fp8"))
    monkeypatch.setitem(registry.FORMATS, "new", registry.FormatEntry("new:FORMAT", quant_methods=("new",)))
    result = plan(QWEN3_8B, gpu, {"quant_method": "new"}, vllm=target.TESTED)
    assert result["format"] == "new" and ids(result, "unknown") == ["no-rule"]
    for column in result, result["schemes"]["mixed"]:
        assert (column["starts"], column["speed"]) == (None, "unknown")


def test_a_new_family_needs_only_its_record(plan, monkeypatch):
    config = QWEN3_8B | {"model_type": "new"}
    assert ids(plan(config, "H100"), "unknown") == ["unknown-family"]
    monkeypatch.setitem(FAMILIES, "new", Family("New", tool_parser="its_own", reserved_positions=2))
    result = plan(config, "H100")
    assert result["starts"] and result["max_model_len"] == 40_958 and "--tool-call-parser its_own" in flags(result)


def test_every_rule_says_where_it_is_from():
    assert all(rule.source for rule in (*FAULTS, *KERNELS)) and all(fault.remedy for fault in FAULTS)
    # No rule was run on an accelerator.
    assert {rule.platforms for rule in (*FAULTS, *KERNELS) if rule.evidence == "ran"} == {("cpu",)}


@pytest.mark.parametrize("model_type", tiny.DECODERS | tiny.WRAPPERS)
def test_sizes_from_the_config_are_those_of_the_files(original, quantized, tmp_path, model_type):
    bare = octavo.plan(configs.save(tmp_path, tiny.config(original(model_type))) / "config.json", "H100")["schemes"]
    for column, folder in ("original", original(model_type)), ("w8a16", quantized(model_type, scheme="w8a16")):
        real = sum(value.nbytes for value in tiny.tensors(folder).values())
        # Biases and small norms are not counted, and in a tiny model they show.
        assert bare[column]["weights_bytes"] == pytest.approx(real, rel=0.04)
        assert octavo.plan(folder, "H100")["weights_bytes"] == pytest.approx(real, rel=0.002)


@pytest.mark.parametrize("model_type", modern.MODERN)
def test_recent_families_are_counted_as_transformers_builds_them(tmp_path, model_type):
    config = tiny.config_of(model_type)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = tiny.auto_class(model_type).from_config(config)
    # The projector of Llama 4's vision tower is only estimated, and in a tiny model it shows.
    tolerance = 0.05 if model_type == "llama4" else 0.015
    result = octavo.plan(tmp_path, "H100")
    assert result["weights_bytes"] == pytest.approx(2 * model.num_parameters(), rel=tolerance)
    assert result["starts"] and ids(octavo.plan(tmp_path, "H100", vllm="0.21.0"), "unknown") == ["older-release"]


def test_vllm_reads_the_experts_of_gpt_oss_only_in_int8(tmp_path):
    tiny.config_of("gpt_oss", hidden_size=128).save_pretrained(tmp_path)
    assert [octavo.plan(tmp_path, gpu)["suggested_scheme"] for gpu in ("H100", "B200")] == ["w8a8", "w8a16"]
    assert ids(octavo.plan(tmp_path, "H100", scheme="fp8")) == ["unread-experts"]
    assert octavo.plan(tmp_path, "H100", scheme="w8a8")["starts"]


def test_latent_attention_is_not_divided_among_devices(plan):
    # A token takes 70,272 bytes: 576 values in each of 61 layers.
    options = {"kv_memory": 70_272 * 163_840 * 2, "scheme": "fp8"}
    eight, sixteen = (plan(DEEPSEEK_V3, "H200", tp=tp, **options) for tp in (8, 16))
    assert eight["kv_tokens"] == sixteen["kv_tokens"] == 2 * 163_840
    assert eight["schemes"]["original"]["weights_bytes"] == pytest.approx(2 * 671.03e9, rel=0.001)
    # Every device has the routers and the projections into the latent.
    copied = 2 * sixteen["weights_bytes_per_device"] - eight["weights_bytes_per_device"]
    assert copied == pytest.approx(61 * 2112 * 7168 + 2 * 58 * 256 * 7168, rel=0.01)
    indexed = DEEPSEEK_V3 | {"model_type": "deepseek_v32", "index_head_dim": 128, "index_n_heads": 64}
    assert plan(indexed, "H200", tp=8, **options)["kv_tokens"] == pytest.approx(2 * 163_840 * 1152 / 1284, abs=64)
    assert "cpu-sparse-attention" in ids(plan(indexed, "cpu:2000GB"))


def test_a_context_that_does_not_fit_is_shortened_unless_it_was_asked_for(plan, cli, tmp_path):
    result = plan(QWEN3_8B, "L4")
    assert result["fits"] and result["max_model_len"] < 40_960 and "--max-model-len auto" in flags(result)
    assert f"--max-model-len {plan(QWEN3_8B, '4090', vllm='0.13.0')['longest_context']}" in flags(
        plan(QWEN3_8B, "4090", vllm="0.13.0")
    )
    refused = cli("plan", tmp_path / "model", "--gpu", "L4", "--max-model-len", 40_960, "--json")
    assert refused.exit_code == 1 and not json.loads(refused.stdout)["fits"]
    doubled = plan(QWEN3_8B, "4090", kv_cache="fp8", kv_memory=9 * GIB)
    assert doubled["kv_tokens"] == 2 * plan(QWEN3_8B, "4090", kv_memory=9 * GIB)["kv_tokens"]


@given(st.sampled_from([QWEN3_8B, QWEN36_27B, QWEN3_8B | {"sliding_window": 512}]), st.integers(0, 3000), st.booleans())
def test_the_longest_context_is_the_last_that_fits(config, blocks, fp8):
    sizes = read_shape(Source(tiny.Path(), "", None, config, ()))
    cache = capacity.cache(sizes, target.resolve("H100"), capacity.Options(fp8))
    longest = cache.longest(blocks, sizes.context)
    assert not longest or cache.request_blocks(longest) < blocks
    assert longest == sizes.context or cache.request_blocks(longest + 1) >= blocks


@pytest.mark.parametrize(
    ("spellings", "sm", "gib"),
    [
        (["3090", "rtx3090", "NVIDIA GeForce RTX 3090", "rtx_3090_ti", "3090 24GB"], 86, 23.5),
        (["a100-40gb", "NVIDIA A100-SXM4-40GB", "A100 40G"], 80, 39.4),
        (["h100", "NVIDIA H100 80GB HBM3", "H100-PCIe"], 90, 79.1),
        (["A10G", "a10g 24gb"], 86, 22),
        (["Tesla T4", "t4"], 75, 14.5),
        (["310p", "Ascend 310P3", "Atlas 300I Duo"], 0, 24),
        (["sm89:20GB", "sm_89 20gib", "4090:20GB"], 89, 20),
    ],
)
def test_forgiving_names(spellings, sm, gib):
    for device in map(hardware.find, spellings):
        assert (device.sm, device.memory / GIB) == (sm, pytest.approx(gib))
        # Commands in remedies name it again.
        assert hardware.find(*shlex.split(compatibility.gpu_flags(target.resolve(device)))) == device


@pytest.mark.parametrize(
    ("changes", "options", "saying"),
    [
        ({}, {"gpu": "H1000"}, "H100"),
        ({}, {"gpu": "sm89"}, "sm89:24GB"),
        ({}, {"vllm": "nightly"}, "number"),
        ({}, {"tp": 0}, "from 1 to"),
        ({}, {"kv_memory": "lots"}, "7.24GiB"),
        ({}, {"mtp": 2}, "no MTP head"),
        ({}, {"scheme": "int4"}, "w8a8"),
        ({}, {"max_model_len": 10**6}, "40960"),
        ({"hidden_size": None}, {}, "no hidden_size"),
        ({"num_hidden_layers": 10**9}, {}, "10,000"),
        ({"head_dim": "wide"}, {}, "whole number"),
    ],
)
def test_bad_input(plan, changes, options, saying):
    with pytest.raises(octavo.OctavoError, match=saying):
        plan(QWEN3_8B | changes, **{"gpu": "H100"} | options)


@pytest.mark.parametrize(
    ("name", "template", "expected"),
    [
        ("Qwen3-Embedding", None, "--runner pooling"),
        ("Qwen3-Reranker", None, "is_original_qwen3_reranker"),
        ("coder", "tools <tool_call><function=", "--tool-call-parser qwen3_coder"),
        ("instruct", "tools <tool_call>", "--tool-call-parser hermes"),
        ("thinker", "tools <tool_call> enable_thinking", "hermes --reasoning-parser qwen3"),
        ("base", "plain", ""),
    ],
)
def test_parsers_and_pooling(tmp_path, name, template, expected):
    folder = configs.save(tmp_path / name, QWEN3_8B)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    planned = flags(octavo.plan(folder, "H100"))
    assert expected in planned and planned.count("-parser") == (2 if name == "thinker" else expected.count("-parser"))


def test_compose(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    folder, file = configs.save(tmp_path / "it's: $HOME #1", QWEN36_35B, AUTO_ROUND), tmp_path / "compose.yaml"
    result = octavo.plan(folder, "3090", tp=2, vllm="v0.23", mtp=3, compose=file)
    service = yaml.safe_load(file.read_text())["services"]["vllm"]
    assert shlex.split(result["command"])[2] == str(folder) == service["volumes"][0]["source"].replace("$$", "$")
    assert service["command"][2:] == shlex.split(result["command"])[3:] and "$$HOME" in service["command"][1]
    assert service["image"] == "vllm/vllm-openai:v0.23.0" and service["ports"] == ["127.0.0.1:8000:8000"]
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 2
    assert "hf_secret" not in file.read_text()

    before = file.read_text()
    with pytest.raises(octavo.OctavoError, match="--overwrite"):
        octavo.plan(folder, "310P3", tp=4, compose=file)
    assert file.read_text() == before
    octavo.plan(folder, "310P3", tp=4, compose=file, overwrite=True)
    service = yaml.safe_load(file.read_text())["services"]["vllm"]
    assert service["image"].endswith("-310p") and {"/dev/davinci3", "/dev/hisi_hdc"} < set(service["devices"])


def test_the_command_prints_every_scheme_without_torch(tmp_path):
    command = ["-X", "importtime", "-m", "octavo", "plan", configs.save(tmp_path, QWEN3_8B), "--gpu", "L40S"]
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    assert not {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()} & {"torch", "transformers"}
    assert all(word in result.stdout for word in ("original*", "w8a8", "w8a16", "fp8", "estimate"))
    assert result.stdout.splitlines()[-1].startswith("vllm serve")


def test_the_format_decides_whether_experts_start(original, tmp_path):
    config = tiny.config(original("qwen3_moe")) | {
        "hidden_size": 2048,
        "head_dim": 128,
        "intermediate_size": 512,
        "moe_intermediate_size": 512,
    }
    (path := tmp_path / "moe.json").write_text(json.dumps(config))
    plan = partial(octavo.plan, path, "3090", format="auto-round", compose=tmp_path / "compose.yaml", overwrite=True)
    assert plan(vllm="0.20.1")["starts"] is False
    assert (tmp_path / "compose.yaml").read_text().startswith("# THIS WILL NOT WORK AS IT IS.")
    later = plan(vllm="0.23.0")
    assert later["starts"] and later["quantize_command"].endswith("--vllm 0.23.0 --format auto-round")
    assert "NOT WORK" not in (tmp_path / "compose.yaml").read_text()
    with pytest.raises(octavo.OctavoError, match="Use --format compressed-tensors or torchao"):
        plan(scheme="fp8")
