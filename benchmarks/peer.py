"""Quantizes with llm-compressor. The other benchmarks run this in an environment that has it installed."""

from pathlib import Path

import common
import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.utils import load_context
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("recipe", choices=["w8a8", "rotated", "fp8"])
    args = parser.parse_args()

    # Rotating in float32 spares the peer a second rounding, though it doubles the size of what stays float.
    with load_context():
        model = AutoModelForCausalLM.from_pretrained(
            args.model, dtype=torch.float32 if args.recipe == "rotated" else "auto"
        )
    scheme = "FP8_DYNAMIC" if args.recipe == "fp8" else "W8A8"
    recipe = [QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head", "re:.*router.*"])]
    if args.recipe == "rotated":
        from llmcompressor.modifiers.transform import SpinQuantModifier

        # Its default block, the whole width, must be a power of two.
        recipe.insert(0, SpinQuantModifier(rotations=["R1", "R2"], transform_type="hadamard", transform_block_size=64))
    oneshot(model=model, recipe=recipe, pipeline="datafree")
    model.save_pretrained(args.out, save_compressed=True)
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.out)


if __name__ == "__main__":
    main()
