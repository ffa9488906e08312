"""Real llama.cpp tokenizes, scores and generates with our GGUF."""

import json
import subprocess

import gguf
import pytest
import tiny
import torch
from engine import PROGRAMS
from retrievers import qwen_embedder
from tiny import GGUF_FAMILIES
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import octavo
from octavo import Recipe
from octavo.checkpoint.gguf_tokenizer import PRE_TOKENIZERS
from octavo.data import documents

pytestmark = pytest.mark.full
TEXT = "It's 1234567 o'clock, and JSONParser/naïve_cafés   cost $5.\n\n  Ещё 漢字!"


def llama(program, folder, *arguments):
    command = [PROGRAMS / f"llama-{program}", "-m", folder / "model.gguf", *map(str, arguments)]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=300
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def scored(folder, text=TEXT):
    """llama.cpp's tokens for the text, and its logits."""
    llama("results", folder, "-p", text, "-o", folder / "results.gguf", "-c", 256, "-t", 1)
    found = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(folder / "results.gguf").tensors}
    return found["tokens"].long().flatten(), found["logits"].view(found["tokens"].numel(), -1)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = [
    ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 1e4, "original_max_position_embeddings": 32}}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    (
        "qwen3",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 32,
            }
        },
    ),
    ("qwen3_moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
]


@pytest.mark.parametrize(("model_type", "changes"), [(name, {}) for name in GGUF_FAMILIES] + SCALED, ids=str)
def test_every_family_gives_the_originals_logits(tmp_path, out, model_type, changes):
    # Large weights sharpen the attention, so that a wrong rotary setting shows.
    source = tiny.save(
        tmp_path / "source",
        model_type,
        **{"sliding_window": None, "use_sliding_window": False, "initializer_range": 0.12} | changes,
    )
    tiny.add_merges(source)
    # Searched scales clip, which gives the code -128 that llama.cpp's own rounding never does.
    octavo.quantize(source, out, Recipe(format="gguf", scales="mse"), verify=False)
    ids, logits = scored(out)
    assert tiny.typical_error(logits, tiny.logits(tiny.pretrained(source), ids[None])) < 0.06


def trained(splitter):
    """A tokenizer of this kind, with a vocabulary learnt from the built-in text."""
    special = ["<unk>", "<s>", "</s>"]
    if splitter == "default":
        core = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        options = {"special_tokens": special + [f"<0x{byte:02X}>" for byte in range(256)]}
    else:
        (pattern,) = PRE_TOKENIZERS[splitter]
        core = Tokenizer(models.BPE(ignore_merges=splitter != "qwen2"))
        split = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX if splitter == "qwen2" else pattern), "isolated")
        core.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        options = {"special_tokens": special, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    core.train_from_iterator(
        [documents.CALIBRATION.read_text(), TEXT[:-3] * 9], trainers.BpeTrainer(vocab_size=1500, **options)
    )
    described = json.loads(core.to_str())
    core = Tokenizer.from_str(json.dumps(described | {"added_tokens": described["added_tokens"][:3]}))
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("splitter", ["default", "qwen2", "llama-bpe", "tekken"])
def test_every_kind_of_tokenizer_gives_the_same_tokens(tmp_path, out, splitter):
    source, tokenizer = tiny.save(tmp_path / "source", vocab_size=1504), trained(splitter)
    tokenizer.save_pretrained(source)
    octavo.quantize(source, out, Recipe(format="gguf"), verify=False)
    assert gguf.GGUFReader(out / "model.gguf").fields["tokenizer.ggml.pre"].contents() == splitter
    assert scored(out)[0].tolist() == tokenizer.encode(TEXT)


def test_an_embedder_pools_as_its_files_say(tmp_path, out):
    source = qwen_embedder(tmp_path / "source")
    tiny.add_pooling(source, pooling_mode_lasttoken=True)
    tiny.add_merges(source)
    octavo.quantize(source, out, Recipe(format="gguf"))
    (vector,) = json.loads(llama("embedding", out, "-p", "Bees make honey.", "--embd-output-format", "array"))
    ids = torch.tensor([AutoTokenizer.from_pretrained(source).encode("Bees make honey.")])
    assert torch.cosine_similarity(torch.tensor(vector), tiny.logits(octavo.load(out), ids)[-1], 0) > 0.999


@pytest.mark.parametrize("model", [tiny.SMOLLM, tiny.GRANITE_MOE])
def test_the_real_models_answer_through_their_templates(out, model):
    octavo.quantize(model, out, Recipe(format="gguf"), verify=False)
    encode = Tokenizer.from_file(str(out / "tokenizer.json")).encode
    # llama-results sets too little memory aside unless the logits fill a multiple of 16 bytes.
    text = TEXT + " a" * (-len(encode(TEXT).ids) % 4)
    ids, logits = scored(out, text)
    assert ids.tolist() == encode(text).ids
    assert tiny.kl(tiny.logits(tiny.pretrained(model), ids[None]), logits) < 0.02
    question = "-p", "What is the capital of France?", "-n", 16, "--temp", 0, "-c", 256
    assert "Paris" in llama("completion", out, "--jinja", "--conversation", "--single-turn", *question)
    (out / "model.gguf").unlink()
