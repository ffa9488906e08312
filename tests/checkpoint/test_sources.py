"""What a source's folder holds besides the model: adapters, other weights, private files, and later changes."""

import json
import os
import re
import shutil
from pathlib import Path

import damage
import peft
import pytest
import tiny
import torch
import transformers

import octavo
from octavo import OctavoError, Recipe
from octavo.checkpoint import fingerprint, folder
from octavo.checkpoint.source import locate
from octavo.evaluation import quality
from octavo.pipeline import output

FP8 = Recipe(scheme="fp8")
LAYER = "model.layers.1.mlp.up_proj.weight"


def add_adapter(model, place):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny.pretrained(model), config).save_pretrained(place)


def test_an_adapter_beside_a_checkpoint(original, quantized, tmp_path, out):
    add_adapter(original(), damage.copy(quantized(), out))
    for call in lambda: octavo.load(out), lambda: octavo.convert(out, tmp_path / "other", "torchao"):
        with pytest.raises(OctavoError, match="PEFT adapter"):
            call()
    assert damage.ids(octavo.check(out)) == ["adapter"]


def test_an_adapters_config_alone(source, quantized, tmp_path, out):
    (source / "adapter_config.json").write_text("{}")
    with pytest.raises(OctavoError, match="without the adapter's weights"):
        octavo.quantize(source, out)
    # The first release wrote such checkpoints.
    (shutil.copytree(quantized(), out) / "adapter_config.json").write_text("{}")
    assert damage.ids(octavo.check(out), "warning") == ["adapter"]
    assert octavo.convert(out, tmp_path / "new", "compressed-tensors")["files_left_out"] == ["adapter_config.json"]


@pytest.mark.parametrize("named", [None, "tuned.safetensors"])
def test_of_two_sets_of_weights_transformers_choice_is_used_and_named(cli, source, tmp_path, out, named):
    other = tiny.save(tmp_path / "other", saving={"max_shard_size": "100KB"}, initializer_range=0.05)
    for path in other.glob("model*"):
        shutil.copy(path, source)
    if named:
        shutil.copy(tiny.save(tmp_path / "tuned", initializer_range=0.04) / "model.safetensors", source / named)
        tiny.edit_config(source, transformers_weights=named)
    saying = f"more than one set of weights. {named or 'model.safetensors'} is used, and not model-00001"
    assert saying in cli("quantize", source, "-o", out, "--scheme", "w8a16").stderr
    assert saying in cli("eval", out, "--samples", 1).stderr and saying in cli("check", source).stdout
    assert tiny.error(tiny.logits(tiny.pretrained(out)), tiny.logits(tiny.pretrained(source))) < 0.05


PRIVATE = [
    *("train.jsonl", "train.json", "eval.txt", "train.py", "run.sh", "notes.md", "ds_config.json", "licenses.csv"),
    *("trainer_state.json", "all_results.json", "training_args.bin", "word2vec.model", "loss.png", "params.json"),
    *("wandb/run-1/files/config.yaml", "runs/May1/events.out.tfevents.1", "checkpoint-500/tokenizer.json"),
    *("license_key.txt", "notices.jsonl.gz", "LICENSES.csv", "licenses/scan.jpeg", "01_Baseline/model.safetensors"),
    *("data/config.json", "data/LICENSE", "2_Dense/notes.txt", "archive/config.json", "helpers/unused.py"),
]
NEEDED = {
    "LICENSE.txt": "",
    "MODEL_LICENSE": "",
    "LICENSE-APACHE-2.0": "",
    "Tongyi Qianwen LICENSE AGREEMENT": "",
    "Notice.md": "",
    "USE_POLICY.md": "",
    "THIRD_PARTY_NOTICES.txt": "",
    "LICENSES/MIT.txt": "",
    "preprocessor_config.json": '{"auto_map": {"AutoImageProcessor": "pictures.Processor"}}',
    "pictures.py": "import torch\nfrom .helpers import resize",
    "helpers/__init__.py": "",
    "helpers/resize.py": "from ..shared import SIZE",
    "shared.py": "VOCAB_FILES_NAMES = {'vocab_file': 'words.list'}",
    "words.list": "",
    "modeling_mine.py": "def build():\n    from . import layers\nraise SystemExit",
    "layers.py": "from .modeling_mine import build",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    "tokenizer.model.v3": "",
    "modules.json": '[{"path": "", "type": "custom_st.Transformer"}, {"path": "2_Dense", "type": "st.Dense"}]',
    "custom_st.py": "not ( Python",
    "2_Dense/config.json": "{}",
    "2_Dense/model.safetensors": "",
}


