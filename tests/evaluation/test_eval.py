"""`octavo eval` on text: its figures against a direct computation on whole models, and what it refuses."""

import json
import math
import shutil
from pathlib import Path

import damage
import numpy
import pytest
import tiny
import torch

import octavo
from octavo import OctavoError, Recipe, manifest
from octavo.evaluation import batching, divergence, pairing, quality

LINES = [
    f"{n} bottles stood on the wall, " + "and one fell down " * (n % 5) + f"at {n * n} o'clock." for n in range(12)
]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "lines.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in LINES))
    return tmp_path / "lines.jsonl"


@pytest.fixture
def checkpoint_copy(quantized, tmp_path):
    """Makes a copy of a shared checkpoint, because measuring writes to it."""
    return lambda *kind, name="own", **choices: shutil.copytree(quantized(*kind, **choices), tmp_path / name)


def result(*arguments, **options):
    (figures,) = octavo.evaluate(*arguments, **options)["results"]
    return figures


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5", "qwen2_moe"])
def test_the_figures_are_those_of_whole_models(original, checkpoint_copy, text, monkeypatch, family):
    monkeypatch.setattr(batching, "TOKENS", 300)
    monkeypatch.setattr(divergence, "rows_at_once", lambda model: 50)
    checkpoint = checkpoint_copy(family, scheme="w8a16")
    figures = result(checkpoint, text=text)

    samples = [torch.tensor([tiny.tokenizer().encode(line)]) for line in LINES]
    models = tiny.pretrained(original(family)), octavo.load(checkpoint)
    p, q = (torch.cat([tiny.logits(model, ids) for ids in samples]).log_softmax(1) for model in models)
    kl = (p.exp() * (p - q)).sum(1).double()
    assert figures["texts"][0]["tokens"] == len(kl)
    assert figures["kl"] == pytest.approx(float(kl.mean()), rel=0.03)
    assert figures["kl_median"] == pytest.approx(float(kl.median()), rel=0.05)
    assert figures["kl_p99"] == pytest.approx(numpy.quantile(kl, 0.99, method="inverted_cdf"), rel=0.1)
    assert figures["kl_max"] == pytest.approx(float(kl.max()), rel=0.1)
    assert figures["top1"] == pytest.approx(float((p.argmax(1) == q.argmax(1)).double().mean()), abs=0.01)
    for key, model in zip(("base_perplexity", "perplexity"), models, strict=True):
        losses = [(ids.numel() - 1) * model(input_ids=ids, labels=ids).loss.item() for ids in samples]
        assert figures[key] == pytest.approx(math.exp(sum(losses) / (len(kl) - len(samples))), rel=1e-3)

    sums = numpy.array([[part.sum(), len(part)] for part in kl.split([ids.numel() for ids in samples])])
    drawn = sums[numpy.random.default_rng(0).integers(len(sums), size=(4000, len(sums)))].sum(1)
    assert figures["kl_error"] == pytest.approx((drawn[:, 0] / drawn[:, 1]).std(), rel=0.25)


@pytest.mark.usefixtures("in_tmp_path")
def test_several_checkpoints_share_one_pass_of_the_original(checkpoint_copy, text, monkeypatch, cli):
    folders = checkpoint_copy(name="a", smooth=False), checkpoint_copy(name="b", scheme="w8a16")
    alone = [result(folder, text=text)["kl"] for folder in folders]
    walked, real = [], quality.Walker.features
    monkeypatch.setattr(quality.Walker, "features", lambda self, *rest: walked.append(self) or real(self, *rest))
    printed = json.loads(cli("eval", *folders, "--text", text, "--json").stdout)
    assert [entry["kl"] for entry in printed["results"]] == alone and alone[0] > alone[1] > 0
    assert len(walked) == 4  # The original also runs once in bfloat16.


