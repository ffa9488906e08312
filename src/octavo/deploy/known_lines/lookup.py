"""Finding the known error or warning that a text states."""

import re

from octavo.deploy.known_lines import (
    ascend_errors,
    file_errors,
    general_errors,
    kernel_errors,
    memory_errors,
    setting_errors,
    system_errors,
    weight_errors,
)
from octavo.deploy.known_lines.known_line import Engine, KnownLine
from octavo.deploy.known_lines.remarks import REMARKS

# The first match wins, so a specific error stands before a general one that shares its words.
_TOPICS = (
    ascend_errors,
    memory_errors,
    kernel_errors,
    weight_errors,
    setting_errors,
    file_errors,
    system_errors,
    general_errors,
)
ERRORS = sorted((known for topic in _TOPICS for known in topic.ERRORS), key=lambda known: known.secondary)

# Most lines match nothing, and one search shows that sooner than many.
_ANY_ERROR = re.compile("|".join(known.pattern for known in ERRORS if not known.frame))
_ANY_REMARK = re.compile("|".join(known.pattern for known in REMARKS))


def cause(text: str, frames: str = "", engine: Engine = "vLLM") -> KnownLine | None:
    if not frames and not _ANY_ERROR.search(text):
        return None
    applicable = (known for known in ERRORS if engine == "vLLM" or not known.vllm_only)
    return next((known for known in applicable if known.matches(text, frames)), None)


def remark(text: str) -> KnownLine | None:
    return next(known for known in REMARKS if known.matches(text)) if _ANY_REMARK.search(text) else None
