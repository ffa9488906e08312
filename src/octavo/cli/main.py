"""The `octavo` command. Commands import torch only when they run, so that `--help` is instant."""

import atexit
import gc
import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperGroup

from octavo.cli import (
    bench_command,
    check_command,
    convert_command,
    eval_command,
    plan_command,
    quantize_command,
    run_command,
    serve_command,
)
from octavo.cli.options import examples
from octavo.cli.printing import print_json
from octavo.util import cgroups


class _JsonUsageErrors(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # typer does not export the class of its usage errors. It goes on to print them on standard error.
            if "--json" in sys.argv and hasattr(error, "format_message"):
                print_json({"ok": False, "error": error.format_message()})
            raise


app = typer.Typer(
    cls=_JsonUsageErrors,
    help="Quantize a Hugging Face model to 8 bits, and see that it works before you deploy it.",
    epilog=examples(
        ("Quantize a model.", "octavo quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smollm"),
        ("Chat with the result.", "octavo run smollm"),
    ),
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
MAKE, MEASURE, DEPLOY = "Make a checkpoint", "Try and measure it", "Deploy it"
app.command(epilog=quantize_command.EXAMPLES, rich_help_panel=MAKE)(quantize_command.quantize)
app.command(epilog=convert_command.EXAMPLES, rich_help_panel=MAKE)(convert_command.convert)
app.command(epilog=run_command.EXAMPLES, rich_help_panel=MEASURE)(run_command.run)
app.command("eval", epilog=eval_command.EXAMPLES, rich_help_panel=MEASURE)(eval_command.evaluate)
app.command(epilog=bench_command.EXAMPLES, rich_help_panel=MEASURE)(bench_command.bench)
app.command(epilog=check_command.EXAMPLES, rich_help_panel=DEPLOY)(check_command.check)
app.command(epilog=plan_command.EXAMPLES, rich_help_panel=DEPLOY)(plan_command.plan)
app.command(epilog=serve_command.EXAMPLES, rich_help_panel=DEPLOY, context_settings={"ignore_unknown_options": True})(
    serve_command.serve
)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"octavo {version('octavo')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    # transformers' warnings are about its own interface, so a user of this command cannot act on them.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # It also imports torchao if that is installed, which then warns about kernels that Octavo does not use.
    for name in "torchao", "torch.utils._pytree":
        logging.getLogger(name).setLevel(logging.ERROR)
    # By default, an idle OpenMP thread spins for milliseconds, on a core that a preempted one needs. Decoding wakes
    # its threads too often to let them sleep, and chooses their number instead. OpenMP reads this as torch loads.
    is_set_or_loaded = "OMP_WAIT_POLICY" in os.environ or "torch" in sys.modules
    if context.invoked_subcommand in ("quantize", "convert", "eval") and not is_set_or_loaded:
        os.environ.setdefault("GOMP_SPINCOUNT", "300")


def main() -> None:
    # A character that the terminal cannot encode must not end the run.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    # Importing torch and transformers creates a million long-lived objects. At the default threshold, the garbage
    # collector spends seconds scanning them.
    gc.set_threshold(50_000)
    status = None

    @atexit.register  # Registered first, it runs after the libraries' own exit handlers.
    def exit_without_teardown() -> None:
        """Freeing those objects would take seconds too."""
        if isinstance(status, int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    cgroups.limit_threads_to_quota()
    try:
        app(prog_name="octavo")
    except SystemExit as request:
        status = request.code
        raise
