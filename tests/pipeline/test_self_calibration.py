"""`--calib self`: what the model writes, and how that text fits into a run."""

import json
import random
import re
import statistics
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import modern
import multimodal
import pytest
import ranks
import retrievers
import tiny
import torch
from interruption import fail_on_call, shards
from transformers import AutoTokenizer
from walking import opened

import octavo
from octavo import OctavoError, Recipe
from octavo.data import documents, sources
from octavo.data.encoding import Encoder
from octavo.data.prompting import Prompter
from octavo.evaluation import scoring
from octavo.models import architecture
from octavo.pipeline import estimate, loop, sampling, self_calibration
from octavo.pipeline.calibration import SampleFeed

SHORT = {"calib": "self:4", "seq_len": 48}


def prompter_for(model, length=128, seed=0):
    return Prompter(scoring.encoder(model, architecture.tokenizer(model.source), length), seed)


def written(model, prompter, count):
    with torch.no_grad():
        return sampling.Sampler(model, prompter).write(range(count), lambda *_: None)


@pytest.mark.parametrize(
    "model_type",
    ["llama", "granitemoe", "qwen3_5", "gpt2"]
    + [pytest.param(name, marks=pytest.mark.full) for name in (*tiny.DECODERS, *tiny.UNKNOWN, *modern.DECODERS)],
)
def test_the_text_is_what_transformers_would_write(original, model_type, monkeypatch):
    monkeypatch.setattr(sampling, "MIN_P", 1.0)  # This is greedy decoding.
    model = opened(original(model_type))
    prompter = prompter_for(model, 48)
    samples, ranks_of_chosen = written(model, prompter, 6), []
    logits = tiny.pretrained(original(model_type))(torch.tensor(samples)).logits[..., :259]
    for number, sample in enumerate(samples):
        prompt = prompter.start(number)[0]
        assert len(sample) == 48 and sample[: len(prompt)] == prompt
        steps = zip(logits[number, len(prompt) - 1 :], sample[len(prompt) :][:8], strict=False)
        before_eos = takewhile(lambda step: step[0].argmax() != 2, steps)
        ranks_of_chosen += [int((row > row[token]).sum()) for row, token in before_eos]
    # Rounding the weights swaps near ties. A token that was chosen blindly would rank about 130th.
    assert statistics.mode(ranks_of_chosen) == 0 and statistics.mean(ranks_of_chosen) < 2


def test_tokens_are_drawn_by_their_probability_and_never_stand_for_an_image(original):
    model = opened(original("gemma3"))
    prompter = prompter_for(model)
    prompter.tokenizer.add_tokens([f"<extra{number}>" for number in range(12)])  # up to the image's token
    logits = torch.full((400, 272), -30.0)
    logits[:, [5, 9, 11, tiny.IMAGE_TOKEN, 271]] = torch.tensor([0.3, 0.1, 0.001, 0.3, 0.3]).log()
    drawn = sampling.Sampler(model, prompter)._draw(logits, [(number + 0.5) / 400 for number in range(400)])
    assert (drawn.count(5), drawn.count(9)) == (300, 100)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None], ids=["chat", "plain"])
@pytest.mark.parametrize(("text", "kept"), [("Yes.</s>", "Yes."), ("la " * 100, "la " * 6)])
def test_a_text_that_ends_or_loops_is_followed_by_another_prompt(template, text, kept):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    sample = sampling.Sample(Prompter(Encoder(tokenizer, 512), 0), 0, {tokenizer.eos_token_id})
    start, ids = len(sample.pending), iter(tokenizer.encode(text))
    while sample.pending:
        sample.advance(0)
    while not sample.pending:
        sample.advance(next(ids))
    rest = tokenizer.decode([*sample.tokens[start:], *sample.pending])
    assert re.fullmatch(f"{kept}.{{0,4}}" + ("</s><s>user: .+</s><s>assistant: " if template else "\n\n.+"), rest, re.S)


def test_a_long_preamble_leaves_room_and_has_no_date_of_today():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y') }}" + "Be kind. " * 40 + tiny.TEMPLATE
    prompter = Prompter(Encoder(tokenizer, 1024), 0)
    assert prompter.length > 360 + 192 and tokenizer.decode(prompter.start(0)[0]).startswith("2025Be kind.")
    assert [prompter.start(number)[1] for number in range(4)] == [True, True, True, False]
    assert not Prompter(Encoder(tokenizer, 128), 0).start(0)[1]


def test_the_prompts_share_nothing_with_the_scored_texts():
    prompts = Prompter(Encoder(tiny.tokenizer(), 128), 0).prompts
    scored = " ".join((documents.SCORING.read_text() + documents.BUDGET.read_text()).split())
    texts = [" ".join(text.split()) for prompt in prompts for text in prompt]
    assert len(prompts) > 64
    assert not [text for text in texts if any(text[at : at + 24] in scored for at in range(len(text) - 23))]


def test_it_is_seeded_mixed_calibrated_on_and_recorded(original, tmp_path, monkeypatch):
    fed, real = [], SampleFeed.__init__
    monkeypatch.setattr(SampleFeed, "__init__", lambda *args, **more: fed.append(args[2].tokens) or real(*args, **more))
    first, again, other = (
        octavo.quantize(
            original(), tmp_path / name, Recipe(calib=["built-in:2", "self:3"], seq_len=48, seed=seed), verify=False
        )
        for name, seed in (("first", 0), ("again", 0), ("other", 1))
    )
    model = opened(original())
    assert fed[0][2:] == written(model, prompter_for(model, 48), 3) != fed[2][2:]
    assert first["calibration"] == again["calibration"] and shards(tmp_path / "first") == shards(tmp_path / "again")
    text = first["calibration"][1]
    assert (text["source"], text["samples"], text["tokens"]) == ("model-written", 3, 144)
    assert text["tokens_sha256"] != other["calibration"][1]["tokens_sha256"]
    assert "own answers to Octavo's prompts (model-written) | 3 | 144" in first["card"]
    assert "--calib self:3" in first["card"]


