"""The folder beside the output where work is kept until it is complete.

OUT.partial/
    octavo-work.txt            which job this is
    model/                     becomes OUT in one rename or, if OUT exists, moves into it file by file
    activations-N-RofS.f32     the calibration samples as they enter block N, for rank R of S
    block-N.safetensors        what was made of block N, until it is in shards
    experts-N-G.safetensors    the same for group G of its experts, if they are streamed
    block-N.json               its report, which marks the block as done
    own-text.json              the samples that the model has written for --calib self
    rotation.safetensors       what --learn-rotation found
    budget.json                what --max-kl moved
    replacement.json           the journal of a move into an existing OUT, while it is under way
    earlier/                   the files of the checkpoint that it replaces
"""

import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from octavo.distributed.world import SINGLE_PROCESS, World
from octavo.errors import OctavoError, SourceError
from octavo.formats.sharding import Shard
from octavo.pipeline import replacing
from octavo.pipeline.destination import require_vacant, work_folder
from octavo.util.files import format_size
from octavo.util.progress import log

_JOB = "octavo-work.txt"
_LOCK = "octavo-work.lock"
# A network file system may take a moment to show another machine's new file.
SHARING_SECONDS = 10


@dataclass(frozen=True)
class Workspace:
    out: Path
    world: World = SINGLE_PROCESS

    @property
    def root(self) -> Path:
        return work_folder(self.out)

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def budget(self) -> Path:
        return self.root / "budget.json"

    @property
    def own_text(self) -> Path:
        return self.root / "own-text.json"

    @property
    def rotation(self) -> Path:
        return self.root / "rotation.safetensors"

    @property
    def journal(self) -> Path:
        return self.root / "replacement.json"

    def activations(self, block: int | str) -> Path:
        return self.root / f"activations-{block}-{self.world.rank}of{self.world.size}.f32"

    def drop_all_activations(self, keep: Iterable[Path] = ()) -> None:
        for path in set(self.root.glob("activations-*")).difference(keep):
            path.unlink(missing_ok=True)

    def save(self, path: Path, write: Callable[[Path], object]) -> None:
        """Save a file of tensors. `write` is given a temporary path, so that the file appears whole or not at all."""
        self._write_atomically(path, write)

    def save_record(self, path: Path, record: BaseModel) -> None:
        self._write_atomically(path, lambda draft: draft.write_text(record.model_dump_json(), encoding="utf-8"))

    def _write_atomically(self, path: Path, write: Callable[[Path], object]) -> None:
        draft = self.draft(path.suffix)
        write(draft)
        self.commit(draft, path)

    def draft(self, name: str) -> Path:
        return self.root / f"draft-{self.world.rank}{name}"

    def commit(self, draft: Path, path: Path) -> None:
        """Give a finished draft its real name, once it is safely on disk."""
        # safetensors lets only the owner read its files, which locks out a server that runs as another user.
        shutil.copymode(self.root / _JOB, draft)
        sync(draft)
        path.parent.mkdir(exist_ok=True)
        draft.replace(path)

    def require_space(self, total: int) -> None:
        """`total` is the most that the folder will hold, including what it holds already."""
        needed = total - sum(path.stat().st_size for path in self.root.rglob("*") if path.is_file())
        if needed > (free := shutil.disk_usage(self.root).free):
            raise OctavoError(
                f"This run needs {format_size(needed)} of disk, and {self.out.parent} has {format_size(free)} free. "
                "Free some space, or give -o a folder on a larger disk."
            )

    def keep_only(self, shards: Iterable[str]) -> None:
        """Delete all but these shards, so that no loader can take unfinished work for a model."""
        if not self.journal.exists():  # Undoing a replacement needs every file where the journal has it.
            _empty(self.model, set(shards))

    def publish(self, overwrite: bool) -> None:
        for path in self.model.rglob("*"):
            sync(path)
        require_vacant(self.out, overwrite)
        if not self.out.exists():
            self.model.rename(self.out)
            return
        replacement = replacing.plan(self.model, self.out)
        self.save_record(self.journal, replacement)
        try:
            replacing.apply(replacement.moves(self.model, self.out, self.root / "earlier"))
        finally:
            self.undo_unfinished_replacement()
        shutil.rmtree(self.model)
        for name, backup in replacement.renamed.items():
            log.warning("%s would have been overwritten or read as part of the model, so it is now %s.", name, backup)

    def undo_unfinished_replacement(self) -> None:
        if self.journal.exists():
            replacement = replacing.Replacement.model_validate_json(self.journal.read_bytes())
            replacing.undo(replacement.moves(self.model, self.out, self.root / "earlier"))
            replacing.drop_empty_folders(self.out, replacement)
            self.journal.unlink()
        # The first release moved an earlier output here between two renames, and may have been killed then.
        if (self.root / "replaced").exists() and not self.out.exists():
            (self.root / "replaced").rename(self.out)


