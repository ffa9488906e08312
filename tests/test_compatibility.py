"""What a release offered and stored still works. The files in released/ are never changed, only added to."""

import json
import shutil
from pathlib import Path

import pytest
import surface
import tiny
import torch

import octavo
from octavo import manifest, recipe_file
from octavo.card import page
from octavo.checkpoint.fingerprint import fingerprint
from octavo.checkpoint.source import locate
from octavo.evaluation import recording
from octavo.scheme import Scheme

RELEASED = Path(__file__).with_name("released")
FORMAT_1 = RELEASED / "format-1"


def stored(path):
    return json.loads(path.read_text())


def holds(now, then):
    """Later releases may add keys."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and holds(now[key], then[key]) for key in then)
    if isinstance(then, list):
        return isinstance(now, list) and len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize("name", stored(RELEASED / "surface.json"))
def test_every_released_call_still_works(name):
    then, now = stored(RELEASED / "surface.json")[name], surface.describe()[name]
    # An argument that was required may have gained a default.
    now |= {
        key: then[key] for key in then if "default" not in then[key] and now.get(key, "").startswith(f"{then[key]},")
    }
    assert {key: now.get(key) for key in then} == then
    assert all("default" in now[key] for key in now.keys() - then.keys()), "a new argument must be optional"


def test_whatever_is_public_is_on_record():
    now, then = surface.describe(), stored(RELEASED / "surface.json")
    assert {name: now[name].keys() for name in now} == {name: then[name].keys() for name in then}, (
        "add it to released/surface.json"
    )


@pytest.mark.parametrize("path", sorted(FORMAT_1.glob("*/octavo.json")), ids=lambda path: path.parent.name)
def test_records_open_whole(path):
    record = manifest.read(path.parent)
    assert holds(record.model_dump(mode="json"), stored(path))
    assert holds(recipe_file.recipe_of(recipe_file.read(path)).model_dump(mode="json"), stored(path)["recipe"])
    assert "## " in page.render(record, Scheme.named("w8a8"), path.parent / page.SOURCE_CARD)


def test_the_records_fill_every_section():
    records = [stored(path) for path in FORMAT_1.glob("*/octavo.json")]
    assert all(any(one[key] for one in records) for key in records[0].keys() - {"files_left_out"})
    assert all(any(one["measurements"][key] for one in records) for key in records[0]["measurements"])


def test_a_report_opens_whole():
    report = recording.read_report(FORMAT_1 / "report")
    assert holds(report.model_dump(mode="json"), stored(FORMAT_1 / "report" / recording.REPORT))


@pytest.mark.parametrize("name", stored(FORMAT_1 / "recipes/meanings.json"))
def test_recipes_mean_what_they_did(name):
    settings = recipe_file.read(FORMAT_1 / "recipes" / name)
    meaning = settings | recipe_file.recipe_of(settings).model_dump(mode="json")
    assert holds(meaning, stored(FORMAT_1 / "recipes/meanings.json")[name])


def test_a_checkpoint_loads_checks_and_converts(tmp_path, out):
    folder = shutil.copytree(FORMAT_1 / "checkpoint", tmp_path / "checkpoint")
    expected = stored(FORMAT_1 / "logits.json")
    actual = tiny.logits(octavo.load(folder), torch.tensor([expected["ids"]]))[:, :16]
    assert tiny.typical_error(actual, torch.tensor(expected["logits"])) < 0.01
    assert octavo.check(folder)["ok"] and octavo.check(folder)["hashed"]
    assert holds(octavo.convert(folder, out, "compressed-tensors")["recipe"], stored(folder / "octavo.json")["recipe"])


def test_a_model_keeps_its_fingerprint():
    """Otherwise every checkpoint's original would seem to have changed."""
    assert fingerprint(locate(FORMAT_1 / "checkpoint")) == "e6cfcd26ac3112fab300736363010bb1"


def test_the_keys_that_scripts_read(cli, quantized, tmp_path):
    folder = shutil.copytree(quantized(), tmp_path / "copy")

    def reply(*words):
        return json.loads(cli(*words, "--json").stdout)

    assert reply("eval", folder, "--samples", 2)["results"][0].keys() >= {"kl", "top1", "perplexity"}
    assert reply("check", folder).keys() >= {"ok", "findings"}
    assert reply("plan", folder, "--gpu", "L4").keys() >= {
        "weights_bytes",
        "kv_tokens",
        "max_concurrency",
        "fits",
        "command",
    }
    assert reply("run", folder, "Hi", "--max-tokens", 1).keys() >= {"text", "tokens", "seconds", "device"}
    assert reply("run", tmp_path / "absent", "Hi").keys() >= {"ok", "error"}


@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3"])
def test_another_choice_of_layers_still_loads_and_converts(model_type, out):
    """The first release left gpt-oss's experts stacked and in float, and quantized DeepSeek's `kv_b_proj`."""
    folder = FORMAT_1 / "architectures" / model_type
    assert not octavo.convert(folder, out, "compressed-tensors")["conversion"]["dequantized"]
    expected = stored(folder / "logits.json")
    for checkpoint in folder, out:
        actual = tiny.logits(octavo.load(checkpoint), torch.tensor([expected["ids"]]))[:, :16]
        assert tiny.typical_error(actual, torch.tensor(expected["logits"])) < 0.01
