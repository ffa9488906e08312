"""mlx-lm, on its CPU build, runs what Octavo writes, and Octavo reads what mlx-lm writes."""

import shlex
import shutil
import sys
from importlib import import_module

import modern
import pytest
import tiny
import torch

import octavo
from octavo import OctavoError, Recipe
from octavo.formats import mlx_models, sharding

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")
full = pytest.mark.full
mx.disable_compile()  # On a CPU it would run a C++ compiler for each function.

# mlx-lm has no sliding window for some of these, ignores YaRN's `truncate`, and gives Granite groups of 64.
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CHANGES = {
    "llama": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    "mistral": NO_WINDOW,
    "qwen2": NO_WINDOW,
    "gemma": {**tiny.GROUPED, "head_dim": 16},
    "gemma2": {"sliding_window": 128},
    "glm4": {**tiny.GROUPED, "head_dim": 16},
    "gpt_oss": {"rope_parameters": modern.YARN},
    **{name: {"intermediate_size": 128} for name in ("granite", "granitemoe")},
    "olmo3": {**tiny.GEMMA, "head_dim": 16},
    "smollm3": {**tiny.GROUPED, "no_rope_layer_interval": 2},
}
WRAPPERS = "gemma3", "gemma4", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"
MODEL_TYPES = [*(name for name in mlx_models.ARCHITECTURES if "_vl_" not in name), *WRAPPERS]


def every(quick):
    return [pytest.param(name, marks=[] if name in quick else [full]) for name in MODEL_TYPES]


def saved(tmp_path, model_type="llama", dtype=torch.bfloat16, **changes):
    # mlx-lm adds one to Qwen3.5's norms in their own dtype, which would round them.
    dtype = torch.float32 if model_type.startswith("qwen3_5") else dtype
    return tiny.save(tmp_path / "source", model_type, dtype, **CHANGES.get(model_type, {}) | changes)


def tolerance(model_type):
    """The two libraries' DeltaNets have different epsilons, and Gemma 4's unscaled attention magnifies rounding."""
    return 1e-3 if model_type.startswith(("qwen3_5", "qwen3_next", "gemma4")) else 2e-4


def their_logits(folder, ids=None):
    model, _ = mlx_lm.load(folder)
    model.set_dtype(mx.float32)
    ids = tiny.token_ids(24) if ids is None else ids
    return torch.tensor(model(mx.array(ids.tolist()))[0].tolist())


def disagreement(folder, ours=None):
    return tiny.typical_error(their_logits(folder), tiny.logits(octavo.load(ours or folder), tiny.token_ids(24)))


def their_conversion(source, out, **options):
    """mlx-lm reads neither the config nor all the experts that transformers 5 saves, so it starts from its own."""
    ours, floats = out.with_name("ours"), out.with_name("floats")
    octavo.quantize(source, ours, Recipe(format="mlx"), verify=False)
    mlx_lm.convert(str(ours), str(floats), dequantize=True)
    mlx_lm.convert(str(floats), str(out), quantize=True, **{"q_bits": 8, "q_group_size": 32} | options)
    return out


@pytest.mark.parametrize("model_type", every({"llama", "qwen3_5_moe"}))
def test_mlx_lm_computes_what_octavo_does(tmp_path, out, monkeypatch, model_type):
    monkeypatch.setattr(sharding, "SHARD_BYTES", 30_000)
    source = saved(tmp_path, model_type)
    octavo.quantize(source, out, Recipe(format="mlx"), verify=False)
    assert disagreement(out) < tolerance(model_type)
    expected = tiny.logits(tiny.pretrained(source), tiny.token_ids(24))
    assert 1e-4 < tiny.typical_error(their_logits(out), expected) < 0.2
    first, *_ = mlx_lm.stream_generate(*mlx_lm.load(out), tiny.token_ids(24)[0].tolist(), max_tokens=2)
    assert first.token in their_logits(out)[-1].topk(3).indices
    assert octavo.check(out)["ok"]


@full
@pytest.mark.parametrize("model_type", [name for name in MODEL_TYPES if name not in (*WRAPPERS, "nemotron_h")])
def test_the_other_kind_of_head_loads_or_is_refused(tmp_path, out, model_type):
    tied = not tiny.config_of(model_type).tie_word_embeddings
    source = saved(tmp_path, model_type, tie_word_embeddings=tied)
    if mlx_models.ARCHITECTURES[model_type].tied is None:
        octavo.quantize(source, out, Recipe(format="mlx"), verify=False)
        assert disagreement(out) < tolerance(model_type)
    else:
        with pytest.raises(OctavoError, match="ties the head"):
            octavo.quantize(source, out, Recipe(format="mlx"))


@pytest.mark.parametrize("model_type", every({"mixtral"}))
def test_octavo_computes_what_mlx_lm_does_with_its_own_checkpoint(tmp_path, out, model_type):
    source = saved(tmp_path, model_type)
    their_conversion(source, out)
    assert disagreement(out) < tolerance(model_type)
    assert octavo.check(out)["ok"]
    assert octavo.evaluate(out, base=source, samples=1)["ok"]


