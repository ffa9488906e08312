"""`octavo serve`."""

import os
import shlex
import sys
from typing import Annotated

from typer import Option

from octavo.cli import printing
from octavo.cli.options import Checkpoint, Json, VllmFlags, examples, flag
from octavo.display.text import finding_lines
from octavo.util.progress import log

EXAMPLES = examples(("Serve it, with a flag of vLLM's.", "octavo serve smollm --port 8080 -- --max-model-len 4096"))
# Copied on import, so that vLLM does not inherit the variables that Octavo sets for itself.
ENVIRONMENT = dict(os.environ)


def serve(
    checkpoint: Checkpoint,
    flags: VllmFlags = None,
    host: Annotated[str, flag("ADDRESS", "Where to listen. 0.0.0.0 lets other machines connect.")] = "127.0.0.1",
    port: Annotated[int | None, Option(metavar="N", min=0, max=65535, help="The port. Default: 8000.")] = None,
    check: Annotated[bool, Option("--check/--no-check", help="Refuse a checkpoint that would fail.")] = True,
    as_json: Json = False,
) -> None:
    """Check a checkpoint against this machine, then run `vllm serve` with the flags that it needs."""
    with printing.reporting(as_json):
        from octavo.checks.serve import prepare

        launch = prepare(checkpoint, host, port, flags or [], check)
        for line in finding_lines(finding for finding in launch.findings if finding["level"] != "note"):
            log.warning("%s", line)
        command = shlex.join(launch.arguments)
        log.info("On %s: %s", launch.target, command)
        sys.stdout.flush()
        if as_json:
            printing.print_json({"command": command, "target": launch.target, "findings": launch.findings})
            os.dup2(2, 1)  # vLLM logs to standard output, which must hold only the JSON.
        os.execve(launch.program, [launch.program, *launch.arguments[1:]], launch.defaults | ENVIRONMENT)
