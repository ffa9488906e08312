"""A command's log, errors and JSON. Results go to standard output, and progress and errors to standard error."""

import json
import logging
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import typer

from octavo.errors import InternalError, OctavoError, from_os_error, summary
from octavo.util.progress import console, log

INTERRUPTED = 130


class _LogHandler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        # An error is only logged where it cannot be raised: just before the process ends because another rank has.
        if record.levelno >= logging.ERROR:
            _print_error(record.getMessage(), self.as_json)
        else:  # The console keeps these lines above the progress bar.
            console.print(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Show the log, and turn any exception into a message and an exit status."""
    handler = _LogHandler(as_json)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    except (OctavoError, OSError) as caught:
        error = from_os_error(caught) if isinstance(caught, OSError) else caught
        _print_error(str(error), as_json)
        raise typer.Exit(error.exit_status) from None
    except KeyboardInterrupt:
        _print_error("Interrupted. The source and any earlier output are untouched.", as_json, prefix="")
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        _print_error(_bug_report(error), as_json)
        raise typer.Exit(InternalError.exit_status) from None
    finally:
        log.removeHandler(handler)


def _bug_report(error: Exception) -> str:
    message = (
        f"Octavo failed with {type(error).__name__}: {summary(error)}. That is a fault in Octavo, and no verdict on "
        "the model. Please report it"
    )
    with suppress(OSError):
        with tempfile.NamedTemporaryFile("w", prefix="octavo-", suffix=".log", errors="replace", delete=False) as file:
            traceback.print_exception(error, file=file)
        return f"{message}, with {file.name}."
    return f"{message}."


def _print_error(message: str, as_json: bool, prefix: str = "Error: ") -> None:
    console.print(prefix + message, style="red")
    if as_json:
        print_json({"ok": False, "error": message})


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps({"ok": True, **result}), flush=True)
