"""`octavo plan`."""

import shlex
from typing import Annotated

import typer
from typer import Argument, Option

import octavo
from octavo.cli import printing
from octavo.cli.options import (
    DEPLOYMENT,
    GPU_HELP,
    OUTPUT,
    Driver,
    Engine,
    Json,
    KvCache,
    Tp,
    Vllm,
    arguments,
    examples,
    flag,
)
from octavo.display import plans
from octavo.registry import WRITTEN_FORMATS
from octavo.scheme import SCHEMES
from octavo.util.progress import log

EXAMPLES = examples(
    ("List the smallest set-ups that fit.", "octavo plan HuggingFaceTB/SmolLM2-135M-Instruct"),
    ("Plan for one card, and write a Compose file.", "octavo plan smollm --gpu 3090 --compose compose.yaml"),
)
CHECKPOINT, SERVING = "The checkpoint to plan for", "Serving"
FORMAT_HELP = f"Plan for one of {', '.join(WRITTEN_FORMATS)}. Default: the one that suits the GPU."
CONTEXT_HELP = "The context length. Default: the model's, or the longest that fits."
CARD_HELP = f"{GPU_HELP} Default: list the smallest set-ups that fit."
EXPERT_HELP = "Keep each routed expert whole on one device."
FRACTION_HELP = "The share of each device's memory that the engine may use. Default: the engine's own."


def plan(
    context: typer.Context,
    model: Annotated[str, Argument(metavar="MODEL", help="A folder, a Hub id or a config.json.")],
    gpu: Annotated[str | None, flag("NAME", CARD_HELP, DEPLOYMENT)] = None,
    tp: Tp = 1,
    pp: Annotated[int, flag("N", "The number of stages for pipeline parallelism.", DEPLOYMENT)] = 1,
    dp: Annotated[int, flag("N", "The number of replicas for data parallelism.", DEPLOYMENT)] = 1,
    expert_parallel: Annotated[bool, Option("--expert-parallel", help=EXPERT_HELP, rich_help_panel=DEPLOYMENT)] = False,
    scheme: Annotated[
        str | None, flag("|".join(SCHEMES), "Plan for this scheme. Default: the model as it is.", CHECKPOINT)
    ] = None,
    format: Annotated[str | None, flag("NAME", FORMAT_HELP, CHECKPOINT)] = None,
    kv_cache: KvCache = None,
    max_model_len: Annotated[int | None, flag("N", CONTEXT_HELP, SERVING)] = None,
    max_num_seqs: Annotated[
        int | None, flag("N", "The most requests in one step. Default: the engine's own.", SERVING)
    ] = None,
    gpu_memory_utilization: Annotated[float | None, flag("0.9", FRACTION_HELP, SERVING)] = None,
    kv_memory: Annotated[
        str | None, flag("7.24GiB", "Use this KV cache size per device, not an estimate.", SERVING)
    ] = None,
    mtp: Annotated[int, flag("N", "Speculate N tokens with the model's multi-token prediction head.", SERVING)] = 0,
    language_model_only: Annotated[
        bool, Option("--language-model-only", help="Leave out the vision tower.", rich_help_panel=SERVING)
    ] = False,
    vllm: Vllm = None,
    engine: Engine = None,
    driver: Driver = None,
    compose: Annotated[str | None, flag("FILE", "Write a Docker Compose file.", OUTPUT)] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the Compose file if it exists.", rich_help_panel=OUTPUT)
    ] = False,
    as_json: Json = False,
) -> None:
    """Work out from a model's config what fits on a GPU, and print the command that serves it."""
    with printing.reporting(as_json):
        result = octavo.plan(**arguments(context))
        failed = result["fits"] is False or result.get("starts") is False
        if as_json:
            printing.print_json({"ok": not failed, **result})
        elif gpu is None:
            plans.print_setups(result)
        else:
            plans.print_plan(result)
        if compose and result["starts"] is False:
            log.warning("Wrote %s, with the errors that you must deal with first.", compose)
        elif compose:
            log.info("Wrote %s. Start it with: docker compose -f %s up", compose, shlex.quote(compose))
    raise typer.Exit(failed)