def test_only_the_models_files_reach_the_checkpoint(cli, source, original, quantized, tmp_path, out):
    tiny.write(source, NEEDED | dict.fromkeys(PRIVATE, "private"))
    tiny.edit_config(source, auto_map={"AutoModel": "modeling_mine.Model", "AutoConfig": "other/repo--train.Config"})
    printed = cli("quantize", source, "-o", out, "--scheme", "fp8").stdout
    assert tiny.snapshot(out).keys() == tiny.snapshot(quantized()).keys() | NEEDED.keys()
    assert json.loads((out / "octavo.json").read_text())["files_left_out"] == sorted(PRIVATE)
    assert re.search(r"Left out +01_Baseline/, 2_Dense/, LICENSES.csv, all_results.json, archive/, .* more", printed)
    assert "train." not in (out / "README.md").read_text()

    (out / "my-notes.txt").write_text("private")
    assert octavo.convert(out, tmp_path / "other", "torchao")["files_left_out"] == ["my-notes.txt"]
    assert tiny.snapshot(tmp_path / "other").keys() == tiny.snapshot(out).keys() - {"my-notes.txt"}


def test_every_vocabulary_file_of_transformers_is_a_side_file():
    names = set()
    for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"):
        for table in re.findall(r"(?m)^VOCAB_FILES_NAMES = (\{[^}]*\})", path.read_text()):
            names.update(re.findall(r': "([^"]+)"', table))
    assert len(names) > 15 and not {name for name in names if not folder.LOADER_FILES.fullmatch(name)}


def test_private_files_that_the_first_release_copied_may_be_deleted(source, out, monkeypatch):
    tiny.write(source, {"train.jsonl": "{}", "runs/log": "", "LICENSE": ""})
    with monkeypatch.context() as patch:
        patch.setattr(output, "side_files", lambda _, names: [name for name in names if name != "model.safetensors"])
        assert "train.jsonl" in octavo.quantize(source, out, FP8, verify=False)["files"]
    (out / "train.jsonl").unlink()
    (out / "runs/log").write_text("changed")
    assert octavo.check(out)["findings"] == []
    (out / "LICENSE").unlink()
    assert damage.ids(octavo.check(out)) == ["file-missing"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("generation_config.json", '{"eos_token_id": 2,}'),
        ("generation_config.json", '{"max_new_tokens": -1}'),
        ("tokenizer_config.json", "[]"),
        ("tokenizer.json", "{}"),
        ("special_tokens_map.json", "{"),
    ],
)
def test_what_check_would_fail_is_refused_before_the_work(source, quantized, tmp_path, out, name, text):
    checkpoint = damage.copy(quantized(), tmp_path / "checkpoint")
    for place in source, checkpoint:
        (place / name).write_text(text)
    assert damage.ids(octavo.check(checkpoint)) == ["damaged-side-file"]
    with pytest.raises(OctavoError, match=name):
        octavo.quantize(source, out, FP8, verify=False)
    with pytest.raises(OctavoError, match=name):
        octavo.convert(checkpoint, out, "torchao")
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("model_type", "name", "sound"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.cos_cached", True),
        ("llama", "model.layers.0.self_attn.rotary_emb.sin_cached", True),
        ("llama", "model.layers.0.mlp.extra.weight", False),
        ("gpt_neox", "gpt_neox.layers.0.attention.bias", True),
        ("gpt_neox", "gpt_neox.layers.0.mlp.extra.weight", True),
        ("gpt_neox", "gpt_neox.layers.0.mlp.dense_h_to_4h.input_scale", False),
    ],
)
def test_quantize_and_check_agree_on_tensors_that_the_model_does_not_load(tmp_path, out, model_type, name, sound):
    source = tiny.save(tmp_path / "source", model_type)
    tiny.edit_tensors(source, lambda tensors: tensors.update({name: torch.ones(8, 8)}))
    assert octavo.check(source)["ok"] == sound
    if sound:
        octavo.quantize(source, out, FP8, verify=False)
        assert octavo.check(out)["ok"]
    else:
        with pytest.raises(OctavoError, match=f"no place for {name}"):
            octavo.quantize(source, out, FP8, verify=False)


