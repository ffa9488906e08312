"""Quantize a LoRA adapter and PEFT's merged copy of it, and compare their bytes, memory and time.

    python benchmarks/adapter.py [--model MODEL]

The adapter has rank 16 on every linear layer, and random values.
"""

import multiprocessing
import tempfile
from pathlib import Path

import common


def save_both(model: str, folder: Path) -> None:
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    settings = peft.LoraConfig(r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), settings)
    tuned.save_pretrained(str(folder / "adapter"))
    tuned.merge_and_unload().save_pretrained(folder / "merged")
    AutoTokenizer.from_pretrained(model).save_pretrained(folder / "merged")


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default=common.SMOLLM)
    model = parser.parse_args().model

    with tempfile.TemporaryDirectory() as scratch:
        # This process must stay without torch, because its children's peak memory starts at its own size.
        with multiprocessing.Pool(1) as pool:
            pool.apply(save_both, (model, Path(scratch)))
        common.print_header("Source", "Seconds", "Peak, GiB", "SHA-256 of the weights")
        for name in "merged", "adapter":
            run, record = common.quantize(Path(scratch, name), Path(scratch, "out"))
            hashes = [file["sha256"][:12] for path, file in record["files"].items() if path.endswith(".safetensors")]
            common.print_row(name, f"{run.seconds:.1f}", f"{run.peak_gib:.2f}", " ".join(hashes))


if __name__ == "__main__":
    main()
