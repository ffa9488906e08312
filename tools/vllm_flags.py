"""Records the flags of `vllm serve`, from vLLM's own argument parser, for `octavo check --command`.

usage: vllm_flags.py PYTHON [SOURCE...]

PYTHON has vLLM's dependencies. Each SOURCE is a folder with the `vllm` package of one release, such as an unpacked
wheel; without any, PYTHON's own vLLM is read. Releases that the table already has are kept. This runs vLLM's code.
"""

import argparse
import dataclasses
import importlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import traceback
import typing
from collections import defaultdict
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from unittest.mock import MagicMock

TABLE = Path(__file__).parents[1] / "src/octavo/checks/launch/flag_table.json"
# Each release is read in a fork, so that these are imported only once.
PRELOADED = "torch", "torch._inductor.lowering", "transformers.processing_utils", "fastapi", "openai.types.responses"
MAX_STUBS = 12
MISSING_MODULE = 3  # a fork's exit status


def main(python, *sources):
    releases = expand(json.loads(TABLE.read_text())) if TABLE.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        status = subprocess.run([python, "-B", __file__, "--read", folder, *sources]).returncode
        for path in Path(folder).glob("*.json"):
            releases[path.stem] = {tuple(fact) for fact in json.loads(path.read_text())}
    TABLE.write_text(compact(releases))
    return status


def compact(releases):
    """A line for each flag. Each of its facts has the ranges of releases in which it holds, or * for all the flag's."""
    order = sorted(releases, key=lambda release: [int(part) for part in release.split(".")])

    def ranges(fact):
        runs = (list(run) for holds, run in groupby(order, lambda release: fact in releases[release]) if holds)
        return " ".join(f"{run[0]}-{run[-1]}" for run in runs)

    flags = defaultdict(dict)
    for name, kind, value in sorted(set().union(*releases.values())):
        own, span = ranges((name, "", "")), ranges((name, kind, value))
        if kind:
            flags[name].setdefault(kind, {})[value] = "*" if span == own else span
        else:
            flags[name]["releases"] = own
    lines = ",\n".join(f"{json.dumps(name)}:{json.dumps(flags[name], separators=(',', ':'))}" for name in flags)
    return f'{{"releases":{json.dumps(order)},"flags":{{\n{lines}\n}}}}\n'


def expand(table):
    order, releases = table["releases"], defaultdict(set)
    for name, record in table["flags"].items():
        own = record.pop("releases")
        for kind, values in (record | {"": {"": own}}).items():
            for value, span in values.items():
                for first, last in (run.split("-") for run in (own if span == "*" else span).split()):
                    for release in order[order.index(first) : order.index(last) + 1]:
                        releases[release].add((name, kind, value))
    return releases


# The rest runs in PYTHON.


def read_all(folder, *sources):
    # Plugins would add their own flags and parsers.
    os.environ |= {"VLLM_PLUGINS": "", "VLLM_LOGGING_LEVEL": "ERROR", "VLLM_NO_USAGE_STATS": "1"}
    for name in PRELOADED:
        with suppress(ImportError):
            importlib.import_module(name)
    stubs = Path(folder, "stubs")
    stubs.touch()
    failed = []
    for source in sources or [Path(importlib.util.find_spec("vllm").origin).parents[1]]:
        for _ in range(MAX_STUBS):
            if not (child := os.fork()):
                os._exit(read_one(Path(source), Path(folder), stubs))
            if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != MISSING_MODULE:
                break
        failed += [str(source)] * bool(status)
    return f"Not read: {', '.join(failed)}" if failed else 0


