import judges
import pytest
import tiny
import torch
from interruption import fail_on_call, shards
from torch.nn.functional import normalize
from transformers import AutoModelForSequenceClassification

import octavo
from octavo import Recipe
from octavo.methods import rotation_fit
from octavo.pipeline import loop

LEARNED = {"rotate": "r1r2", "learn_rotation": True}


def squared_peak(rows):
    return float(rows.abs().amax(1).square().mean())


def test_peaks_fall_on_tokens_that_it_has_not_seen():
    generator = torch.Generator().manual_seed(0)
    shared, noise = torch.randn(192, generator=generator), torch.randn(4096, 192, generator=generator)
    seen, unseen = normalize(shared + noise / 2).chunk(2)
    assert squared_peak(rotation_fit.fit(seen, 0)(unseen)) < 0.6 * squared_peak(unseen)


@pytest.mark.parametrize(("count", "width", "size"), [(1, 64, 1), (300, 7, 1), (300, 1, 1), (300, 200, 1), (9, 64, 0)])
def test_it_is_orthogonal_whatever_the_rows(count, width, size):
    rows = size * normalize(torch.randn(count, width, generator=torch.Generator().manual_seed(0)))
    matrix = rotation_fit.fit(rows, 0, steps=30)(torch.eye(width))
    assert (matrix @ matrix.T - torch.eye(width)).abs().max() < 1e-5


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "qwen3_5"])
def test_other_readers_agree(original, quantized, model_type):
    checkpoint = quantized(model_type, **LEARNED)
    judges.assert_agrees_with_the_library(checkpoint, original(model_type))
    assert "--learn-rotation" in (checkpoint / "README.md").read_text()


def test_a_checkpoints_own_activations_have_lower_peaks(source, tmp_path):
    """Trained models have a direction that all tokens share, and random ones do not."""
    shared = torch.randn(64, generator=torch.Generator().manual_seed(0))

    def add_shared_direction(found):
        table = found["model.embed_tokens.weight"]
        table += (8 * table.std() * shared).to(table.dtype)

    tiny.edit_tensors(source, add_shared_direction)
    peaks = []
    for learn in False, True:
        octavo.quantize(
            source, tmp_path / str(learn), Recipe(samples=6, **LEARNED | {"learn_rotation": learn}), verify=False
        )
        peaks.append(squared_peak(normalize(tiny.tensors(tmp_path / str(learn))["model.embed_tokens.weight"].float())))
    assert peaks[1] < 0.7 * peaks[0]


def test_a_reranker_can_learn_one_without_smoothing(tmp_path, out):
    source = tiny.save(tmp_path / "source", "qwen3", auto=AutoModelForSequenceClassification, num_labels=1)
    record = octavo.quantize(source, out, Recipe(samples=6, **LEARNED, smooth=False))
    assert record["recipe"]["learn_rotation"] and record["verification"]["rank_agreement"] > 0.9


def test_a_resumed_run_keeps_the_rotation_of_its_earlier_blocks(original, quantized, out, monkeypatch):
    expected = shards(quantized(**LEARNED))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_on_call(patch, loop, "quantize_block", 2, KeyboardInterrupt())
        octavo.quantize(original(), out, Recipe(samples=6, **LEARNED), verify=False)
    monkeypatch.setattr(rotation_fit, "fit", None)
    octavo.quantize(original(), out, Recipe(samples=6, **LEARNED), verify=False)
    assert shards(out) == expected and not list(out.glob("rotation*"))


@pytest.mark.parametrize(
    ("model_type", "choices"), [("llama", {"rotate": "r2"}), ("llama", {"scheme": "w8a16"}), ("gemma3_text", {})]
)
def test_it_says_when_there_is_nothing_to_learn(original, out, model_type, choices):
    record = octavo.quantize(original(model_type), out, Recipe(samples=6, **LEARNED | choices), verify=False)
    assert not record["recipe"]["learn_rotation"] and "learn" not in record["seconds"]
    assert any("--learn-rotation was not used" in note for note in record["notes"])


def test_a_dry_run_estimates_it(cli, original, out):
    result = cli("quantize", original(), "-o", out, "--rotate", "r1r2", "--learn-rotation", "--samples", 4, "--dry-run")
    assert "learned rotations (R1R2)" in result.stdout and "learn " in result.stdout and not out.exists()
