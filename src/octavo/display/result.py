"""What the public functions return: a dict that a notebook shows as the command would print it."""

import html
import io
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import yaml


class Result(dict[str, Any]):
    def __init__(self, fields: dict[str, Any], print_it: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(fields)
        self._print_it = print_it

    def _text(self) -> str:
        with redirect_stdout(io.StringIO()) as text:
            self._print_it(self)
        return text.getvalue().strip("\n")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self._text())

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self._text())}</pre>"

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        """It is pickled and copied as a plain dict, which needs no Octavo to read."""
        return dict, (dict(self),)


# PyYAML takes only the exact type for a mapping.
for _dumper in yaml.SafeDumper, yaml.Dumper:
    _dumper.add_representer(Result, yaml.representer.SafeRepresenter.represent_dict)
