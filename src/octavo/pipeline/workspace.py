"""The folder beside the output where work is kept until it is complete.

OUT.partial/
    octavo-work.txt            which job this is
    model/                     becomes OUT, in one rename
    activations-N.f32          the calibration samples as they enter block N
    block-N.safetensors        what block N came to, until it is in a shard
    block-N.json               its report, which marks it as done
    budget.json                what --max-kl moved
    replaced/                  the earlier OUT, for the instant between two renames
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from octavo.errors import OctavoError, SourceError, summary
from octavo.files import size_text
from octavo.progress import log

_JOB = "octavo-work.txt"
_LOCK = "octavo-work.lock"


@dataclass(frozen=True)
class Workspace:
    out: Path

    @property
    def root(self) -> Path:
        return self.out.with_name(f"{self.out.name}.partial")

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def budget(self) -> Path:
        return self.root / "budget.json"

    def activations(self, block: int) -> Path:
        return self.root / f"activations-{block}.f32"

    def part(self, block: int) -> Path:
        return self.root / f"block-{block}.safetensors"

    def report(self, block: int) -> Path:
        return self.root / f"block-{block}.json"

    @contextmanager
    def drafting(self, path: Path) -> Iterator[Path]:
        """A file to write, which becomes `path` whole or not at all."""
        draft = self.root / f"draft{path.suffix}"
        yield draft
        # safetensors lets only the owner read its files, which locks out a server that runs as another user.
        shutil.copymode(self.root / _JOB, draft)
        sync(draft)
        draft.replace(path)

    def note(self, path: Path, record: BaseModel) -> None:
        with self.drafting(path) as draft:
            draft.write_text(record.model_dump_json(), encoding="utf-8")

    def save(self, path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, str] | None = None) -> None:
        with self.drafting(path) as draft:
            try:
                whole = {name: value.contiguous() for name, value in tensors.items()}
                save_file(whole, draft, {"format": "pt", **(header or {})})
            except SafetensorError as error:
                raise OSError(summary(error)) from None

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.root.rglob("*") if path.is_file())

    def require_space(self, needed: int) -> None:
        free = shutil.disk_usage(self.root).free
        if needed > free:
            raise OctavoError(
                f"This run needs {size_text(needed)} of disk, and {self.out.parent} has {size_text(free)} free. Free "
                "some space, or give -o a folder on a larger disk."
            )

    def keep_only(self, shards: Iterable[str]) -> None:
        """Remove config.json and all else that would let the work pass for a model."""
        _empty(self.model, set(shards))

    def publish(self, overwrite: bool) -> None:
        for path in self.model.rglob("*"):
            sync(path)
        _require_vacant(self.out, overwrite)
        if self.out.exists():
            self.out.rename(self.root / "replaced")
        self.model.rename(self.out)


def check_output(out: str | os.PathLike[str], overwrite: bool, source: Path, inputs: Iterable[Path]) -> Path:
    """The output's real path, once it is clear that writing there can harm nothing."""
    path = Path(out).expanduser().resolve()
    if path.is_relative_to(source):
        raise OctavoError(
            f"{out} is in the source model's folder, which Octavo never writes to. Give -o another folder."
        )
    # Replacing a folder deletes it, so it must hold nothing that this run reads or stands in.
    for precious in (source, *(item.resolve() for item in inputs), Path.cwd(), Path.home()):
        if precious.is_relative_to(path) or precious.is_relative_to(Workspace(path).root):
            raise OctavoError(f"Writing to {out} would replace {precious}. Give -o a folder of its own.")
    if path.is_mount():
        raise OctavoError(f"{out} is a mount point, which cannot be renamed into place. Give -o a folder inside it.")
    _require_vacant(path, overwrite)
    return path


def _require_vacant(out: Path, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise OctavoError(f"{out} is a file. Give -o a folder.")
    if out.exists() and not overwrite and any(out.iterdir()):
        raise OctavoError(f"{out} already exists. Add --overwrite to replace it, or give -o another folder.")


@contextmanager
def workspace(out: Path, job: str) -> Iterator[Workspace]:
    """Hold the work folder, with what an earlier run of the same `job` wrote. It stays only if that is of use."""
    work = Workspace(out)
    ours = (work.root / _JOB).exists() or (work.root / _LOCK).exists()
    if work.root.exists() and not ours and (not work.root.is_dir() or any(work.root.iterdir())):
        raise OctavoError(
            f"Octavo works in {work.root}, which holds something else. Move it, or give -o another folder."
        )
    work.root.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work.root / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise OctavoError(f"Another run is writing {out}. Wait for it, or give -o another folder.") from None
    try:
        _restore(work)
        _begin(work, job)
        yield work
    except SourceError:
        _empty(work.root, {_LOCK})
        raise
    finally:
        _restore(work)
        # The model's folder is gone once it is published.
        if work.model.exists() and (any(work.model.iterdir()) or work.report(0).exists()):
            log.info("The work so far is kept in %s; the same command continues from it.", work.root)
        else:
            shutil.rmtree(work.root)
        lock.release()


def _begin(work: Workspace, job: str) -> None:
    marker = work.root / _JOB
    if not marker.exists() or marker.read_bytes() != job.encode():
        if work.model.exists():
            log.info("Starting again: the work in %s is for another model or recipe.", work.root)
        _empty(work.root, {_LOCK, _JOB})
        marker.write_text(job)
    shutil.rmtree(work.root / "replaced", ignore_errors=True)
    work.model.mkdir(exist_ok=True)


def _restore(work: Workspace) -> None:
    """Undo a replacement that stopped between its two renames."""
    if (work.root / "replaced").exists() and not work.out.exists():
        (work.root / "replaced").rename(work.out)


def _empty(folder: Path, keep: set[str]) -> None:
    for path in folder.glob("*"):
        if path.name in keep:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def sync(path: Path) -> None:
    """Without this, a power cut can leave a renamed file empty."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
