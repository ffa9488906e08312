"""`plan --engine sglang`. The figures are worked out from SGLang's source, and were never compared with a log."""

import shlex

import configs
import pytest
import yaml
from configs import DEEPSEEK_V3, GPT_OSS_120B, GRANITE_8B, QWEN3_8B, QWEN3_235B, QWEN36_27B, compressed
from damage import ids

import octavo

GIB = 2**30


@pytest.fixture
def plan(tmp_path):
    def run(config, gpu, quantization=None, **options):
        return octavo.plan(configs.save(tmp_path / "model", config, quantization), gpu, engine="sglang", **options)

    return run


def flags(result):
    words = shlex.split(result["command"])
    assert words[:4] == ["python", "-m", "sglang.launch_server", "--model-path"]
    return " ".join(words[5:])


@pytest.mark.parametrize(("gpu", "memory", "fraction"), [("H100", 79.1, 0.828), ("4090", 23.5, 0.691)])
def test_the_pool_is_what_the_default_fraction_leaves(plan, gpu, memory, fraction):
    # It reserves 512 + 1.5 * 4,096 + 128 + 2 * 128 + 8 * 50 MiB of the smaller card, and 13,904 of the larger.
    result = plan(QWEN3_8B, gpu, compressed("float"))
    assert result["kv_memory_bytes"] == pytest.approx((memory - 0.5) * fraction * GIB - result["weights_bytes"])
    assert result["kv_tokens"] == result["kv_memory_bytes"] // 147_456
    assert (result["engine"], result["vllm"]) == ("sglang", None)


@pytest.mark.parametrize(
    ("config", "options", "token_bytes"),
    [
        (QWEN3_8B, {"kv_cache": "fp8", "tp": 2}, 147_456 / 4),
        (QWEN3_8B, {"pp": 5}, 8 * 4096),
        (DEEPSEEK_V3, {"tp": 8, "scheme": "fp8", "mtp": 2}, 62 * 1152),
        # The windowed layers get four fifths as many tokens as the others.
        (GPT_OSS_120B | {"sliding_window": 128}, {"tp": 2}, 18 * 1.8 * 1024),
    ],
)
def test_tokens(plan, config, options, token_bytes):
    assert plan(config, "H200", kv_memory=9 * GIB, **options)["kv_tokens"] == pytest.approx(
        9 * GIB / token_bytes, abs=1
    )


def test_a_hybrid_gives_nearly_half_of_the_pool_to_states(plan):
    state = 48 * (2 * 10_240 * 3 + 4 * 48 * 128 * 128)
    result = plan(QWEN36_27B, "H100", kv_memory=19 * GIB, max_model_len=1000)
    assert result["kv_tokens"] == (19 * GIB - 62 * state) // (16 * 4096) and result["max_concurrency"] == 12
    drafting = plan(QWEN36_27B, "H200", mtp=3)
    assert (drafting["kv_tokens"], drafting["fits"]) == (None, None) and "unknown-cache" in ids(drafting, "unknown")


def test_it_starts_with_a_pool_that_is_shorter_than_the_context(plan):
    result = plan(QWEN3_8B, "4090", kv_memory=GIB)
    assert result["starts"] and result["longest_context"] == GIB // 147_456 and "--context-length" not in flags(result)
    asked = plan(QWEN3_8B, "4090", kv_memory=GIB, max_model_len=40_960)
    assert asked["fits"] is False and asked["starts"]


def test_flags(plan):
    limits = {"max_model_len": 8192, "max_num_seqs": 32, "gpu_memory_utilization": 0.85, "kv_cache": "fp8"}
    result = plan(QWEN3_235B, "H200", scheme="fp8", tp=4, dp=2, expert_parallel=True, **limits)
    assert flags(result) == (
        "--tp-size 4 --dp-size 2 --ep-size 4 --context-length 8192 --max-running-requests 32 "
        "--mem-fraction-static 0.85 --kv-cache-dtype fp8_e4m3 --tool-call-parser qwen --reasoning-parser qwen3"
    )
    assert "--engine sglang" in result["quantize_command"]
    # Its replicas do not share experts.
    assert result["weights_bytes_per_device"] == pytest.approx(result["weights_bytes"] / 4, rel=0.01)
    assert flags(plan(GRANITE_8B, "H100")) == ""
    assert flags(plan(QWEN3_8B | {"architectures": ["Qwen3Model"]}, "H100")) == "--is-embedding"
    assert "--speculative-num-draft-tokens 3" in flags(plan(DEEPSEEK_V3, "B200", tp=8, mtp=2))
    with pytest.raises(octavo.OctavoError, match="Drop --language-model-only"):
        plan(QWEN36_27B, "H100", language_model_only=True)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (QWEN3_8B, "--gpu 4090 --compose compose.yaml"),
        (QWEN3_8B | {"model_type": "new", "layer_types": ["new"]}, "--gpu GB10 --kv-cache fp8"),
        (QWEN36_27B, "--gpu A100 --scheme fp8"),
        (QWEN3_235B, "--gpu L4 --scheme w8a8 --tp 3 --pp 4"),
        (QWEN3_8B, "--gpu L4 --format torchao --scheme mxfp8"),
        (QWEN3_8B, ""),
    ],
)
def test_no_text_names_the_other_engine(cli, tmp_path, monkeypatch, config, options):
    monkeypatch.chdir(configs.save(tmp_path, config))
    result = cli("plan", ".", "--engine", "sglang", *options.split())
    written = "".join(path.read_text() for path in tmp_path.glob("*.yaml"))
    assert "SGLang" in result.output and "vllm" not in (result.output + written).lower()


def test_compose(plan, tmp_path):
    result = plan(QWEN3_8B, "H100", tp=2, pp=2, compose=tmp_path / "compose.yaml")
    service = yaml.safe_load((tmp_path / "compose.yaml").read_text())["services"]["sglang"]
    assert service["image"] == "lmsysorg/sglang:v1.0.1" and service["ports"] == ["127.0.0.1:30000:30000"]
    assert (
        " ".join(service["command"]) == f"--model-path /model --served-model-name=model {flags(result)} --host 0.0.0.0"
    )
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 4
