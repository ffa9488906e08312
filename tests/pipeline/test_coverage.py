"""The summary, the card and octavo.json say what became 8-bit, what did not, and what was skipped."""

import json
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import tiny
import torch
from markdown_it import MarkdownIt

import octavo
from octavo import Recipe
from octavo.manifest import Skipped


def record_of(folder):
    return json.loads((folder / "octavo.json").read_text())


def reasons(record):
    return {group["name"]: group["reason"] for group in record["coverage"]["in_float"]}


def assert_counts_the_files(record, folder, blocks="model.layers."):
    """In these bfloat16 checkpoints, every weight once took two bytes."""
    weights = {name: value for name, value in tiny.tensors(folder).items() if not name.endswith("_scale")}
    total = sum(2 * value.numel() for value in weights.values())
    codes = sum(2 * value.numel() for value in weights.values() if value.itemsize == 1)
    matrices = sum(2 * value.numel() for name, value in weights.items() if name.startswith(blocks) and value.ndim > 1)
    coverage = record["coverage"]
    assert (coverage["float_bytes"], coverage["share"], coverage["block_share"]) == (
        total,
        codes / total,
        codes / matrices,
    )
    sizes = [group["bytes"] for group in coverage["in_float"]]
    assert sum(sizes) == total - codes and sizes == sorted(sizes, reverse=True)
    assert sum(group["count"] for group in coverage["in_float"]) == sum(v.itemsize > 1 for v in weights.values())


def test_every_float_tensor_has_its_reason(cli, tmp_path, out):
    source = tiny.save(tmp_path / "source", "qwen3_5_moe")
    tiny.add_draft_head(source)
    flags = "quantize", source, "-o", out, "--scheme", "fp8", "--no-verify", "--ignore", "layers.0.mlp.experts"
    planned, result = json.loads(cli(*flags, "--dry-run", "--json").stdout), cli(*flags)
    record, block = record_of(out), "model.language_model.layers"
    assert_counts_the_files(record, out, block)
    assert planned["coverage"] == record["coverage"] and not record["coverage"]["warning"]
    expected = {
        "model.language_model.embed_tokens.weight": "embedding",
        "lm_head.weight": "head",
        "model.visual.blocks.*.attn.qkv.weight": "tower",
        "mtp.fc.weight": "draft head",
        f"{block}.0.mlp.experts.*.up_proj.weight": "--ignore",
        f"{block}.*.mlp.gate.weight": "router",
        f"{block}.*.linear_attn.in_proj_a.weight": "engines build",
        f"{block}.*.input_layernorm.weight": "not a matrix",
    }
    assert not {name: reasons(record)[name] for name in expected if expected[name] not in reasons(record)[name]}
    for text in result.stdout, (out / "README.md").read_text().replace("\\", ""):
        assert f"{int(1000 * record['coverage']['share']) / 10}% of all weight bytes" in text
        assert "lm_head.weight" in text and "it is the head" in text and "WARNING" not in text.upper()


def test_much_that_stays_float_unasked_is_a_warning(cli, original, out, monkeypatch):
    monkeypatch.setattr("octavo.formats.layout.linear_shape", shape_unless_wide)
    flags = "quantize", original(), "-o", out, "--scheme", "fp8", "--no-verify"
    planned, result = cli(*flags, "--dry-run"), cli(*flags)
    assert_counts_the_files(record_of(out), out)
    warning = record_of(out)["coverage"]["warning"]
    assert warning.startswith("60% of the blocks' matrix bytes") and "model.layers.*.mlp." in warning
    assert all(f"WARNING  {warning}" in run.stdout and "60% of" in run.stderr for run in (planned, result))
    assert f"<strong>Warning: {warning}</strong>" in MarkdownIt().render((out / "README.md").read_text())


def shape_unless_wide(module):
    """As if the MLP's layers were of a class that Octavo does not know."""
    plain = type(module) is torch.nn.Linear and 96 not in module.weight.shape
    return tuple(module.weight.shape) if plain else None


def test_a_budget_and_a_conversion_keep_their_reasons(original, quantized, tmp_path, out):
    limit = record_of(quantized(scheme="fp8"))["verification"]["kl"] / 8
    record = octavo.quantize(original(), out, Recipe(scheme="fp8", format="torchao", max_kl=limit, ignore=["0.mlp"]))
    assert "--ignore" in reasons(record)["model.layers.0.mlp.up_proj.weight"] and not record["coverage"]["warning"]
    moved = sum(group["count"] for group in record["coverage"]["in_float"] if "--max-kl" in group["reason"])
    assert moved == sum(scheme == "float" for scheme in record["layers"].values()) - 4 > 0
    converted = octavo.convert(out, tmp_path / "converted", "compressed-tensors")
    assert_counts_the_files(converted, tmp_path / "converted")
    assert reasons(converted) == reasons(record)

    (out / "octavo.json").unlink()
    foreign = octavo.convert(out, tmp_path / "foreign", "compressed-tensors")
    assert "was float in the quantized checkpoint" in reasons(foreign)["model.layers.*.mlp.up_proj.weight"]
    assert not foreign["coverage"]["warning"]


def test_a_released_checkpoint_gains_its_shares_when_converted(out):
    record = octavo.convert(Path(__file__).parents[1] / "released/format-1/checkpoint", out, "compressed-tensors")
    assert 0 < record["coverage"]["share"] < 1 and record["skipped"] == []


@pytest.mark.parametrize("dry_run", [False, True])
def test_whatever_a_job_skips_is_shown(cli, original, tmp_path, out, monkeypatch, dry_run):
    skipped = [Skipped("smoothing", [f"model.layers.{index}.mlp.up_proj"], "a <b>|</b> reason") for index in range(3)]
    skipped.append(Skipped("R1", [], "it would change the output"))
    pipeline = import_module("octavo.pipeline.quantize")
    prepare = pipeline.prepare
    monkeypatch.setattr(pipeline, "prepare", lambda *arguments: replace(prepare(*arguments), skipped=skipped))
    result = cli("quantize", original(), "-o", out, "--scheme", "fp8", "--no-verify", *["--dry-run"] * dry_run)
    assert "Skipped  smoothing, in model.layers.*.mlp.up_proj (3): a <b>|</b> reason" in result.stdout
    assert "R1, in the whole model: it would" in result.stdout and "Skipping R1" in result.stderr
    if not dry_run:
        converted = octavo.convert(out, tmp_path / "converted", "torchao")
        assert [Skipped(**skip) for skip in converted["skipped"]] == skipped
        assert "<td>a &lt;b&gt;|&lt;/b&gt; reason</td>" in MarkdownIt("js-default", {"html": True}).render(
            converted["card"]
        )