def retrain(source):
    """One value changes, and the file's size and time do not."""
    before = (source / "model.safetensors").stat()
    tiny.edit_tensors(source, lambda tensors: tensors[LAYER][5, 7].add_(1))
    os.utime(source / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (source / "model.safetensors").stat().st_size == before.st_size


def test_figures_against_a_changed_source_stay_off_the_card(cli, source, tmp_path, out):
    octavo.quantize(source, out, FP8)
    moved = shutil.copytree(source, tmp_path / "backup/source")
    (recipe := tmp_path / "recipe.yaml").write_text(f"model: {source}\nscheme: fp8")
    assert octavo.check(out, recipe=recipe)["provenance"]
    retrain(source)
    before = tiny.snapshot(out)
    result = cli("eval", out, "--samples", 2, "--report", tmp_path / "report")
    assert "has changed since out was made from it" in result.stderr and tiny.snapshot(out) == before
    assert "The original has changed" in (tmp_path / "report/README.md").read_text()
    assert not octavo.check(out, recipe=recipe)["provenance"]

    result = cli("eval", out, "--samples", 2, "--base", moved)
    assert "quantizing cost" not in result.stderr and "KL divergence, mean" in (out / "README.md").read_text()
    result = cli("eval", out, "--samples", 2, "--base", source.rename(tmp_path / "tuned"))
    assert "is not the model that out was made from" in result.stderr


@pytest.mark.parametrize("changed", [False, True])
def test_a_resume_goes_by_the_contents(cli, source, out, monkeypatch, changed):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(quality, "measure", interrupt)
        assert cli("quantize", source, "-o", out, "--scheme", "fp8").exit_code == 130
    if changed:
        retrain(source)
    printed = cli("quantize", source, "-o", out, "--scheme", "fp8").stderr
    assert ("Starting again" in printed, "3 of 3 blocks are done" in printed) == (changed, not changed)


def test_a_source_that_is_saved_again_during_the_run(source, out, monkeypatch):
    monkeypatch.setattr(
        output, "make_loadable", lambda *_: tiny.edit_tensors(source, lambda tensors: tensors[LAYER].neg_())
    )
    with pytest.raises(OctavoError, match="changed during the run"):
        octavo.quantize(source, out, FP8, verify=False)
    assert not list(out.parent.glob("out*"))


def test_the_fingerprint_is_of_the_model_and_not_of_its_files(source, original, tmp_path):
    expected = fingerprint.fingerprint(locate(original()))
    sharded = tiny.save(tmp_path / "sharded", saving={"max_shard_size": "50KB"})
    tiny.edit_config(sharded, transformers_version="9.0")
    torch.save(tiny.tensors(source), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    assert fingerprint.fingerprint(locate(sharded)) == fingerprint.fingerprint(locate(source)) == expected
    tiny.edit_config(sharded, rms_norm_eps=0.1)
    assert fingerprint.fingerprint(locate(sharded)) != expected


def test_a_sampled_fingerprint_sees_any_trained_tensor_and_any_new_token(source, monkeypatch):
    for name, size in {"SAMPLE_BYTES": 5000, "PIECE_BYTES": 2048, "LEAST_BYTES": 16}.items():
        monkeypatch.setattr(fingerprint, name, size)
    seen = {fingerprint.fingerprint(locate(source))}
    for name in (names := list(tiny.tensors(source))):
        rows = slice(77, 78) if "embed" in name else slice(None)
        tiny.edit_tensors(source, lambda tensors, name=name, rows=rows: tensors[name][rows].mul_(1.02))
        seen.add(fingerprint.fingerprint(locate(source)))
    assert len(seen) == len(names) + 1
