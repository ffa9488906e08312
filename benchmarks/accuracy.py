"""KL divergence from the original for Octavo's recipes and llm-compressor's, on several kinds of text.

    python benchmarks/accuracy.py wikitext2-validation.jsonl --texts wikitext2-test.jsonl Python [--peer PEER]

GPTQ calibrates on 32 samples of 512 tokens from the first file, and smoothing alone on the built-in text.
`score.py` does the scoring.
"""

import shutil
import tempfile
from pathlib import Path

import common

RECIPES = [
    "--no-smooth",
    "",
    "--method gptq",
    "--method gptq --rotate r1r2",
    "--method gptq --max-kl 0.004",
    "--scheme w8a16",
    "--scheme w8a16 --method gptq",
    "--scheme fp8",
    "--scheme fp8 --method gptq",
]
PEERS = "w8a8", "w8a8+smooth+gptq+fastest", "w8a8+rotate+gptq", "fp8"


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("calib", type=Path)
    parser.add_argument("--texts", nargs="+", required=True, help="JSON Lines files, or Python for its own library")
    parser.add_argument("--model", default=common.SMOLLM)
    parser.add_argument("--recipe", action="append", help="Octavo's flags for one row, as --recipe='--scheme fp8'")
    parser.add_argument("--peer", type=Path, help="a Python that has llmcompressor")
    args = parser.parse_args()

    print(f"| Recipe | MB | {' | '.join(Path(name).stem for name in args.texts)} |")
    print("|---" * (len(args.texts) + 2) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        calib, out = common.calibration(args.calib, Path(scratch)), Path(scratch, "out")

        def row(label: str) -> None:
            size = sum(path.stat().st_size for path in out.glob("*.safetensors")) / 1e6
            (scores,) = common.score(args.model, [out], args.texts)
            print(f"| {label} | {size:.1f} | {' | '.join(f'{score:.5f}' for score in scores)} |", flush=True)
            shutil.rmtree(out)

        for recipe in args.recipe or RECIPES:
            data = ["--calib", calib, "--seq-len", common.LENGTH] if "--method" in recipe else []
            common.quantize(args.model, out, "--no-verify", *recipe.split(), *data)
            row(f"Octavo {recipe}")
        for recipe in PEERS if args.peer else ():
            common.peer(args.peer, args.model, out, recipe, "--calib", calib)
            row(f"llm-compressor {recipe}")


if __name__ == "__main__":
    main()
