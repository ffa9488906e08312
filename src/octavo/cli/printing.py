"""Results go to standard output; progress, notes and errors go to standard error."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from octavo.errors import OctavoError, explain
from octavo.files import size_text
from octavo.progress import console, log

INTERRUPTED = 130


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Through the console, so that lines appear above the progress bar.
        console.print(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Show the log, and turn what a user can act on into a message and an exit status."""
    handler = _Handler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    except (OctavoError, OSError) as caught:
        error = explain(caught) if isinstance(caught, OSError) else caught
        raise typer.Exit(fail(str(error), error.exit_status, as_json)) from None
    except KeyboardInterrupt:
        raise typer.Exit(
            fail("Interrupted. The source and any earlier output are untouched.", INTERRUPTED, as_json)
        ) from None
    finally:
        log.removeHandler(handler)


def fail(message: str, status: int, as_json: bool) -> int:
    console.print(message if status == INTERRUPTED else f"Error: {message}", style="red")
    if as_json:
        print_json({"ok": False, "error": message})
    return status


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps({"ok": True, **result}))


def print_quantized(out: str, manifest: dict[str, Any]) -> None:
    recipe, checked = manifest["recipe"], manifest["verification"]
    before, after = manifest["source"]["weights_bytes"], manifest["weights_bytes"]
    schemes = [scheme for scheme in manifest["layers"].values() if scheme != "float"]
    rows = {
        "Model": f"{manifest['source']['family'] or manifest['source']['model_type']}, {recipe['kind']}",
        "Scheme": f"{schemes[0]}{', smoothed' if recipe['smooth'] else ''}, in {len(schemes)} layers",
        "Size": f"{size_text(before)} -> {size_text(after)} ({after / before:.0%})",
    }
    if experts := manifest["experts"]:
        few = f"{experts['few_tokens']} saw too few tokens to smooth, {experts['no_tokens']} of them none"
        rows["Experts"] = f"{experts['total']:,}; {few}"
    if not checked:
        rows["Quality"] = "not verified"
    elif recipe["kind"] == "generator":
        rows["KL"] = f"{checked['kl']:.4f} (limit {checked['limit']})"
        rows["Top-1"] = f"{checked['top1']:.1%} agreement over {checked['text']['tokens']:,} tokens"
    elif recipe["kind"] == "embedder":
        rows["Cosine"] = f"{checked['cosine']:.4f} (limit {checked['limit']}), at worst {checked['worst_cosine']:.4f}"
    else:
        rows["Ranks"] = f"{checked['rank_agreement']:.1%} of pairs keep their order (limit {checked['limit']:.0%})"
        rows["Top-1"] = f"{checked['top1']:.1%} of queries keep their best passage"
    rows["Time"] = ", ".join(f"{taken:.0f} s to {stage}" for stage, taken in manifest["seconds"].items())
    print(f"Wrote {out}")
    for label, value in rows.items():
        print(f"  {label:<9}{value}")


def stream(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()
