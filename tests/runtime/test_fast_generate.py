"""`generate` with chunks, a compact cache, one native call for each step and a screened head, against it without."""

import gc
import threading
import weakref

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache, GenerationMixin

import octavo
from octavo.checkpoint.source import locate
from octavo.kernels.cpu import float_ops
from octavo.runtime import fast_generate, kv_cache
from octavo.runtime.fused.decoder_stack import DecoderStack
from octavo.runtime.load import assemble, open_checkpoint
from octavo.runtime.screening import Screen, Selection

IDS = torch.cat([tiny.token_ids(21, seed) for seed in range(3)])
STACKED = [name for name in tiny.DECODERS if not name.startswith("gemma3")]
STACKED += [name for name in tiny.WRAPPERS if name.startswith("qwen3_5")]


def tokens(model, fast=True, ids=IDS, padded=True, **options):
    mask = torch.ones_like(ids)
    mask[-1, : 5 * padded] = 0
    torch.manual_seed(0)
    generate = model.generate if fast else GenerationMixin.generate.__get__(model)
    return generate(ids, attention_mask=mask, **{"max_new_tokens": 16, "eos_token_id": None} | options)


def logits(model, fast, **options):
    """A processor of the caller's own sees every logit, so it turns screening off. It also fixes the text."""
    seen = []

    def record(ids, scores):
        seen.append(scores.clone())
        return torch.zeros_like(scores).index_fill_(1, torch.tensor(len(seen) + 9), 1)

    tokens(model, fast, logits_processor=[record], **options)
    return torch.stack(seen)


@pytest.fixture
def spy(monkeypatch):
    """Collects the results of a function's calls."""

    def watch(owner, name):
        results, function = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: results.append(function(*args)) or results[-1])
        return results

    return watch


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("model_type", [*tiny.DECODERS, *tiny.WRAPPERS])
def test_a_short_text_has_exactly_the_same_logits(quantized, spy, model_type, padded):
    model, steps = octavo.load(quantized(model_type)), spy(DecoderStack, "__call__")
    assert torch.equal(logits(model, True, padded=padded), logits(model, False, padded=padded))
    assert sum(step.shape[1] == 1 for step in steps) == (15 if model_type in STACKED else 0)


@pytest.mark.parametrize("model_type", ["llama", "granitemoe", "qwen3_5_moe_text"])
def test_each_chunk_of_a_prompt_is_one_native_call(quantized, spy, monkeypatch, model_type):
    monkeypatch.setattr(fast_generate, "CHUNK_TOKENS", 1)
    monkeypatch.setattr(fast_generate, "_MIN_CHUNK_LENGTH", 9)
    model, steps = octavo.load(quantized(model_type, scheme="w8a16")), spy(DecoderStack, "__call__")
    assert tiny.error(logits(model, True, padded=False), logits(model, False, padded=False)) < 3e-4
    assert [step.shape[1] for step in steps] == [9, 9, 3] + [1] * 15


@pytest.mark.parametrize("model_type", [*tiny.DECODERS, *tiny.WRAPPERS, *tiny.UNKNOWN])
def test_a_long_text_is_cached_in_float16(quantized, spy, monkeypatch, model_type):
    monkeypatch.setattr(fast_generate, "CHUNK_TOKENS", 1)
    monkeypatch.setattr(fast_generate, "_MIN_CHUNK_LENGTH", 8)
    monkeypatch.setattr(kv_cache, "FLOAT32_TOKENS", 3 * 25)
    model = octavo.load(quantized(model_type, scheme="w8a16"))
    expected, extended = logits(model, False), spy(kv_cache, "extend")
    assert tiny.error(logits(model, True), expected) < 2e-3
    assert extended[0][0].dtype is torch.float32 and extended[-1][0].dtype is torch.float16
    if model_type in tiny.DECODERS:
        assert extended[0][0].shape[2] == 8


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_new_tokens": 9, "eos_token_id": list(range(100, 200)), "pad_token_id": 0},
        {"repetition_penalty": 50.0},
        {"do_sample": True, "top_k": 5, "temperature": 30.0},
        {"do_sample": True, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.1},
    ],
    ids=str,
)
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_screened_head_chooses_the_same_tokens(quantized, spy, options, on_disk):
    model = assemble(open_checkpoint(locate(quantized("granite"))), tables_on_disk=on_disk)
    chosen, actual = spy(float_ops, "candidates"), tokens(model, **options)
    assert chosen and max(map(len, chosen)) < model.config.vocab_size
    assert ("weight" in vars(model.lm_head)) is False
    assert torch.equal(actual, tokens(octavo.load(quantized("granite")), False, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 0, "top_p": 0.9},
        {"do_sample": True, "typical_p": 0.5},
        {"repetition_penalty": 0.5},
        {"no_repeat_ngram_size": 1},
        {"num_beams": 2},
        {"output_scores": True, "return_dict_in_generate": True},
    ],
    ids=str,
)
def test_the_head_is_not_screened_where_other_logits_matter(quantized, spy, options):
    model, chosen = assemble(open_checkpoint(locate(quantized("llama"))), True), spy(float_ops, "candidates")
    actual, expected = tokens(model, **options), tokens(octavo.load(quantized("llama")), False, **options)
    assert not chosen and torch.equal(getattr(actual, "sequences", actual), getattr(expected, "sequences", expected))


