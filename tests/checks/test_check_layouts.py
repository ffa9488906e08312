"""`check`, `serve` and `quantize --gpu` on other tools' checkpoints, on blocks, and on quantized tables."""

import re
import shlex

import configs
import foreign
import pytest
import tiny
import torch
from damage import finding, ids

import octavo
from octavo import Recipe
from octavo.checks.serve import prepare

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128, "num_hidden_layers": 2}
TABLES = "head", "embeddings"


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """A mixture of experts whose widths blocks of 128 divide."""
    return tiny.save(tmp_path_factory.mktemp("sparse"), "qwen3_moe", **WIDE, moe_intermediate_size=128)


@pytest.fixture(scope="module")
def in_blocks(sparse, tmp_path_factory):
    return foreign.block_fp8(sparse, tmp_path_factory.mktemp("blocks") / "blocks", 128)[0]


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Runs a finding's command, and gives the checkpoint that it makes."""
    monkeypatch.chdir(tmp_path)

    def run(result, id):
        words = shlex.split(finding(result, id)["command"])[1:]
        outcome = cli(*words, "--samples", 2, "--seq-len", 32, "--no-verify")
        assert outcome.exit_code == 0, outcome.stderr
        return words[words.index("-o") + 1]

    return run


def made(source, out, **choices):
    record = octavo.quantize(source, out, Recipe(samples=2, seq_len=32, **choices), verify=False)
    return record["recipe"]["scheme"], record["recipe"]["format"], record["kept_codes"]


def test_from_blocks_to_int8_on_ampere(in_blocks, follow):
    before = octavo.check(in_blocks, gpu="A100")
    assert before["starts"] and before["speed"] == "smaller"
    after = octavo.check(follow(before, "fp8-weight-only"), gpu="A100")
    assert (after["schemes"], after["starts"], after["speed"]) == (["w8a8"], True, "faster")


def test_kv_scales_are_added_to_the_checkpoint_itself(in_blocks, follow, install):
    result = follow(octavo.check(in_blocks, kv_cache="fp8"), "kv-scales-missing")
    ours, theirs = tiny.tensors(tiny.Path(result)), tiny.tensors(in_blocks)
    assert all(torch.equal(ours[key].float(), value.float()) for key, value in theirs.items())
    assert not octavo.check(result, kv_cache="fp8")["findings"]
    install("vllm-0.35.0", card="NVIDIA H100, 9.0, 81559 MiB")
    assert "--kv-cache-dtype fp8" in shlex.join(prepare(result, "::1", None, [], True).arguments)


def test_serve_adds_expert_parallelism_once(in_blocks, install):
    install("vllm-0.28.0", card="NVIDIA H100, 9.0, 81559 MiB")
    for own, count in (["-tp", "2"], 1), (["-tp", "2", "-ep"], 0), ([], 0):
        assert prepare(str(in_blocks), "::1", None, own, True).arguments.count("--enable-expert-parallel") == count


def test_modelopts_int8_has_a_way_into_vllm(original, out, follow):
    refused = octavo.check(foreign.modelopt(original(), out, "W8A8_SQ_PER_CHANNEL")[0], gpu="A100")
    assert ids(refused) == ["modelopt-int8"] and refused["starts"] is False
    assert octavo.check(follow(refused, "modelopt-int8"), gpu="A100")["starts"]


def test_modelopt_may_declare_a_cache_without_scales(original, out):
    checkpoint, _ = foreign.modelopt(original(), out, cache="FP8")
    assert not octavo.check(checkpoint, gpu="H100", driver=580)["findings"]
    tiny.edit_tensors(out, lambda tensors: [tensors.pop(key) for key in list(tensors) if re.search("[kv]_scale", key)])
    result = octavo.check(checkpoint, gpu="H100")
    assert result["ok"] and ids(result, "warning") == ["kv-scales-missing"]


