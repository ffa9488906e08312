"""The `octavo` command. Whatever needs torch is imported inside the commands, so that `--help` is instant."""

import atexit
import gc
import os
import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

import octavo
from octavo.cli import printing
from octavo.progress import log


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # The parser's errors, whose class typer does not export. It goes on to print them on standard error.
            if "--json" in sys.argv and hasattr(error, "format_message"):
                printing.print_json({"ok": False, "error": error.format_message()})
            raise


app = typer.Typer(
    cls=_Commands,
    help="Take a Hugging Face model to 8 bits, and see that it works before you deploy it.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
CALIBRATION = "Calibration"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"octavo {version('octavo')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    # transformers' advice is about its own interface, which a user of this command cannot act on.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


@app.command()
def quantize(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder, or a Hub id (id@revision too).")],
    out: Annotated[str, Option("--out", "-o", metavar="DIR", help="The folder to write.")],
    scheme: Annotated[str, Option(metavar="w8a8|w8a16|fp8", help="How weights and activations are rounded.")] = "w8a8",
    method: Annotated[str, Option(metavar="rtn", help="How codes are chosen: round to nearest.")] = "rtn",
    format: Annotated[str, Option(metavar="NAME", help="The layout on disk.")] = "compressed-tensors",
    group_size: Annotated[int | None, Option(metavar="N", help="For w8a16: one scale for each N weights.")] = None,
    smooth: Annotated[
        bool | None, Option("--smooth/--no-smooth", help="Move outliers into the weights. On for w8a8.")
    ] = None,
    kind: Annotated[
        str | None,
        Option(metavar="generator|embedder|reranker", help="What the model is for, if its files do not say."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Leave in float: a module name, glob or re:PATTERN. Repeatable."),
    ] = None,
    calib: Annotated[
        list[str] | None,
        Option(
            metavar="FILE[:COUNT]",
            help="Text or JSON Lines to use in place of the built-in text. Repeatable.",
            rich_help_panel=CALIBRATION,
        ),
    ] = None,
    samples: Annotated[int, Option(metavar="N", help="Most samples.", rich_help_panel=CALIBRATION)] = 128,
    seq_len: Annotated[int, Option(metavar="N", help="Most tokens in a sample.", rich_help_panel=CALIBRATION)] = 1024,
    seed: Annotated[int, Option(metavar="N", help="Seed for choosing samples.", rich_help_panel=CALIBRATION)] = 0,
    no_verify: Annotated[bool, Option("--no-verify", help="Do not reload and score the result.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace DIR, once the new result is complete.")] = False,
    as_json: Json = False,
) -> None:
    """Quantize a model, reload the result and compare it with the original."""
    with printing.reporting(as_json):
        recipe = octavo.Recipe(
            scheme=scheme,
            method=method,
            format=format,
            group_size=group_size,
            smooth=smooth,
            kind=kind,
            ignore=ignore or (),
            calib=calib or (),
            samples=samples,
            seq_len=seq_len,
            seed=seed,
        )
        manifest = octavo.quantize(model, out, recipe, verify=not no_verify, overwrite=overwrite)
        if as_json:
            printing.print_json({"out": out, **manifest})
        else:
            printing.print_quantized(out, manifest)


@app.command()
def run(
    checkpoint: Annotated[str, Argument(metavar="CHECKPOINT", help="A quantized model: a folder or a Hub id.")],
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The user's message.")],
    max_tokens: Annotated[int, Option(metavar="N", min=1, help="Most tokens in the answer.")] = 256,
    as_json: Json = False,
) -> None:
    """Answer a prompt on Octavo's CPU kernels."""
    with printing.reporting(as_json):
        from octavo.runtime.chat import answer

        result = answer(checkpoint, prompt, max_tokens, (lambda _: None) if as_json else printing.stream)
        if as_json:
            printing.print_json(result)
        else:
            printing.stream("\n")
            log.info("%d tokens in %.1f s", result["tokens"], result["seconds"])


def main() -> None:
    # A name or an answer that the terminal's encoding lacks must not end the run.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    # Importing torch and transformers makes a million lasting objects, and scanning them again and again, as they
    # are made and at exit, takes seconds.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    app(prog_name="octavo")