@given(rows=st.integers(1, 3), width=st.integers(1, 200), count=st.integers(1, 1200), keep=st.integers(1, 9))
def test_screening_finds_the_top_among_tokens_that_8_bits_cannot_tell_apart(rows, width, count, keep):
    torch.manual_seed(0)
    head = torch.randn(width) + torch.randn(count, width) * torch.rand(count, 1) ** 4
    x, lowered = torch.randn(rows, 1, width) * 100, torch.rand(count) < 0.3
    screen = Screen.build(lambda start, stop: head[start:stop], count)
    exact = float_ops.linear(screen.approximate.parts[0].kernel, x, head)
    screened = screen.logits(x, Selection(None, keep, lowered), head.__getitem__)
    for penalty in 0, 1e9:
        actual, expected = ((scores - penalty * lowered).topk(min(keep, count)).values for scores in (screened, exact))
        assert torch.equal(actual, expected)


def test_a_cache_that_the_caller_sees_stays_float32(quantized, monkeypatch):
    monkeypatch.setattr(kv_cache, "FLOAT32_TOKENS", 0)
    model = octavo.load(quantized("llama"))
    tokens(model, past_key_values=(given_cache := DynamicCache(config=model.config)))
    for cache in given_cache, tokens(model, return_dict_in_generate=True).past_key_values:
        assert type(cache) is DynamicCache and cache.layers[0].keys.dtype is torch.float32


def test_a_hook_on_a_block_sees_the_whole_prompt_and_every_step(quantized, monkeypatch):
    monkeypatch.setattr(fast_generate, "CHUNK_TOKENS", 1)
    monkeypatch.setattr(fast_generate, "_MIN_CHUNK_LENGTH", 8)
    model, lengths = octavo.load(quantized("llama")), []
    model.model.layers[1].register_forward_hook(lambda module, args, output: lengths.append(output.shape[1]))
    tokens(model)
    assert lengths == [21] + [1] * 15


def test_a_head_that_was_edited_is_screened_anew(quantized):
    model = octavo.load(quantized("llama"))
    tokens(model)
    model.lm_head.weight.neg_()
    assert torch.equal(tokens(model), tokens(model, False))


def test_forward_gives_exact_logits_during_and_after_generate(quantized):
    model, results = octavo.load(quantized("llama")), []
    expected = model(IDS).logits

    class Streamer:
        def put(self, _):
            thread = threading.Thread(target=lambda: results.append(model(IDS).logits))
            thread.start()
            thread.join()

        def end(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tokens(model, streamer=Streamer(), max_new_tokens=2)
    assert all(torch.equal(actual, expected) for actual in [*results, model(IDS).logits])


def test_a_model_is_freed_without_the_garbage_collector_and_its_generate_outlives_it(quantized, spy):
    model = octavo.load(quantized("llama"))
    expected, generate = model.generate(IDS, max_new_tokens=3), model.generate
    parts, steps = (weakref.ref(model), weakref.ref(model.model.layers[0])), spy(DecoderStack, "__call__")
    gc.disable()
    try:
        del model
        assert parts[0]() is None and torch.equal(generate(IDS, max_new_tokens=3), expected) and steps
        del generate
        assert parts[1]() is None
    finally:
        gc.enable()


def test_embeddings_as_the_prompt_and_an_assistant(quantized):
    model, assistant = octavo.load(quantized("llama", scheme="w8a16")), octavo.load(quantized("llama"))
    expected = tokens(model, False, IDS[:1], False)
    assert torch.equal(tokens(model, True, IDS[:1], False, assistant_model=assistant), expected)
    embedded = model.generate(inputs_embeds=model.get_input_embeddings()(IDS[:1]), max_new_tokens=16, eos_token_id=None)
    assert torch.equal(embedded, expected[:, 21:])
