"""KL divergence from the original for Octavo's recipes, llm-compressor's and llama.cpp's, on several kinds of text.

    python benchmarks/accuracy.py wikitext2-validation.jsonl --texts wikitext2-test.jsonl Python [--peer PEER]

A recipe with --method calibrates on 32 samples of 512 tokens from the first file. The others get no data.
`score.py` does the scoring.
"""

import tempfile
from pathlib import Path

import common

RECIPES = [
    "--no-smooth",
    "--preset fast",
    "",
    "--asymmetric",
    "--preset best",
    "--preset best --gpu a100",
    "--preset best --gpu a100 --include head --include embeddings",
    "--preset best --gpu a100 --rotate r1r2",
    "--preset best --gpu a100 --rotate r1r2 --no-learn-rotation",
    "--method gptq",
    "--method gptq --max-kl 0.004",
    "--scheme w8a16",
    "--scheme w8a16 --method gptq",
    "--scheme w8a16 --preset best",
    "--scheme fp8 --preset fast",
    "--scheme fp8",
    "--scheme fp8 --preset best",
]
EXPERT_RECIPES = "", "--preset best", "--scheme w8a16", "--scheme fp8"
PEER_RECIPES = "w8a8", "w8a8+smooth+gptq+fastest", "w8a8+rotate+gptq", "fp8"


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("calib", type=Path)
    parser.add_argument("--texts", nargs="+", required=True, help="JSON Lines files, or Python for its own library")
    parser.add_argument("--experts", action="store_true", help="score a mixture of experts")
    parser.add_argument("--model", help="default: SmolLM2, or Granite with --experts")
    parser.add_argument("--recipe", action="append", help="Octavo's flags for one row, as --recipe='--scheme fp8'")
    parser.add_argument("--peer", type=Path, help="a Python that has llmcompressor")
    parser.add_argument("--llama-cpp", type=Path, help="a Python that has llama-cpp-python")
    args = parser.parse_args()
    model = args.model or (common.GRANITE if args.experts else common.SMOLLM)

    with tempfile.TemporaryDirectory() as scratch:
        calib, folders, seconds = common.calibration(args.calib, Path(scratch)), {}, {}

        def folder(label: str) -> Path:
            return folders.setdefault(label, Path(scratch, str(len(folders))))

        for recipe in args.recipe or (EXPERT_RECIPES if args.experts else RECIPES):
            label, data = f"Octavo {recipe}", ["--calib", calib, "--seq-len", common.LENGTH] * ("--method" in recipe)
            seconds[label] = common.quantize(model, folder(label), *recipe.split(), *data, "--no-verify")[0].seconds
        for recipe in PEER_RECIPES if args.peer else ():
            label = f"llm-compressor {recipe}"
            seconds[label] = common.peer(args.peer, model, folder(label), recipe, "--calib", calib).seconds
        if args.llama_cpp:
            label = "llama.cpp Q8_0"
            seconds[label] = common.quantize(model, folder(label), "--format", "gguf", "--no-verify")[0].seconds

        common.print_header("Recipe", "MB", "Seconds", *(Path(name).stem for name in args.texts))
        flags = ["--llama-cpp", args.llama_cpp] if args.llama_cpp else []
        all_scores = common.score(model, folders.values(), args.texts, *flags)
        for (label, out), scores in zip(folders.items(), all_scores, strict=True):
            size = sum(path.stat().st_size for path in out.iterdir() if path.suffix in (".safetensors", ".gguf"))
            common.print_row(label, f"{size / 1e6:.1f}", f"{seconds[label]:.0f}", *(f"{kl:.5f}" for kl in scores))


if __name__ == "__main__":
    main()
