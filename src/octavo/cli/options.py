"""What several commands take."""

import os
from typing import Annotated, Any

from typer import Argument, Option

# As it was before any command set a variable for its own sake.
ENVIRONMENT = dict(os.environ)

Checkpoint = Annotated[str, Argument(metavar="CHECKPOINT", help="A quantized model: a folder or a Hub id.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
GPU = "Such as 3090, A100-40GB, 310P3, cpu or sm89:24GB."


def flag(metavar: str, help: str, panel: str | None = None) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel=panel)


DEVICE = "What computes: auto, cpu or cuda[:N]. Default: auto, a GPU if torch has one."
Device = Annotated[str, Option(metavar="DEVICE", help=DEVICE, show_default=False)]
