"""`octavo run`."""

from typing import Annotated

from typer import Argument, Option

from octavo.cli import printing
from octavo.cli.options import Checkpoint, Device, Json, examples, flag
from octavo.errors import OctavoError

EXAMPLES = examples(
    ("Chat. Ctrl-D ends it.", "octavo run smollm"),
    ("Answer one prompt.", 'octavo run smollm "Why is the sky blue?" --temperature 0.7'),
    ("See the original's answers beside these.", "octavo run smollm --base HuggingFaceTB/SmolLM2-135M-Instruct"),
)
PROMPT_HELP = "A message, a text to classify or a recording's path. With -, all of standard input. Default: a chat."
SAMPLING = "Sampling (default: as in generation_config.json)"


def run(
    checkpoint: Checkpoint,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help=PROMPT_HELP)] = None,
    system: Annotated[str | None, flag("TEXT", "The system prompt.")] = None,
    base: Annotated[str | None, flag("MODEL", "Show this model's answers beside the checkpoint's.")] = None,
    max_tokens: Annotated[int, Option(metavar="N", min=1, help="Generate at most N tokens for each answer.")] = 256,
    temperature: Annotated[float | None, flag("T", "With 0, always take the likeliest token.", SAMPLING)] = None,
    top_p: Annotated[float | None, flag("P", "Sample from the likeliest tokens that add up to P.", SAMPLING)] = None,
    top_k: Annotated[int | None, flag("K", "Sample from the K likeliest tokens. With 0, from all.", SAMPLING)] = None,
    min_p: Annotated[float | None, flag("P", "Leave out tokens under P times the likeliest.", SAMPLING)] = None,
    repetition_penalty: Annotated[float | None, flag("X", "Above 1, discourage repeated tokens.", SAMPLING)] = None,
    seed: Annotated[int | None, flag("N", "The random seed, which makes answers repeatable.", SAMPLING)] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Chat with a checkpoint, answer one prompt or classify a text, using Octavo's own kernels."""
    with printing.reporting(as_json):
        bounds = {
            "temperature": (temperature, 0, 100),
            "top-p": (top_p, 0, 1),
            "top-k": (top_k, 0, 2**31),
            "min-p": (min_p, 0, 1),
            "repetition-penalty": (repetition_penalty, 0.01, 100),
            "seed": (seed, 0, 2**63),
        }
        for name, (value, least, most) in bounds.items():
            if value is not None and not least <= value <= most:
                raise OctavoError(f"--{name} is {value}. Give a number from {least} to {most:,}.")
        from octavo.cli import conversation
        from octavo.runtime.chat import Sampling

        sampling = Sampling(max_tokens, temperature, top_p, top_k, min_p, repetition_penalty, seed)
        conversation.hold(checkpoint, prompt, system, base, sampling, device, as_json)
