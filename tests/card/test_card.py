"""The card after `eval`: what it shows, what it keeps, and where it is never written."""

import json
import re
import shlex
import shutil
from pathlib import Path

import damage
import pytest
import tiny
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.image import imread

import octavo
from octavo import OctavoError, Recipe, manifest
from octavo.card import page
from octavo.card.merge import merge
from octavo.scheme import W8A8

RELEASED = Path(__file__).parents[1] / "released/format-1/checkpoint"


@pytest.fixture
def own(quantized, out):
    return shutil.copytree(quantized(), out)


def card(folder):
    return (folder / "README.md").read_text()


def html(folder):
    return MarkdownIt("js-default", {"html": True}).render(ModelCard.load(folder / "README.md").text)


def test_it_says_what_was_not_measured_until_it_is(own, cli):
    assert all(f"`octavo {words}" in card(own) for words in ("eval DIR --text", "eval DIR --tasks", "bench DIR"))
    kl = octavo.evaluate(own, samples=3, seq_len=40)["results"][0]["kl"]
    assert "`octavo eval DIR --text" not in card(own) and card(own).count("Not measured") == 2
    assert float(re.search(r"KL divergence, mean</td>\s*<td></td>\s*<td>(\S+)", html(own))[1]) == pytest.approx(
        kl, 0.01
    )
    (picture,) = re.findall(r'<img src="(.*?)"', html(own))
    assert imread(own / picture).std() > 0.05
    assert octavo.check(own)["findings"] == [] and str(own.parent.parent) not in card(own)

    before, (command,) = card(own), re.findall(r"(?m)^octavo (eval .*)", card(own))
    assert cli(*shlex.split(command.replace("DIR", str(own)))).exit_code == 0
    assert card(own) == before


def test_a_users_text_survives(own):
    edits = {
        "tags:\n": "datasets:\n- mine\ntags:\n",
        "## Quality\n": "## Why\n\nFor *our* café.\n\n## Quality\n",
        "## Use\n": "## Use\nAsk us first.\n",
    }
    text = card(own) + "\n## Contact\n\nBy post.\n"
    for old, new in edits.items():
        text = text.replace(old, new)
    (own / "README.md").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for samples in 2, 3:
        octavo.evaluate(own, samples=samples)
        assert all(card(own).count(new) == 1 for new in (*edits.values(), "## Contact\n\nBy post.\n"))
        assert card(own).count("KL divergence, mean") == 1 and f"in {samples} samples" in card(own)
    assert ModelCard.load(own / "README.md").data.datasets == ["mine"]


def test_a_released_card_is_reworded_around_a_users_edits(tmp_path):
    record = manifest.read(RELEASED)
    updated = page.render(record, W8A8, tmp_path / "absent")
    assert merge(record.card, record.card, updated) == updated != record.card
    edits = {
        "tags:\n": "datasets:\n- mine\ntags:\n",
        "# tiny, W8A8": "# My model",
        "An 8-bit copy of tiny": "Our copy of tiny",
        "## Task accuracy": "## Tasks",
        "Activations were smoothed.": "Activations were smoothed.\nWe checked that.",
    }
    edited = record.card
    for old, new in edits.items():
        edited = edited.replace(old, new)
    merged = merge(record.card, edited, updated)
    assert ModelCard(merged).data.datasets == ["mine"]
    assert all(merged.count(words) == 1 for words in ("# My model", "Our copy of tiny", "We checked that."))
    assert merged.index("model.layers.0") < merged.index("## Tasks") < merged.index("Measured by lm-eval")
    assert "SmoothQuant" in merged and "Activations were smoothed." not in merged


def test_a_new_format_and_loader_need_no_change_to_the_card(tmp_path):
    record = manifest.read(RELEASED).model_copy(update={"format": "new", "loaders": ["new-engine", "transformers"]})
    text = page.render(record, W8A8, tmp_path / "absent")
    assert "| new-engine |" in text and "| transformers |" in text and page.LOADERS["new-engine"] == "new-engine"


@given(st.data())
def test_merging_loses_no_paragraph_of_either_side(data):
    drawn = [f"ours {n}" for n in range(6)]

    def changed(mark):
        kept = [part for part in drawn if data.draw(st.integers(0, 3))]
        for number in range(data.draw(st.integers(1, 3))):
            kept.insert(data.draw(st.integers(0, len(kept))), f"{mark} {number}")
        return kept

    edited, redrawn = changed("theirs"), changed("new")
    merged = merge(*("\n\n".join(parts) + "\n" for parts in (drawn, edited, redrawn))).strip().split("\n\n")
    expected = {*edited, *redrawn} - {*drawn} | {*edited} & {*redrawn}
    assert sorted(merged) == sorted(expected)
    for side in edited, redrawn:
        assert [part for part in merged if part in side] == [part for part in side if part in expected]


