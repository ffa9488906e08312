"""An error names its true cause, and a fault of Octavo's own never looks like a verdict."""

import errno
import json
import os
import re
import time
from pathlib import Path

import damage
import pytest
import tiny
from transformers import (
    AutoModel,
    AutoModelForQuestionAnswering,
    AutoModelForSeq2SeqLM,
)

import octavo
from octavo import OctavoError, Recipe, recipe_file
from octavo.errors import from_os_error

COMMANDS = {
    "quantize": ("quantize", "M", "-o", "DIR"),
    "convert": ("convert", "M", "-o", "DIR", "--format", "gptq"),
    "evaluate": ("eval", "M"),
    "bench": ("bench", "M"),
    "check": ("check", "M"),
    "plan": ("plan", "M", "--gpu", "L4"),
}


@pytest.mark.parametrize("function", COMMANDS)
def test_a_fault_of_our_own_has_its_own_status(cli, tmp_path, monkeypatch, function):
    monkeypatch.setattr(octavo, function, lambda *_, **__: {}["absent"], raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    result = cli(*COMMANDS[function], "--json")
    reply = json.loads(result.stdout)
    assert result.exit_code == 70 and not reply["ok"] and "KeyError" in reply["error"]
    assert "Traceback" not in result.stderr
    assert "Traceback" in Path(re.search(r"with (/\S+\.log)", reply["error"])[1]).read_text()


def test_a_tilde_that_names_no_user_is_part_of_the_name(cli, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write(tmp_path, {"~models/a.txt": "Some words to read. " * 9, "~models/r.yaml": "samples: 2"})
    source.rename("~models/source")
    for command in (
        "quantize ~models/source -o ~models/out --calib ~models/a.txt --recipe ~models/r.yaml",
        "eval ~models/out --text ~models/a.txt --report ~models/report",
        "check ~models/out --recipe ~models/out/octavo.json",
        "plan ~models/out --gpu L4 --compose ~models/compose.yaml",
    ):
        assert cli(*command.split()).exit_code == 0, command
    assert {"out", "report", "compose.yaml"} < {path.name for path in Path("~models").iterdir()}
    for command in "check --log ~models/absent", "eval ~models/out --retrieval ~models/absent", "run ~absent/a Hi":
        assert cli(*command.split()).exit_code == 2, command


@pytest.mark.parametrize("recipe", [[1], "gptq", 3, None, {"calib": [[1]]}, {"scheme": {"a": 1}}, {"ignore": [None]}])
def test_a_record_with_a_malformed_recipe(cli, source, tmp_path, out, recipe):
    (record := tmp_path / "octavo.json").write_text(json.dumps({"recipe": recipe}))
    assert cli("quantize", source, "-o", out, "--recipe", record).exit_code == 2
    assert cli("check", source, "--recipe", record).exit_code == 2


def test_runs_of_spaces_in_a_recipe_take_linear_time(tmp_path):
    """The quadratic way would take half an hour."""
    (recipe := tmp_path / "recipe.yaml").write_text("scheme:" + " " * 500_000 + "fp8\n")
    started = time.process_time()
    assert recipe_file.read(recipe) == {"scheme": "fp8"} and time.process_time() - started < 60


def test_only_a_full_disk_is_called_full():
    assert "disk space" in str(from_os_error(OSError(errno.ENOSPC, "No space left on device", "out")))
    assert "disk space" not in str(from_os_error(PermissionError(errno.EACCES, "Permission denied", "/workspace/out")))


def test_an_output_that_cannot_be_written_is_refused_first(source, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(OctavoError, match="file is not a folder that you may write to"):
        octavo.quantize(source, tmp_path / "file/out")
    # Permissions do not stop root, whom the tests may run as.
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)
    with pytest.raises(OctavoError, match="Change its permissions"):
        octavo.quantize(source, tmp_path / "new/out")


@pytest.mark.parametrize(
    ("model_type", "auto", "changes", "saying"),
    [
        ("bert", AutoModelForQuestionAnswering, {}, "extracts answers"),
        ("t5", AutoModel, {"d_ff": 16, "d_kv": 8}, "T5Model, which Octavo does not take"),
        ("t5", AutoModelForSeq2SeqLM, {"d_ff": 16, "d_kv": 8, "num_decoder_layers": 6}, "transformers cannot generate"),
    ],
)
def test_a_refusal_blames_no_flag_that_was_not_given(tmp_path, out, model_type, auto, changes, saying):
    with pytest.raises(OctavoError, match=saying) as raised:
        octavo.quantize(tiny.save(tmp_path / "source", model_type, auto=auto, **changes), out)
    assert "--" not in str(raised.value)


def test_a_verdict_does_not_depend_on_the_words_of_a_message(quantized, tmp_path):
    folder = damage.damaged(quantized(), tmp_path / "it has the shape of a model", "no-norm")
    assert damage.finding(octavo.check(folder), "config-against-tensors")["stops"] is False


def test_settings_that_transformers_refuses_are_bad_input(quantized, out):
    (damage.copy(quantized(), out) / "generation_config.json").write_text('{"max_new_tokens": -1}')
    with pytest.raises(OctavoError, match=r"generation_config\.json.*max_new_tokens"):
        octavo.load(out)


def test_static_scales_leave_out_the_layers_that_calibration_does_not_reach(tmp_path, out):
    source = tiny.save(tmp_path / "source", "bert", is_decoder=True, add_cross_attention=True)
    record = octavo.quantize(source, out, Recipe(static=True, samples=2), verify=False)
    schemes = {name: scheme for name, scheme in record["layers"].items() if scheme != "float"}
    assert all(scheme == ("w8a8" if "crossattention" in name else "w8a8-static") for name, scheme in schemes.items())
    assert len(set(schemes.values())) == 2 and "does not reach" in str(record["notes"]) and octavo.check(out)["ok"]


@pytest.mark.parametrize("scheme", ["w8a8", "fp8"])
def test_a_budget_goes_straight_to_float_where_the_format_holds_no_mix(original, quantized, out, scheme):
    limit = json.loads((quantized(scheme=scheme) / "octavo.json").read_text())["verification"]["kl"] / 2
    record = octavo.quantize(original(), out, Recipe(format="torchao", scheme=scheme, max_kl=limit, samples=6))
    assert set(record["budget"]["moved"].values()) == {"float"} and record["verification"]["kl"] < limit
    assert set(record["layers"].values()) == {scheme, "float"} and octavo.check(out)["ok"]


def test_a_mix_is_not_converted_to_a_format_that_holds_none(quantized, out):
    limit = json.loads((quantized() / "octavo.json").read_text())["verification"]["kl"]  # The margin moves a few.
    with pytest.raises(OctavoError, match="a mix of w8a16 and w8a8"):
        octavo.convert(quantized(max_kl=limit), out, "torchao")
