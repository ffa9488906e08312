"""`plan` with pipeline, data and expert parallelism, with the engine's limits, and without a card."""

import json
import shlex

import configs
import pytest
import yaml
from configs import DEEPSEEK_V3, QWEN3_8B, QWEN3_235B, QWEN36_27B, compressed
from damage import finding, ids

import octavo

GIB = 2**30
# The bytes of one of Qwen3-8B's blocks and of one of its tables, and of all the routed experts of Qwen3-235B.
BLOCK, TABLE, EXPERTS = 2 * 192_946_176, 2 * 151_936 * 4096, 2 * 94 * 128 * 3 * 4096 * 1536


@pytest.fixture
def plan(tmp_path):
    def run(config, gpu, quantization=None, **options):
        return octavo.plan(configs.save(tmp_path / "model", config, quantization), gpu, **options)

    return run


def test_a_pipeline_goes_by_its_fullest_stage(plan):
    # vLLM gives five stages 7, 7, 7, 8 and 7 of the 36 blocks. A token takes 4,096 bytes in each block.
    result = plan(QWEN3_8B, "L4", pp=5, kv_memory=8 * GIB)
    assert result["weights_bytes_per_device"] == pytest.approx(7 * BLOCK + TABLE, rel=1e-4)
    assert result["kv_tokens"] == 8 * GIB // (8 * 4096) and "--pipeline-parallel-size 5" in result["command"]


def test_replicas_copy_a_dense_model_and_share_experts(plan, tmp_path):
    one, four = (plan(QWEN3_8B, "H100", dp=dp) for dp in (1, 4))
    assert all(one[key] == four[key] for key in ("weights_bytes_per_device", "kv_tokens"))
    result = plan(QWEN3_235B, "H200", tp=2, dp=4, compose=tmp_path / "compose.yaml")
    rest = result["weights_bytes"] - EXPERTS
    assert result["weights_bytes_per_device"] == pytest.approx(EXPERTS / 8 + rest / 2, rel=0.002) and result["starts"]
    service = yaml.safe_load((tmp_path / "compose.yaml").read_text())["services"]["vllm"]
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["count"] == result["devices"] == 8
    assert "--data-parallel-size" in service["command"]


def test_whole_experts_go_by_the_device_that_has_the_most(plan):
    result = plan(QWEN3_235B, "B200", dp=7, expert_parallel=True)
    assert result["weights_bytes_per_device"] == pytest.approx(result["weights_bytes"] - EXPERTS * (1 - 19 / 128))
    assert result["starts"] and "--enable-expert-parallel" in result["command"]
    assert "--expert-parallel" in finding(plan(QWEN3_235B, "B200", dp=7), "expert-parallel")["remedy"]


def test_kv_heads_are_copied_where_there_are_more_devices(plan):
    four, eight = (plan(QWEN3_235B, "H200", tp=tp)["weights_bytes_per_device"] for tp in (4, 8))
    routers, head = 2 * 94 * 128 * 4096, 2 * 94 * 256 * 4096
    assert 2 * eight - four == pytest.approx(routers + head, rel=0.01)


@pytest.mark.parametrize(
    ("options", "error"), [({"pp": 37}, "pipeline-parallel"), ({"tp": 2, "expert_parallel": True}, "expert-parallel")]
)
def test_a_layout_that_the_model_does_not_allow(plan, options, error):
    result = plan(QWEN3_8B, "H100", **options)
    assert ids(result) == [error] and result["starts"] is False


def test_quantize_is_not_given_a_target_that_it_would_refuse(plan):
    assert "--gpu H200 --tp 4" in plan(QWEN3_235B, "H200", tp=4, dp=2, scheme="fp8")["quantize_command"]
    result = plan(QWEN3_235B, "H200", pp=4, scheme="fp8")
    assert result["starts"] and "--gpu" not in result["quantize_command"]


def test_the_engines_limits_change_the_estimate(plan):
    high, low = (plan(QWEN3_8B, "H100", gpu_memory_utilization=share) for share in (0.9, 0.5))
    assert high["kv_memory_bytes"] - low["kv_memory_bytes"] == pytest.approx(0.4 * 79.1 * GIB)
    few = plan(QWEN3_8B, "H100", gpu_memory_utilization=0.5, max_num_seqs=8)
    assert few["kv_tokens"] > low["kv_tokens"] and "--max-num-seqs 8 --gpu-memory-utilization 0.5" in few["command"]
    assert ids(plan(QWEN3_8B, "H100", gpu_memory_utilization=0.15)) == ["weights-too-large"]


def test_a_hybrid_needs_a_block_for_each_request(plan):
    # A block is 832 tokens in 16 layers, of 4,096 bytes each.
    options = {"kv_memory": 100 * 832 * 16 * 4096, "max_model_len": 8192}
    assert plan(QWEN36_27B, "H100", max_num_seqs=100, **options)["starts"]
    refused = plan(QWEN36_27B, "H100", max_num_seqs=101, **options)
    assert refused["starts"] is False and "100 blocks" in finding(refused, "too-many-requests")["message"]
    # From an estimate, the verdict is certain only if no overhead at all would change it.
    verdicts = [plan(QWEN36_27B, "H100", max_num_seqs=count)["starts"] for count in (256, 480, 1024)]
    assert verdicts == [True, None, False]


def test_the_host_keeps_a_part_of_a_shared_memory(plan):
    result = plan(QWEN3_8B, "GB10")
    assert "--gpu-memory-utilization 0.8" in result["command"] and "shared-memory" in ids(result, "note")
    assert result["kv_tokens"] == plan(QWEN3_8B, "GB10", gpu_memory_utilization=0.8)["kv_tokens"]


@pytest.mark.parametrize(("config", "options"), [(QWEN3_8B, []), (QWEN3_235B, ["--max-model-len", "32768"])])
def test_without_a_card_each_setup_starts_and_half_of_it_does_not(cli, tmp_path, config, options):
    folder = configs.save(tmp_path, config)
    result = json.loads(cli("plan", folder, *options, "--json").stdout)
    assert {"original", "fp8", "w8a8"} <= {setup["scheme"] for setup in result["setups"]}
    for setup in result["setups"]:
        words = shlex.split(setup["plan_command"])[1:]
        planned = json.loads(cli(*words, "--json").stdout)
        assert planned["ok"] and planned["starts"] and planned["longest_context"] == setup["longest_context"]
        if setup["devices"] > 1:
            assert cli(*words, "--tp", setup["devices"] // 2, "--pp", 1).exit_code == 1
    assert cli("plan", folder, *options).stdout.splitlines()[-1] == result["plan_command"]


def test_without_a_card_a_checkpoint_is_listed_only_where_it_starts(plan, cli, tmp_path):
    listed = plan(QWEN3_8B, None, configs.TORCHAO)["setups"]
    assert listed and all("--scheme" in setup["plan_command"] for setup in listed)
    assert "--scheme" not in plan(QWEN3_8B, None, compressed("float"))["plan_command"]
    too_large = cli("plan", configs.save(tmp_path, DEEPSEEK_V3 | {"num_hidden_layers": 600}))
    assert too_large.exit_code == 1 and "none of the usual cards" in too_large.stdout
