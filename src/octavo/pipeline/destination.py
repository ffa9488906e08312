"""Checking the output's path before any work starts."""

import os
from collections.abc import Iterable
from pathlib import Path

from octavo.checkpoint.source import Source
from octavo.errors import OctavoError
from octavo.util.files import local_path


def work_folder(out: Path) -> Path:
    return out.with_name(f"{out.name}.partial")


def check_output(
    out: str | os.PathLike[str], overwrite: bool, source: Source | None, other_inputs: Iterable[Path] = ()
) -> Path:
    """The output's real path, after checking that writing there cannot destroy anything."""
    path = Path(os.path.realpath(local_path(out)))
    folders = source.folders if source else []
    if any(map(path.is_relative_to, folders)):
        raise OctavoError(
            f"{out} is in the source model's folder, which Octavo never writes to. Give -o another folder."
        )
    # Files in the output are replaced and the work folder is deleted, so neither may hold what this run reads.
    inputs = [*other_inputs, *([source.folder / name for name in source.listed] if source else [])]
    for protected in (*folders, *(item.resolve() for item in inputs), Path.cwd(), local_path("~")):
        if protected.is_relative_to(path) or protected.is_relative_to(work_folder(path)):
            raise OctavoError(f"Writing to {out} could harm {protected}. Give -o a folder of its own.")
    if path.is_mount():
        raise OctavoError(f"{out} is a mount point, and Octavo works beside its output. Give -o a folder inside it.")
    require_vacant(path, overwrite)
    # The work folder is made beside the output.
    parent = next(folder for folder in path.parents if folder.exists())
    for folder in parent, *([path] if path.exists() else []):
        if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
            raise OctavoError(
                f"{out} cannot be written, because {folder} is not a folder that you may write to. Change its "
                "permissions, or give -o another folder."
            )
    return path


def require_vacant(out: Path, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise OctavoError(f"{out} is a file. Give -o a folder.")
    if out.exists() and not overwrite and any(out.iterdir()):
        raise OctavoError(
            f"{out} already exists. Add --overwrite to replace the checkpoint in it, or give -o another folder."
        )
