"""Saving measurements: in the octavo.json and the card of a checkpoint that Octavo made, and in a report's folder."""

import fcntl
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from octavo import manifest, privacy
from octavo.card import page
from octavo.card.merge import merge
from octavo.checkpoint.views import Quantized
from octavo.errors import OctavoError, summary
from octavo.evaluation.pairing import Checkpoint, Pairing
from octavo.formats.catalogue import FORMATS
from octavo.formats.format import loader_faults
from octavo.formats.layout import block_layers, stored_layout
from octavo.manifest import MANIFEST, Manifest, Tensors
from octavo.models.model import Model, source_record, weight_paths
from octavo.results import Measurements
from octavo.scheme import W8A16, Scheme
from octavo.util import locations
from octavo.util.files import (
    PathLike,
    finish_interrupted_write,
    local_path,
    open_text,
    public_name,
    read_json,
    to_json,
    write_atomically,
)
from octavo.util.progress import log

REPORT = "octavo-report.json"
_OUTDATED = (
    "The original has changed since this checkpoint was made from it. The latest figures below compare the checkpoint "
    "with the changed model, so they do not show what quantizing cost."
)


class Report(BaseModel):
    format_version: Literal[1] = 1
    checkpoint: str  # a Hub id, or a folder's own name. The first release recorded an absolute path.
    location: str | None = None  # the key of that folder's path
    weights: dict[str, str]  # each file's SHA-256
    measurements: Measurements
    card: str

    def is_on(self, name: str) -> bool:
        return self.location == locations.key_of(name) if self.location else self.checkpoint == name


@dataclass(frozen=True)
class Destination:
    """Where one checkpoint's measurements are saved."""

    checkpoint: Checkpoint
    original: Model
    card: Path | None  # the checkpoint's own folder, if it may be written to
    report: Path | None
    notes: list[str]  # for the report's page

    @property
    def pages(self) -> dict[str, str | None]:
        folders = {"card": self.card, "report": self.report}
        return {key: str(folder / page.CARD) if folder else None for key, folder in folders.items()}


def destinations(pairing: Pairing, report: PathLike | None, card: bool = True) -> list[Destination]:
    """One for each checkpoint. Call it before measuring, so that a bad `report` is refused before any work is done."""
    destinations = []
    for checkpoint in pairing.checkpoints:
        outdated = pairing.original_has_changed(checkpoint)
        reason = "was not made from this version of its original" if outdated else _reason_not_to_write(checkpoint)
        report_folder = None if report is None else _report_folder(report, checkpoint, pairing)
        if reason and card and not report_folder:
            log.info("%s %s, so nothing is written to it. Add --report DIR for a page.", checkpoint.label, reason)
        card_folder = None if reason or not card else checkpoint.model.source.folder
        notes = [_OUTDATED] if outdated else []
        destinations.append(Destination(checkpoint, pairing.original, card_folder, report_folder, notes))
    return destinations


def _reason_not_to_write(checkpoint: Checkpoint) -> str | None:
    source = checkpoint.model.source
    if not source.manifest:
        return f"has no {MANIFEST} that this Octavo reads"
    if not checkpoint.record:
        return f"does not hold the weights that its {MANIFEST} lists"
    if source.revision or source.folder.parent.name == "snapshots":
        return "is in the Hub's cache"
    return None if os.access(source.folder, os.W_OK) else "is read-only"


def _report_folder(report: PathLike, checkpoint: Checkpoint, pairing: Pairing) -> Path:
    if not os.fspath(report):
        raise OctavoError("--report is empty. Give it a folder.")
    root, name = Path(os.path.realpath(local_path(report))), checkpoint.model.source.name
    # Each checkpoint has a page of its own, so a `root` that several share has a subfolder for each.
    if earlier := read_report(root):
        shared = not earlier.is_on(name)
    else:
        shared = len(pairing.checkpoints) > 1 or (root / checkpoint.label / REPORT).exists()
    folder = root / checkpoint.label if shared else root
    models = [pairing.original, *(other.model for other in pairing.checkpoints)]
    if (
        any(folder.is_relative_to(own) for model in models for own in model.source.folders)
        or (folder / "config.json").exists()
    ):
        raise OctavoError(f"{folder} is in a model's folder. Give --report a folder of its own.")
    if earlier := read_report(folder):
        if not earlier.is_on(name):
            raise OctavoError(f"{folder} holds the report on {earlier.checkpoint}. Give --report another folder.")
    elif existing := [file for file in (page.CARD, *page.ATTACHED) if os.path.lexists(folder / file)]:
        raise OctavoError(f"{folder} holds a {existing[0]} that Octavo did not write. Give --report another folder.")
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise OctavoError(f"{nearest} is not a folder that can be written to. Give --report another.")
    return folder


def read_report(folder: Path) -> Report | None:
    try:
        return Report.model_validate(read_json(folder / REPORT)) if (folder / REPORT).is_file() else None
    except ValidationError as error:
        raise OctavoError(
            f"{folder / REPORT} is damaged, or from a later Octavo ({summary(error)}). Give --report another folder."
        ) from None


