"""Quantizes with llm-compressor or auto-round. The other benchmarks run this in an environment that has them."""

import argparse
import json
import os
import shutil
from pathlib import Path

import common
import numpy
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def samples(args: argparse.Namespace) -> list[list[int]]:
    tokenizer, lines = AutoTokenizer.from_pretrained(args.model), args.calib.read_text(encoding="utf-8").splitlines()
    return [tokenizer.encode(json.loads(line)["text"].strip(), verbose=False)[: args.seq_len] for line in lines]


def llm_compressor(args: argparse.Namespace, parts: list[str]) -> None:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from llmcompressor.utils import load_context

    # float32 saves rotated weights from a second rounding. Plain quantization keeps the source's dtype.
    with load_context():
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype if len(parts) > 1 else "auto")
    rounding = GPTQModifier if "gptq" in parts else QuantizationModifier
    scheme = "FP8_DYNAMIC" if "fp8" in parts else "W8A8"
    recipe = [rounding(targets="Linear", scheme=scheme, ignore=["lm_head", "re:.*router.*"])]
    if "rotate" in parts:
        from llmcompressor.modifiers.transform import SpinQuantModifier

        # The default block is the whole width, which works only if that is a power of two.
        recipe.insert(0, SpinQuantModifier(rotations=["R1", "R2"], transform_type="hadamard", transform_block_size=64))
    if "smooth" in parts:
        from llmcompressor.modifiers.transform import SmoothQuantModifier

        recipe.insert(0, SmoothQuantModifier(smoothing_strength=0.8))
    options: dict = {"pipeline": "datafree"}
    if "gptq" in parts:
        from datasets import Dataset

        ids = samples(args)
        data = Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]})
        options = {"dataset": data, "max_seq_length": args.seq_len, "num_calibration_samples": len(ids)}
        if "fastest" in parts:
            options |= {"pipeline": "sequential", "propagate_error": False}
            if torch.cuda.is_available():
                options |= {"batch_size": max(1, 16_384 // args.seq_len), "sequential_offload_device": "cuda"}
    oneshot(model=model, recipe=recipe, **options)
    model.save_pretrained(args.out, save_compressed=True)
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.out)


def unstack(args: argparse.Namespace) -> None:
    """Copy a Hub model with a matrix for each expert, because the model-free path refuses Granite's stacks."""
    source, index = Path(snapshot_download(args.model, allow_patterns=["config.json", "*.safetensors"])), {}
    args.out.mkdir()
    shutil.copy(source / "config.json", args.out)
    tensors = {}
    for path in source.glob("*.safetensors"):
        for name, value in load_file(path).items():
            parts = {f"{number}.weight": part for number, part in enumerate(value)} if value.ndim == 3 else {}
            tensors |= {name.removesuffix("weight") + end: part for end, part in parts.items()} or {name: value}
    # It works on one file in each thread, and small files also keep its memory low.
    for number, names in enumerate(numpy.array_split(list(tensors), 8)):
        save_file({str(name): tensors[name].clone() for name in names}, args.out / f"model-{number}.safetensors")
        index |= dict.fromkeys(names, f"model-{number}.safetensors")
    (args.out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def model_free(args: argparse.Namespace) -> None:
    """llm-compressor's path for plain rounding, which builds no model."""
    from llmcompressor import model_free_ptq

    ignored = ["lm_head", "re:.*embed_tokens", "re:.*router.*", "re:.*norm.*"]
    model_free_ptq(args.model, args.out, "FP8_DYNAMIC", ignore=ignored, max_workers=os.cpu_count(), device="cpu")


def auto_round(args: argparse.Namespace) -> None:
    from auto_round import AutoRound

    ids = [torch.tensor([row]) for row in samples(args)]
    AutoRound(
        AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype),
        AutoTokenizer.from_pretrained(args.model),
        scheme="W8A16",
        group_size=-1,
        iters=args.steps,
        dataset=ids,
        nsamples=len(ids),
        seqlen=args.seq_len,
        batch_size=1,  # one sample a step, as Octavo takes at this length
        amp=args.dtype != "float32",
        device_map="cpu",
    ).quantize_and_save(str(args.out), format="fake")


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "recipe", help="autoround, model-free, unstack, or w8a8 or fp8 with +rotate, +smooth, +gptq, +fastest"
    )
    parser.add_argument("--calib", type=Path)
    parser.add_argument("--seq-len", type=int, default=common.LENGTH)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    if special := {"autoround": auto_round, "model-free": model_free, "unstack": unstack}.get(args.recipe):
        special(args)
    else:
        llm_compressor(args, args.recipe.split("+"))


if __name__ == "__main__":
    main()
