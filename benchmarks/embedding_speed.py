"""Embedding 1,000 passages with all-MiniLM-L6-v2 in int8: `octavo.load` against ONNX Runtime and OpenVINO.

    python benchmarks/embedding_speed.py PASSAGES.jsonl

It needs onnxruntime, openvino and nncf. The peers start from the float ONNX file that Xenova publishes, and the error
is 1 minus the cosine to that file's embeddings. Passages are sorted by length, and cut at 256 tokens. Each contender
runs at its fastest batch size, which is chosen on every tenth batch. The contenders take turns.
"""

import logging
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import common
import nncf
import numpy
import onnxruntime
import openvino
import torch
from onnx_runtime import MODEL, batches, make_peer_files
from transformers import AutoTokenizer

import octavo

PASSAGES, BATCH_SIZES = 1000, (1, 8, 32)

# Gives a batch's last hidden states.
Encoder = Callable[[dict], numpy.ndarray]


def embed(encode: Encoder, inputs: list[dict]) -> numpy.ndarray:
    vectors = numpy.concatenate([(encode(batch) * batch["attention_mask"][:, :, None]).sum(1) for batch in inputs])
    return vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True)


def in_onnx_runtime(path: Path) -> Encoder:
    session = onnxruntime.InferenceSession(path)
    return lambda batch: session.run(None, batch)[0]


def in_openvino(model: openvino.Model) -> Encoder:
    compiled = openvino.compile_model(model, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    return lambda batch: compiled(batch)[0]


def in_octavo(folder: Path) -> Encoder:
    octavo.quantize(MODEL, folder, verify=False)
    model = octavo.load(folder, "cpu")
    return lambda batch: model(**{name: torch.from_numpy(value) for name, value in batch.items()})[0].numpy()


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("passages", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    inputs = {size: batches(tokenizer, args.passages, PASSAGES, size) for size in BATCH_SIZES}

    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        files = make_peer_files(Path(scratch))
        original, encoders = files.pop("float32"), {"Octavo W8A8": in_octavo(Path(scratch, "octavo"))}
        encoders |= {f"ONNX Runtime: {name}": in_onnx_runtime(path) for name, path in files.items()}
        read = partial(openvino.Core().read_model, original)
        encoders["OpenVINO: int8 weights"] = in_openvino(nncf.compress_weights(read()))
        # The peer may calibrate on the passages themselves, which only helps it.
        static = nncf.quantize(read(), nncf.Dataset(inputs[1][::10]), model_type=nncf.ModelType.TRANSFORMER)
        encoders["OpenVINO: static W8A8"] = in_openvino(static)

        def seconds_per_token(encode: Encoder, size: int) -> float:
            some = inputs[size][2::10]
            tokens = sum(batch["attention_mask"].sum() for batch in some)
            return min(timeit.repeat(partial(embed, encode, some), number=1, repeat=2)) / tokens

        sizes = {name: min(BATCH_SIZES, key=partial(seconds_per_token, encode)) for name, encode in encoders.items()}
        calls = {name: partial(embed, encode, inputs[sizes[name]]) for name, encode in encoders.items()}
        seconds, expected = common.medians(calls, args.rounds), embed(in_onnx_runtime(original), inputs[1][::10])

        print(f"{len(inputs[1])} passages, {sum(batch['input_ids'].size for batch in inputs[1]):,} tokens")
        common.print_header("Engine", "Batch", "Seconds", "Octavo's speed-up", "Cosine error")
        for name, encode in encoders.items():
            error = 1 - (embed(encode, inputs[1][::10]) * expected).sum(1).mean()
            speed_up = seconds[name] / seconds["Octavo W8A8"]
            common.print_row(name, sizes[name], f"{seconds[name]:.1f}", f"{speed_up:.2f}", f"{error:.4f}")


if __name__ == "__main__":
    main()
