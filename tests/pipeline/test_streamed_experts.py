"""With a tiny limit, the experts of tiny models are streamed. The same run with whole blocks is the judge."""

import weakref
from pathlib import Path

import expert_layouts
import pytest
import ranks
import tiny
import torch
from interruption import fail_on_call, shards

import octavo
from octavo import OctavoError, Recipe
from octavo.formats import sharding
from octavo.models import streaming
from octavo.models.experts import Expert
from octavo.pipeline import block_cache

FEW = {"samples": 4, "seq_len": 64}
GPTQ = {"method": "gptq", **FEW}
TWO_EXPERTS = 2 * 3 * 64 * 32


def stream(patch, weights=1):
    patch.setattr(streaming, "GROUP_WEIGHTS", weights)
    patch.setattr(streaming, "GPU_GROUP_WEIGHTS", weights)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("model_type", "choices"),
    [
        ("gpt_oss", {**GPTQ, "rotate": "r1r2"}),
        *(full(name, GPTQ) for name in expert_layouts.LAYOUTS if name != "gpt_oss"),
        full("qwen2_moe", {**FEW, "static": True, "kv_cache": "fp8"}),
        full("qwen3_moe", {"scheme": "fp8", "rotate": "r1r2"}),
        full("qwen3_moe", {**GPTQ, "max_kl": 1e-4}),
        full("mixtral", {**FEW, "method": "autoround", "steps": 2}),
        full("mixtral", {**GPTQ, "ignore": "layers.0.*.experts"}),
    ],
    ids=str,
)
def test_streaming_changes_no_byte(tmp_path, monkeypatch, model_type, choices):
    source = (expert_layouts if model_type in expert_layouts.LAYOUTS else tiny).save(tmp_path / "source", model_type)
    whole = octavo.quantize(source, tmp_path / "whole", Recipe(**choices), verify=False)
    stream(monkeypatch, TWO_EXPERTS)
    streamed = octavo.quantize(source, tmp_path / "streamed", Recipe(**choices), verify=False)
    assert shards(tmp_path / "streamed") == shards(tmp_path / "whole")
    assert all(streamed[key] == whole[key] for key in ("experts", "skipped", "layers"))


def test_few_experts_are_in_memory_and_more_samples_read_them_no_more_often(original, tmp_path, monkeypatch):
    alive, counts, real = weakref.WeakSet(), [], streaming.accelerate

    def note(expert):
        assert isinstance(expert, Expert)
        alive.add(expert.up_proj.weight.untyped_storage())
        counts.append(len(alive))
        return real(expert)

    monkeypatch.setattr(streaming, "accelerate", note)
    stream(monkeypatch)
    reads = []
    for samples in 2, 6:
        counts.clear()
        recipe = Recipe(**GPTQ | {"samples": samples})
        octavo.quantize(original("qwen3_moe"), tmp_path / str(samples), recipe, verify=samples == 2)
        reads.append(len(counts))
        assert max(counts) == 1
    assert 0 < reads[1] < reads[0]


@pytest.mark.full
def test_verification_and_the_dry_run(original, tmp_path, monkeypatch):
    def run(name, **options):
        return octavo.quantize(original("qwen3_moe"), tmp_path / name, Recipe(**GPTQ), **options)

    whole, whole_plan = run("whole"), run("plan", dry_run=True)
    stream(monkeypatch)
    streamed, plan = run("streamed"), run("plan", dry_run=True)
    assert streamed["verification"]["kl"] == pytest.approx(whole["verification"]["kl"], rel=0.05)
    assert plan["seconds"].keys() == whole_plan["seconds"].keys()
    assert plan["disk_bytes"] > whole_plan["disk_bytes"] and plan["memory_bytes"] <= whole_plan["memory_bytes"]


@pytest.mark.full
@pytest.mark.parametrize(("owner", "name", "call"), [(block_cache, "save_group", 6), (block_cache, "drop_tensors", 4)])
def test_an_interrupted_run_continues(original, tmp_path, out, monkeypatch, owner, name, call):
    monkeypatch.setattr(sharding, "SHARD_BYTES", 20_000)
    source, recipe = original("qwen3_moe"), Recipe(**GPTQ)
    octavo.quantize(source, tmp_path / "whole", recipe, verify=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stream(patch)
        fail_on_call(patch, owner, name, call, KeyboardInterrupt)
        octavo.quantize(source, out, recipe, verify=False)
    assert list(Path(f"{out}.partial").glob("experts-*"))
    # Another device has other groups.
    stream(monkeypatch, TWO_EXPERTS)
    octavo.quantize(source, out, recipe, verify=False)
    assert shards(out) == shards(tmp_path / "whole")


@pytest.mark.full
def test_ranks_stream_too(original, tmp_path):
    flags = "--method", "gptq", "--samples", 2, "--seq-len", 96, "--no-verify"
    for name, before in ("whole", None), ("streamed", ranks.stream_experts):
        ended = ranks.run(3, original("qwen3_moe"), "-o", tmp_path / name, *flags, before=before)
        assert [one.status for one in ended] == [0] * 3, ended
    assert shards(tmp_path / "streamed") == shards(tmp_path / "whole")


def test_a_broken_expert_is_named(tmp_path, out, monkeypatch):
    source = tiny.save(tmp_path / "source", "qwen3_moe")
    name = max(name for name in tiny.tensors(source) if ".experts." in name)
    tiny.edit_tensors(source, lambda tensors: tensors[name].view(-1)[-1].fill_(torch.nan))
    stream(monkeypatch)
    with pytest.raises(OctavoError, match=f"{name} .* holds NaN"):
        octavo.quantize(source, out, Recipe(**FEW))


def test_no_shard_grows_with_the_number_of_experts(tmp_path, out, monkeypatch):
    source = tiny.save(tmp_path / "source", "qwen3_moe", num_experts=32)
    octavo.quantize(source, tmp_path / "whole", Recipe(scheme="fp8"), verify=False)
    monkeypatch.setattr(sharding, "SHARD_BYTES", 50_000)
    octavo.quantize(source, out, Recipe(scheme="fp8"), verify=False)
    assert max(map(len, shards(out).values())) < 60_000
    assert torch.equal(tiny.logits(tiny.pretrained(out)), tiny.logits(tiny.pretrained(tmp_path / "whole")))
