"""Finding vLLM's arguments in a command: after `vllm serve`, after Python's module, or after an image."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from octavo.checks.launch import containers, shell_words
from octavo.checks.launch.containers import Container
from octavo.checks.launch.shell_words import Script, Word

MAX_SHELLS = 4  # nested in each other
_MODULE = re.compile(r"vllm[./]entrypoints[./](openai[./]api_server|launchers[./]api_server([./]entry)?)(\.py)?$")
_TYPICAL_FLAGS = re.compile(r"--(max.model.len|gpu.memory.utilization)\b")
SGLANG = re.compile(r"sglang[./]launch_server|\bsglang serve\b|lmsysorg/sglang")


@dataclass(frozen=True)
class Invocation:
    words: list[Word] = field(default_factory=list)  # vLLM's arguments
    module: bool = False  # It is started as a module of Python's, and not as `vllm serve`.
    variables: dict[str, str] = field(default_factory=dict)
    container: Container | None = None
    context: tuple[Word, ...] = ()  # all words of the commands that lead to it
    repeated: tuple[Word, ...] = ()  # the words that name a program, though the image's entrypoint already does


def in_script(script: Script, outer: Invocation, given: list[Word], depth: int = 0) -> Iterator[Invocation]:
    """`given` is what "$@" stands for."""
    variables = dict(outer.variables)
    for statement in shell_words.statements(script, variables):
        words = [part for word in statement for part in (given if given and _is_all_arguments(word) else [word])]
        yield from _in_words(words, replace(outer, variables=variables | shell_words.assignments(words)), depth)


def in_container(container: Container, outer: Invocation, depth: int = 0) -> Iterator[Invocation]:
    words = [*(container.entrypoint or []), *container.command]
    outer = replace(outer, container=container, variables=container.environment)
    has_own_entrypoint = container.entrypoint is None and container.serves_by_default
    if found := list(_in_words(words, outer, depth)):
        for invocation in found:
            program = tuple(word for word in words if word not in invocation.words)
            yield replace(invocation, repeated=program) if has_own_entrypoint else invocation
        return
    outer = replace(outer, context=(*outer.context, *words))
    if has_own_entrypoint and words:
        skipped = words[0].text == "serve"
        yield replace(outer, words=words[skipped:], repeated=tuple(words[:skipped]))
    elif container.entrypoint is None and words and not SGLANG.search(container.image):
        named = re.search(r"vllm(?![\w-]*(router|proxy|exporter))", container.image or container.name, re.IGNORECASE)
        if (named and words[0].text.startswith("--")) or any(_TYPICAL_FLAGS.match(word.text) for word in words):
            start = next(index for index, word in enumerate(words) if word.text.startswith("-"))
            yield replace(outer, words=words[start if start > 1 else 0 :])


def _in_words(words: list[Word], outer: Invocation, depth: int) -> Iterator[Invocation]:
    outer = replace(outer, context=(*outer.context, *words))
    names = [PurePosixPath(word.text).name for word in words]
    if depth > MAX_SHELLS or names[:1] in (["echo"], ["printf"], ["pkill"], ["pgrep"], ["grep"]):
        return
    for index, name in enumerate(names):
        following, rest = names[index + 1 : index + 2], words[index + 1 :]
        if name in ("docker", "podman", "nerdctl") and following == ["run"]:
            yield from in_container(containers.from_docker_run(rest[1:], outer.variables), outer, depth + 1)
        elif name in ("vllm", "vllm.entrypoints.cli.main") and following == ["serve"]:
            yield replace(outer, words=rest[1:])
        elif _MODULE.search(words[index].text):
            yield replace(outer, words=rest, module=True)
        elif re.fullmatch(r"-[a-z]*c[a-z]*", name) and {"bash", "sh", "zsh"} & set(names[:index]) and rest:
            place = rest[0].place
            script = Script(rest[0].shown, "shell", bool(place and place.script.in_compose), place)
            yield from in_script(script, outer, rest[2:], depth + 1)
        else:
            continue
        return


def _is_all_arguments(word: Word) -> bool:
    return bool(re.fullmatch(r"\$\$?\{?[@*]\}?", word.shown))
