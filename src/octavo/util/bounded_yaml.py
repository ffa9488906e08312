"""Reading YAML that may have anchors, within limits on its size and nesting."""

import re
from pathlib import Path
from typing import Any

import yaml

from octavo.errors import OctavoError
from octavo.util.files import open_text

MAX_CHARACTERS = 256 << 10
MAX_EXPANDED = 1 << 20  # characters, with each alias counted as what it stands for
MAX_DEPTH = 32


class TextLoader(yaml.SafeLoader):
    """Keeps scalars as they are written, so that 0.90 and no stay text. It still reads nulls and merges with <<."""


def _untagged(loader: yaml.SafeLoader, node: Any) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return loader.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value


for _tag in "bool", "int", "float", "timestamp", "value":
    TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _untagged)
for _tag in "!override", "!reset":  # Compose's own
    TextLoader.add_constructor(_tag, _untagged)


def read(path: Path, loader: type[yaml.SafeLoader]) -> Any:
    try:
        with open_text(path) as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeError:
        raise OctavoError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_CHARACTERS:
        raise OctavoError(f"{path} is over the limit of {MAX_CHARACTERS >> 10} KiB. Check that it is the right file.")
    # Web pages turn spaces into no-break spaces. PyYAML refuses a tab at a line's end, which Compose takes.
    return parse(re.sub(r"(?<![ \t])[ \t]++$", "", text.replace("\xa0", " "), flags=re.MULTILINE), path, loader)


def parse(text: str, where: object, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    try:
        _enforce_limits(text, where)
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # The last three are for a bad !!tag.
        # The error's own text quotes the line, which may hold a secret.
        mark, problem = getattr(error, "problem_mark", None), str(getattr(error, "problem", ""))
        problem = re.sub(r" '[^']{4,}'$", "", problem) if "alias" in problem or "tag" in problem else problem
        cause = f" (line {mark.line + 1}: {problem})" if mark else ""
        raise OctavoError(f"{where} is not valid YAML{cause}. Repair it.") from None


def _enforce_limits(text: str, where: object) -> None:
    anchors: dict[str | None, tuple[int, int]] = {}  # the size and the height of each
    opened: list[tuple[str | None, int]] = []  # each open collection's anchor, and the size before it
    heights, size = [0], 0
    for event in yaml.parse(text, yaml.BaseLoader):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = MAX_EXPANDED + 1, 0  # An alias inside its own anchor never ends.
            opened.append((event.anchor, size))
            heights.append(0)
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), height = opened.pop(), heights.pop() + 1
            anchors[anchor] = size - before, height
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = len(event.value) + 1, 0
            size += len(event.value) + 1
        elif isinstance(event, yaml.AliasEvent):
            added, height = anchors.get(event.anchor, (0, 0))
            size += added
        heights[-1] = max(heights[-1], height)
        if len(opened) + height > MAX_DEPTH:
            raise OctavoError(f"{where} is nested more than {MAX_DEPTH} deep. Check that it is the right file.")
        if size > MAX_EXPANDED:
            raise OctavoError(
                f"The aliases in {where} expand to over {MAX_EXPANDED >> 20} MiB. Use fewer, and none inside its own "
                "anchor."
            )
