"""Recipes in YAML, whose keys are the names of `octavo quantize`'s flags."""

import os
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from octavo import llm_compressor_recipe, manifest
from octavo.errors import OctavoError, summary
from octavo.manifest import MANIFEST, recorded_recipe
from octavo.privacy import local_name
from octavo.recipe import Recipe, split_count, unknown_key
from octavo.results import Text
from octavo.util.files import local_path, open_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 3  # the recipe, a list, and an entry of `calib`

# Keys that say what to do with a recipe, and are not part of one.
LOCATION_KEYS = "model", "base", "tokenizer", "out", "device"
SWITCHES = "verify", "overwrite", "dry_run", "json", "report"
REPORT_KEYS = "tasks", "limit"

_NEGATED = "no_smooth", "no_static", "no_asymmetric", "no_learn_rotation", "no_verify"
_KEYS = *Recipe.model_fields, *LOCATION_KEYS, *SWITCHES, *REPORT_KEYS, *_NEGATED
_NULLS = None, "", "~", "null", "Null", "NULL"


def read(file: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a recipe, or those that an `octavo.json` records. `Recipe` checks their values."""
    path = local_path(file)
    if not path.is_file():
        raise OctavoError(f"There is no recipe {os.fspath(file)!r}. Give --recipe a YAML file.")
    if path.name != MANIFEST and _is_llm_compressors(path):
        return llm_compressor_recipe.translate(path)
    items = _recorded_items(path) if path.name == MANIFEST else _yaml_items(path)
    settings: dict[str, Any] = {}
    for spelling, value in items:
        key = re.sub(r"[-\s]+", "_", str(spelling).strip().lstrip("-").lower())
        if key not in _KEYS:
            raise unknown_key(str(path), str(spelling), _KEYS)
        if value in _NULLS:
            continue
        if key in _NEGATED:
            key, value = key.removeprefix("no_"), not _boolean(path, key, value)
        elif key in SWITCHES:
            value = _boolean(path, key, value)
        if key == "tasks" and not all(isinstance(name, str) for name in value if not isinstance(value, dict)):
            raise OctavoError(f"'tasks' in {path} should be a list of names. Repair it.")
        if key in settings:
            raise OctavoError(f"{path} sets {key!r} twice. Keep one.")
        if key in LOCATION_KEYS and not isinstance(value, str):
            raise OctavoError(f"{key!r} in {path} should be one name. Repair it.")
        settings[key] = int(value) if key == "limit" and re.fullmatch("[0-9]{1,9}", str(value)) else value
    if "calib" in settings:
        entries = settings["calib"] if isinstance(settings["calib"], list) else [settings["calib"]]
        settings["calib"] = [_resolve(path, source) for entry in entries for source in _calib_sources(path, entry)]
    return settings


def recipe_of(settings: dict[str, Any]) -> Recipe:
    return Recipe(
        **{key: value for key, value in settings.items() if key not in (*LOCATION_KEYS, *SWITCHES, *REPORT_KEYS)}
    )


def _is_llm_compressors(path: Path) -> bool:
    with open_text(path, "replace") as file:
        return bool(re.search(r"""(?m)^[ \t{"']*\w+_stage["']?[ \t]*:""", file.read(MAX_BYTES)))


def _recorded_items(path: Path) -> list[tuple[Any, Any]]:
    recipe = recorded_recipe(path.parent)
    if not isinstance(recipe, dict):
        raise OctavoError(f"{path} records no recipe. Give the {MANIFEST} of a model that Octavo quantized, or YAML.")
    # The files of calibration text are on record by name, and this machine may remember where they are.
    texts = record.calibration if (record := manifest.find(path.parent)) else []
    if isinstance(entries := recipe.get("calib"), list) and len(entries) == len(texts):
        recipe["calib"] = list(map(_with_folder, entries, texts))
    # A recorded null means the source's dtype. If it were left unset, one would be chosen for the format or the GPU.
    # The preset's choices are all on record, and it must not fill in the other nulls either.
    return list((recipe | {"dtype": recipe.get("dtype") or "auto", "preset": None}).items())


def _with_folder(entry: str, text: Text) -> str:
    path = local_name(text)
    return path + entry.removeprefix(text.source) if text.location and os.path.lexists(path) else entry


def _yaml_items(path: Path) -> list[tuple[Any, Any]]:
    if path.stat().st_size > MAX_BYTES:
        raise OctavoError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Check that it is the right file.")
    try:
        with open_text(path) as file:
            text = "".join(map(_normalize_whitespace, file))
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
                raise OctavoError(
                    f"{path} has an alias, or is nested more than {MAX_DEPTH} deep. Write one `key: value` a line, "
                    "with quotes around a pattern that starts with *."
                )
        # BaseLoader keeps every scalar as text and builds no objects. Pairs are returned to keep duplicate keys.
        loader = yaml.BaseLoader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            problem = "empty" if root is None else "not a recipe"
            raise OctavoError(f"{path} is {problem}. Write one `key: value` a line, such as `method: gptq`.")
        return loader.construct_pairs(root, deep=True)
    except UnicodeError:
        raise OctavoError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else summary(error)
        raise OctavoError(f"{path} is not valid YAML ({cause}). Repair it; patterns may need quotes.") from None


def _normalize_whitespace(line: str) -> str:
    """Editors and web pages insert tabs and no-break spaces, which YAML rejects in indentation and after a colon."""
    return re.sub(r"^[ \t\xa0]+|(?<=:)[\t\xa0]+", lambda run: " " * len(run[0]), line.rstrip(" \t\xa0\n")) + "\n"


def _boolean(path: Path, key: str, value: Any) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise OctavoError(f"{key!r} in {path} is neither true nor false. Use one of those.") from None


def _calib_sources(path: Path, entry: Any) -> list[str]:
    """An entry is `SOURCE:COUNT`, the mapping `SOURCE: COUNT`, or a mapping with the keys `source` and `count`."""
    if isinstance(entry, str):
        return [entry]
    if not isinstance(entry, dict) or not all(isinstance(value, str) for value in entry.values()):
        raise OctavoError(f"Each entry of 'calib' in {path} should be SOURCE or SOURCE:COUNT. Repair it.")
    if "source" not in entry:
        return [f"{source}:{count}" if count else source for source, count in entry.items()]
    if unknown := entry.keys() - {"source", "count"}:
        raise unknown_key(f"An entry of 'calib' in {path}", min(unknown), ("source", "count"))
    return [f"{entry['source']}:{entry['count']}" if entry.get("count") else entry["source"]]


def _resolve(path: Path, entry: str) -> str:
    """A relative path is looked for beside the recipe first, so that the two can move together."""
    return str(path.parent / entry) if os.path.lexists(path.parent / split_count(entry)[0]) else entry
