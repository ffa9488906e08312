"""Failed verification, interruption and replacement lose nothing."""

import errno
import json
from pathlib import Path

import pytest
import tiny
import torch

import octavo
from octavo import OctavoError, Recipe
from octavo.formats import compressed_tensors
from octavo.pipeline import blocks, job
from octavo.pipeline.workspace import Workspace, workspace

QUICK = Recipe(samples=4)


@pytest.fixture
def work(out):
    return Workspace(out).root


@pytest.fixture
def done(monkeypatch):
    """The blocks that get quantized, each into a shard of its own."""
    monkeypatch.setattr(job, "SHARD_BYTES", 40_000)
    indices, real = [], blocks._block
    monkeypatch.setattr(blocks, "_block", lambda *call: indices.append(call[1]) or real(*call))
    return indices


def fail_on_call(patch, owner, name, number, error):
    calls, real = [], getattr(owner, name)

    def failing(*args):
        calls.append(args)
        if len(calls) == number:
            raise error
        return real(*args)

    patch.setattr(owner, name, failing)


@pytest.mark.parametrize(("factor", "saying"), [(-30, "over the limit of 0.1"), (torch.nan, "not finite")])
def test_a_faulty_writer_fails_verification(cli, source, out, work, done, monkeypatch, factor, saying):
    real = compressed_tensors.tensors

    def faulty(layer, *rest):
        written = real(layer, *rest)
        if layer == "model.layers.1.mlp.down_proj":
            written[f"{layer}.weight_scale"] *= factor
        return written

    monkeypatch.setattr(compressed_tensors, "tensors", faulty)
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
@pytest.mark.parametrize("save", range(2, 7))
def test_a_stopped_run_continues_to_the_same_bytes(cli, source, out, work, done, tmp_path, error, status, save):
    octavo.quantize(source, tmp_path / "unbroken", QUICK, verify=False)
    out.mkdir()
    (out / "earlier").write_text("kept")
    command = "quantize", source, "-o", out, "--samples", 4, "--overwrite", "--no-verify"
    with pytest.MonkeyPatch.context() as patch:
        fail_on_call(patch, Workspace, "save", save, error)
        result = cli(*command)
    assert result.exit_code == status and "the same command continues" in result.stderr
    assert tiny.snapshot(out) == {"earlier": b"kept"}

    done.clear()
    assert cli(*command).exit_code == 0
    # The files are saved in turn: the embedding's shard, then activations and a shard for each block.
    assert done == list(range((save - 2) // 2, 3))
    assert not work.exists() and not (out / "earlier").exists()
    torch.testing.assert_close(tiny.tensors(out), tiny.tensors(tmp_path / "unbroken"), atol=0, rtol=0)


@pytest.mark.parametrize("changed", ["recipe", "source"])
def test_work_for_another_job_is_not_reused(source, out, done, changed):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_on_call(patch, Workspace, "save", 6, KeyboardInterrupt)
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
    with workspace(out, "another job"), pytest.raises(OctavoError, match="Another run"):
        octavo.quantize(source, out, QUICK)
    work.mkdir()
    (work / "notes.txt").write_text("mine")
    with pytest.raises(OctavoError, match="holds something else"):
        octavo.quantize(source, out, QUICK)
    assert tiny.snapshot(work) == {"notes.txt": b"mine"}
