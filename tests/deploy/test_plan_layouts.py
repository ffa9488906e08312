"""`plan` on FP8 in each of its layouts, on quantized tables, and on checkpoints of under 8 bits."""

import json
import shlex
from itertools import pairwise

import configs
import pytest
from configs import DEEPSEEK_V3, GPT_OSS_120B, QWEN3_8B, QWEN3_235B, QWEN36_35B, compressed
from damage import finding, ids

import octavo
from octavo.deploy import hardware
from octavo.deploy.rules import OTHER_ENGINES
from octavo.formats.catalogue import FORMATS

PER_TENSOR = {"quant_method": "fp8", "activation_scheme": "dynamic"}
STATIC = PER_TENSOR | {"activation_scheme": "static"}
BLOCK = PER_TENSOR | {"weight_block_size": [128, 128]}
FBGEMM = {"quant_method": "fbgemm_fp8"}
CT_BLOCK = compressed("float", block_structure=[128, 128])
CT_MX = compressed("float", group_size=32, scale_dtype="torch.uint8")
CT_STATIC = compressed("float")
CT_STATIC["config_groups"]["group_0"]["input_activations"] = {"type": "float", "dynamic": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
# The weights of Qwen3-8B's blocks, of its MLPs alone, and of one of its two tables.
LINEAR, MLP, TABLE = 6_945_767_424, 5_435_817_984, 151_936 * 4096
SMALL_MOE = QWEN3_235B | {"num_hidden_layers": 2}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def with_tables(*targets):
    config = compressed("int")
    table = compressed("int", False, group_size=64)["config_groups"]["group_0"]
    config["config_groups"]["tables"] = table | {"targets": list(targets)}
    return config


@pytest.fixture
def plan(tmp_path):
    def run(config, gpu, quantization=None, **options):
        return octavo.plan(configs.save(tmp_path / "model", config, quantization), gpu, **options)

    return run


@pytest.mark.parametrize(
    ("config", "quantization", "gpu", "options", "expected", "speed"),
    [
        (QWEN3_8B, BLOCK, "H100", {}, [], "faster"),
        (QWEN3_8B, BLOCK, "5090", {}, [], "faster"),
        (QWEN3_8B, BLOCK, "L4", {}, ["fp8-weight-only"], "smaller"),
        (QWEN3_8B, BLOCK, "L4", {"vllm": "0.28.0"}, [], "unknown"),
        (QWEN3_8B, BLOCK, "A100", {"vllm": "0.12.0"}, ["fp8-weight-only"], "smaller"),
        (QWEN3_8B, BLOCK, "sm75:80GB", {"vllm": "0.13.0"}, ["!fp8-needs-card", "fp8-weight-only"], None),
        (QWEN3_8B, BLOCK, "V100:80GB", {}, ["!too-old-card"], None),
        (QWEN3_8B, BLOCK, "910B", {}, ["!ascend-fp8"], None),
        (QWEN3_8B, CT_BLOCK, "A100", {"vllm": "0.15.1"}, ["!layout-too-new", "fp8-weight-only"], None),
        (QWEN3_8B | {"intermediate_size": 12352}, CT_BLOCK, "H100", {}, ["!block-split"], None),
        (QWEN3_8B | {"head_dim": 64}, BLOCK, "H100", {"tp": 4}, [], "faster"),
        (QWEN3_8B | {"head_dim": 64}, BLOCK, "H100", {"tp": 8}, ["!block-split"], None),
        (QWEN36_35B, BLOCK, "H100", {"tp": 8}, ["!block-split"], None),  # in the shared expert
        (DEEPSEEK_V3, BLOCK, "H200", {"tp": 16}, [], "faster"),
        (QWEN3_8B, STATIC, "L4", {}, [], "faster"),
        (SMALL_MOE, STATIC, "H100", {}, [], "faster"),
        (SMALL_MOE, CT_STATIC, "H100", {}, ["!static-experts"], None),
        (SMALL_MOE, PER_TENSOR, "A100", {"vllm": "0.12.0"}, ["fp8-weight-only"], "smaller"),
        (QWEN3_8B, FBGEMM, "H100", {}, ["fbgemm-deprecated"], "faster"),
        (SMALL_MOE, FBGEMM, "H100", {"vllm": "0.13.0"}, ["!fbgemm-experts"], None),
        (QWEN3_8B, CT_MX, "B200", {}, [], "faster"),
        (SMALL_MOE, CT_MX, "B200", {}, [], "faster"),
        (QWEN3_8B, CT_MX, "H100", {}, ["fp8-weight-only"], "smaller"),
        (QWEN3_8B, CT_MX, "B200", {"vllm": "0.19.1"}, ["!layout-too-new"], None),
        (QWEN3_8B, {"quant_method": "mxfp8"}, "B200", {"vllm": "0.23.0"}, ["!layout-too-new"], None),
        (QWEN3_8B, compressed("float", group_size=32), "B200", {}, ["!no-scheme"], None),
        (QWEN3_8B, modelopt("MXFP8"), "B200", {}, [], "faster"),
        (QWEN3_8B | {"torch_dtype": "float16"}, modelopt("MXFP8"), "B200", {}, ["!mxfp8-dtype"], None),
        (SMALL_MOE, modelopt("FP8"), "H100", {}, [], "faster"),
        (SMALL_MOE, modelopt("FP8_PB_WO"), "H100", {}, ["!modelopt-layout"], None),
        (QWEN3_8B, modelopt("FP8"), "A100", {"vllm": "0.26.0"}, ["!fp8-needs-card", "fp8-weight-only"], None),
        (QWEN3_8B, modelopt("FP8"), "A100", {"vllm": "0.27.0"}, ["fp8-weight-only"], "smaller"),
        (QWEN3_8B, modelopt("W8A8_SQ_PER_CHANNEL"), "A100", {}, ["!modelopt-int8"], None),
        (QWEN3_8B, with_tables("lm_head"), "A100", {"vllm": "0.19.1"}, ["!quantized-head"], None),
        (QWEN3_8B, with_tables("lm_head"), "A100", {"vllm": "0.20.0"}, [], "faster"),
        (QWEN3_8B, with_tables("Embedding"), "A100", {"vllm": "0.22.1"}, ["!quantized-embeddings"], None),
        (QWEN3_8B, with_tables("lm_head", "Embedding"), "A100", {"vllm": "0.23.0"}, [], "faster"),
    ],
)
def test_rules(plan, config, quantization, gpu, options, expected, speed):
    """An error has a ! before it."""
    result = plan(config, gpu, quantization, **options)
    assert [f"!{id}" for id in ids(result)] + ids(result, "warning") + ids(result, "unknown") == expected
    assert result["starts"] is (not ids(result)) and speed in (None, result["speed"])


@pytest.mark.parametrize(
    ("config", "quantization", "features", "without_plugin"),
    [
        (QWEN3_8B, BLOCK, {"avx2"}, (["cpu-fp8-kernel"], "unknown")),
        (QWEN3_8B, CT_MX, {"avx2", "amx_tile"}, (["cpu-fp8-kernel"], "unknown")),
        (QWEN3_8B, modelopt("FP8"), {"avx2"}, ([], "slower")),
        (SMALL_MOE, STATIC, {"avx2"}, (["cpu-experts"], "unknown")),
    ],
)
def test_on_a_cpu(plan, monkeypatch, config, quantization, features, without_plugin):
    cpu = hardware.Hardware("this CPU", "cpu", 1 << 40, features=frozenset(features))
    monkeypatch.setattr(hardware, "this_cpu", lambda: cpu)
    monkeypatch.setenv("PATH", "")
    for switch, expected in ("1", ([], "faster")), ("0", without_plugin):
        monkeypatch.setenv("OCTAVO_VLLM_PLUGIN", switch)
        result = plan(config, "cpu", quantization)
        assert (ids(result), result["speed"]) == expected
        assert any(entry["command"].endswith("--gpu cpu --scheme w8a8") for entry in result["findings"])


@pytest.mark.parametrize(("gpu", "id"), [("A100", "fp8-weight-only"), ("910B", "ascend-fp8")])
def test_the_way_to_int8_starts_from_the_checkpoint(plan, tmp_path, gpu, id):
    remedy = shlex.split(finding(plan(QWEN3_8B, gpu, BLOCK), id)["command"])
    planned = shlex.split(plan(QWEN3_8B, gpu, BLOCK, scheme="w8a8")["quantize_command"])
    assert remedy[:3] == planned[:3] == ["octavo", "quantize", str(tmp_path / "model")] and remedy[-1] == "w8a8"


@pytest.mark.parametrize(
    ("quantization", "gpu", "vllm", "needed"),
    [(BLOCK, "H200", "0.28.0", True), (BLOCK, "H200", "0.29.0", False), (BLOCK, "A100", None, True),
     (CT_BLOCK, "H200", None, True)],
)  # fmt: skip
def test_experts_whose_blocks_would_be_cut_stay_on_one_device(plan, quantization, gpu, vllm, needed):
    result = plan(QWEN3_235B, gpu, quantization, tp=8, vllm=vllm)
    assert result["starts"] and ("--enable-expert-parallel" in result["command"]) == needed
    assert result["tensor_parallel_sizes"] == ([1, 2, 4] if needed else [1, 2, 4, 8, 16])
    assert "expert-parallel" not in plan(QWEN3_235B, gpu, quantization, tp=4, vllm=vllm)["command"]


@pytest.mark.parametrize(
    ("quantization", "gpu", "options", "dtype"),
    [
        (BLOCK | {"kv_cache_scheme": "static"}, "H100", {}, "fp8"),
        (BLOCK | {"kv_cache_scheme": "static"}, "H100", {"kv_cache": "none"}, None),
        (BLOCK | {"kv_cache_scheme": "static"}, "sm75:80GB", {}, None),
        (modelopt("FP8", kv_cache_quant_algo="FP8"), "H100", {}, "fp8"),
        (modelopt("FP8", kv_cache_quant_algo="FP8"), "H100", {"kv_cache": "none"}, "bfloat16"),
        (CT_BLOCK | {"kv_cache_scheme": {"num_bits": 8}}, "H100", {}, None),
        (CT_BLOCK | {"kv_cache_scheme": {"num_bits": 8}}, "H100", {"vllm": "0.15.1"}, "fp8"),
    ],
)
def test_the_cache_flag_is_given_where_vllm_would_choose_otherwise(plan, quantization, gpu, options, dtype):
    result = plan(QWEN3_8B, gpu, quantization, **options)
    words = shlex.split(result["command"])
    assert result["starts"] and dict(pairwise(words)).get("--kv-cache-dtype") == dtype


@pytest.mark.parametrize(
    ("config", "gpu", "options", "expected"),
    [
        (QWEN3_235B, "H200", {"tp": 4}, "fp8-block"),
        (DEEPSEEK_V3, "B200", {"tp": 8}, "fp8-block"),
        (QWEN3_235B, "H200", {"tp": 8}, "fp8"),
        (QWEN3_235B, "H200", {"vllm": "0.19.1"}, "fp8"),
        (QWEN3_235B | {"moe_intermediate_size": 704}, "H200", {}, "fp8"),
        (QWEN3_235B, "L40S", {}, "fp8"),
        (QWEN3_235B, "RTX PRO 6000", {}, "fp8"),
        (QWEN3_8B, "H200", {}, "fp8"),
    ],
)
def test_blocks_are_for_experts_on_hopper_and_blackwell(plan, config, gpu, options, expected):
    assert plan(config, gpu, **options)["suggested_scheme"] == expected


@pytest.mark.parametrize(
    ("quantization", "label", "saved"),
    [
        (BLOCK, "fp8-block", LINEAR * (1 - 4 / 128**2)),
        (CT_MX, "mxfp8", LINEAR * (1 - 1 / 32)),
        (STATIC | {"ignored_layers": ["self_attn"]}, "fp8", MLP),
        (modelopt("FP8", ignore=["model.layers.0*", "model.layers.1.*"]), "fp8", LINEAR * 34 / 36),
        (AWQ, "4-bit", LINEAR * (1.5 - 2.5 / 128)),
        (AWQ | {"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}}}, "4-bit", MLP * (1.5 - 2.5 / 128)),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "4-bit", LINEAR * (1.5 - 4 / 64)),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "8-bit", LINEAR),
        (modelopt("NVFP4"), "4-bit", LINEAR * (1.5 - 1 / 16)),
        (
            compressed("int", False, num_bits=4, group_size=32) | {"ignore": ["re:.*self_attn.*"]},
            "4-bit",
            MLP * (1.5 - 2 / 32),
        ),
        (
            modelopt(
                "MIXED_PRECISION",
                quantized_layers={"lm_head": {"quant_algo": "NVFP4"}}
                | {f"model.layers.{index}.mlp": {"quant_algo": "FP8"} for index in range(36)},
            ),
            "4-bit",
            MLP + TABLE * (1.5 - 1 / 16),
        ),
    ],
)
def test_sizes(plan, quantization, label, saved):
    result = plan(QWEN3_8B, "H100", quantization)
    assert result["scheme"] == label
    assert result["schemes"]["original"]["weights_bytes"] - result["weights_bytes"] == pytest.approx(saved, rel=1e-3)
    if label.endswith("-bit"):
        assert (result["starts"], result["speed"], ids(result, "unknown")) == (None, "unknown", ["foreign-scheme"])
        assert finding(result, "foreign-scheme")["command"].startswith("octavo quantize ORIGINAL")


def test_4_bit_experts(plan):
    # The total_size in the index of the published gpt-oss-120b.
    result = plan(GPT_OSS_120B, "H100", {"quant_method": "mxfp4"})
    assert result["weights_bytes"] == pytest.approx(65_248_815_744, rel=0.002) and result["fits"]
    assert "ORIGINAL" not in finding(result, "foreign-scheme")["command"]
    wide, narrow = (plan(DEEPSEEK_V3 | more, "H200", BLOCK)["weights_bytes"] for more in ({}, {"expert_dtype": "fp4"}))
    assert wide - narrow == pytest.approx(58 * 256 * 3 * 7168 * 2048 * (0.5 - 1 / 32), rel=0.002)


def test_mtp_layers_are_quantized_unless_the_config_excepts_them(plan):
    def draft(quantization):
        sizes = [plan(DEEPSEEK_V3, "H200", quantization, mtp=mtp)["weights_bytes"] for mtp in (0, 1)]
        return sizes[1] - sizes[0]

    assert draft(BLOCK | {"ignored_layers": ["model.layers.61"]}) == draft(None)
    assert draft(BLOCK) == pytest.approx(draft(None) / 2, rel=0.02)


def test_modelopts_own_file_is_enough(tmp_path):
    folder = configs.save(tmp_path, QWEN3_8B)
    (folder / "config.json").write_text(json.dumps(QWEN3_8B))
    for algorithm, errors in ("FP8", []), ("MXFP8", ["modelopt-layout"]):
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
        result = octavo.plan(folder, "B200")
        assert (result["format"], result["scheme"], ids(result)) == ("modelopt", algorithm.lower(), errors)


@pytest.mark.parametrize(
    "quantization",
    [
        AWQ | {"bits": "few"},
        AWQ | {"bits": -4},
        BLOCK | {"ignored_layers": [3]},
        BLOCK | {"weight_block_size": [0, 128]},
        CT_BLOCK | {"ignore": ["re:("]},
        modelopt("NVFP4", quantized_layers=["mlp"]),
        modelopt("NEW"),
        {"quant_method": "new"},
        ["fp8"],
    ],
)
def test_a_config_that_cannot_be_sized_gets_a_remedy(plan, quantization):
    with pytest.raises(octavo.OctavoError, match="octavo quantize"):
        plan(QWEN3_8B, "H100", quantization)


def test_a_format_for_another_program(plan):
    elsewhere = {name for name, format in FORMATS.items() if not any("vllm" in one for one in format.loaders)}
    assert elsewhere <= OTHER_ENGINES.keys()
    settings = {"bits": 8, "group_size": 64}
    result = plan(QWEN3_8B | {"quantization": settings}, "H100", settings)
    assert result["starts"] is False and "mlx-lm" in finding(result, "mlx-format")["message"]


def test_the_table_fits_a_terminal(cli, tmp_path):
    lines = cli("plan", configs.save(tmp_path, QWEN3_235B, BLOCK), "--gpu", "A100", "--tp", 8).stdout.splitlines()
    assert max(len(line) for line in lines if line.startswith("  ") and not line.startswith("     ")) <= 100
    assert "Tensor parallel sizes: 1,2,4,8,16; for fp8-block, 1,2,4." in lines