def test_names_stay_text(own, tmp_path):
    name = "a|b <img src=x> `$(id)` *c*.txt"
    (tmp_path / name).write_text("Some words to score, and then some more of them.")
    octavo.evaluate(own, text=tmp_path / name)
    assert "On a|b &lt;img src=x&gt; `$(id)` *c*.txt:" in html(own) and "<img src=x>" not in html(own)
    assert shlex.split(re.search(r"(?m)^octavo eval .*", card(own))[0])[-1] == name


def test_the_metadata_is_the_sources(source, out):
    (source / "README.md").write_text("---\nlicense: other\nlicense_name: 'a: b'\n---\nTheirs.\n")
    octavo.quantize(source, out, Recipe(scheme="w8a16"), verify=False)
    octavo.evaluate(out, samples=2)
    data = ModelCard.load(out / "README.md").data
    assert (data.license, data.license_name) == ("other", "a: b") and "not verified" not in card(out)


@pytest.mark.parametrize(
    ("theirs", "format", "ours"),
    [("transformers", "gguf", "gguf"), ("peft", "compressed-tensors", "transformers"), ("vllm", "torchao", "vllm")],
)
def test_the_library_is_one_that_loads_the_checkpoint(original, tmp_path, out, theirs, format, ours):
    source = shutil.copytree(original("llama"), tmp_path / "source")
    (source / "README.md").write_text(f"---\nlibrary_name: {theirs}\n---\n")
    octavo.quantize(source, out, Recipe(format=format, smooth=False), verify=False)
    assert ModelCard.load(out / "README.md").data.library_name == ours
    assert ("TensorRT-LLM" in card(out)) == (format == "compressed-tensors")


@pytest.mark.parametrize("borrowed", [False, True])
def test_a_folder_that_octavo_did_not_make_is_left_alone(cli, original, quantized, tmp_path, out, borrowed):
    damage.copy(quantized(), out)
    if borrowed:
        shutil.copy(quantized(scheme="w8a16") / "octavo.json", out)
    before, report = (tiny.snapshot(out), tiny.snapshot(original())), tmp_path / "report"
    assert "--report DIR" in cli("eval", out, "--base", original(), "--samples", 2).stderr
    octavo.evaluate(out, original(), samples=2, report=report)
    assert "made by another tool" in card(report) and "KL divergence, mean" in card(report)
    assert (report / "octavo-error.png").is_file()
    with pytest.raises(OctavoError, match="in a model's folder"):
        octavo.evaluate(out, original(), report=out / "report")
    assert (tiny.snapshot(out), tiny.snapshot(original())) == before


def test_reports_add_up_and_replace_nothing_else(own, quantized, tmp_path):
    report, other = tmp_path / "report", shutil.copytree(quantized(scheme="w8a16"), tmp_path / "other")
    (tmp_path / "words.txt").write_text("Some words to score, and then some more of them.")
    octavo.evaluate(own, samples=2, report=report)
    octavo.evaluate([own, other], text=tmp_path / "words.txt", report=report)
    assert card(report) == card(own) and card(report).count("KL divergence, mean") == 2
    assert card(report / "other") == card(other)
    (tmp_path / "README.md").write_text("Mine.")
    with pytest.raises(OctavoError, match="that Octavo did not write"):
        octavo.evaluate(own, report=tmp_path)


def test_a_record_without_measurements_gains_them_and_loses_no_key(own):
    stored = json.loads((own / "octavo.json").read_text())
    stored = {key: value for key, value in stored.items() if key not in ("measurements", "card")} | {"mine": [1]}
    (own / "octavo.json").write_text(json.dumps(stored))
    (own / "README.md").write_text(card(own) + "\nMine.\n")
    octavo.evaluate(own, samples=2)
    after = json.loads((own / "octavo.json").read_text())
    assert after | stored == after and len(after["measurements"]["quality"]) == 1
    assert card(own).endswith("\nMine.\n") and card(own).count("## Quality") == 1


def test_converting_drops_what_was_measured_on_other_files(own, tmp_path):
    octavo.evaluate(own, samples=2)
    record = octavo.convert(own, tmp_path / "other", format="torchao")
    assert not any(record["measurements"].values()) and not list((tmp_path / "other").glob("*.png"))
    assert octavo.evaluate(tmp_path / "other", samples=2)["results"][0]["card"]
