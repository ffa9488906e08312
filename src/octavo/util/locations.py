"""Remembering local paths on this machine, so that a file that gets published needs to hold only a key."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path


def key_of(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]


def remember(path: str) -> str:
    """Returns the key. Without a cache that can be written to, the user has to give the path again later."""
    key = key_of(path)
    with suppress(OSError):
        if recall(key) != path:
            _folder().mkdir(parents=True, exist_ok=True)
            (_folder() / key).write_bytes(os.fsencode(path))
    return key


def recall(key: str | None) -> str | None:
    if key and re.fullmatch("[0-9a-f]{24}", key):
        with suppress(OSError):
            return os.fsdecode((_folder() / key).read_bytes())
    return None


def _folder() -> Path:
    """Under HF_HOME, which is the folder that people keep between containers."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "octavo", "locations")