def test_stacked_experts_get_a_kernel(tmp_path, out):
    source = tiny.save(tmp_path / "source", "granitemoe", **WIDE, num_attention_heads=1, num_key_value_heads=1)
    stacks = re.compile(rf"{foreign.LINEAR.pattern}|put_linear\.weight$")
    result = octavo.check(foreign.block_fp8(source, out, 128, stacks)[0], gpu="H100")
    assert result["starts"] and any("block FP8 experts" in kernel["name"] for kernel in result["kernels"])


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "mxfp4"},
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        foreign.BLOCK_CONFIG | {"expert_dtype": "fp4"},
        configs.compressed("int", False, num_bits=4),
    ],
)
def test_4_bits_are_refused_plainly(tmp_path, install, quantization):
    install("vllm-0.35.0", card="NVIDIA H100, 9.0, 81559 MiB")
    folder = str(configs.save(tmp_path / "model", configs.QWEN3_235B, quantization))
    for command in lambda: octavo.check(folder, gpu="H100"), lambda: prepare(folder, "::1", None, [], True):
        with pytest.raises(octavo.OctavoError, match="4-bit, and Octavo takes only 8-bit"):
            command()
    assert prepare(folder, "::1", None, [], False).arguments[:3] == ["vllm", "serve", folder]


def test_experts_get_blocks_on_hopper(sparse, tmp_path):
    assert made(sparse, tmp_path / "a", gpu="H100") == ("fp8-block", "compressed-tensors", False)
    result = octavo.check(tmp_path / "a", gpu="H100", recipe=Recipe(samples=2, seq_len=32, gpu="H100"))
    assert result["starts"] and result["provenance"] and result["speed"] == "faster"
    assert made(sparse, tmp_path / "b", gpu="H100", static=True)[0] == "fp8"


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ("H100", ("fp8-block", "fp8", True)),
        ("A100", ("w8a8", "compressed-tensors", False)),
        pytest.param("910B", ("w8a8", "ascend", False), marks=pytest.mark.full),
        pytest.param("cpu", ("w8a8", "compressed-tensors", False), marks=pytest.mark.full),
    ],
)
def test_a_source_in_blocks_stays_where_it_runs_well(in_blocks, out, gpu, expected):
    assert made(in_blocks, out, gpu=gpu) == expected


@pytest.mark.full
def test_int8_stays_until_blackwell(quantized, tmp_path):
    assert made(quantized(), tmp_path / "a", gpu="H100") == ("w8a8", "compressed-tensors", True)
    assert made(quantized(), tmp_path / "b", gpu="B200") == ("fp8", "compressed-tensors", False)


@pytest.mark.full
def test_static_experts_keep_their_one_scale(sparse, tmp_path, out):
    assert made(foreign.modelopt(sparse, tmp_path / "modelopt")[0], out, gpu="H100") == ("fp8", "fp8", True)
    assert octavo.check(out, gpu="H100")["starts"]


@pytest.mark.parametrize("tied", [pytest.param(False, marks=pytest.mark.full), True])
def test_quantized_tables(tmp_path, out, tied):
    source = tiny.save(tmp_path / "source", tie_word_embeddings=tied, vocab_size=320)
    made(source, out, gpu="A100", include=TABLES)
    assert octavo.check(out, gpu="A100")["starts"]
    assert "quantized-embeddings" in ids(octavo.check(out, gpu="A100", vllm="0.22.1"))
    real = sum(value.nbytes for value in tiny.tensors(out).values())
    bare = configs.save(tmp_path / "bare", tiny.config(out), tiny.config(out)["quantization_config"])
    assert octavo.plan(bare, "A100")["weights_bytes"] == pytest.approx(real, rel=0.04)


def test_tables_that_the_engine_cannot_load_are_refused(source, out):
    with pytest.raises(octavo.OctavoError, match="only in float"):
        made(source, out, gpu="A100", scheme="w8a16", format="torchao", include=TABLES)
    (source / "model.safetensors").unlink()
    with pytest.raises(octavo.OctavoError, match=r"0\.20\.0 or later, or quantize without --include head"):
        made(source, out, gpu="A100", vllm="0.19.1", include="head")