def count_flags(**counts: int | None) -> list[str]:
    """The command-line flags for the counts that are set."""
    return [word for key, count in counts.items() if count for word in (f"--{key.replace('_', '-')}", str(count))]


def save(destination: Destination, new: Measurements) -> None:
    """Add measurements and render the pages again. A failure is only a warning, because the caller still has them."""
    checkpoint, original = destination.checkpoint, destination.original
    record, scheme = checkpoint.record, _main_scheme(checkpoint.model)
    source_card = checkpoint.model.source.folder / page.SOURCE_CARD
    if folder := destination.card:
        with _updating(folder, MANIFEST):
            # Another command may have added to it since it was first read.
            record = manifest.read(folder)
            if any(record.files[name].sha256 != digest for name, digest in checkpoint.hashes.items()):
                raise OctavoError("it has been made again meanwhile")
            files, record = _render(folder, record, new, scheme, source_card)
            write_atomically(folder, files | {MANIFEST: manifest.with_measurements(folder, record)})
    if folder := destination.report:
        if not record:
            record, source_card = _infer_manifest(checkpoint, original), original.source.folder / page.CARD
        with _updating(folder, REPORT):
            record = record.model_copy(update={"card": "", "notes": record.notes + destination.notes})
            if earlier := read_report(folder):
                record.card = earlier.card
                if earlier.weights == checkpoint.hashes:
                    record.measurements = earlier.measurements | record.measurements
            files, record = _render(folder, record, new, scheme, source_card)
            if source_card.is_file():
                files = {page.SOURCE_CARD: source_card.read_bytes()} | files
            name, hashes = checkpoint.model.source.name, checkpoint.hashes
            report = Report(
                checkpoint=public_name(name),
                location=locations.key_of(name),
                weights=hashes,
                measurements=record.measurements,
                card=record.card,
            )
            write_atomically(folder, files | {REPORT: to_json(report.model_dump(mode="json"))})


def save_comparison(compared: dict[str, Any], path: Path) -> str | None:
    """Returns the plot's path, or None after a warning."""
    from octavo.card import plots  # matplotlib is slow to import.

    try:
        write_atomically(path.parent, {path.name: plots.comparison(compared)})
    except OSError as error:
        log.warning("The plot was not saved in %s: %s.", path, summary(error))
        return None
    return str(path)


@contextmanager
def _updating(folder: Path, json_name: str) -> Iterator[None]:
    """Locks the folder, completes any interrupted update of it, and turns a failure into a warning."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # `filelock` would leave a lock file in the user's folder. `flock` can lock the folder itself.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            finish_interrupted_write(folder, page.CARD, json_name)
            yield
        finally:
            os.close(descriptor)
    except (OSError, OctavoError, ValidationError, KeyError) as error:
        log.warning("The figures were not saved in %s: %s.", folder, summary(error))


def _render(
    folder: Path, record: Manifest, new: Measurements, scheme: Scheme, source_card: Path
) -> tuple[dict[str, bytes], Manifest]:
    """The page, with the user's edits merged in, and its plots; and the manifest with `new` added."""
    updated = record.model_copy(update={"measurements": privacy.public_measurements(record.measurements | new)})
    text = updated.card = page.render(updated, scheme, source_card)
    # Bytes that are not UTF-8 pass through unchanged.
    with suppress(FileNotFoundError), open_text(folder / page.CARD, "surrogateescape") as file:
        if (edited := file.read()).strip():
            text = merge(record.card or page.render(record, scheme, source_card), edited, text)
    return page.plot_files(updated.measurements) | {page.CARD: text.encode(errors="surrogateescape")}, updated


def _main_scheme(model: Model) -> Scheme:
    schemes = Counter(stored.scheme for stored in model.store.values() if isinstance(stored, Quantized))
    return schemes.most_common(1)[0][0] if schemes else W8A16  # A fake-quantized checkpoint stores only floats.


def _infer_manifest(checkpoint: Checkpoint, original: Model) -> Manifest:
    """A manifest for another tool's checkpoint, with what can be read from its files."""
    model = checkpoint.model
    format = FORMATS[model.format or ""]
    layout = stored_layout(model)
    schemes = {layer.stored: "float" for layer in block_layers(model, W8A16).values()}
    schemes |= {layer.stored: str(layer.scheme) for layer in layout.layers.values()}
    faults = loader_faults(format, layout)
    return Manifest(
        format=format.name,
        kind=model.kind,
        source=source_record(original),
        recipe=None,
        layers=schemes,
        tensors=Tensors(quantized=[], rescaled=[], copied=[], tied={}),
        weights_bytes=sum(path.stat().st_size for path in weight_paths(model)),
        files={},
        files_left_out=[],
        loaders=[name for name in format.loaders if name not in faults],
        notes=[],
        seconds={},
        versions={"octavo": version("octavo")},
    )
