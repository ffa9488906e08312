"""A checkpoint is ready for the Hub: its card is valid, and no file in it says anything private."""

import json
import shutil
import sys

import adapters
import pytest
import tiny
from huggingface_hub import ModelCard, constants

import octavo
from octavo import OctavoError, Recipe

PLAIN = Recipe(scheme="w8a16")


def leaks(folder, *secrets):
    secrets = [str(secret).encode() for secret in (*secrets, sys.prefix, octavo.__path__[0])]
    return [name for name, content in tiny.snapshot(folder).items() if any(secret in content for secret in secrets)]


@pytest.fixture
def private(original, tmp_path):
    """An adapter, its base and some text, in a folder whose name must not get out."""
    home = tmp_path / "confidential project"
    base = shutil.copytree(original(), home / "base")
    tiny.edit_config(base, _name_or_path=str(home / "earlier"))
    settings = json.loads((base / "tokenizer_config.json").read_text()) | {"special_tokens_map_file": str(home / "map")}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    (home / "notes.jsonl").write_text("".join(json.dumps({"text": f"Patient {n} " * 20}) + "\n" for n in range(4)))
    adapters.save(base, home)
    return home


@pytest.mark.usefixtures("timing_in_process")
def test_no_path_or_text_gets_out_and_this_machine_still_finds_them(cli, private, tmp_path, out, monkeypatch):
    notes = private / "notes.jsonl"
    printed = cli("quantize", private / "adapter", "-o", out, "--calib", f"{notes}:3").stdout
    assert f"hf upload YOUR_NAME/out {out} ." in printed
    (private / "edited.jsonl").write_text(notes.read_text() + '{"text": "More."}')
    assert octavo.evaluate(out, text=private / "edited.jsonl", report=tmp_path / "report")["results"][0]["overlap"]
    octavo.bench(out, input_len=4, output_len=2, num_prompts=1, repeats=1)
    octavo.convert(out, tmp_path / "converted", "torchao")
    for folder in out, tmp_path / "converted", tmp_path / "report":
        assert leaks(folder, "confidential", "Patient", tmp_path.parent) == []
    assert octavo.evaluate(tmp_path / "converted", samples=1)["ok"]
    octavo.quantize(private / "adapter", tmp_path / "again", out / "octavo.json")
    assert tiny.weights(tmp_path / "again") == tiny.weights(out)

    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(OctavoError, match="The original was adapter, which is not here"):
        octavo.evaluate(out)


@pytest.mark.parametrize("format", ["onnx", "gguf", "mlx", "mobilint", "ascend"])
def test_no_format_records_a_path(cli, original, tmp_path, out, format):
    source = shutil.copytree(original("bert" if format == "onnx" else "llama"), tmp_path / "source")
    if format == "gguf":
        tiny.add_merges(source)
    result = cli("quantize", source, "-o", out, "--format", format, "--samples", 2, "--no-verify")
    assert result.exit_code == 0 and leaks(out, tmp_path.parent) == []
    assert ("--exclude 'calibration/*'" in result.stdout) == (format == "mobilint")


def test_measurements_are_evaluation_results_and_a_users_metadata_stays(source, out):
    tiny.write(source, {"README.md": "---\nlicense: mit\n---\n"})
    record = octavo.quantize(source, out, PLAIN)
    card = out / "README.md"
    [kl] = (one for one in ModelCard.load(card).data.eval_results if one.metric_type == "kl_divergence")
    assert kl.metric_value == pytest.approx(record["verification"]["kl"], rel=1e-4)
    card.write_text(card.read_text().replace("tags:\n", "datasets: [mine]\ntags:\n- mine\n"))
    [result] = octavo.evaluate(out, samples=2)["results"]
    data = ModelCard.load(card).data
    assert (data.license, data.datasets, data.tags[0]) == ("mit", ["mine"], "mine")
    values = {one.metric_type: one.metric_value for one in data.eval_results}
    assert values["perplexity"] == pytest.approx(result["perplexity"], rel=1e-4)


def test_no_licence_is_claimed_where_the_source_has_none(source, out):
    tiny.write(source, {"README.md": "# A model\n"})
    card = octavo.quantize(source, out, PLAIN, verify=False)["card"]
    assert ModelCard(card).data.license is None and "licence applies" not in card


def test_the_card_warns_only_of_programs_that_read_the_format(quantized):
    notes = [
        json.loads((quantized("bert", format=name) / "octavo.json").read_text())["notes"]
        for name in ("compressed-tensors", "ascend")
    ]
    assert ["vllm-ascend" in str(one) for one in notes] == [False, True]
