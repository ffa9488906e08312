import judges
import pytest
import tiny
import torch

import octavo
from octavo import Recipe
from octavo.methods import autoround

CASES = [(model_type, {"scheme": "w8a16"}) for model_type in tiny.FAMILIES]
CASES += [("llama", {}), ("llama", {"scheme": "fp8"}), ("llama", {"scheme": "w8a16", "group_size": 32})]


@pytest.mark.parametrize(("model_type", "choices"), CASES, ids=str)
def test_tuning_lowers_the_loss(original, tmp_path, out, model_type, choices):
    recipe = Recipe(method="autoround", steps=25, samples=3, **choices)
    # One token that changes its experts outweighs all that tuning gains here, so each token goes to all of them.
    config = tiny.config_of(model_type).get_text_config()
    experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None)
    source = tiny.save(tmp_path / "moe", model_type, num_experts_per_tok=experts) if experts else original(model_type)
    losses = octavo.quantize(source, out, recipe, verify=False)["rounding"]["losses"].values()
    assert len(losses) == 3 and all(0 < after <= before for before, after in losses)
    assert sum(after for _, after in losses) < 0.99 * sum(before for before, _ in losses)
    judges.assert_agrees_with_the_library(out, source)


def test_the_reported_loss_is_that_of_the_checkpoint(original, tmp_path, out):
    text = "One sample, so that the loss can be worked out again from the files."
    (tmp_path / "text.txt").write_text(text)
    recipe = Recipe(scheme="w8a16", method="autoround", steps=25, calib=tmp_path / "text.txt")
    _, after = octavo.quantize(original(), out, recipe, verify=False)["rounding"]["losses"]["model.layers.0"]
    ids = torch.tensor([tiny.tokenizer().encode(text)])
    expected, actual = (
        tiny.pretrained(f)(ids, output_hidden_states=True).hidden_states[1][0] for f in (original(), out)
    )
    shares = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).square().detach()
    assert after == pytest.approx(float(shares.sum() + 15 * shares[0]) / len(shares), rel=0.02)


def test_tuning_that_does_harm_is_dropped(original, tmp_path, monkeypatch):
    monkeypatch.setattr(autoround, "ROUNDING_REACH", -5)
    monkeypatch.setenv("OCTAVO_KERNEL", "portable")  # with which GPTQ's forward pass is in float, as AutoRound's is
    records = {
        method: octavo.quantize(original(), tmp_path / method, Recipe(method=method, steps=5, samples=3), verify=False)
        for method in ("gptq", "autoround")
    }
    assert all(before == after for before, after in records["autoround"]["rounding"]["losses"].values())
    torch.testing.assert_close(*(tiny.tensors(tmp_path / method) for method in records), atol=0, rtol=0)
