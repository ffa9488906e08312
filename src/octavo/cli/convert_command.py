"""`octavo convert`."""

from typing import Annotated, Any

from typer import Option

import octavo
from octavo.cli import options, printing
from octavo.cli.options import Checkpoint, Json, flag
from octavo.registry import FORMATS, WRITTEN_FORMATS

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
            _print_summary(out, result)


def _print_summary(out: str, manifest: dict[str, Any]) -> None:
    conversion = manifest["conversion"]
    rows = {
        "Format": f"{conversion['source_format']} -> {manifest['format']}",
        "Size": printing.size_change(conversion["source"]["weights_bytes"], manifest["weights_bytes"]),
        "Weights": f"all {conversion['codes']:,} quantized values read back unchanged",
        "Scales": "all unchanged",
    }
    if conversion["scales_rounded"]:
        rows["Scales"] = (
            "{scales_rounded:,} of {scales:,} rounded, by at most {largest_scale_change:.3%}; "
            "no layer changed by more than {largest_weight_change:.3%}"
        ).format(**conversion)
    printing.print_checkpoint(out, manifest, rows)
