"""Failed verification, interruption and replacement lose nothing."""

import errno
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from interruption import fail_on_call, fail_on_save, shards

import octavo
from octavo import OctavoError, Recipe
from octavo.formats import sharding
from octavo.pipeline import loop
from octavo.pipeline.activation_store import ActivationStore
from octavo.pipeline.workspace import Workspace, workspace

QUICK = Recipe(samples=4)


@pytest.fixture
def work(out):
    return Workspace(out).root


@pytest.fixture
def done(monkeypatch):
    """The blocks that get quantized, each into a shard of its own."""
    monkeypatch.setattr(sharding, "SHARD_BYTES", 40_000)
    indices, real = [], loop.quantize_block
    monkeypatch.setattr(loop, "quantize_block", lambda *call: indices.append(call[0].index) or real(*call))
    return indices


def test_files_that_do_not_reload_fail_verification(cli, source, out, monkeypatch):
    tiny.spoil_scales(monkeypatch, "model.layers.1.mlp.down_proj", torch.nan)
    result = cli("quantize", source, "-o", out, "--scheme", "w8a16")
    assert result.exit_code == 1 and "do not reload" in result.stderr and not out.exists()


@pytest.mark.parametrize(("factor", "saying"), [(-30, "over the limit of 0.1"), (1e38, "not finite")])
def test_a_faulty_writer_fails_verification(cli, source, out, work, done, monkeypatch, factor, saying):
    tiny.spoil_scales(monkeypatch, "model.layers.1.mlp.down_proj", factor)
    result = cli("quantize", source, "-o", out, "--samples", 4)
    assert result.exit_code == 1
    assert all(words in result.stderr for words in (saying, "worst block is model.layers.1,", "--no-verify"))
    assert not out.exists()
    assert {path.suffix for path in (work / "model").iterdir()} == {".safetensors"}

    assert cli("quantize", source, "-o", out, "--samples", 4, "--no-verify").exit_code == 0
    assert done == [0, 1, 2]
    assert not work.exists()
    assert json.loads((out / "octavo.json").read_text())["verification"] is None
    assert "not verified" in (out / "README.md").read_text()


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space"), 2)])
@pytest.mark.parametrize("save", range(2, 8))
def test_a_stopped_run_continues_to_the_same_bytes(cli, source, out, work, done, tmp_path, error, status, save):
    flags = "--samples", 4, "--method", "gptq", "--rotate", "r2", "--kv-cache", "fp8", "--no-verify"
    assert cli("quantize", source, "-o", tmp_path / "unbroken", *flags).exit_code == 0
    out.mkdir()
    (out / "earlier").write_text("kept")
    command = "quantize", source, "-o", out, "--overwrite", *flags
    with pytest.MonkeyPatch.context() as patch:
        fail_on_save(patch, save, error)
        result = cli(*command)
    assert result.exit_code == status and "the same command continues" in result.stderr
    assert tiny.snapshot(out) == {"earlier": b"kept"}

    done.clear()
    assert cli(*command).exit_code == 0
    # The files are saved in turn: the embedding's shard, each block's part, then each block's shard.
    assert done == list(range(save - 2, 3))
    assert not work.exists() and (out / "earlier").read_text() == "kept"
    assert shards(out) == shards(tmp_path / "unbroken")


KILLED = """
import os, signal, sys
from octavo.cli.main import main
from octavo.pipeline import schedule
real = schedule._save
def save(work, index, *rest):
    real(work, index, *rest)
    if index == 1:
        os.kill(os.getpid(), signal.SIGKILL)
schedule._save = save
main()
"""


def test_a_killed_run_continues_from_its_last_block(cli, source, out, tmp_path):
    flags = "--samples", "4", "--method", "autoround", "--steps", "5"
    killed = subprocess.run([sys.executable, "-c", KILLED, "quantize", source, "-o", out, *flags], capture_output=True)
    assert killed.returncode == -9
    resumed = cli("quantize", source, "-o", out, *flags, "--max-memory", "1MB")
    assert "2 of 3 blocks are done" in resumed.stderr and "over --max-memory" in resumed.stderr
    assert cli("quantize", source, "-o", tmp_path / "unbroken", *flags).exit_code == 0
    assert shards(out) == shards(tmp_path / "unbroken") != {}
    records = [json.loads((folder / "octavo.json").read_text()) for folder in (out, tmp_path / "unbroken")]
    assert records[0]["rounding"] == records[1]["rounding"]


def test_activations_past_their_room_are_only_on_disk(tmp_path):
    values = [torch.randn(1, length, 4) for length in (2, 3, 5)]
    held = ActivationStore(tmp_path / "held", [value.shape for value in values], room=4 * 4 * 5)
    for number, value in enumerate(values):
        held[number] = value
    assert [held[number] is value for number, value in enumerate(values)] == [True, True, False]
    assert torch.equal(held[2], values[2])


@pytest.mark.parametrize("changed", ["recipe", "source"])
def test_work_for_another_job_is_not_reused(source, out, done, changed):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_on_save(patch, 6, KeyboardInterrupt)
        octavo.quantize(source, out, QUICK)
    done.clear()
    if changed == "source":
        tiny.edit_tensors(source, lambda found: found["model.layers.0.mlp.up_proj.weight"].neg_())
    octavo.quantize(source, out, Recipe(samples=5) if changed == "recipe" else QUICK)
    assert done == [0, 1, 2]


def test_an_existing_output_needs_overwrite(source, out):
    out.mkdir()
    octavo.quantize(source, out, QUICK)
    before = tiny.snapshot(out)
    with pytest.raises(OctavoError, match="--overwrite"):
        octavo.quantize(source, out, QUICK)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_on_call(patch, Path, "rename", 2, KeyboardInterrupt)
        octavo.quantize(source, out, Recipe(scheme="fp8"), overwrite=True)
    assert tiny.snapshot(out) == before
    assert octavo.quantize(source, out, Recipe(scheme="fp8"), overwrite=True)["recipe"]["scheme"] == "fp8"


@pytest.mark.parametrize("where", ["source", "source/inside", ".", "link", "texts", "blobs"])
def test_inputs_are_never_replaced(source, tmp_path, where):
    (tmp_path / "link").symlink_to(source)
    for name in "texts", "blobs":
        (tmp_path / name).mkdir()
    (tmp_path / "texts/a.txt").write_text("Some text.")
    (source / "model.safetensors").symlink_to((source / "model.safetensors").rename(tmp_path / "blobs/weights"))
    before = tiny.snapshot(tmp_path)
    with pytest.raises(OctavoError, match="Give -o"):
        octavo.quantize(source, tmp_path / where, Recipe(calib=tmp_path / "texts/a.txt"), overwrite=True)
    assert tiny.snapshot(tmp_path) == before


def test_a_work_folder_in_other_hands_is_left_alone(source, out, work):
    with workspace(out, "another job", []), pytest.raises(OctavoError, match="Another run"):
        octavo.quantize(source, out, QUICK)
    work.mkdir()
    (work / "notes.txt").write_text("mine")
    with pytest.raises(OctavoError, match="holds something else"):
        octavo.quantize(source, out, QUICK)
    assert tiny.snapshot(work) == {"notes.txt": b"mine"}
