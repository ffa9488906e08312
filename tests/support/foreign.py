"""Checkpoints in the layouts that other tools publish, made from a float model with plain torch."""

import json
import re
import shutil

import tiny
import torch
from torch.nn.functional import pad

import octavo

# Sizes that blocks of 32 divide, so that tiny models have several blocks.
BLOCK = 32
BLOCK_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
LINEAR = re.compile(r"\.\d+\..*(proj(_with_mqa)?|\.w[123])\.weight$")


def in_tiles(weight, rows, columns, dtype=torch.float8_e4m3fn, powers_of_two=False):
    """The codes, the grid of scales and the values that they stand for. Leading axes count experts."""
    n, k = weight.shape[-2:]
    rows, columns, limit = rows or n, columns or k, 127 if dtype == torch.int8 else 448
    tiles = pad(weight.float(), (0, -k % columns, 0, -n % rows)).unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    scales = tiles.abs().amax((-3, -1)) / limit
    if powers_of_two:
        scales = scales.log2().ceil().exp2()
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :n, :k]
    values = (weight.float() / spread).clamp(-limit, limit)
    codes = (values.round() if dtype == torch.int8 else values).to(dtype)
    return codes, scales, codes.float() * spread


def exponents(scales):
    return (scales.log2() + 127).to(torch.uint8)


def rewrite(source, out, encode, config=None, pattern=LINEAR):
    """`encode(name, weight)` gives the tensors that replace a weight, and its decoded values.

    Returns the checkpoint, and a float32 model that has those values.
    """
    decoded = out.with_name(f"{out.name}-decoded")
    for folder in out, decoded:
        shutil.copytree(source, folder)
    results = {name: encode(name, value) for name, value in tiny.tensors(source).items() if pattern.search(name)}
    assert results

    def replace(tensors):
        for name, (stored, _) in results.items():
            del tensors[name]
            tensors |= {key: value.contiguous() for key, value in stored.items()}

    tiny.edit_tensors(out, replace)
    tiny.edit_tensors(
        decoded, lambda tensors: tensors.update({name: v.contiguous() for name, (_, v) in results.items()})
    )
    if config:
        tiny.edit_config(out, quantization_config=config)
    return out, decoded


def block_fp8(source, out, size=BLOCK, pattern=LINEAR, **config):
    """As DeepSeek and Qwen publish it. With a pattern that matches stacks, as Qwen3-VL's experts are."""

    def encode(name, weight):
        codes, scales, values = in_tiles(weight, size, size)
        return {name: codes, f"{name}_scale_inv": scales}, values

    return rewrite(source, out, encode, BLOCK_CONFIG | {"weight_block_size": [size, size]} | config, pattern)


def per_tensor_fp8(source, out, static=False):
    """As AutoFP8 wrote it."""

    def encode(name, weight):
        codes, scale, values = in_tiles(weight, None, None)
        inputs = {name.replace(".weight", ".input_scale"): torch.tensor(0.05)} if static else {}
        return {name: codes, f"{name}_scale": scale.reshape(()), **inputs}, values

    config = {"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}
    return rewrite(source, out, encode, config | {"ignored_layers": ["lm_head"]})


def modelopt(source, out, algorithm="FP8", cache=None):
    """With only hf_quant_config.json, as NVIDIA's earlier releases have."""

    def encode(name, weight):
        layer, inputs = name.removesuffix(".weight"), torch.tensor(0.05)
        if algorithm == "FP8":
            codes, scale, values = in_tiles(weight, None, None)
            return {name: codes, f"{name}_scale": scale.reshape(()), f"{layer}.input_scale": inputs}, values
        factors = torch.linspace(0.5, 2, weight.shape[1])
        codes, scales, values = in_tiles(weight / factors, 1, None, torch.int8)
        stored = {
            f"{name}_scale": scales[:, 0],
            f"{layer}.input_scale": inputs * 2,
            f"{layer}.pre_quant_scale": factors,
        }
        return {name: codes, **stored}, values * factors

    folders = rewrite(source, out, encode)
    if cache:
        keys = [name for name in tiny.tensors(out) if name.endswith(("k_proj.weight", "v_proj.weight"))]
        scales = {re.sub(r"(.)_proj.weight", r"\1_proj.\1_scale", name): torch.tensor(0.02) for name in keys}
        tiny.edit_tensors(out, lambda tensors: tensors.update(scales))
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": cache, "exclude_modules": ["lm_head"]}
    described = {"producer": {"name": "modelopt", "version": "0.23.0"}, "quantization": settings}
    (out / "hf_quant_config.json").write_text(json.dumps(described))
    return folders


def mxfp4(source, out):
    """gpt-oss with random MXFP4 experts, which transformers decodes."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)

    def encode(name, stack):
        count, k, n = stack.shape
        blocks = torch.randint(256, (count, n, k // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 123, (count, n, k // 32), generator=generator, dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": floats}
    return rewrite(source, out, encode, config, re.compile(r"experts\.(gate_up|down)_proj$"))


def lone_gguf(source, own, path):
    """Octavo's GGUF of `source`, written to `own`, and copied to `path` without what only Octavo records in it."""
    tiny.add_merges(source)
    octavo.quantize(source, own, octavo.Recipe(format="gguf"), verify=False)
    path.write_bytes((own / "model.gguf").read_bytes().replace(b"octavo.source_tensors", b"others.source_tensors"))
    return path


def with_input_symmetry(checkpoint, out, symmetric):
    """A copy of a compressed-tensors checkpoint, whose config says this of every layer's activations."""
    shutil.copytree(checkpoint, out, ignore=shutil.ignore_patterns("octavo.json"))
    settings = tiny.config(out)["quantization_config"]
    for group in settings["config_groups"].values():
        group["input_activations"]["symmetric"] = symmetric
    tiny.edit_config(out, quantization_config=settings)
    return out
