"""Ways in which a tiny Llama's checkpoint goes wrong, each with the finding that it must give."""

import shutil

import tiny
import torch

LAYER = "model.layers.1.self_attn.q_proj"


def _tensors(change):
    return lambda folder: tiny.edit_tensors(folder, change)


def _quantization(change):
    def edit(folder):
        config = tiny.config(folder)["quantization_config"]
        change(config)
        tiny.edit_config(folder, quantization_config=config)

    return edit


def _to_float(layer):
    def change(tensors):
        scales = tensors.pop(f"{layer}.weight_scale")
        tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"].to(scales.dtype) * scales

    return _tensors(change)


def _half_a_group(folder):
    _to_float(LAYER)(folder)
    _quantization(lambda config: config["ignore"].append(LAYER))(folder)


def _cut(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def _no_tokenizer(folder):
    (folder / "tokenizer.json").unlink()


DAMAGES = {
    "cut": (_cut, "damaged-weights"),
    "stray-scale": (
        _tensors(lambda tensors: tensors.update({"model.embed_tokens.weight_scale": torch.ones(272, 1)})),
        "config-against-tensors",
    ),
    "stray-tensor": (
        _tensors(lambda tensors: tensors.update({"model.layers.0.mlp.extra.weight": torch.ones(4)})),
        "stray-tensors",
    ),
    "no-scale": (
        _tensors(lambda tensors: tensors.pop("model.layers.0.mlp.down_proj.weight_scale")),
        "config-against-tensors",
    ),
    "no-norm": (_tensors(lambda tensors: tensors.pop("model.norm.weight")), "config-against-tensors"),
    "half-a-group": (_half_a_group, "fused-group"),
    "undeclared-float": (_to_float("model.layers.1.mlp.down_proj"), "undeclared-float"),
    "wrongly-ignored": (_quantization(lambda config: config["ignore"].append("re:.*o_proj")), "config-against-tensors"),
    "no-config": (lambda folder: tiny.edit_config(folder, quantization_config=None), "config-against-tensors"),
    "wrong-width": (lambda folder: tiny.edit_config(folder, intermediate_size=256), "config-against-tensors"),
    "zero-scale": (
        _tensors(lambda tensors: tensors["model.layers.0.mlp.down_proj.weight_scale"].zero_()),
        "zero-scale",
    ),
    "nan-scale": (_tensors(lambda tensors: tensors[f"{LAYER}.weight_scale"][3].fill_(torch.nan)), "non-finite-scale"),
    "no-tokenizer": (_no_tokenizer, "no-tokenizer"),
    "cut-tokenizer": (lambda folder: (folder / "tokenizer.json").write_text('{"version": '), "damaged-side-file"),
}


def copy(checkpoint, folder):
    """Without `octavo.json`, whose hashes would give any damage away."""
    return shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("octavo.json"))


def damaged(checkpoint, folder, name):
    DAMAGES[name][0](copy(checkpoint, folder))
    return folder


def ids(result, level="error"):
    return [entry["id"] for entry in result["findings"] if entry["level"] == level]


def finding(result, id):
    (match,) = (entry for entry in result["findings"] if entry["id"] == id)
    return match