def read_one(source, folder, stubs):
    sys.path.insert(0, str(source))
    sys.modules.update({name: MagicMock(__path__=[], __spec__=None) for name in stubs.read_text().split()})
    try:
        parser = build_parser(source)
        release = sys.modules["vllm"].__version__.partition("+")[0]
        facts = sorted({*parser_facts(parser), *registry_facts()})
        (folder / f"{release}.json").write_text(json.dumps(facts))
        print(f"{release}: {sum(not kind for _, kind, _ in facts)} flags", flush=True)
    except ModuleNotFoundError as error:
        stubs.write_text(f"{stubs.read_text()} {error.name}")
        print(f"Standing in for {error.name}", flush=True)
        return MISSING_MODULE
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def build_parser(source):
    import vllm.platforms
    from vllm.platforms.interface import UnspecifiedPlatform

    # This platform changes no default, whatever the machine is.
    vllm.platforms._current_platform = type("Neutral", (UnspecifiedPlatform,), {"device_type": "cuda"})()
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    files = (source / "vllm/entrypoints").rglob("cli_args.py")
    path = next(path for path in files if "def make_arg_parser" in path.read_text())
    module = importlib.import_module(".".join(path.relative_to(source).with_suffix("").parts))
    return module.make_arg_parser(FlexibleArgumentParser())


def parser_facts(parser):
    spellings = defaultdict(list)
    for spelling, action in parser._option_string_actions.items():
        spellings[action].append(spelling)
    for action, own in spellings.items():
        name = next(spelling for spelling in own if spelling.startswith("--"))
        yield name, "", ""
        for kind, value in action_facts(parser, action, name, own):
            yield name, kind, str(value)


def action_facts(parser, action, name, spellings):
    boolean = isinstance(action, argparse.BooleanOptionalAction)
    for spelling in set(spellings) - {name, f"--no-{name[2:]}"}:
        result = argparse.Namespace()
        if boolean:
            action(parser, result, None, spelling)
        yield "negations" if vars(result).get(action.dest) is False else "aliases", spelling
    yield "type", "boolean" if boolean else "switch" if action.nargs == 0 else value_type(action.type)
    if action.nargs:
        yield "nargs", action.nargs
    yield from (("choices", choice) for choice in action.choices or () if choice not in (None, "None"))
    default = getattr(action.default, "value", action.default)
    if isinstance(default, str | int | float) and default not in ("", argparse.SUPPRESS):
        yield "default", default
    traits = {
        "deprecated": getattr(action, "deprecated", False) or action in getattr(parser, "_deprecated", ()),
        "repeatable": isinstance(action, argparse._AppendAction),
        "optional": convert(action.type, "None") is None,
    }
    yield from (("traits", trait) for trait, holds in traits.items() if holds)
    if config := config_class(action.type):
        yield from key_facts(config)


def key_facts(config):
    yield from (("keys", field.name) for field in dataclasses.fields(config))
    if getattr(config, "__pydantic_config__", {}).get("extra") == "forbid":
        yield "traits", "strict"


def convert(function, text):
    try:
        return (function or str)(text)
    except Exception:
        return NotImplemented


def value_type(function):
    """Most of vLLM's converters are closures, so they are told apart by what they accept."""

    def takes(text):
        return convert(function, text) is not NotImplemented

    if config_class(function):
        return "json"
    if takes("text"):
        return "name" if convert(function, "A-b") == "a_b" else "text" if takes("{x}") else "json-or-text"
    samples = {"json": "{}", "size-or-auto": "auto", "size": "1k", "float": "1.5", "int": "1"}
    return next((name for name, text in samples.items() if takes(text)), "text")


def config_class(function):
    """The dataclass that a converter validates its JSON with, if any."""
    for value in getattr(function, "__defaults__", None) or ():
        if dataclasses.is_dataclass(value):
            return value
    inner = (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
    return next(filter(None, map(config_class, inner)), None)


def registry_facts():
    """The names that vLLM checks only after parsing, because plugins can add to them."""
    from vllm.config import speculative
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.reasoning import ReasoningParserManager

    tools = next(module for name, module in sys.modules.items() if name.endswith(".abstract_tool_parser"))
    registries = {
        "--tool-call-parser": tools.ToolParserManager.list_registered(),
        "--reasoning-parser": ReasoningParserManager.list_registered(),
        "--quantization": QUANTIZATION_METHODS,
        "--speculative-config": typing.get_args(speculative.SpeculativeMethod),
    }
    yield from ((flag, "registered", name) for flag, names in registries.items() for name in names)
    yield from (("--speculative-config", *fact) for fact in key_facts(speculative.SpeculativeConfig))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(read_all(*sys.argv[2:]) if sys.argv[1] == "--read" else main(*sys.argv[1:]))
