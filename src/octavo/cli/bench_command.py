"""`octavo bench`."""

from typing import Annotated

import typer

import octavo
from octavo.cli import printing
from octavo.cli.options import Base, Checkpoint, Device, Json, Report, VllmFlags, arguments, examples, flag
from octavo.display import measurements

EXAMPLES = examples(
    ("Time it quickly on Octavo's kernels.", "octavo bench smollm --num-prompts 8 --output-len 32"),
    ("Time it in vLLM, with a flag of vLLM's.", "octavo bench smollm --engine vllm -- --enforce-eager"),
)
WORKLOAD = "Workload"


def bench(
    context: typer.Context,
    checkpoint: Checkpoint,
    vllm_flags: VllmFlags = None,
    base: Base = None,
    engine: Annotated[str, flag("builtin|vllm", "Use Octavo's own kernels, or the `vllm` on the PATH.")] = "builtin",
    input_len: Annotated[int | None, flag("N", "The number of tokens in each prompt. Default: 256.", WORKLOAD)] = None,
    output_len: Annotated[
        int | None, flag("N", "The number of tokens to generate for each. Default: 256.", WORKLOAD)
    ] = None,
    num_prompts: Annotated[int, flag("N", "The number of prompts for measuring throughput.", WORKLOAD)] = 100,
    batch_size: Annotated[int, flag("N", "The batch size for measuring latency.", WORKLOAD)] = 1,
    repeats: Annotated[int, flag("N", "How many times to run each measurement.", WORKLOAD)] = 3,
    report: Report = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Compare the speed of a checkpoint with its original, and add the results to its model card."""
    with printing.reporting(as_json):
        result = octavo.bench(**arguments(context))
        (printing.print_json if as_json else measurements.print_speed)(result)
    raise typer.Exit(not result["ok"])
