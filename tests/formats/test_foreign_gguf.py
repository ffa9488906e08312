"""GGUF without a config.json. The full tests have llama.cpp's own converter and programs make the files."""

import json
import shutil
import subprocess
import sys
from unicodedata import is_normalized

import gguf
import numpy
import pytest
import tiny
import torch
from engine import PROGRAMS, ROOT
from foreign import lone_gguf
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import octavo
from octavo import OctavoError, Recipe
from octavo.checkpoint import gguf_file, gguf_tokenizer
from octavo.checkpoint.source import fetch, locate

full = pytest.mark.full
CONVERTER = ROOT / ".venv-converter"
TEXT = "It's 1234567 o'clock, and JSONParser/naïve_cafés   cost $5.\n\n  Ещё 漢字!"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A tiny Llama, Octavo's checkpoint of it, and that as another tool's file."""
    folder = tmp_path_factory.mktemp("gguf")
    source = tiny.save(folder / "source", rope_parameters=LLAMA3, head_dim=32)
    return source, folder / "own", lone_gguf(source, folder / "own", folder / "tiny-Q8_0.gguf")


@pytest.fixture
def file(made, tmp_path):
    (tmp_path / "files").mkdir()
    return tiny.Path(shutil.copy(made[2], tmp_path / "files"))


def edit(file, old, new):
    data = file.read_bytes()
    assert old in data and len(old) == len(new)
    file.write_bytes(data.replace(old, new))


def test_the_file_alone_is_the_model(made, file):
    source, own, _ = made
    assert torch.equal(tiny.logits(octavo.load(file)), tiny.logits(octavo.load(own)))
    assert locate(file).config["rope_scaling"] == {key: LLAMA3[key] for key in LLAMA3 if key != "rope_theta"}
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in (fetch(locate(file)).folder, source))
    chat = [{"role": "user", "content": TEXT}]
    assert ours.apply_chat_template(chat)["input_ids"] == theirs.apply_chat_template(chat)["input_ids"]
    assert locate(own / "model.gguf").folder == own


def test_every_command_takes_it(made, file, tmp_path, cli):
    before = tiny.snapshot(file.parent)
    assert octavo.check(file.parent)["ok"] and cli("run", file, "Bees", "--max-tokens", 2).exit_code == 0
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors)
    assert octavo.plan(file, "L4")["weights_bytes"] == stored
    assert octavo.evaluate(file, base=made[0], samples=1)["ok"]
    record = octavo.convert(file, tmp_path / "converted", "compressed-tensors", dtype="float32")
    assert record["conversion"]["scales_rounded"] == 0
    assert tiny.error(tiny.logits(tiny.pretrained(tmp_path / "converted")), tiny.logits(octavo.load(file))) < 1e-4
    octavo.quantize(file, tmp_path / "again", Recipe(scheme="fp8"), verify=False)
    assert octavo.evaluate(tmp_path / "again", samples=1)["ok"]
    with pytest.raises(OctavoError, match="could harm"):
        octavo.convert(file, file.parent, "gguf", overwrite=True)
    assert tiny.snapshot(file.parent) == before


def test_a_folder_with_several_files(file):
    for name in "tiny-Q4_K_M.gguf", "mmproj-tiny-Q8_0.gguf", "config.json":
        file.with_name(name).write_text("{}")
    assert locate(file.parent).name == str(file)
    shutil.copy(file, file.with_name("other.q8_0.gguf"))
    with pytest.raises(OctavoError, match=r"several GGUF files.*other\.q8_0\.gguf, tiny-Q8_0\.gguf, as in"):
        locate(file.parent)
    with pytest.raises(OctavoError, match=r"big-00002-of-00002\.gguf is missing"):
        locate(file.rename(file.with_name("big-00001-of-00002.gguf")))


def test_a_truncated_file_names_the_tensor(file):
    tensor = next(tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == "blk.1.ffn_up.weight")
    data = file.read_bytes()
    # The RoPE factors come last in this file, and the config needs them.
    file.write_bytes(data[: tensor.data_offset + 9].replace(b"rope_freqs", b"blk.0.last"))
    with pytest.raises(OctavoError, match=r"tiny-Q8_0\.gguf is truncated.*within blk\.1\.ffn_up\.weight"):
        octavo.load(file)
    assert not octavo.check(file)["ok"]
    for length, saying in (tensor.data_offset, "rope_freqs"), (2000, "within its header"), (0, "within its header"):
        file.write_bytes(data[:length])
        with pytest.raises(OctavoError, match=saying):
            octavo.load(file)


@pytest.mark.parametrize(
    ("old", "new", "saying"),
    [
        (b"llama", b"rwkv7", "the architecture 'rwkv7'"),
        (b"gpt-2", b"other", "the pre-tokenizer 'other'"),
        (b"llama.block_count", b"llama.block_cound", "block_count"),
        (b"blk.2.attn_v.", b"blk.2.attn_w.", r"the tensor blk\.2\.attn_w\.weight"),
        (b"GGUF", b"GGML", "does not start as GGUF does"),
    ],
)
def test_what_cannot_be_read_is_named(file, old, new, saying):
    edit(file, old, new)
    with pytest.raises(OctavoError, match=saying):
        octavo.load(file)


def test_fewer_bits_are_only_sized(made, file, out):
    shape = (96).to_bytes(8, "little") + (64).to_bytes(8, "little")
    edit(file, shape + bytes([gguf.GGMLQuantizationType.Q8_0]), shape + bytes([gguf.GGMLQuantizationType.Q4_0]))
    planned, stored = octavo.plan(file, "L4"), sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors)
    assert (planned["scheme"], planned["weights_bytes"]) == ("4-bit", stored)
    for call in (
        lambda: octavo.load(file),
        lambda: octavo.check(file),
        lambda: octavo.evaluate(file, base=made[0]),
        lambda: octavo.convert(file, out, "gguf"),
        lambda: octavo.quantize(file, out, Recipe(scheme="w8a8")),
    ):
        with pytest.raises(OctavoError, match=r"Q4_0 in blk\.0\.ffn_down\.weight, is 4-bit.*only 8-bit"):
            call()


# GGUF has no key for some settings, which llama.cpp takes to be those of the published models.
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
GEMMA = {"query_pre_attn_scalar": 32, "head_dim": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "long_factor": [1, 2, 3, 4, 5, 6.5], "short_factor": [1.5] * 6}
LINEAR = {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0}
CASES = {
    "llama": {"rope_parameters": LLAMA3, "head_dim": 32},
    "mistral": NO_WINDOW,
    "mixtral": {},
    "qwen2": NO_WINDOW,
    "qwen3": {"rope_parameters": YARN},
    "qwen2_moe": {},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "granite": {},
    "granitemoe": {},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"num_hidden_layers": 6, "layer_types": None, "rope_scaling": LINEAR},
    "gemma3": GEMMA | {"layer_types": None},
    "phi3": {"rope_parameters": LONG | {"partial_rotary_factor": 0.75}, "original_max_position_embeddings": 32},
    "qwen3_5_text": {},
    "qwen3_5_moe": {},
}


def convert(calls):
    command = [sys.executable, ROOT / "tests/engines/run_converter.py", CONVERTER, json.dumps(calls, default=str)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def program(name, *arguments):
    subprocess.run([PROGRAMS / f"llama-{name}", *map(str, arguments)], check=True, capture_output=True)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder, calls = tmp_path_factory.mktemp("converted"), []
    for name, changes in CASES.items():
        # Large weights sharpen the attention, so that a wrong rotary setting shows.
        tiny.add_merges(tiny.save(folder / name, name, initializer_range=0.12, **changes))
        options = ["--no-mtp"] if name.startswith("qwen3_5") else []
        for kind in "q8_0", "f32":
            calls.append([folder / name, "--outtype", kind, "--outfile", folder / f"{name}-{kind}.gguf", *options])
    convert(calls)
    return folder


@full
@pytest.mark.parametrize("name", CASES)
def test_the_converters_file_gives_the_originals_logits(converted, tmp_path, monkeypatch, name):
    file, expected = converted / f"{name}-q8_0.gguf", tiny.logits(tiny.pretrained(converted / name))
    expected = expected[:, : locate(file).config["vocab_size"]]  # The converter drops Gemma 3's rows of padding.
    assert tiny.typical_error(tiny.logits(octavo.load(file)), expected) < 0.1
    assert octavo.check(file)["ok"] and octavo.plan(file, "L4")["fits"]
    assert octavo.evaluate(file, base=converted / name, samples=1)["ok"]
    octavo.convert(file, tmp_path / "out", "compressed-tensors")
    # Without any rounding, the config and the tensors' order must give the original exactly.
    monkeypatch.setattr("octavo.checkpoint.declared_schemes.require_q8_0", lambda model, name: None)
    monkeypatch.setattr("octavo.formats.catalogue.Quantized", object)
    assert tiny.error(tiny.logits(octavo.load(converted / f"{name}-f32.gguf")), expected) < 1e-4


@full
def test_smollm_through_llama_cpps_programs(tmp_path):
    original = snapshot_download(tiny.SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    wide, file, narrow = (tmp_path / f"smollm-{kind}.gguf" for kind in ("BF16", "Q8_0", "Q4_0"))
    convert([[original, "--outtype", "bf16", "--outfile", wide]])
    program("quantize", wide, file, "Q8_0", 1)
    program("quantize", "--pure", wide, narrow, "Q4_0", 1)
    (tmp_path / "split").mkdir()
    program("gguf-split", "--split-max-tensors", 100, file, tmp_path / "split/smollm")

    model, names = octavo.load(tmp_path / "split"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30)
    theirs = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for name in "self_attn.v_proj", "mlp.down_proj":
        tensor = theirs[f"{names.get_name(f'model.layers.29.{name}')}.weight"]
        ours = model.get_submodule(f"model.layers.29.{name}").weight
        assert numpy.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), ours.numpy())
    ours, reference = (AutoTokenizer.from_pretrained(path) for path in (fetch(locate(file)).folder, original))
    chat = [{"role": "user", "content": TEXT}]
    ids = torch.tensor([reference.apply_chat_template(chat)["input_ids"]])
    assert ours.apply_chat_template(chat)["input_ids"] == ids[0].tolist()
    assert tiny.kl(tiny.logits(tiny.pretrained(original), ids), tiny.logits(model, ids)) < 0.005
    for path, saying in (wide, "BF16 in .* is 16-bit"), (narrow, "Q4_0 in .* is 4-bit"):
        with pytest.raises(OctavoError, match=saying):
            octavo.load(path)
    shutil.rmtree(tmp_path)


@full
@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "refact", "starcoder"])
def test_real_vocabularies_give_the_tokens_that_llama_cpp_expects(name):
    path = CONVERTER / f"models/ggml-vocab-{name}.gguf"
    metadata = gguf_file.read_headers(path.parent, {path.name: gguf_file.local_reader(path)}).metadata
    tokenizer = Tokenizer.from_str(json.dumps(gguf_tokenizer.tokenizer_json(metadata, name)))
    texts = tiny.Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in tiny.Path(f"{path}.out").read_text().splitlines()]
    # Qwen's own tokenizer composes accents first, which llama.cpp leaves out.
    cases = {text: ids for text, ids in zip(texts, expected, strict=True) if is_normalized("NFC", text)}
    assert {text: tokenizer.encode(text, add_special_tokens=False).ids for text in cases} == cases and len(cases) > 20
