"""`--format onnx`, judged by ONNX Runtime and by the libraries that serve such files."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import numpy
import onnx
import onnxruntime
import pytest
import retrievers
import snippets
import tiny
import torch
from engine import ROOT
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType, quantize_dynamic
from transformers import AutoModel, AutoModelForTokenClassification, AutoTokenizer
from transformers.models.bert.modeling_bert import BertPooler

import octavo
from octavo import OctavoError, Recipe
from octavo.data import ranking
from octavo.formats import onnx_graph
from octavo.formats.onnx import PAIR_LIMIT
from octavo.methods import rtn, saturation
from octavo.pipeline import loop
from octavo.scheme import W8A8
from octavo.weight import pair_sums

FILE = "onnx/model.onnx"
ONNX = Recipe(format="onnx", samples=4)


def run(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(None, {one.name: inputs[one.name].numpy() for one in session.get_inputs()})[0])


def batch(lengths, pad=0, left=False):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if left else mask
    ids = torch.cat([tiny.token_ids(max(lengths), seed) for seed in range(len(lengths))])
    return {"input_ids": ids.where(mask == 1, pad), "attention_mask": mask, "token_type_ids": ids % 2 * mask}


def errors(folder, model, inputs):
    """For each token that is not padding, or for each text, the error of the file against a model in torch."""
    names = [one.name for one in onnx.load(folder / FILE).graph.input]
    with torch.no_grad():
        expected, actual = model(**{name: inputs[name] for name in names})[0], run(folder / FILE, inputs)
    assert actual.shape == expected.shape and actual.isfinite().all()
    if actual.ndim == 3:
        expected, actual = (values[inputs["attention_mask"] == 1] for values in (expected, actual))
    return (actual - expected).norm(dim=1) / expected.norm(dim=1).mean()


def codes(folder):
    tensors = onnx.load(folder / FILE).graph.initializer
    return {one.name: onnx.numpy_helper.to_array(one) for one in tensors if one.data_type != one.FLOAT}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("bert"), "bert", num_hidden_layers=1)


@pytest.fixture(scope="module")
def written(encoder):
    out = encoder.with_name("bert-onnx")
    octavo.quantize(encoder, out, Recipe(format="onnx", method="gptq", samples=4))
    return out


@pytest.mark.parametrize("lengths", [[1], [128], [7, 40, 1, 23]], ids=str)
def test_the_file_computes_what_octavos_kernels_do(encoder, written, lengths):
    assert errors(written, octavo.load(written), batch(lengths)).median() < 2e-3
    assert 2e-3 < errors(written, tiny.pretrained(encoder), batch(lengths)).max() < 0.04


def test_a_result_does_not_depend_on_its_batch(written):
    inputs = batch([9, 60, 30])
    alone = run(written / FILE, {name: values[:1, :9] for name, values in inputs.items()})
    assert tiny.typical_error(run(written / FILE, inputs)[:1, :9], alone) < 1e-5


def test_the_file_is_valid_signed_and_verified_in_onnx_runtime(written):
    onnx.checker.check_model(written / FILE)
    assert len(codes(written)) == 7 and {value.dtype.name for value in codes(written).values()} == {"int8"}
    assert b"site-packages" not in (written / FILE).read_bytes()
    assert f"running them in ONNX Runtime {onnxruntime.__version__}" in (written / "README.md").read_text()


def test_the_other_commands_take_it_or_say_why_not(written, out):
    assert octavo.check(written)["ok"] and not octavo.check(written, gpu="a100")["starts"]
    copy = shutil.copytree(written, out.with_name("copy"))
    [result], record = octavo.evaluate(copy)["results"], json.loads((written / "octavo.json").read_text())
    assert result["cosine"] == pytest.approx(record["verification"]["cosine"], abs=1e-6)
    with pytest.raises(OctavoError, match="is for ONNX Runtime"):
        octavo.bench(written)
    octavo.convert(written, out, "compressed-tensors")
    for name in (name for name in codes(written) if "embeddings" not in name):
        assert numpy.array_equal(tiny.tensors(out)[name].T, codes(written)[name])


@pytest.mark.parametrize("limited", [True, False])
def test_no_product_saturates(limited):
    """The largest activations meet the largest weights. Only x86 without VNNI could fail this."""
    values = torch.randn(48, 65, generator=torch.Generator().manual_seed(0))
    values[:2] = torch.tensor([[1.0], [-1.0]])
    weight = rtn.quantize(values, W8A8, torch.float32)
    weight = saturation.widened(values, weight, PAIR_LIMIT) if limited else weight
    builder = onnx_graph._Builder()
    output = onnx_graph._linear(builder, "x", "tokens", "weight", weight, PAIR_LIMIT)
    ends = ([onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in ("x", output))
    graph = onnx.helper.make_graph(builder.nodes, "layer", *ends, builder.initializers)
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    x = torch.tensor([1.0, -1.0, 0.0])[None, :, None].repeat(1, 1, 65)
    actual = run(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), {"x": x})
    assert builder.initializers[0].data_type == (onnx.TensorProto.INT8 if limited else onnx.TensorProto.UINT8)
    torch.testing.assert_close(actual, x @ weight.dequantize().T, rtol=0.005, atol=1e-4)


def test_clamping_moves_only_the_pairs_that_are_over_the_limit():
    weight = rtn.quantize(
        torch.tensor([[127.0, 4, -127, -6, 127, -127, 64, 64, 127]]), W8A8, torch.float32, narrow_range=True
    )
    clamped = saturation.clamped(weight, PAIR_LIMIT).codes
    assert clamped.tolist() == [[126, 2, -124, -4, 127, -127, 64, 64, 127]]
    assert pair_sums(clamped.short()).abs().max() == PAIR_LIMIT


@pytest.mark.parametrize(
    ("model_type", "sizes", "choices", "saying"),
    [
        ("llama", {}, {}, "it generates"),
        ("qwen3", {}, {"kind": "reranker"}, "a language model's head"),
        ("bert", {"vocab_size": 40_000_000}, {}, "at most 2.0 GB"),
        ("bert", {}, {"scheme": "fp8"}, "no layout for fp8"),
        ("bert", {}, {"static": True}, "no layout for w8a8-static"),
    ],
)
def test_the_config_is_enough_to_refuse(original, tmp_path, out, model_type, sizes, choices, saying):
    source = tiny.write(tmp_path / "model", {"config.json": json.dumps(tiny.config(original(model_type)) | sizes)})
    with pytest.raises(OctavoError, match=f"{saying}.* Use --format compressed-tensors"):
        octavo.quantize(source, out, Recipe(format="onnx", **choices))


def test_a_missing_extra_is_named(encoder, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(OctavoError, match=r"octavo\[onnx\]"):
        octavo.quantize(encoder, out, ONNX)


def shorten(graph, tensor):
    tensor.raw_data = tensor.raw_data[:-4]


@pytest.mark.parametrize("damage", [None, shorten, lambda graph, tensor: graph.initializer.remove(tensor)])
def test_a_damaged_file_is_refused(written, out, damage):
    path, name = shutil.copytree(written, out) / FILE, "encoder.layer.0.output.dense.weight_scale"
    model = onnx.load(path)
    if damage:
        damage(model.graph, next(tensor for tensor in model.graph.initializer if tensor.name == name))
    path.write_bytes(model.SerializeToString()[: None if damage else -5000])
    with pytest.raises(OctavoError, match=name if damage else "truncated"):
        octavo.load(out)
    assert not octavo.check(out)["ok"]


def embedder(model_type, **changes):
    return partial(
        tiny.save, model_type=model_type, auto=AutoModel, **retrievers.SETTINGS.get(model_type, {}) | changes
    )


MODELS = {
    "xlm-roberta": (embedder("xlm-roberta", pad_token_id=1, type_vocab_size=1), {}),
    "mpnet": (embedder("mpnet"), {}),
    "modernbert": (embedder("modernbert"), {}),
    "qwen3": (retrievers.qwen_embedder, {"kind": "embedder"}),
    "gemma3": (embedder("gemma3_text"), {}),
    "reranker": (partial(retrievers.classifier, model_type="deberta-v2", relative_attention=True), {}),
    "decoder-classifier": (partial(retrievers.classifier, model_type="gpt2", num_labels=3), {}),
    "tagger": (partial(retrievers.classifier, auto=AutoModelForTokenClassification, num_labels=5), {}),
    "weight-only": (embedder("bert"), {"scheme": "w8a16", "group_size": 32}),
    "ignored": (embedder("bert"), {"ignore": ["word_embeddings", "layer.1"], "method": "autoround", "steps": 3}),
}


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_other_models_and_recipes(tmp_path, out, name):
    save, choices = MODELS[name]
    source = save(tmp_path / "source")
    octavo.quantize(source, out, Recipe(format="onnx", samples=4, **choices), verify=name != "reranker")
    assert octavo.check(out)["ok"]
    model = tiny.pretrained(source, AutoModel if name == "qwen3" else None)
    for lengths, left in ([1], False), ([100], False), ([5, 70, 33], False), ([5, 70, 33], True):
        assert errors(out, model, batch(lengths, model.config.pad_token_id, left)).max() < 0.15


@pytest.mark.full
def test_a_conversion_keeps_the_codes(quantized, out):
    source = quantized("bert", method="gptq")
    assert octavo.convert(source, out, "onnx")["conversion"]["scales_rounded"] == 0
    for name, unsigned in codes(out).items():
        assert numpy.array_equal(tiny.tensors(source)[name].T, unsigned.astype(int) - 128)
    assert len(codes(out)) == 18 and errors(out, octavo.load(source), batch([30, 8])).median() < 5e-3


@pytest.mark.full
def test_a_model_that_does_not_export_is_refused_before_calibration(tmp_path, out, monkeypatch):
    monkeypatch.delattr(loop, "quantize_blocks")
    source = retrievers.classifier(tmp_path / "source", "gpt2", num_labels=3, pad_token_id=None)
    with pytest.raises(OctavoError, match=r"cannot export .*padding token"):
        octavo.quantize(source, out, ONNX)


@pytest.mark.full
def test_verification_runs_the_graph(encoder, written, out, monkeypatch):
    """The weights are sound, so Octavo's own kernels would see nothing wrong."""
    monkeypatch.setattr(onnx_graph, "quant_max", lambda scheme: 10_000)
    with pytest.raises(OctavoError, match="Verification failed: the mean cosine"):
        octavo.quantize(encoder, out, ONNX)
    with pytest.raises(OctavoError, match=r"In ONNX Runtime .* the mean cosine"):
        octavo.convert(written, out.with_name("converted"), "onnx")


