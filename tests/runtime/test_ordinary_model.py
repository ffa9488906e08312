"""`octavo.load` gives a model that does what any transformers model does, or says why it cannot."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers

import octavo
from octavo import OctavoError, Recipe

IDS = tiny.token_ids(12)
GREEDY = {"max_new_tokens": 8, "do_sample": False}


@pytest.fixture(params=["llama", "granitemoe", "gpt2"])
def folder(request, quantized):
    return quantized(request.param, scheme="w8a16")


@pytest.fixture
def model(folder):
    return octavo.load(folder)


@pytest.fixture
def pair(quantized):
    """Ours, and transformers' own load of the same files."""
    return octavo.load(quantized(scheme="w8a16")), tiny.pretrained(quantized(scheme="w8a16"))


def test_beams_on_a_padded_batch(pair):
    batch = tiny.tokenizer()(["Hi", "A longer prompt"], padding=True, padding_side="left", return_tensors="pt")
    ours, theirs = (one.generate(**batch, num_beams=3, num_return_sequences=2, **GREEDY) for one in pair)
    assert torch.equal(ours, theirs)


def test_a_cache_can_be_copied_and_reused(model):
    cache = model(IDS[:, :6], use_cache=True).past_key_values
    for _ in range(2):
        assert torch.equal(
            model.generate(IDS, past_key_values=copy.deepcopy(cache), **GREEDY), model.generate(IDS, **GREEDY)
        )


def test_streaming_from_another_thread_and_several_at_once(model):
    tokenizer, prompts = tiny.tokenizer(), [tiny.token_ids(9, seed) for seed in range(3)]
    streamers = [transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60) for _ in prompts]
    with ThreadPoolExecutor(3) as pool:
        for ids, streamer in zip(prompts, streamers, strict=True):
            pool.submit(model.generate, ids, streamer=streamer, **GREEDY)
        texts = ["".join(streamer) for streamer in streamers]
    assert texts == [tokenizer.decode(model.generate(ids, **GREEDY)[0, 9:]) for ids in prompts]


def test_assisted_generation_changes_no_token(model, original, quantized):
    expected, float_model = model.generate(IDS, **GREEDY), tiny.pretrained(original())
    for help in (
        {"assistant_model": octavo.load(quantized())},
        {"assistant_model": float_model},
        {"prompt_lookup_num_tokens": 3},
    ):
        assert torch.equal(model.generate(IDS, **help, **GREEDY), expected)
    assert torch.equal(float_model.generate(IDS, assistant_model=model, **GREEDY), float_model.generate(IDS, **GREEDY))


def test_a_pipeline(pair):
    ours, theirs = (
        transformers.pipeline("text-generation", one, tokenizer=tiny.tokenizer())("Hi", **GREEDY) for one in pair
    )
    assert ours == theirs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_casts_and_inputs_embeds_in_the_models_dtype(model, dtype):
    expected = tiny.logits(model, IDS)
    for _ in "as loaded", "after the cast":
        embeds = model.get_input_embeddings()(IDS).to(model.dtype)
        assert tiny.error(model(inputs_embeds=embeds).logits[0].float(), expected) < 0.1
        assert model.generate(inputs_embeds=embeds, min_new_tokens=8, **GREEDY).shape == (1, 8)
        assert tiny.error(tiny.logits(model, IDS).float(), expected) < 0.1
        model.to(dtype)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("include", [(), ("head", "embeddings")])
def test_counting_and_resizing(tmp_path, out, tied, include):
    original = tiny.pretrained(tiny.save(tmp_path / "source", tie_word_embeddings=tied and not include))
    octavo.quantize(tmp_path / "source", out, Recipe(scheme="w8a16", include=include), verify=False)
    model, size = octavo.load(out), original.config.vocab_size
    for options in {}, {"exclude_embeddings": True}:
        assert model.num_parameters(**options) == original.num_parameters(**options)
    assert model.num_parameters(only_trainable=True) == 0
    assert model.resize_token_embeddings(size) is model.get_input_embeddings()
    if include:
        with pytest.raises(OctavoError, match="Add the tokens to the original"):
            model.resize_token_embeddings(size + 3)
        return
    expected = tiny.logits(model, IDS)
    for one in model, original:
        one.resize_token_embeddings(size + 3)
    torch.testing.assert_close(tiny.logits(model, IDS)[:, :size], expected)
    assert model.num_parameters() == original.num_parameters()
    assert model.generate(torch.tensor([[size + 2]]), min_new_tokens=8, **GREEDY).shape == (1, 9)


def test_a_model_that_nothing_keeps_can_be_counted(folder, model):
    count = octavo.load(folder).num_parameters()
    assert count == model.num_parameters()


def test_no_gradient_is_silently_wrong(model, tmp_path):
    embeds = model.get_input_embeddings()(IDS).requires_grad_()
    losses = [model(IDS, labels=IDS).loss, model(inputs_embeds=embeds).logits.sum()]
    next(value for value in model.parameters() if value.ndim == 1).requires_grad_()
    losses.append(model(IDS).logits.sum())
    losses.append(model.requires_grad_().train()(IDS, labels=IDS).loss)
    for loss in losses:
        with pytest.raises(OctavoError, match="cannot be trained"):
            loss.backward()
    for save in model.save_pretrained, model.push_to_hub:
        with pytest.raises(OctavoError, match="Copy the checkpoint's folder"):
            save(tmp_path)


def test_a_trainer_evaluates_but_does_not_train(quantized, tmp_path):
    records = [dict.fromkeys(("input_ids", "labels"), IDS[0])] * 2
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(model := octavo.load(quantized()), arguments, None, records, records)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(model(IDS, labels=IDS).loss.item(), rel=1e-4)
    with pytest.raises(OctavoError, match="cannot be trained"):
        trainer.train()
