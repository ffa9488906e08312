"""Temporary model folders, made of links to files that lie elsewhere."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path


@cache
def root() -> Path:
    """It lasts as long as the process."""
    folder = Path(tempfile.mkdtemp(prefix="octavo-model-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder.resolve()


def link(folder: Path, name: str, target: Path) -> None:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(target)
