"""Models and calibration data that are given as objects, and results in a notebook."""

import json
import pickle

import adapters
import datasets
import peft
import pytest
import tiny
import torch
import yaml

import octavo
from octavo import OctavoError, Recipe

PLAIN = Recipe(scheme="w8a16")
TEXTS = [f"Secret note {number}: {'la ' * number}" for number in range(6)]
CHATS = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Noted."}] for text in TEXTS]


def state(model):
    tensors = {name: value.clone() for name, value in model.state_dict().items()}
    flags = [(name, value.requires_grad) for name, value in model.named_parameters()]
    return tensors, (flags, model.config.to_dict(), model.training, str(model))


def quantize_unchanged(model, *arguments, **options):
    before = state(model)
    result = octavo.quantize(model, *arguments, **options)
    torch.testing.assert_close(state(model)[0], before[0], rtol=0, atol=0)
    assert state(model)[1] == before[1]
    return result


@pytest.mark.parametrize("model_type", ["llama", "granitemoe", "bert"])
def test_a_model_gives_the_same_bytes_as_its_folder(original, quantized, tmp_path, out, model_type):
    model = tiny.pretrained(original(model_type), dtype="auto").train()
    model.config.architectures = None
    record = quantize_unchanged(model, out, Recipe(samples=6), tokenizer=tiny.tokenizer())
    assert tiny.weights(out) == tiny.weights(quantized(model_type))
    assert [path.name for path in tmp_path.iterdir()] == ["out"] and "a model in memory" in record["card"]
    with pytest.raises(OctavoError, match="made from a model in memory"):
        octavo.evaluate(out)
    assert octavo.evaluate(out, model, samples=1)["ok"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings", [{"use_dora": True, "modules_to_save": ["lm_head"]}, {"trainable_token_indices": [4], "r": 2}]
)
def test_a_peft_model_gives_the_same_bytes_as_its_merge(original, tmp_path, out, settings):
    tuned = adapters.attach(tiny.pretrained(original(), dtype="auto"), **settings)
    quantize_unchanged(torch.compile(tuned), out, PLAIN, verify=False)
    octavo.quantize(tuned.merge_and_unload(), tmp_path / "merged", PLAIN, verify=False)
    torch.testing.assert_close(tiny.tensors(out), tiny.tensors(tmp_path / "merged"), rtol=0, atol=0)


def test_an_adapter_that_transformers_added(original, out):
    model = tiny.pretrained(original())
    before = tiny.logits(model)
    model.add_adapter(peft.LoraConfig(init_lora_weights=False), "mine")
    quantize_unchanged(model, out, PLAIN)
    assert (
        tiny.error(tiny.logits(tiny.pretrained(out)), tiny.logits(model)) < tiny.error(before, tiny.logits(model)) / 3
    )


def test_what_is_refused(original, quantized, tmp_path, out):
    model = tiny.pretrained(original())
    merged = adapters.attach(tiny.pretrained(original()))
    merged.merge_adapter()
    for given, options, saying in [
        (torch.nn.Linear(2, 2), {}, "is a Linear. Give a transformers or PEFT model"),
        (octavo.load(quantized()), {}, "quantized in memory"),
        (merged, {}, "merged or switched off"),
        (peft.get_peft_model(tiny.pretrained(original()), peft.IA3Config()), {}, "IA3 adapter"),
        (type(model)(model.config.from_dict(model.config.to_dict() | {"_name_or_path": ""})), {}, "has no tokenizer"),
        (model, {"tokenizer": 3}, "The tokenizer is a int"),
        (model, {"calib": "text"}, "Give a list of strings"),
        (model, {"calib": {"train": TEXTS}}, "Give one of its splits"),
        (model, {"calib": ["text", 3]}, "Item 2 of the data is a int"),
        (model, {"calib": []}, "holds no text"),
    ]:
        with pytest.raises(OctavoError, match=saying):
            octavo.quantize(given, out, **options)
    with pytest.raises(OctavoError, match="goes in the `calib` argument"):
        octavo.quantize(model, out, Recipe(calib=["Some text. " * 100]))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("items", "field"), [(TEXTS, "text"), (CHATS, "messages")])
def test_calibration_data_gives_the_same_tokens_as_its_file(original, tmp_path, out, items, field):
    def tokens(recipe=None, **options):
        [text] = octavo.quantize(original(), out, recipe, verify=False, overwrite=True, **options)["calibration"]
        assert not any(b"Secret" in content for content in tiny.snapshot(out).values())
        return text["tokens_sha256"]

    (file := tmp_path / "data.jsonl").write_text("".join(json.dumps({field: item}) + "\n" for item in items))
    dataset = datasets.Dataset.from_dict({field: items})
    forms = items, iter(items), dataset, dataset.to_iterable_dataset()
    assert {tokens(calib=form) for form in forms} == {tokens(Recipe(calib=file))}


@pytest.mark.usefixtures("timing_in_process")
def test_results_show_as_their_commands_print_them_and_stay_plain_data(original, tmp_path):
    out = tmp_path / "<b>"
    results = {
        "KL divergence": octavo.quantize(original(), out, PLAIN),
        "An estimate": octavo.quantize(original(), out, PLAIN, dry_run=True),
        "read back unchanged": octavo.convert(out, tmp_path / "gptq", "gptq"),
        "Perplexity": octavo.evaluate(out, samples=2),
        "Throughput": octavo.bench(out, input_len=4, output_len=2, num_prompts=1, repeats=1),
        "Passed": octavo.check(out),
        "vllm serve": octavo.plan(out, "a100"),
    }
    for words, result in results.items():
        assert words in result._repr_html_() and "<b>" not in result._repr_html_()
        assert yaml.safe_load(yaml.safe_dump(result)) == json.loads(json.dumps(result))
        assert type(pickle.loads(pickle.dumps(result))) is dict