def test_counts_and_a_file_named_self(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [text.count for text in sources.mix(Recipe(calib="self"))] == [64]
    assert [text.count for text in sources.mix(Recipe(calib=["self", "built-in:100"]))] == [28, 100]
    assert sources.has_self(Recipe(calib="self:200"))
    Path("self").write_text("Mine.")
    assert sources.parse("self:2").files == (tmp_path / "self",) and not sources.has_self(Recipe(calib="self"))


def test_a_dry_run_estimates_it_and_writes_nothing(original, out, monkeypatch):
    monkeypatch.setattr(sampling, "Sampler", None)
    result = octavo.quantize(original(), out, Recipe(**SHORT), dry_run=True)
    assert result["calibration"][0]["tokens"] == 4 * 48 and "generate" in result["seconds"]
    assert result["memory_bytes"] >= estimate.sampling_bytes(opened(original())) > estimate.BASE_BYTES


def test_an_interrupted_run_writes_no_sample_twice(original, tmp_path, out, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_BATCH", 2)
    recipe = Recipe(method="gptq", **SHORT)
    expected = octavo.quantize(original(), tmp_path / "whole", recipe, verify=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_on_call(patch, sampling.Sampler, "write", 2, KeyboardInterrupt())
        octavo.quantize(original(), out, recipe, verify=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_on_call(patch, sampling.Sampler, "write", 2, AssertionError())
        fail_on_call(patch, loop, "quantize_block", 3, KeyboardInterrupt())
        octavo.quantize(original(), out, recipe, verify=False)
    monkeypatch.setattr(sampling, "Sampler", None)
    fail_on_call(monkeypatch, loop, "quantize_block", 2, AssertionError())
    assert octavo.quantize(original(), out, recipe, verify=False)["calibration"] == expected["calibration"]
    assert shards(out) == shards(tmp_path / "whole")


@pytest.mark.full
def test_ranks_calibrate_on_what_one_process_writes(original, tmp_path, out):
    expected = octavo.quantize(original(), tmp_path / "alone", Recipe(static=True, **SHORT))
    ended = ranks.run(2, original(), "-o", out, "--json", "--static", "--calib", "self:4", "--seq-len", 48)
    assert [one.status for one in ended] == [0, 0], ended
    assert json.loads(ended[0].stdout)["calibration"] == expected["calibration"]
    ours, theirs = tiny.tensors(out), tiny.tensors(tmp_path / "alone")
    assert all(tiny.error(ours[key].float(), theirs[key].float()) < 0.01 for key in ours if "input_scale" in key)


@pytest.mark.full
def test_a_quantized_tower_is_also_given_images(tmp_path, out):
    source = multimodal.save_vision(tmp_path / "source")
    record = octavo.quantize(source, out, Recipe(include="vision", calib="self:2"), verify=False)
    assert [text["source"] for text in record["calibration"]] == ["model-written", "built-in images"]


def test_models_that_cannot_write_are_refused(original, tmp_path, out):
    cases = {
        "only a generator writes": original("bert"),
        "is classifier": retrievers.classifier(tmp_path / "classifier", num_labels=3),
        "only from an encoder's input": multimodal.save_seq2seq(tmp_path / "whisper", "whisper"),
    }
    for message, source in cases.items():
        with pytest.raises(OctavoError, match=f"{message}.*Give --calib data of your own"):
            octavo.quantize(source, out, Recipe(**SHORT))
    with pytest.raises(OctavoError, match="Raise --seq-len"):
        octavo.quantize(original(), out, Recipe(calib="self", seq_len=2))
    with pytest.raises(OctavoError, match="only --calib takes"):
        octavo.evaluate(out, text="self")


def test_a_model_that_cannot_be_held_is_refused(original, out, monkeypatch):
    model = opened(original())
    needed = estimate.sampling_bytes(model)
    assert self_calibration.obstacle(model, Recipe(max_memory=needed)) is None
    assert "generator" in self_calibration.obstacle(replace(model, kind="reranker"), Recipe())
    with pytest.raises(OctavoError, match="over --max-memory"):
        octavo.quantize(original(), out, Recipe(max_memory=needed - 1, **SHORT))
    monkeypatch.setattr(self_calibration, "available_memory", lambda device: needed - 1)
    assert "whole model" in self_calibration.obstacle(model, Recipe())


def test_a_broken_model_is_named(source, out):
    tiny.edit_tensors(source, lambda found: found["model.norm.weight"].fill_(torch.nan))
    with pytest.raises(OctavoError, match="not finite"):
        octavo.quantize(source, out, Recipe(**SHORT))
    assert not Path(f"{out}.partial").exists()


@pytest.mark.full
def test_a_real_chat_model_is_prompted_in_its_own_template():
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM)
    prompter = Prompter(Encoder(tokenizer, 1024), 0)
    assert prompter.end_of_turn() == {tokenizer.convert_tokens_to_ids("<|im_end|>")}
    assert tokenizer.decode(prompter.follow_up(True, random.Random(0))).startswith("<|im_end|>\n<|im_start|>user\n")
