"""`octavo check`."""

import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

import octavo
from octavo.checks.launch.shell_words import MAX_CHARACTERS
from octavo.cli import printing
from octavo.cli.options import DEPLOYMENT, GPU_HELP, Driver, Engine, Json, KvCache, Tp, Vllm, arguments, examples, flag
from octavo.display import verdicts

EXAMPLES = examples(
    ("Check that it is intact, and starts on an A100.", "octavo check smollm --gpu a100"),
    ("Check a launch command.", 'octavo check --command "vllm serve smollm --max-model-len 4096" --gpu a100'),
    ("Find out why a server failed.", "octavo check --log vllm.log"),
)
OTHER = "Check something else"
COMMAND_HELP = "Check and correct a command that starts vLLM, without running it. With -, read it from standard input."


def check(
    context: typer.Context,
    checkpoint: Annotated[str | None, Argument(metavar="CHECKPOINT", help="A folder or a Hub id.")] = None,
    gpu: Annotated[str | None, flag("NAME", GPU_HELP, DEPLOYMENT)] = None,
    tp: Tp = 1,
    vllm: Vllm = None,
    engine: Engine = None,
    driver: Driver = None,
    kv_cache: KvCache = None,
    recipe: Annotated[str | None, flag("FILE", "Check that the checkpoint was made by this recipe.")] = None,
    log: Annotated[
        str | None, Option("--log", metavar="FILE", help="Diagnose a log of vLLM's or SGLang's.", rich_help_panel=OTHER)
    ] = None,
    command: Annotated[str | None, flag("TEXT", COMMAND_HELP, OTHER)] = None,
    compose: Annotated[
        str | None, flag("FILE", "Check the services that start vLLM in a Docker Compose file.", OTHER)
    ] = None,
    as_json: Json = False,
) -> None:
    """Check that a checkpoint is intact and will start, check a launch command, or find out why a server failed."""
    with printing.reporting(as_json):
        pasted: dict[str, Any] = {"command": _read_pasted()} if command == "-" else {}
        result = octavo.check(**arguments(context) | pasted)
        if as_json:
            printing.print_json(result)
        else:
            verdicts.print_verdict(log, result)
    if result.get("outcome") == "not-a-log":
        raise typer.Exit(octavo.OctavoError.exit_status)
    raise typer.Exit(not result["ok"])


def _read_pasted() -> str:
    """It reads only enough for the check to see that a command is too long. A character has up to four bytes."""
    return sys.stdin.buffer.read(4 * MAX_CHARACTERS + 1).decode(errors="replace")
