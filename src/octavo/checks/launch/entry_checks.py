"""Faults in how vLLM is entered: the lines, the image and its entrypoint, the --config file and the model's place."""

import re
from dataclasses import replace

from octavo.checks.launch import flag_table, redaction, vllm_arguments
from octavo.checks.launch.draft import Draft
from octavo.checks.launch.invocation import Invocation
from octavo.checks.launch.shell_words import Word
from octavo.deploy.target import Target
from octavo.errors import abbreviate
from octavo.util.files import local_path

MODEL_FIRST = "0.17.0"  # From this release, --served-model-name is refused unless the model comes first.


def read_config(draft: Draft, launch: Invocation) -> None:
    argument = draft.last("--config")
    if not argument or not argument.values:
        return
    name = argument.value
    if "=" in argument.words[0].text:
        corrected = draft.swap(argument, "--config", *argument.values)
        draft.report("config-file", "warning", "vLLM ignores a file given as --config=FILE.", "Use a space.", corrected)
    if name and not name.endswith((".yaml", ".yml")):
        draft.report("config-file", "error", "vLLM takes only a --config file named .yaml or .yml.", "Rename it.")
    elif name and (path := launch.container.on_host(name) if launch.container else local_path(name)) and path.is_file():
        draft.arguments[:0] = vllm_arguments.from_file(path, draft.release)
        return
    else:
        message = "The --config file is not here, so its flags were not checked."
        draft.report("unchecked", "unknown", message, "Run the check where the file is.")
    draft.has_unread_file = True


def surplus(launch: Invocation) -> list[Word]:
    """The words to drop because the image's entrypoint has them. A shell's script cannot just be dropped."""
    return (
        []
        if any(word.text in ("bash", "sh", "/bin/bash", "/bin/sh") for word in launch.repeated)
        else [*launch.repeated]
    )


def check(draft: Draft, launch: Invocation, target: Target | None, release_is_given: bool) -> None:
    _lines(draft, launch)
    _release(draft, launch, release_is_given)
    _model(draft, launch)
    if launch.repeated:
        message = "The image's entrypoint already starts vLLM's server, which gets the command as its arguments."
        remedy = "Give only the model and the flags, or set another entrypoint."
        draft.report("entrypoint", "error", message, remedy, corrected=bool(surplus(launch)))
    container = launch.container
    sets_up_cann = any("set_env.sh" in word.text for word in launch.context)
    if container and container.is_ascend and container.entrypoint is not None and not sets_up_cann:
        message = "The image's own entrypoint prepares the chip's runtime, and another one replaces it here."
        draft.report("entrypoint", "warning", message, "Drop the entrypoint, and start the command with `vllm serve`.")
    if container and target and (container.is_ascend or container.serves_by_default):
        platform = target.hardware.platform
        is_wrong = container.is_ascend != target.hardware.is_ascend
        if is_wrong or (container.is_ascend and (container.gpu == "310P3") != (platform == "310p")):
            draft.report("image", "error", f"The image is not for {target.hardware.name}.", "Use that device's image.")
    unknown = [
        argument.name if argument.spelling else "a word that may hold flags"
        for argument in draft.arguments
        if not all(word.is_known for word in argument.words) and argument is not draft.model
        if not redaction.is_secret(argument.name) and argument.name not in ("--host", "--port", "--served-model-name")
    ]
    if unknown:
        message = f"Variables without a value leave this unchecked: {abbreviate(list(dict.fromkeys(unknown)), 8)}."
        draft.report("unchecked", "unknown", message, "Put their values in, and check again.")


def _lines(draft: Draft, launch: Invocation) -> None:
    place = next((word.place for word in launch.context if word.place and word.place.broken), None)
    if not place:
        return
    if place.script.syntax == "compose":
        message = "Compose runs no shell here, so it passes each backslash's space on as a part of an argument."
        draft.report("line-break", "error", message, "Drop the backslashes.", corrected=True)
    else:
        flag = re.match(r"--?[\w-]+", place.raw)
        message = f"The line is not continued before {flag[0] if flag else 'a word'}, so a shell would cut the command."
        remedy = "End each line with a backslash, with no space, comment or empty line after it."
        draft.report("line-break", "error" if place.script.in_compose else "warning", message, remedy, corrected=True)


def _release(draft: Draft, launch: Invocation, is_given: bool) -> None:
    release, known = draft.release, flag_table.releases()
    if not release.stock:
        message = (
            f"The image is not one of vLLM's releases, so it is judged as {release.version}, whose flags may differ."
        )
        draft.report("image-release", "unknown", message, "Give the release that it holds with --vllm.")
    elif not release.is_covered:
        message = f"The flags are known for vLLM {known[0]} to {known[-1]}, so they are compared with {release.listed}."
        draft.report("flags-release", "unknown", message, "Compare them with `vllm serve --help=all`.")
    elif not is_given and not (launch.container and launch.container.release):
        draft.report("assumed-release", "note", f"This assumes vLLM {release.version}.", "Name another with --vllm.")


def _model(draft: Draft, launch: Invocation) -> None:
    model, own = draft.model, [argument for argument in draft.arguments if not argument.file]
    has_names = any(argument.name == "--served-model-name" for argument in own)
    is_refused = has_names and not launch.module and not draft.last("--config") and draft.release.since(MODEL_FIRST)
    if not model and not draft.is_open:
        remedy = "Put it first, because --served-model-name takes every word after it." if has_names else "Add one."
        message = "The command names no model" + ("." if is_refused else ", so vLLM would serve its default one.")
        draft.report("no-model", "error" if is_refused else "warning", message, remedy)
    elif model and not model.spelling and launch.module and not launch.repeated:
        message = "Started as a module, vLLM ignores a model that does not follow --model."
        draft.report("no-model", "warning", message, "Add --model.", draft.swap(model, "--model", *model.words))
    elif model and not model.spelling and model is not own[0] and is_refused:
        moved = replace(model, words=[replace(model.words[0], place=own[0].words[0].place)])
        draft.arguments = [moved, *(argument for argument in draft.arguments if argument is not model)]
        message = "With --served-model-name, vLLM wants the model before every flag."
        draft.report("no-model", "error", message, "Put it first.", corrected=True)
