"""KL divergence from the original for Octavo's recipes and llm-compressor's, on several kinds of text.

    python benchmarks/accuracy.py --peer PEER_VENV/bin/python wikitext2-test.jsonl [MORE.jsonl ...]

transformers and compressed-tensors do the scoring, in float32, with activations really rounded. Each JSON Lines file
gives 8 samples of 512 tokens. For WikiText-2's test articles, one to a line, that is the standard score.
Python source from the standard library, and Octavo's own scoring text, are always scored too.
"""

import inspect
import json
import tempfile
from importlib import import_module
from pathlib import Path

import common
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from octavo.texts.tokens import scoring

SAMPLES, LENGTH = 8, 512
MODULES = "bisect", "calendar", "difflib", "fractions", "heapq", "json.decoder", "queue", "statistics"
RECIPES = {
    "Octavo W8A8 (default)": [],
    "Octavo W8A8, --no-smooth": ["--no-smooth"],
    "Octavo W8A16": ["--scheme", "w8a16"],
    "Octavo FP8": ["--scheme", "fp8"],
}
PEERS = {"llm-compressor W8A8": "w8a8", "llm-compressor W8A8, R1 and R2": "rotated", "llm-compressor FP8": "fp8"}


def text_of(record: dict) -> str:
    if "text" in record:
        return record["text"]
    choices = (f"{letter}. {choice}" for letter, choice in zip("ABCD", record["choices"], strict=True))
    return "\n".join([record["question"], *choices, f"Answer: {'ABCD'[record['answer']]}"])


def windows(path: Path, tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    """Each sample starts at a record; records that are too short are joined by those that follow."""
    found: list[list[int]] = []
    ids: list[int] = []
    for line in path.read_text(encoding="utf-8").splitlines():
        ids += tokenizer.encode(text_of(json.loads(line)) + "\n\n", verbose=False)
        if len(ids) >= LENGTH:
            found, ids = [*found, ids[:LENGTH]], []
        if len(found) == SAMPLES:
            break
    return found


@torch.no_grad()
def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--peer", type=Path, help="a Python that has llmcompressor")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(common.SMOLLM)
    texts = {path.stem: windows(path, tokenizer) for path in args.files}
    texts["Python"] = [
        tokenizer.encode(inspect.getsource(import_module(name)), verbose=False)[-LENGTH:] for name in MODULES
    ]
    texts["built-in"] = scoring(tokenizer, LENGTH).tokens

    def predictions(model: torch.nn.Module, samples: list[list[int]]) -> torch.Tensor:
        return torch.cat([model(torch.tensor([ids])).logits[0].log_softmax(1) for ids in samples])

    original = AutoModelForCausalLM.from_pretrained(common.SMOLLM, dtype=torch.float32)
    expected = {name: predictions(original, samples) for name, samples in texts.items()}
    print(f"| Recipe | MB | {' | '.join(texts)} |\n|{'---|' * (len(texts) + 2)}")
    for label in [*RECIPES, *(PEERS if args.peer else [])]:
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "out")
            if label in RECIPES:
                common.quantize(common.SMOLLM, out, "--no-verify", *RECIPES[label])
            else:
                common.peer(args.peer, common.SMOLLM, out, PEERS[label])
            model = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
            scores = [
                torch.nn.functional.kl_div(predictions(model, texts[name]), p, reduction="batchmean", log_target=True)
                for name, p in expected.items()
            ]
            size = sum(path.stat().st_size for path in out.glob("*.safetensors")) / 1e6
            print(f"| {label} | {size:.1f} | {' | '.join(f'{score:.4f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main()
