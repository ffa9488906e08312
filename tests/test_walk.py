"""Verification passes both models through the walker, where a mistake would cancel out. So transformers judges it."""

import pytest
import tiny
import torch

import octavo
from octavo.measure import divergence, verify
from octavo.models import kinds, walk
from octavo.models.model import open_model
from octavo.models.source import locate
from octavo.models.store import open_store
from octavo.runtime.load import open_checkpoint
from octavo.texts.encoding import Encoded
from octavo.texts.tokens import described

SAMPLES = [tiny.token_ids(count, seed=count)[0].tolist() for count in (30, 11, 1)]


def opened(folder):
    return open_model(locate(folder), open_store(folder), kinds.detect(locate(folder)) or "generator")


def expected_logits(model):
    return torch.cat([tiny.logits(model, torch.tensor([sample])) for sample in SAMPLES])


def walked_logits(model):
    walker = walk.Walker(model)
    features = walker.features(SAMPLES, lambda index, call: call(walk.load_block(model, index)))
    return torch.cat([walker.logits(part) for part in features.split(16)]) if model.head else features


@pytest.mark.parametrize("model_type", [*tiny.ARCHITECTURES, "gpt2"])
def test_float_logits_equal_from_pretrained(original, model_type, monkeypatch):
    monkeypatch.setattr(walk, "HEAD_SLICE_ELEMENTS", 6400)
    folder = original(model_type)
    torch.testing.assert_close(
        walked_logits(opened(folder)), expected_logits(tiny.pretrained(folder)), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize("model_type", tiny.FAMILIES)
def test_calibration_sees_the_activations_of_from_pretrained(original, model_type):
    model, reference = opened(original(model_type)), tiny.pretrained(original(model_type))
    outputs = []
    reference.get_submodule(model.blocks[-1]).register_forward_hook(lambda *call: outputs.append(call[2]))
    tiny.logits(reference, torch.tensor(SAMPLES[:1]))
    hidden, calls = walk.Walker(model).calls(SAMPLES[0])
    for index, call in enumerate(calls):
        hidden = call.on(hidden)(walk.load_block(model, index))
    torch.testing.assert_close(hidden, outputs[0], atol=2e-5, rtol=0)


def test_divergence_equals_a_plain_computation(original, quantized, monkeypatch):
    monkeypatch.setattr(divergence, "LOGIT_ELEMENTS", 5000)
    checkpoint = quantized(scheme="w8a16")
    trial = verify.Trial(described(checkpoint / "config.json", [Encoded(ids) for ids in SAMPLES]))
    result = verify.verify_checkpoint(opened(original()), open_checkpoint(locate(checkpoint)), trial, lambda *_: None)
    p, q = expected_logits(tiny.pretrained(original())), expected_logits(tiny.pretrained(checkpoint))
    assert result.kl == pytest.approx(tiny.kl(p, q), rel=0.02)
    assert result.top1 == pytest.approx(float((p.argmax(1) == q.argmax(1)).float().mean()))


def test_the_walked_checkpoint_is_the_loaded_one(quantized):
    walked = walked_logits(open_checkpoint(locate(quantized())))
    assert tiny.typical_error(walked, expected_logits(octavo.load(quantized()))) < 1e-5
