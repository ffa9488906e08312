"""Values that vLLM refuses, and those that it would choose anyway."""

import re
from contextlib import suppress
from typing import Any

from octavo.checks.launch import redaction, vllm_arguments
from octavo.checks.launch.draft import Draft, to_json
from octavo.checks.launch.flag_table import Flag, Table
from octavo.checks.launch.spelling_checks import SURE, label, nearest
from octavo.checks.launch.vllm_arguments import Argument
from octavo.deploy.findings import Level
from octavo.errors import OctavoError, abbreviate
from octavo.util import bounded_yaml

_NUMBERS = {
    "int": "a whole number",
    "float": "a number",
    "size": "a whole number, or one such as 32k",
    "size-or-auto": "a whole number, one such as 32k, or auto",
}
_COUNTS = (
    *(f"--{kind}-parallel-size" for kind in ("tensor", "pipeline", "data")),
    *("--max-num-seqs", "--max-num-batched-tokens", "--max-model-len"),
)
_SYNONYMS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "half": "float16"}
_PLUGIN_FLAGS = {"--tool-call-parser": "--tool-parser-plugin", "--reasoning-parser": "--reasoning-parser-plugin"}


def check(draft: Draft, has_plugin: bool) -> None:
    """`has_plugin` is whether a platform's plugin, such as vllm-ascend, adds choices of its own."""
    for argument in list(draft.arguments):
        flag = argument.flag
        if not flag:
            continue
        if flag.is_switch:
            _switch(draft, argument, flag)
        elif not argument.values and flag.nargs not in ("?", "*"):
            draft.report("missing-value", "error", f"{label(argument)} needs a value.", "Give one, or drop the flag.")
        elif argument.value is None or redaction.is_secret(flag.name):
            continue
        elif argument.key:
            if not flag.type.startswith("json"):
                draft.report("invalid-value", "error", f"{flag.name} takes no JSON, and so no dot.", "Give it a value.")
        elif argument.value in ("", "None") and "optional" in flag.traits:
            continue
        elif flag.type.startswith("json"):
            _json(draft, argument, flag)
        elif flag.choices:
            _choice(draft, argument, flag, has_plugin and flag.name == "--kv-cache-dtype")
        elif flag.type in _NUMBERS:
            _number(draft, argument, flag)
    for name in dict.fromkeys(argument.name for argument in draft.arguments if argument.flag and argument.flag.keys):
        _keys(draft, name)
    for name, plugin in _PLUGIN_FLAGS.items():
        _parser(draft, name, has_plugin or bool(draft.last(plugin)))
    _speculative_method(draft, has_plugin)


def defaults(draft: Draft, implied: list[str]) -> None:
    """`implied` are the switches that vLLM turns on by itself for this model."""
    names = []
    for argument in draft.arguments:
        flag = argument.flag
        if not flag or len(draft.find(flag.name)) > 1 or argument is draft.model:
            continue
        if flag.is_switch:
            names += [argument.spelling] * (flag.default == str(argument.on) or (argument.on and flag.name in implied))
        elif flag.default is not None and argument.value is not None and not argument.values[0].written:
            is_number = flag.type in _NUMBERS
            if argument.value == flag.default or (is_number and str(draft.real(flag.name)) == str(_real(flag.default))):
                names.append(f"{flag.name} {argument.value}")
    if names and draft.release.is_covered:
        message = f"vLLM {draft.release.version} does the same without {', '.join(names)}."
        draft.report("default-flags", "note", message, "They do no harm, and you can drop them.")


