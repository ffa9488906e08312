"""The main job, on real weights from the Hub."""

import json
import shutil

import pytest
import tiny
import torch
from transformers import AutoTokenizer

import octavo
from octavo.data import tokens


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    out = tmp_path_factory.mktemp("smollm") / "out"
    return out, octavo.quantize(tiny.SMOLLM, out)


def test_it_is_small_and_close_to_the_original(smollm):
    _, record = smollm
    assert record["weights_bytes"] < 164e6
    # Without smoothing, KL is about 0.03.
    assert 0 < record["verification"]["kl"] < 0.015
    assert record["verification"]["top1"] > 0.92
    assert len(record["source"]["revision"]) == 40
    assert 7500 < record["calibration"][0]["tokens"] < 8500


@pytest.mark.full
def test_transformers_measures_the_same_divergence(smollm):
    out, record = smollm
    samples = [torch.tensor([ids]) for ids in tokens.scoring(AutoTokenizer.from_pretrained(out), 512).tokens]
    models = tiny.pretrained(tiny.SMOLLM), tiny.pretrained(out)
    total = sum(ids.numel() * tiny.kl(*(tiny.logits(model, ids) for model in models)) for ids in samples)
    assert record["verification"]["kl"] == pytest.approx(total / sum(ids.numel() for ids in samples), rel=0.15)


def test_it_answers(smollm, cli):
    result = cli("run", smollm[0], "What is the capital of France?", "--max-tokens", 12, "--json")
    assert "Paris" in json.loads(result.stdout)["text"]


@pytest.mark.full
@pytest.mark.parametrize(("scheme", "most"), [("w8a8", 0.04), ("w8a16", 0.02), ("fp8", 0.08)])
def test_the_granite_mixture_of_experts(cli, out, scheme, most):
    """The limits guard against regressions. docs/benchmarks.md says why this model's verification is so high."""
    record = octavo.quantize(tiny.GRANITE_MOE, out, octavo.Recipe(scheme=scheme))
    result = cli("run", out, "What is the capital of France?", "--max-tokens", 16, "--json")
    shutil.rmtree(out)
    assert 0 < record["verification"]["kl"] < most
    assert "Paris" in json.loads(result.stdout)["text"]
