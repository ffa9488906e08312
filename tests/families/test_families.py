"""Every family in `tiny.FAMILIES`, and some strangers, through the same checks."""

import json

import judges
import pytest
import tiny
import torch
from walking import opened

from octavo.families.known import FAMILIES
from octavo.methods import observers, smoothquant
from octavo.methods.scale_fit import Noise
from octavo.models.materialize import materialize
from octavo.models.structure import discover

RECIPES = {
    "w8a8": {},
    "w8a16": {"scheme": "w8a16"},
    "w8a16-g32": {"scheme": "w8a16", "group_size": 32},
    "fp8": {"scheme": "fp8"},
}


def test_the_table_has_every_family():
    assert set(FAMILIES) == {*tiny.DECODERS, *tiny.ENCODERS}


@pytest.mark.parametrize("model_type", tiny.FAMILIES)
def test_smoothing_reaches_every_layer_and_keeps_the_float_output(original, model_type):
    model = opened(original(model_type))
    whole, ids = materialize(model, ""), tiny.token_ids(120).repeat(3, 1) + torch.arange(3)[:, None]
    for name, sites in zip(model.blocks, discover(model).sites.values(), strict=True):
        block = whole.get_submodule(name)
        before = {key: value.clone() for key, value in block.named_parameters()}
        with observers.observe(block, sites) as seen:
            tiny.logits(whole, ids)
        stats = observers.BlockStats(seen)
        scales = smoothquant.choose_scales(block, stats, Noise(1, 1))
        smoothquant.fold(block, sites, stats, scales, dict.fromkeys(before, torch.bfloat16))

        changed = {key for key, value in block.named_parameters() if not torch.equal(value, before[key])}
        matrices = {key for key, value in before.items() if value.ndim == 2}
        matrices -= {f"{site.readers[0]}.weight" for site, total in seen.items() if total.tokens < observers.MIN_TOKENS}
        if model_type in tiny.ENCODERS:
            matrices = {"attention.self.value.weight", "attention.output.dense.weight"}
        assert matrices <= changed
        # Gains are stored as they were proved.
        for gain in (block.get_parameter(key) for key in changed - matrices if key.endswith("weight")):
            assert torch.equal(gain, gain.bfloat16().float())
    assert tiny.error(tiny.logits(whole), tiny.logits(tiny.pretrained(original(model_type)))) < 2e-5


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model_type", tiny.ARCHITECTURES)
def test_nothing_is_lost_and_other_readers_agree(original, quantized, model_type, recipe):
    source, checkpoint = original(model_type), quantized(model_type, **RECIPES[recipe])
    record = json.loads((checkpoint / "octavo.json").read_text())
    before, after = tiny.tensors(source), tiny.tensors(checkpoint)
    assert sorted(name for names in record["tensors"].values() for name in names) == sorted(before)
    assert all(torch.equal(before[name], after[name]) for name in record["tensors"]["copied"])
    assert all(before[name].dtype == after[name].dtype for name in record["tensors"]["rescaled"])
    assert record["recipe"]["smooth"] == (recipe == "w8a8")

    judges.assert_agrees_with_the_library(checkpoint, source)
    sparse = any(".experts." in name for name in after)
    loads = not sparse or (recipe != "w8a8" and model_type != "granitemoe")
    assert ("transformers" in record["loaders"]) == loads
    assert ("Do not load this checkpoint with transformers" in (checkpoint / "README.md").read_text()) != loads
    if loads:
        judges.assert_agrees_with_transformers(checkpoint, source)
