"""Peak memory of `octavo run` for prompts of several lengths, against the same model in bfloat16 in transformers.

    python benchmarks/run_memory.py [--model MODEL] [--lengths 100 1000 8000]

The idle process has made the same imports and loaded the tokenizer. The bound is the checkpoint's weights plus a
16-bit KV cache.
"""

import json
import sys
import tempfile
from pathlib import Path

import common

NEW = 16
IDLE = """
import sys, octavo.cli.main, octavo.runtime.chat, transformers
transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(sys.argv[1]))]
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
"""
BFLOAT16 = f"""
import sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
chat = [dict(role="user", content=sys.argv[2])]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
model.generate(**inputs, max_new_tokens={NEW})
"""


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default=common.SMOLLM)
    parser.add_argument("--lengths", nargs="+", type=int, default=[100, 1000, 8000], help="in words of one token")
    parser.add_argument(
        "--no-peer", action="store_true", help="bfloat16 is very slow on a CPU without instructions for it"
    )
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        _, manifest = common.quantize(args.model, out := Path(scratch, "out"), "--no-smooth", "--no-verify")
        config = json.loads((out / "config.json").read_text())
        head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        per_token = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim
        idle = common.run(sys.executable, "-c", IDLE, out).peak_gib
        print(f"An idle process takes {idle:.2f} GiB.")
        common.print_header("Tokens", "Octavo, GiB", "bfloat16, GiB", "Above idle", "Weights and cache", "Ratio")
        for length in args.lengths:
            prompt = " the" * length
            ours = common.run(sys.executable, "-m", "octavo", "run", out, prompt, "--max-tokens", NEW, "--json")
            peer = (
                "" if args.no_peer else f"{common.run(sys.executable, '-c', BFLOAT16, args.model, prompt).peak_gib:.2f}"
            )
            tokens = json.loads(ours.stdout)["prompt_tokens"] + NEW
            used, bound = ours.peak_gib - idle, (manifest["weights_bytes"] + tokens * per_token) / 2**30
            common.print_row(tokens, f"{ours.peak_gib:.2f}", peer, f"{used:.3f}", f"{bound:.3f}", f"{used / bound:.2f}")


if __name__ == "__main__":
    main()
