"""`octavo run` as a chat."""

import json
import os
import pty
import subprocess
import sys

import pytest
import tiny
from typer.testing import CliRunner

import octavo
from octavo.cli.main import app


@pytest.fixture
def run(quantized):
    def invoke(*arguments, typed=None):
        return CliRunner().invoke(app, ["run", str(quantized()), "--max-tokens", "6", *map(str, arguments)], typed)

    return invoke


def reply(model, messages):
    tokenizer = tiny.tokenizer()
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=6)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_each_line_is_a_turn_and_each_model_has_its_own_history(run, original, quantized):
    turns = json.loads(run("--system", "Be brief.", "--base", original(), "--json", typed="\ufeffOne\r\n\nTwo").stdout)[
        "turns"
    ]
    for model, answers in (
        (octavo.load(quantized()), turns),
        (tiny.pretrained(original()), [one["base"] for one in turns]),
    ):
        messages = [{"role": "system", "content": "Be brief."}]
        for prompt, answer in zip(("One", "Two"), answers, strict=True):
            messages.append({"role": "user", "content": prompt})
            assert answer["text"] == reply(model, messages)
            messages.append({"role": "assistant", "content": answer["text"]})


def test_answers_stand_side_by_side(run, original):
    assert run("Hello", "--base", original()).stdout.split("\n")[0].split() == ["out", original().name]


def test_a_dash_reads_all_the_input_as_one_prompt(run):
    assert (
        json.loads(run("-", "--json", typed="One\nTwo").stdout)["text"]
        == json.loads(run("One\nTwo", "--json").stdout)["text"]
    )


def test_sampling_flags(run):
    def text(*flags):
        return json.loads(run("Hello", "--json", *flags).stdout)["text"]

    assert (
        text("--temperature", 2, "--seed", 1)
        == text("--temperature", 2, "--seed", 1)
        != text("--top-p", 1, "--seed", 2)
    )
    assert (
        text("--top-k", 1)
        == text("--min-p", 1)
        == text("--temperature", 0)
        == text()
        != text("--top-k", 0, "--seed", 1)
    )


def test_a_long_chat_drops_its_earliest_turns(run):
    result = run("--json", typed=("word " * 20 + "\n") * 12)
    assert "earliest turns are left out" in result.stderr and len(json.loads(result.stdout)["turns"]) == 12


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [(["--top-p", 2], "--top-p is 2"), (["--temperature", "nan"], "is nan"), ([], "holds no prompt")],
)
def test_bad_input(run, arguments, saying):
    result = run(*arguments, typed="")
    assert result.exit_code == 2 and saying in result.stderr


def test_in_a_terminal_an_error_does_not_end_the_chat(quantized):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"One\n" + b"x" * 2000 + b"\n/clear\nOne\n/exit\n")
    command = [sys.executable, "-m", "octavo", "run", quantized(), "--max-tokens", "3", "--json"]
    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=120)
    first, second = json.loads(done.stdout)["turns"]
    assert "Shorten it" in done.stderr and first["prompt_tokens"] == second["prompt_tokens"]
