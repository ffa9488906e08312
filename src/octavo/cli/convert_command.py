"""`octavo convert`."""

from typing import Annotated

from typer import Option

import octavo
from octavo.cli import options, printing
from octavo.cli.options import Checkpoint, Json, examples, flag
from octavo.display import checkpoints
from octavo.registry import FORMATS, WRITTEN_FORMATS

EXAMPLES = examples(("Make a GGUF of a W8A16 checkpoint.", "octavo convert smollm-w8a16 -o smollm-gguf --format gguf"))
# A format that nothing marks as quantized stores floats, so it has no place for a checkpoint's quantized values.
TARGETS = [name for name in WRITTEN_FORMATS if FORMATS[name].quant_methods or FORMATS[name].marker_file]


def convert(
    checkpoint: Checkpoint,
    out: Annotated[str, options.OUT],
    format: Annotated[str, flag("NAME", f"One of {', '.join(TARGETS)}.")],
    dtype: Annotated[str | None, flag("DTYPE", options.DTYPE_HELP)] = None,
    overwrite: Annotated[bool, Option("--overwrite", help=options.OVERWRITE_HELP)] = False,
    as_json: Json = False,
) -> None:
    """Write a quantized model in another format, and check that its quantized values are unchanged."""
    with printing.reporting(as_json):
        result = octavo.convert(checkpoint, out, format, dtype=dtype, overwrite=overwrite)
        if as_json:
            printing.print_json({"out": out, **result})
        else:
            checkpoints.print_converted(out, result)