@contextmanager
def workspace(out: Path, identity: str, shards: Iterable[Shard], world: World = SINGLE_PROCESS) -> Iterator[Workspace]:
    """Lock the work folder, with whatever an earlier run of the same job left in it.

    Afterwards the folder stays only if a later run can continue from it.
    """
    work = Workspace(out, world)
    with _locked(work, identity, [shard.file for shard in shards]) if world.is_main else nullcontext():
        if world.size > 1:
            _require_shared(work)
        yield work


def wait_until(is_there: Callable[[], bool]) -> bool:
    """Give a file that another machine wrote the time to appear."""
    deadline = time.monotonic() + SHARING_SECONDS
    while not is_there() and time.monotonic() < deadline:
        time.sleep(0.2)
    return is_there()


def _require_shared(work: Workspace) -> None:
    def create_marker() -> str:
        (work.root / (name := f"run-{secrets.token_hex(8)}")).touch()
        return name

    path = work.root / work.world.on_main(create_marker)
    if not all(seen := work.world.all_gather(wait_until(path.exists))):
        raise OctavoError(
            f"Rank {seen.index(False)} does not see the folder that rank 0 writes to. Give every rank the same -o, on "
            "storage that all machines share."
        )
    path.unlink(missing_ok=True)


@contextmanager
def _locked(work: Workspace, identity: str, shards: list[str]) -> Iterator[None]:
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
        raise OctavoError(f"Another run is writing {work.out}. Wait for it, or give -o another folder.") from None
    try:
        work.undo_unfinished_replacement()
        _begin(work, identity)
        work.keep_only(shards)
        try:
            yield
        finally:
            work.keep_only(shards)
    except SourceError:
        _empty(work.root, {_LOCK})
        raise
    finally:
        # The model's folder is gone once it is published.
        has_work = work.model.exists() and (
            any(work.model.iterdir()) or any(work.root.glob("block-*.json")) or work.own_text.exists()
        )
        if has_work or work.journal.exists():
            log.info("The work so far is kept in %s; the same command continues from it.", work.root)
        else:
            # The lock is deleted last, so that whatever a kill leaves is still recognised as ours.
            with suppress(OSError):  # Other ranks may still be writing.
                _empty(work.root, {_LOCK})
                (work.root / _LOCK).unlink()
        lock.release()
        # This follows the release, because a network file system keeps a placeholder for a deleted file that is open.
        with suppress(OSError):
            work.root.rmdir()


def _begin(work: Workspace, identity: str) -> None:
    marker = work.root / _JOB
    if not marker.exists() or marker.read_bytes() != identity.encode():
        if work.model.exists():
            log.info("Starting again: the work in %s is for another model, recipe or version.", work.root)
        _empty(work.root, {_LOCK, _JOB})
        marker.write_text(identity)
    shutil.rmtree(work.root / "earlier", ignore_errors=True)
    work.model.mkdir(exist_ok=True)


def _empty(folder: Path, keep: set[str]) -> None:
    for path in folder.glob("*"):
        if path.name in keep:
            continue
        if inside := {name.partition("/")[2] for name in keep if name.startswith(f"{path.name}/")}:
            _empty(path, inside)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Without this, a power cut can leave a renamed file empty."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