@pytest.mark.parametrize("choices", [{}, {"rotate": "r1r2"}, {"scheme": "fp8"}], ids=str)
@pytest.mark.parametrize("layer", ["self_attn.q_proj", "mlp.down_proj"])
def test_the_layer_error_points_at_the_damaged_layer(original, quantized, text, out, choices, layer):
    intact = result(damage.copy(quantized("qwen2", **choices), out), original("qwen2"), text=text)["blocks"]
    assert all(0 < error < 0.12 for block in intact for error in (block["error"], *block["layers"].values()))
    assert [len(block["layers"]) for block in intact] == [7] * 3

    tiny.edit_tensors(out, lambda tensors: tensors[f"model.layers.1.{layer}.weight_scale"][::2].mul_(3))
    blocks = result(out, original("qwen2"), text=text)["blocks"]
    assert (blocks[0], blocks[2]) == (intact[0], intact[2]) and blocks[1]["error"] > 2 * intact[1]["error"]
    assert max(blocks[1]["layers"], key=blocks[1]["layers"].get) == layer


def test_overlap_with_the_calibration_data(cli, original, text, tmp_path, out):
    octavo.quantize(original(), out, Recipe(calib=str(text)), verify=False)
    (tmp_path / "part.txt").write_text(f"A new start. {LINES[4]}")
    (tmp_path / "other.txt").write_text("Nothing of this kind was seen while the model was being calibrated, at all.")
    for name, overlaps in (text.name, True), ("part.txt", True), ("other.txt", False):
        ran = cli("eval", out, "--text", tmp_path / name, "--json")
        assert json.loads(ran.stdout)["results"][0]["overlap"] == overlaps == ("overlaps" in ran.stderr)
    assert (out / "README.md").read_text().count("overlaps the calibration data") == 2


@pytest.mark.usefixtures("in_tmp_path")
def test_a_broken_checkpoint_does_not_cost_the_others_their_figures(cli, checkpoint_copy, quantized, original, out):
    intact = checkpoint_copy()
    tiny.edit_tensors(damage.copy(quantized(), out), lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    ran = cli("eval", intact, out, "--samples", 2)
    assert ran.exit_code == 1 and "out: Its output, or the original's, is not finite" in ran.stdout
    assert "KL divergence, mean" in ran.stdout and "KL divergence, mean" in (intact / "README.md").read_text()


def test_the_original_must_be_the_right_one(checkpoint_copy, quantized, original, source, tmp_path, out):
    with pytest.raises(OctavoError, match="Add --base"):
        octavo.evaluate(damage.copy(quantized(), tmp_path / "foreign"))
    with pytest.raises(OctavoError, match="was not made from"):
        octavo.evaluate(quantized(), original("qwen3"))
    with pytest.raises(OctavoError, match="cannot be its own base"):
        octavo.evaluate(quantized(), quantized())
    with pytest.raises(OctavoError, match="different originals"):
        octavo.evaluate([quantized(), quantized("qwen2")])
    octavo.quantize(source, out, Recipe(scheme="w8a16"), verify=False)
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(OctavoError, match="which is not here"):
        octavo.evaluate(out)
    assert result(out, moved, samples=2)["kl"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--samples", 0], "--samples"),
        (["--seq-len", 1], "--seq-len"),
        (["--limit", 5], "--limit is for"),
        (["--text", "absent.txt"], "no file 'absent.txt'"),
        (["--tasks", " , "], "--tasks is empty"),
        (["--retrieval", "absent"], "no folder 'absent'"),
        (["--report", ""], "--report is empty"),
    ],
)
def test_bad_flags(cli, quantized, flags, message):
    ran = cli("eval", quantized(), *flags)
    assert ran.exit_code == 2 and message in ran.stderr


def test_mobilints_float_model_is_scored_but_not_timed(original, out):
    record = octavo.quantize(original(), out, octavo.Recipe(format="mobilint", samples=4))
    assert octavo.evaluate(out)["results"][0]["kl"] == pytest.approx(record["verification"]["kl"], rel=0.3)
    assert "KL divergence, mean" in (out / "README.md").read_text()
    with pytest.raises(octavo.OctavoError, match="Mobilint's tools"):
        octavo.bench(out)


def test_an_original_on_the_hub_is_remembered_from_a_measurement():
    record = manifest.read(Path(__file__).parents[1] / "released/format-1/converted").model_copy(
        update={"recipe": None}
    )
    assert pairing._original_named_in(record) is None
    record.measurements.quality[0].base = f"owner/name@{'a' * 40}"
    assert pairing._original_named_in(record) == ("owner/name", "a" * 40)