@pytest.mark.full
def test_a_graph_for_only_short_texts_is_refused(encoder, out, monkeypatch):
    real = BertPooler.forward
    monkeypatch.setattr(BertPooler, "forward", lambda self, x: real(self, x if x.shape[1] <= 50 else x.flip(1)))
    with pytest.raises(OctavoError, match="only for up to 50 tokens"):
        octavo.quantize(encoder, out, ONNX)


@pytest.mark.full
@pytest.mark.parametrize("model", [retrievers.EMBEDDER, retrievers.RERANKER, retrievers.SENTIMENT])
def test_the_cards_calls_work_in_sentence_transformers_and_optimum(model, out):
    octavo.quantize(model, out, Recipe(format="onnx"))
    calls = [call for call in snippets.offered(out)[0] if not call.startswith("octavo")]
    assert len(calls) == (2 if model == retrievers.SENTIMENT else 3)
    script = ROOT / "tests/engines/onnx_users.py"
    environment = os.environ | {"PYTHONPATH": str(ROOT / ".venv-optimum")}
    subprocess.run([sys.executable, script, model, out, *calls], check=True, env=environment)


@pytest.mark.full
def test_minilm_has_under_half_the_error_of_onnx_runtimes_own_quantization(tmp_path, out):
    octavo.quantize(retrievers.EMBEDDER, out, Recipe(format="onnx"))
    exported = shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", FILE), tmp_path)
    quantize_dynamic(exported, tmp_path / "peer.onnx", per_channel=True, weight_type=QuantType.QUInt8)
    texts = [text for query, passages in ranking.topics().items() for text in (query, *passages)]
    inputs = AutoTokenizer.from_pretrained(out)(texts, padding=True, return_tensors="pt")
    paths = exported, out / FILE, tmp_path / "peer.onnx"
    expected, *others = ((run(path, inputs) * inputs["attention_mask"][:, :, None]).sum(1) for path in paths)
    ours, theirs = (1 - torch.cosine_similarity(vectors, expected).mean() for vectors in others)
    assert ours < theirs / 2
    assert (out / FILE).stat().st_size < 0.27 * (tmp_path / "model.onnx").stat().st_size
