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

from octavo.cli.bench_command import bench
from octavo.cli.check_command import check
from octavo.cli.convert_command import convert
from octavo.cli.eval_command import evaluate
from octavo.cli.plan_command import plan
from octavo.cli.printing import print_json
from octavo.cli.quantize_command import quantize
from octavo.cli.run_command import run
from octavo.cli.serve_command import serve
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
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(quantize)
app.command()(convert)
app.command()(run)
app.command("eval")(evaluate)
app.command()(bench)
app.command()(check)
app.command()(plan)
app.command(context_settings={"ignore_unknown_options": True})(serve)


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
