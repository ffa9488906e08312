"""all-MiniLM-L6-v2 in ONNX Runtime: Octavo's file beside those of ONNX Runtime's own dynamic quantization.

The peer starts from the float ONNX file that Xenova publishes. The error is 1 minus the cosine to that file's
embeddings. Texts are sorted by length and padded in batches, as sentence-transformers does it. The files take turns.
"""

import json
import logging
import tempfile
from functools import partial
from pathlib import Path

import common
import numpy
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import AutoTokenizer

import octavo

MODEL, FLOAT_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
SEVEN_BITS = {"per_channel": True, "reduce_range": True}
PEERS = {
    "`quantize_dynamic`": {},
    "Per channel": {"per_channel": True},
    "Per channel, 7 bits": SEVEN_BITS,
    "Per channel, unsigned": {"per_channel": True, "weight_type": QuantType.QUInt8},
    "Fused, per channel, 7 bits": SEVEN_BITS | {"extra_options": {"DefaultTensorType": 1}},
}
RECIPES = {"Octavo": {}, "Octavo, GPTQ": {"method": "gptq"}}


def make_peer_files(folder: Path) -> dict[str, Path]:
    files = {"float32": Path(hf_hub_download(FLOAT_ONNX, "onnx/model.onnx")).resolve()}
    fused = folder / "fused.onnx"
    optimize_model(str(files["float32"]), "bert", 12, 384, opt_level=0).save_model_to_file(str(fused))
    for number, (name, options) in enumerate(PEERS.items()):
        files[name] = folder / f"{number}.onnx"
        quantize_dynamic(fused if "Fused" in name else files["float32"], files[name], **options)
    return files


def make_files(folder: Path, calibration: Path) -> dict[str, Path]:
    files = make_peer_files(folder)
    for name, choices in RECIPES.items():
        text = {"calib": calibration, "samples": 64, "seq_len": 256} if choices else {}
        octavo.quantize(MODEL, folder / name, octavo.Recipe(format="onnx", **choices, **text), verify=False)
        files[name] = folder / name / "onnx/model.onnx"
    return files


def batches(tokenizer, path: Path, count: int, size: int) -> list[dict]:
    """Of `count` records that are spread evenly over the file."""
    texts = [json.loads(line)["text"] for line in path.read_text(encoding="utf-8").splitlines()]
    texts = sorted(texts[:: max(1, len(texts) // count)][:count], key=len)
    encode = partial(tokenizer, padding=True, truncation=True, max_length=256, return_tensors="np")
    return [dict(encode(texts[start : start + size])) for start in range(0, len(texts), size)]


def embed(session, inputs: list[dict]) -> numpy.ndarray:
    sums = [(session.run(None, batch)[0] * batch["attention_mask"][:, :, None]).sum(1) for batch in inputs]
    vectors = numpy.concatenate(sums)
    return vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = common.parser(__doc__)
    for name in "calibration", "queries", "passages":
        parser.add_argument(name, type=Path, help='JSON lines with a "text" field')
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    tokenizer, settings = AutoTokenizer.from_pretrained(MODEL), onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    # Each session has its own threads, which would keep spinning while the next one is timed.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    workloads = {
        "Single queries": batches(tokenizer, options.queries, 64, 1),
        "Queries by 32": batches(tokenizer, options.queries, 128, 32),
        "Passages by 8": batches(tokenizer, options.passages, 16, 8),
    }
    with tempfile.TemporaryDirectory() as folder:
        files = make_files(Path(folder), options.calibration)
        sizes = {name: path.stat().st_size for name, path in files.items()}
        sessions = {name: onnxruntime.InferenceSession(path, settings) for name, path in files.items()}

    vectors = {name: [embed(session, inputs) for inputs in workloads.values()] for name, session in sessions.items()}
    common.print_header("Cosine error", "MB", *workloads)
    for name, results in list(vectors.items())[1:]:
        errors = (1 - (a * b).sum(1).mean() for a, b in zip(results, vectors["float32"], strict=True))
        common.print_row(name, f"{sizes[name] / 1e6:.1f}", *(f"{error:.4f}" for error in errors))

    if options.rounds:
        seconds = [
            common.medians({name: partial(embed, one, inputs) for name, one in sessions.items()}, options.rounds)
            for inputs in workloads.values()
        ]
        common.print_header("Speed, where float32 is 1", *workloads)
        for name in list(sessions)[1:]:
            common.print_row(name, *(f"{taken['float32'] / taken[name]:.2f}" for taken in seconds))


if __name__ == "__main__":
    main()
