"""Models whose blocks take or pass on more than hidden states."""

import pytest
import tiny
import torch
from interruption import fail_on_save
from transformers.modeling_outputs import BaseModelOutputWithPast
from walking import SAMPLES, opened

import octavo
from octavo import Recipe
from octavo.data.tokens import Samples
from octavo.models import structure
from octavo.models.calls import hidden_states
from octavo.models.walker import load_block
from octavo.pipeline.replayed_samples import ReplayFeed


# Gemma 4 has per-layer embeddings and shared keys, GLM-5 reuses an earlier block's choice of tokens, and BLOOM's blocks
# return tuples.
@pytest.mark.parametrize("room", [0, 1 << 30])
@pytest.mark.parametrize("model_type", ["gemma4_text", "glm_moe_dsa", "bloom"])
def test_every_block_sees_what_it_sees_in_transformers(original, tmp_path, model_type, room):
    model, reference, expected = opened(original(model_type)), tiny.pretrained(original(model_type)), []
    for name in model.blocks:
        reference.get_submodule(name).register_forward_hook(lambda *call: expected.append(hidden_states(call[2])))
    tiny.logits(reference, torch.tensor(SAMPLES[1:2]))

    feed = ReplayFeed(model, Samples(SAMPLES, []), room, tmp_path / "stack")
    samples = feed.start(0, lambda index: tmp_path / str(index))
    for name, output in zip(model.blocks, expected, strict=True):
        samples.run(load_block(model, samples.index), name)
        call, actual = samples.input_and_output(samples.lengths.index(len(SAMPLES[1])))
        torch.testing.assert_close(actual, output, atol=2e-5, rtol=1e-4)
        assert torch.equal(hidden_states(call(load_block(model, samples.index))), actual)
        samples = samples.next(tmp_path / f"after {name}")
    assert (tmp_path / "stack").exists() == (room == 0)


@pytest.mark.parametrize(
    "choices",
    [{"method": "gptq", "static": True}, {"method": "autoround", "steps": 4}, {"max_kl": 3e-6}, {"dry_run": True}],
    ids=str,
)
def test_every_method_needs_no_family(original, out, choices):
    recipe = Recipe(samples=2, **{key: value for key, value in choices.items() if key != "dry_run"})
    record = octavo.quantize(original("bloom"), out, recipe, verify=False, dry_run="dry_run" in choices)
    assert record["recipe"]["smooth"] and record["recipe"]["method"] == recipe.method
    assert not recipe.max_kl or 0 < record["budget"]["kl_after"] < record["budget"]["kl_before"]


def test_a_block_that_reads_shared_keys_gets_their_scales(original, out):
    octavo.quantize(original("gemma4_text"), out, Recipe(samples=2, scheme="fp8", kv_cache="fp8"), verify=False)
    for name in "k_scale", "v_scale":
        scales = [float(tiny.tensors(out)[f"model.layers.{index}.self_attn.{name}"]) for index in range(4)]
        assert scales[2:] == scales[:2] and scales[0] != scales[1]


def test_latent_attention_gets_one_scale_for_its_whole_cache(original, out):
    octavo.quantize(original("deepseek_v3"), out, Recipe(samples=2, scheme="fp8", kv_cache="fp8"), verify=False)
    assert torch.equal(*(tiny.tensors(out)[f"model.layers.1.self_attn.{name}_scale"] for name in "kv"))


def test_an_interrupted_run_ends_as_an_unbroken_one(original, tmp_path, out):
    source, recipe = original("gemma4_text"), Recipe(samples=2, method="gptq")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_on_save(patch, 3, KeyboardInterrupt)
        octavo.quantize(source, out, recipe, verify=False)
    for folder in out, tmp_path / "unbroken":
        octavo.quantize(source, folder, recipe, verify=False)
    assert tiny.weights(out) == tiny.weights(tmp_path / "unbroken")


def test_a_skip_connection_between_blocks_is_not_guessed_at(original, monkeypatch):
    model = opened(original())

    def with_a_skip(self, input_ids, **_):
        hidden, outputs = self.embed_tokens(input_ids), []
        for block in self.layers:
            rotary = self.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
            outputs.append(block(hidden + sum(outputs[:-1]), position_embeddings=rotary))
            hidden = outputs[-1]
        return BaseModelOutputWithPast(hidden)

    monkeypatch.setattr(type(model.skeleton.model), "forward", with_a_skip)
    assert structure.discover(model).obstacle == structure.NOT_REPLAYED
