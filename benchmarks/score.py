"""Prints, as JSON, the KL divergence of checkpoints from their original on several kinds of text.

transformers and compressed-tensors do the scoring, in float32, with activations quantized. They cannot run 8-bit
experts or embeddings, so Octavo's kernels score those, and llama.cpp runs a GGUF. Each JSON Lines file gives 8 samples
of 512 tokens.
"""

import inspect
import json
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import fmean

import common
import numpy
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import octavo

SAMPLES = 8
MODULES = "bisect", "calendar", "difflib", "fractions", "heapq", "json.decoder", "queue", "statistics"

Predictions = Iterable[torch.Tensor]  # each sample's log-probabilities


def text_of(record: dict) -> str:
    if "text" in record:
        return record["text"]
    choices = (f"{letter}. {choice}" for letter, choice in zip("ABCD", record["choices"], strict=True))
    return "\n".join([record["question"], *choices, f"Answer: {'ABCD'[record['answer']]}"])


def windows(name: str, tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    """Each sample starts at a record; a record that is too short is extended with the next ones."""
    if name == "Python":
        sources = (inspect.getsource(import_module(module)) for module in MODULES)
        return [tokenizer.encode(source, verbose=False)[-common.LENGTH :] for source in sources]
    samples: list[list[int]] = []
    ids: list[int] = []
    for line in Path(name).read_text(encoding="utf-8").splitlines():
        ids += tokenizer.encode(text_of(json.loads(line)) + "\n\n", verbose=False)
        if len(ids) >= common.LENGTH:
            samples, ids = [*samples, ids[: common.LENGTH]], []
        if len(samples) == SAMPLES:
            break
    return samples


def predictions(model: torch.nn.Module, samples: list[list[int]]) -> Predictions:
    return (model(torch.tensor([ids])).logits[0].log_softmax(1) for ids in samples)


def in_llama_cpp(python: Path, gguf: Path, samples: list[list[int]]) -> Predictions:
    with tempfile.TemporaryDirectory() as scratch:
        tokens, logits = Path(scratch, "tokens.json"), Path(scratch, "logits.npy")
        tokens.write_text(json.dumps(samples))
        common.run(python, Path(__file__).with_name("llama_cpp_logits.py"), gguf, tokens, logits)
        return (sample.log_softmax(1) for sample in torch.from_numpy(numpy.load(logits)).split(common.LENGTH))


def predictor(checkpoint: Path, has_experts: bool, llama_cpp: Path) -> Callable[[list[list[int]]], Predictions]:
    if (gguf := checkpoint / "model.gguf").exists():
        return partial(in_llama_cpp, llama_cpp, gguf)
    record = checkpoint / "octavo.json"
    if has_experts or (record.exists() and "embeddings" in json.loads(record.read_text())["recipe"]["include"]):
        return partial(predictions, octavo.load(checkpoint))
    return partial(predictions, AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32"))


def mean_kl(actual: Predictions, expected: Predictions) -> float:
    kl = partial(torch.nn.functional.kl_div, reduction="batchmean", log_target=True)
    return fmean(float(kl(q, p)) for q, p in zip(actual, expected, strict=True))


@torch.no_grad()
def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("checkpoints", nargs="+", type=Path)
    parser.add_argument("--llama-cpp", type=Path, help="a Python that has llama-cpp-python")
    parser.add_argument("--texts", nargs="+", required=True, help="JSON Lines files, or Python for its own library")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    texts = [windows(name, tokenizer) for name in args.texts]
    expected = [list(predictions(original, samples)) for samples in texts]
    has_experts = hasattr(original.config, "num_experts_per_tok")
    del original
    for checkpoint in args.checkpoints:
        predict = predictor(checkpoint, has_experts, args.llama_cpp)
        scores = [mean_kl(predict(samples), p) for samples, p in zip(texts, expected, strict=True)]
        print(json.dumps(scores), flush=True)


if __name__ == "__main__":
    main()