def _real(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    return None


def _switch(draft: Draft, argument: Argument, flag: Flag) -> None:
    if not argument.values:
        return
    on = (argument.value or "").lower() not in ("false", "0") and argument.on
    words = [flag.name] if on else [f"--no-{flag.name[2:]}"] * (flag.type == "boolean")
    remedy = f"Write only {words[0]}." if words else "Drop it."
    corrected = argument.value is not None and draft.swap(argument, *words)
    draft.report("invalid-value", "error", f"{label(argument)} takes no value.", remedy, corrected)


def _fits(flag: Flag, text: str) -> bool:
    if flag.type == "float":
        return _real(text) is not None
    if flag.type == "size-or-auto" and text.lower() == "auto":
        return True
    return vllm_arguments.size(text) is not None and (flag.type != "int" or not text.strip()[-1].isalpha())


def _number(draft: Draft, argument: Argument, flag: Flag) -> None:
    def accepts(table: Table) -> bool:
        return flag.name in table and all(_fits(table[flag.name][0], word.text) for word in argument.values)

    text = argument.value or ""
    number, wanted, better = _real(text), _NUMBERS[flag.type], None
    level: Level = "error"
    if not accepts(draft.release.table):
        level = draft.release.refusal(accepts)
        digits = vllm_arguments.size(re.sub(r",(?=\d{3}\b)|\.0$|(?<=[KMGT])i?B$", "", text))
        better = str(digits) if digits is not None else None
        if re.fullmatch(r"\d,\d\d?", text) and flag.type == "float":
            better = text.replace(",", ".")
        elif flag.name == "--gpu-memory-utilization" and re.fullmatch(r"\d\d%", text):
            better = f"0.{text[:2]}"
    elif number is None:
        return
    elif flag.name == "--gpu-memory-utilization" and not 0 < number <= 1:
        wanted, better = "a fraction above 0 and up to 1", f"{number / 100:g}" if 10 <= number < 100 else None
    elif flag.name in _COUNTS and number < 1 and (number, flag.type) != (-1, "size-or-auto"):
        wanted = "1 or more"
    elif flag.name == "--port" and not 0 <= number <= 65535:
        wanted = "a port up to 65535"
    else:
        return
    corrected = bool(better and level == "error" and draft.swap(argument, flag.name, better))
    draft.report("invalid-value", level, f"{label(argument)} is {text[:40]!r}.", f"Give {wanted}.", corrected)


def _choice(draft: Draft, argument: Argument, flag: Flag, extensible: bool) -> None:
    texts = [word.text.lower().replace("-", "_") if flag.type == "name" else word.text for word in argument.values]
    for text in (text for text in texts if text not in flag.choices):
        level, message, remedy, better = refused_name(draft, flag.name, "choices", text, extensible)
        corrected = bool(better and len(texts) == 1 and draft.swap(argument, flag.name, better))
        draft.report("invalid-value", level, f"{label(argument)} {message}", remedy, corrected)


def refused_name(draft: Draft, name: str, kind: str, text: str, extensible: bool) -> tuple[Level, str, str, str]:
    """For a name that is not among a flag's `kind`: the level, a message's end, the remedy, and any sure correction."""

    def accepts(table: Table) -> bool:
        return name in table and text in getattr(table[name][0], kind)

    release, names = draft.release, getattr(draft.release.table[name][0], kind)
    level = "unknown" if extensible else release.refusal(accepts)
    meant, score = nearest(_SYNONYMS.get(text.lower(), text), names)
    remedy = f"Did you mean {meant}?" if meant else f"Use one of {abbreviate(list(names), 12)}."
    if first := release.first_with(accepts):
        remedy, score = f"Use vLLM {first} or later.", 0
    elif last := release.last_with(accepts):
        remedy, score = f"The last known release with it is {last}. {remedy}", 0
    message = f"has {text[:40]!r}, which vLLM {release.version if level == 'error' else release.listed} does not know."
    # Names that differ in a digit are for different models.
    is_sure = level == "error" and score >= SURE and re.findall(r"\d", text) == re.findall(r"\d", meant)
    return level, message, remedy, meant if is_sure else ""


def _parser(draft: Draft, name: str, extensible: bool) -> None:
    argument, text = draft.last(name), draft.text(name)
    if not (argument and argument.flag and text) or text in argument.flag.registered or text.lower() == "none":
        return
    level, message, remedy, better = refused_name(draft, name, "registered", text, extensible)
    if level == "error" and name == "--tool-call-parser" and not draft.switch("--enable-auto-tool-choice"):
        level = "warning"  # vLLM looks the parser up only with that flag.
    draft.report(
        "unknown-parser", level, f"{label(argument)} {message}", remedy, bool(better and draft.set(name, better))
    )


def _speculative_method(draft: Draft, extensible: bool) -> None:
    name = "--speculative-config"
    settings = draft.object(name)
    method = settings.get("method")
    # A dotted name is the path of a class.
    if isinstance(method, str) and "." not in method and method not in draft.release.table[name][0].registered:
        level, message, remedy, better = refused_name(draft, name, "registered", method, extensible)
        corrected = bool(better and _set_object(draft, name, settings | {"method": better}))
        draft.report("invalid-value", level, f"The method of {name} {message}", remedy, corrected)


def _set_object(draft: Draft, name: str, value: dict[str, Any]) -> bool:
    return not draft.is_unknown(name) and draft.set(name, to_json(value))


def _keys(draft: Draft, name: str) -> None:
    flag = draft.release.table[name][0]
    for key in [key for key in draft.object(name) if key not in flag.keys]:
        level, message, remedy, better = refused_name(draft, name, "keys", key, False)
        if level == "error" and "strict" not in flag.traits and name != "--speculative-config":
            level = "warning"  # vLLM ignores the key.
        renamed = {better if old == key else old: value for old, value in draft.object(name).items()}
        corrected = bool(better and _set_object(draft, name, renamed))
        draft.report("unknown-key", level, f"The JSON of {label(draft.find(name)[-1])} {message}", remedy, corrected)


def _json(draft: Draft, argument: Argument, flag: Flag) -> None:
    text = argument.value or ""
    if flag.type == "json-or-text" and not text.lstrip().startswith("{"):
        return
    with suppress(ValueError):
        value = vllm_arguments.json_value(text)
        if len(argument.values) == 1 and (isinstance(value, dict) or not flag.keys):
            return
    meant = _repaired(text)
    corrected = bool(meant and draft.swap(argument, flag.name, to_json(meant)))
    remedy = "Put double quotes around its keys and strings, and single quotes around the whole."
    draft.report("invalid-json", "error", f"The value of {label(argument)} is not a JSON object.", remedy, corrected)


def _repaired(text: str) -> Any:
    """YAML reads JSON that has lost its quotes or has Python's. Old releases took image=4,video=0."""
    if re.fullmatch(r"\w+=\d+(,\w+=\d+)*", text):
        text = "{" + text.replace("=", ":") + "}"
    text = text.translate(str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")).strip("'")
    if not re.search("['\"]", text):
        text = re.sub(r"([{,]\s*[\w-]+):", r"\1: ", text)
    with suppress(OctavoError):
        value = bounded_yaml.parse(re.sub(r"(?<=[: ])None\b", "null", text), "")
        return value if isinstance(value, dict | list) and text.lstrip().startswith(("{", "[")) else None
    return None
