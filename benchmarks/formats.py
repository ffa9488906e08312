"""What a detour through block FP8 costs in accuracy, and what an 8-bit head and embedding save and cost.

    python benchmarks/formats.py wikitext2-test.jsonl

Octavo's kernels do the scoring, on the samples that `score.py` takes, because transformers loads only some of these.
"""

import json
import shutil
import tempfile
from pathlib import Path

import common
import score
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, AutoTokenizer

import octavo
from octavo import Recipe

BLOCK = 128
TABLES = ["head", "embeddings"]
INCLUDED = {
    "--format torchao": Recipe(format="torchao"),
    "--format torchao --include head --include embeddings": Recipe(format="torchao", include=TABLES),
    "--include head --include embeddings": Recipe(include=TABLES),
    "--rotate r1r2": Recipe(rotate="r1r2"),
    "--rotate r1r2 --include head --include embeddings": Recipe(rotate="r1r2", include=TABLES),
}


def publish_in_blocks(original: torch.nn.Module, source: str, folder: Path) -> torch.nn.Module:
    """Write the model as DeepSeek would, without Octavo, and return it with the values that the codes stand for."""
    original.save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    decoded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tensors = {key: value.bfloat16() for key, value in load_file(folder / "model.safetensors").items()}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        weight = tensors[key].float()
        n, k = weight.shape
        blocks = pad(weight, (0, -k % BLOCK, 0, -n % BLOCK)).unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
        scales = blocks.abs().amax((1, 3)) / torch.finfo(torch.float8_e4m3fn).max
        spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:n, :k]
        tensors |= {key: (weight / spread).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
        decoded.get_parameter(key).copy_(tensors[key].float() * spread)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    layout = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    config = json.loads((folder / "config.json").read_text()) | {"dtype": "bfloat16", "quantization_config": layout}
    (folder / "config.json").write_text(json.dumps(config))
    return decoded


@torch.no_grad()
def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("text")
    parser.add_argument("--model", default=common.SMOLLM)
    args = parser.parse_args()
    samples = score.windows(args.text, AutoTokenizer.from_pretrained(args.model))
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    expected = list(score.predictions(original, samples))

    with tempfile.TemporaryDirectory() as scratch:

        def report(label: str, source: str | Path, recipe: Recipe, reference: score.Predictions) -> None:
            out = Path(scratch, "out")
            octavo.quantize(source, out, recipe, verify=False)
            divergence = score.mean_kl(score.predictions(octavo.load(out), samples), reference)
            megabytes = sum(path.stat().st_size for path in out.glob("*.safetensors")) / 1e6
            common.print_row(label, f"{megabytes:.1f}", f"{divergence:.4f}")
            shutil.rmtree(out)

        common.print_header("Recipe", "MB", "KL from its source")
        report("W8A8 from the original", args.model, Recipe(), expected)
        published = Path(scratch, "published")
        decoded = list(score.predictions(publish_in_blocks(original, args.model, published), samples))
        report("W8A8 from block FP8", published, Recipe(scheme="w8a8"), decoded)
        for label, recipe in INCLUDED.items():
            report(f"`{label}`", args.model, recipe, expected)
        report("`--scheme fp8-block --group-size 64`", args.model, Recipe(scheme="fp8-block", group_size=64), expected)
        report("`--scheme mxfp8`", args.model, Recipe(scheme="mxfp8"), expected)


if __name__ == "__main__":
    main()
