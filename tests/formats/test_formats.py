"""`--format`: each layout holds the same weights, and what it cannot hold is refused before any work."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny import GGUF_FAMILIES

import octavo
from octavo import OctavoError, Recipe
from octavo.checkpoint.store import Stored
from octavo.checkpoint.views import Quantized
from octavo.formats import autogptq, compressed_tensors, decoding, sharding
from octavo.formats.format import ItemReader
from octavo.formats.layout import Layer, Layout
from octavo.formats.sharding import Shard
from octavo.pipeline import loop
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight

CASES = [
    (name, {"format": "torchao", "ignore": "experts"} if "mo" in name or "mix" in name else {"format": "torchao"})
    for name in tiny.FAMILIES
]
CASES += [(name, {"format": layout}) for name in tiny.FAMILIES for layout in ("auto-round", "ascend")]
CASES += [(name, {"format": "gguf"}) for name in GGUF_FAMILIES]
CASES += [
    ("gpt2", {"format": "gptq"}),
    ("llama", {"format": "torchao", "scheme": "fp8", "method": "gptq", "rotate": "r1r2"}),
    ("llama", {"format": "gptq", "group_size": 32, "method": "autoround", "steps": 3}),
    ("llama", {"format": "gguf", "method": "gptq", "rotate": "r1r2", "dtype": "float16"}),
    ("llama", {"format": "gguf", "max_kl": 2e-5}),
    ("llama", {"format": "ascend", "static": True, "dtype": "float16"}),
    ("llama", {"format": "ascend", "max_kl": 2e-4}),
    ("qwen3_5", {"format": "ascend", "scheme": "w8a16", "dtype": "float16"}),
    ("mixtral", {"format": "gguf", "ignore": ["experts", "lm_head", "q_proj"]}),
]


@pytest.mark.parametrize(("model_type", "choices"), CASES, ids=str)
def test_every_format_reloads_as_the_model(original, out, monkeypatch, model_type, choices):
    monkeypatch.setattr(sharding, "SHARD_BYTES", 100_000)
    record = octavo.quantize(original(model_type), out, Recipe(samples=3, **choices))
    assert (
        record["format"] == choices["format"]
        and f"The format is {choices['format']}." in (out / "README.md").read_text()
    )
    expected = tiny.logits(tiny.pretrained(original(model_type)))
    assert 1e-4 < tiny.typical_error(tiny.logits(octavo.load(out)), expected) < 0.2


@pytest.mark.parametrize(
    ("model_type", "choices", "saying"),
    [
        ("llama", {"format": "gptq", "scheme": "w8a8"}, "w8a8. Use --format compressed-tensors or torchao or ascend."),
        ("llama", {"format": "gguf", "scheme": "fp8"}, "fp8. Use --format compressed-tensors or torchao."),
        ("llama", {"format": "gguf", "group_size": 16}, "no layout for w8a16-g16"),
        ("llama", {"format": "torchao", "static": True}, "Use --format compressed-tensors or ascend."),
        ("llama", {"format": "ascend", "kv_cache": "fp8"}, "KV cache. Use --format compressed-tensors."),
        ("llama", {"format": "ascend", "scheme": "w8a16", "group_size": 32}, "no layout for w8a16-g32"),
        ("llama", {"format": "mobilint", "dtype": "bfloat16"}, "too coarse"),
        ("mixtral", {"format": "torchao"}, "--ignore experts"),
        ("mixtral", {"format": "ascend", "scheme": "w8a16"}, "only in dynamic w8a8"),
        ("mixtral", {"format": "ascend", "max_kl": 0.01}, "only in dynamic w8a8"),
        ("qwen3_moe", {"format": "gguf"}, "dense blocks among the sparse"),
        ("phi3", {"format": "gguf"}, "not phi3"),
        ("gpt2", {"format": "torchao"}, "Conv1D"),
    ],
    ids=str,
)
def test_a_misfit_is_refused_before_calibration(original, out, monkeypatch, model_type, choices, saying):
    monkeypatch.setattr(loop, "quantize_blocks", None)
    with pytest.raises(OctavoError, match=saying) as caught:
        octavo.quantize(original(model_type), out, Recipe(method="gptq", **choices))
    assert caught.value.exit_status == 2 and not list(out.parent.iterdir())


@pytest.mark.parametrize("layout", ["torchao", "gptq", "ascend", "gguf", "mobilint"])
def test_the_forecast_knows_each_formats_size(original, out, layout):
    recipe = Recipe(format=layout, samples=3, dtype="float16")
    forecast = octavo.quantize(original(), out, recipe, dry_run=True)
    files = octavo.quantize(original(), out, recipe, verify=False)["files"]
    assert forecast["output_bytes"] == pytest.approx(sum(file["bytes"] for file in files.values()), rel=0.25)


def test_widths_that_loaders_cannot_take_are_refused(tmp_path, out):
    source = tiny.save(tmp_path / "source", intermediate_size=40)
    for layout in "gptq", "gguf":
        with pytest.raises(OctavoError, match=r"32 divides.*mlp"):
            octavo.quantize(source, out, Recipe(format=layout))
        octavo.quantize(source, out / layout, Recipe(format=layout, ignore="mlp"))
        out = tmp_path / "next"


def test_the_gguf_library_reads_the_same_weights(quantized):
    folder = quantized("qwen2", format="gguf")
    theirs = {tensor.name: tensor for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 3)
    modules = octavo.load(folder).named_modules()
    layers = {name: layer for name, layer in modules if hasattr(layer, "weight") and not name.endswith(".table")}
    assert len(layers) == 3 + 3 * 9
    for name, layer in layers.items():
        tensor = theirs[f"{names.get_name(name)}.weight"]
        assert tensor.tensor_type.name == ("F32" if "norm" in name else "Q8_0")
        assert numpy.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), layer.weight.numpy())


def test_ascend_keeps_the_tower_in_float_and_lists_every_tensor(quantized):
    folder = quantized("qwen3_5", format="ascend", scheme="w8a16", dtype="float16")
    types, tensors = json.loads((folder / "quant_model_description.json").read_text()), tiny.tensors(folder)
    assert {types[name] for name in tensors if ".visual." in name} == {"FLOAT"} and tensors.keys() <= types.keys()
    assert {value.dtype for name, value in tensors.items() if types[name] == "FLOAT"} == {torch.float16}
    config = tiny.config(folder)
    assert "quantization_config" not in config and config["dtype"] == "float16"


def test_a_value_beyond_float16_is_named(source, out):
    tiny.edit_tensors(source, lambda found: found["model.norm.weight"].fill_(1e6))
    with pytest.raises(OctavoError, match=r"model\.norm\.weight has values beyond the range of float16"):
        octavo.quantize(source, out, Recipe(scheme="w8a16", dtype="fp16"))


def test_mobilint_gets_a_float_model_on_a_grid_and_its_embedded_samples(original, tmp_path, out):
    text = "One sample, whose embedding can be worked out again."
    (tmp_path / "text.txt").write_text(text)
    record = octavo.quantize(original("qwen3"), out, Recipe(format="mobilint", calib=tmp_path / "text.txt"))
    assert (record["recipe"]["method"], record["recipe"]["rotate"]) == ("gptq", "r1r2")
    assert "That side is untried" in (out / "README.md").read_text()
    model, table = tiny.pretrained(out), torch.load(out / "embedding.pt", weights_only=True)
    assert torch.equal(table, model.model.embed_tokens.weight)
    assert max(len(row.unique()) for row in model.model.layers[0].mlp.down_proj.weight) < 96  # of 96, on 256 levels
    (sample,) = (torch.from_numpy(numpy.load(path)) for path in (out / "calibration").iterdir())
    expected = tiny.logits(tiny.pretrained(original("qwen3")), torch.tensor([tiny.tokenizer().encode(text)]))
    assert tiny.typical_error(model(inputs_embeds=sample).logits[0].detach(), expected) < 0.03


@given(st.integers(1, 9), st.integers(1, 23), st.integers(0, 99))
def test_packing_is_the_librarys(rows, width, seed):
    from compressed_tensors.compressors import pack_to_int32

    codes = torch.randint(-128, 128, (rows, width), generator=torch.Generator().manual_seed(seed), dtype=torch.int8)
    packed = compressed_tensors.pack(codes)
    assert torch.equal(packed, pack_to_int32(codes, 8)) and torch.equal(compressed_tensors.unpack(packed, width), codes)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 50), st.integers(1, 50))
def test_short_last_groups_become_even_ones(n, k, rows, columns):
    values = torch.arange(-(-n // rows) * -(-k // columns)).view(-(-n // rows), -1)
    spread = decoding.expand(values, (n, k), rows, columns)
    expected = values.repeat_interleave(rows, 0)[:n].repeat_interleave(columns, 1)[:, :k]
    assert torch.equal(spread.repeat_interleave(decoding.even_group_size(k, columns) or k, 1), expected)


class Held(Stored):
    def read(self):
        return self.file


@given(
    st.sampled_from([compressed_tensors.FORMAT, autogptq.GPTQ, autogptq.AUTO_ROUND]),
    st.builds(
        Scheme.named,
        st.sampled_from(["w8a8", "w8a16", "fp8", "fp8a16"]),
        st.sampled_from([None, 4, 8]),
        asymmetric_weights=st.booleans(),
    ),
    st.integers(1, 3),
    st.integers(2, 4),
    st.integers(0, 99),
)
def test_a_layer_comes_back_as_it_went(layout, scheme, rows, columns, seed):
    scheme = scheme if layout.holds(scheme) else Scheme.named("w8a16", scheme.group_size)
    scheme, (n, k) = (
        replace(scheme, asymmetric_weights=scheme.asymmetric_weights and not scheme.is_fp8),
        (4 * rows, 8 * columns),
    )
    generator = torch.Generator().manual_seed(seed)
    codes, zeros = (torch.randint(-128, 128, (n, width), generator=generator).char() for width in (k, scheme.groups(k)))
    codes = codes.to(torch.float8_e4m3fn) if scheme.is_fp8 else codes
    scales = torch.randn(zeros.shape, generator=generator).half()
    weight = QuantizedWeight(codes, scales, scheme, zeros=zeros if scheme.asymmetric_weights else None)
    layer = Layer("layers.0.x", "layers.0.x", (n, k), torch.float16, False, scheme)
    model = SimpleNamespace(
        skeleton=torch.nn.Module(),
        store={layer.key: torch.empty(n, k)},
        source=SimpleNamespace(config={}),
        stored_as={layer.key: layer.key, "embedding.weight": "embedding.weight"},
        converted={},
        duplicates={},
        tensors_only=False,
        includes_vision=False,
        has_several_stacks=False,
        blocks=["layers.0"],
        embedding="embedding",
        towers=[],
        head=None,
        kind="generator",
        language="",
    )
    plan = Layout(model, {layer.key: layer}, False)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.safetensors")
        layout.writer.prepare(plan, Shard(path.name, [], [layer.key], 0, 0), ItemReader(None, lambda key: weight))(path)
        tensors, config = load_file(path), layout.writer.metadata(plan, [path])["config.json"]
    store = {
        name: Held(value.contiguous(), name, tuple(value.shape), value.dtype, None) for name, value in tensors.items()
    }
    source = SimpleNamespace(config=config, listed=[], folder=tiny.Path("/nonexistent"))
    (found,) = layout.read(source, store).values()
    assert isinstance(found, Quantized) and found.scheme == scheme and torch.equal(found.read(), weight.dequantize())
