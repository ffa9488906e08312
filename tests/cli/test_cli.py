import json
import shlex
import subprocess
import sys

import pytest
from typer.main import get_command

from octavo import Recipe, recipe_file
from octavo.cli.main import app
from octavo.display import text
from octavo.registry import METHODS, WRITTEN_FORMATS
from octavo.scheme import SCHEMES


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["quantize", "--help"], ["run", "--help"]])
def test_help_does_not_import_torch(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "octavo", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "octavo" in result.stdout
    assert "typer" in imported and not imported & {"torch", "transformers"}


def test_recipes_hold_what_flags_do():
    flags = {option.name for option in get_command(app).commands["quantize"].params}
    assert flags - {"recipe"} == {
        *Recipe.model_fields,
        *recipe_file.LOCATION_KEYS,
        *recipe_file.SWITCHES,
        *recipe_file.REPORT_KEYS,
    }


@pytest.mark.parametrize(("flag", "names"), [("scheme", SCHEMES), ("method", METHODS), ("format", WRITTEN_FORMATS)])
def test_help_lists_whatever_is_registered(flag, names):
    [option] = (option for option in get_command(app).commands["quantize"].params if option.name == flag)
    assert all(name in option.help for name in names)


@pytest.mark.parametrize("name", get_command(app).commands)
def test_help_ends_with_examples_that_parse(cli, name):
    command = get_command(app).commands[name]
    examples = [shlex.split(line) for line in command.epilog.splitlines() if line.startswith("octavo ")]
    assert examples and cli(name, "--help").stdout.split()[-1] == command.epilog.split()[-1]
    for words in examples:
        assert words[1] == name and command.make_context(name, words[2:]).params


def test_a_piped_table_keeps_each_row_whole_and_literal(capsys):
    value = "[bold]name[/] :smile: " + "word " * 100 + "end"
    text.print_rows("Title", [["A", value], ["Longer", "b"]])
    assert capsys.readouterr().out == f"Title\n  A       {value}\n  Longer  b\n"


def test_quantize_prints_the_figures(cli, original, out):
    result = cli("quantize", original("gpt_neox"), "-o", out)
    checked = json.loads((out / "octavo.json").read_text())["verification"]
    assert result.exit_code == 0
    assert all(
        words in result.stdout for words in (f"{checked['kl']:.4f}", f"{checked['top1']:.1%}", "kB ->", "verify ")
    )


def test_json_is_one_object(cli, original, out):
    reply = json.loads(cli("quantize", original(), "-o", out, "--scheme", "FP8", "--json").stdout)
    assert reply == {"ok": True, "out": str(out), **json.loads((out / "octavo.json").read_text())}


def test_a_usage_error_is_json_too():
    command = [sys.executable, "-m", "octavo", "quantize", "model", "--samples", "many", "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "--samples" in json.loads(result.stdout)["error"]


def test_a_run_ends_without_a_word_from_the_libraries(original, out):
    command = [sys.executable, "-m", "octavo", "quantize", original(), "-o", out, "--scheme", "fp8", "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and json.loads(result.stdout)["ok"]
    assert [line.partition(":")[0] for line in result.stderr.splitlines()] == ["Device"]