@pytest.mark.parametrize(
    "choices",
    [
        {"method": "gptq", "rotate": "r1r2", "dtype": "float16"},
        pytest.param({"method": "autoround", "steps": 3, "group_size": 32}, marks=full),
        pytest.param({"max_kl": 2e-5, "scales": "mse"}, marks=full),
        pytest.param({"ignore": ["lm_head", "q_proj"], "smooth": True}, marks=full),
    ],
    ids=str,
)
def test_every_method_is_verified_and_loads(original, out, choices):
    record = octavo.quantize(original(), out, Recipe(format="mlx", samples=3, **choices))
    assert record["verification"]["kl"] < 1e-3 and disagreement(out) < 1e-4


def test_each_width_gets_a_group_that_divides_it_or_stays_float(original, tmp_path, out):
    layers = octavo.quantize(original(), out, Recipe(format="mlx"), verify=False)["layers"]
    assert [layers[name] for name in ("lm_head", "model.layers.0.mlp.down_proj")] == ["w8a16-g64", "w8a16-g32"]
    odd, out = saved(tmp_path, intermediate_size=40), tmp_path / "odd"
    record = octavo.quantize(odd, out, Recipe(format="mlx"), verify=False)
    assert record["layers"]["model.layers.0.mlp.down_proj"] == "float" and "do not divide" in record["notes"][0]
    assert disagreement(out) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "choices"),
    [
        ("llama", {"format": "gguf"}),
        *(
            pytest.param(name, {"scheme": "w8a16"}, marks=full)
            for name in ("llama", "granitemoe", "gemma3", "qwen3_5_moe", "qwen3_next", "lfm2_moe", "deepseek_v3")
        ),
    ],
    ids=str,
)
def test_convert_keeps_the_codes_both_ways(tmp_path, out, model_type, choices):
    first, back = tmp_path / "first", tmp_path / "back"
    record = octavo.quantize(saved(tmp_path, model_type, torch.float32), first, Recipe(**choices), verify=False)
    there, again = octavo.convert(first, out, "mlx")["conversion"], octavo.convert(out, back, record["format"])
    assert there["codes"] and there["scales_rounded"] == again["conversion"]["scales_rounded"] == 0
    assert max(disagreement(out, first), disagreement(out, back)) < tolerance(model_type)


def test_mlx_lms_own_biases_fit_no_other_format(original, tmp_path, out):
    theirs = their_conversion(original(), tmp_path / "theirs")
    with pytest.raises(OctavoError, match=r"w8a16-g32-asymmetric-affine\. Use --format mlx"):
        octavo.convert(theirs, out, "compressed-tensors")
    octavo.convert(theirs, out, "mlx")
    before, after = tiny.tensors(theirs), tiny.tensors(out)
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    record = octavo.quantize(theirs, tmp_path / "again", Recipe(scheme="w8a16", group_size=32))
    assert not record["kept_codes"] and record["verification"]["kl"] < 1e-3


def test_mxfp8_is_read_as_weights_alone_and_is_not_written(original, tmp_path, out):
    assert disagreement(their_conversion(original(), out, q_mode="mxfp8")) < 1e-4
    with pytest.raises(OctavoError, match="no layout for mxfp8"):
        octavo.quantize(original(), tmp_path / "other", Recipe(format="mlx", scheme="mxfp8"))


def test_four_bits_are_only_sized(original, out):
    their_conversion(original(), out, q_bits=4)
    planned, stored = octavo.plan(out, "L4"), sum(value.nbytes for value in tiny.tensors(out).values())
    assert (planned["scheme"], planned["weights_bytes"]) == ("4-bit", stored)
    for call in octavo.load, octavo.check:
        with pytest.raises(OctavoError, match="4-bit, and Octavo takes only 8-bit"):
            call(out)


LAYER = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("name", "change"),
    [("biases", None), ("weight", None), ("scales", lambda value: value[:-1]), ("biases", lambda value: value + 1)],
)
def test_an_inconsistent_tensor_is_named(quantized, out, name, change):
    def damage(tensors):
        value = tensors.pop(f"{LAYER}.{name}")
        tensors.update({f"{LAYER}.{name}": change(value)} if change else {})

    tiny.edit_tensors(shutil.copytree(quantized(format="mlx"), out), damage)
    with pytest.raises(OctavoError, match=f"{LAYER}.{name}"):
        octavo.load(out)


@pytest.mark.parametrize(("model_type", "saying"), [("bloom", "not bloom"), ("gemma2", "--rotate r2 keeps the tie")])
def test_what_mlx_lm_would_not_load_is_refused(tmp_path, out, model_type, saying):
    with pytest.raises(OctavoError, match=saying):
        octavo.quantize(saved(tmp_path, model_type, tie_word_embeddings=False), out, Recipe(format="mlx"))


@full
def test_smollm_answers_with_the_cards_command(out, monkeypatch, capsys):
    octavo.quantize(tiny.SMOLLM, out, Recipe(format="mlx"), verify=False)
    assert disagreement(out) < 1e-3
    command = shlex.split((out / "README.md").read_text().split("| mlx-lm | `")[1].split("`")[0])
    filled = [{"DIR": str(out), "Hello": "What is the capital of France?"}.get(word, word) for word in command]
    monkeypatch.setattr(sys, "argv", [*filled, "--max-tokens", "9"])
    import_module(command[0]).main()
    assert "Paris" in capsys.readouterr().out
    shutil.rmtree(out)
