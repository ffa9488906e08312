"""Quantizes with llm-compressor or auto-round. The other benchmarks run this in an environment that has them."""

import argparse
import json
import os
from pathlib import Path

import common
import torch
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
    parser.add_argument("recipe", help="autoround, model-free, or w8a8 or fp8 with +rotate, +smooth, +gptq, +fastest")
    parser.add_argument("--calib", type=Path)
    parser.add_argument("--seq-len", type=int, default=common.LENGTH)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    if args.recipe == "autoround":
        auto_round(args)
    elif args.recipe == "model-free":
        model_free(args)
    else:
        llm_compressor(args, args.recipe.split("+"))


if __name__ == "__main__":
    main()
