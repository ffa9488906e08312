"""Saves llama.cpp's logits for samples of tokens. `score.py` runs this in a Python that has llama-cpp-python."""

import json
from pathlib import Path

import common
import numpy
from llama_cpp import Llama


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("gguf")
    parser.add_argument("samples", type=Path, help="a JSON list of lists of tokens")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    model, logits = Llama(args.gguf, n_ctx=common.LENGTH, logits_all=True, verbose=False), []
    for ids in json.loads(args.samples.read_text()):
        model.reset()
        model.eval(ids)
        logits.append(model.scores[: len(ids)].copy())
    numpy.save(args.out, numpy.concatenate(logits))


if __name__ == "__main__":
    main()
