"""The sources of a calibration mix: files, folders and data sets on the Hub."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from octavo.errors import OctavoError, needs_extra, summary
from octavo.files import sha256
from octavo.recipe import Recipe, split_count
from octavo.texts import documents
from octavo.texts.records import Document

BUILT_IN = "built-in"
# A data set may hold terabytes, so samples are drawn from this many of its first records.
HUB_RECORDS = 10_000

_DATA_SET = re.compile(
    r"(?P<path>\w[\w.-]*/\w[\w.-]*)(/(?P<name>[\w.-]+))?(@(?P<revision>[^#]+))?(#(?P<split>\w+))?", re.ASCII
)
# What describes a data set in its folder, and is not part of it.
_DESCRIPTIONS = "readme", "license", "dataset_info", "dataset_infos", "dataset_dict", "state"


@dataclass(frozen=True)
class TextSource:
    name: str  # an absolute path, a data set's id, or BUILT_IN
    files: tuple[Path, ...]  # none for a data set
    count: int  # the most samples that it gives

    @property
    def single(self) -> bool:
        """Whether it is one file, and so has a hash of its own."""
        return self.name == BUILT_IN or self.files == (Path(self.name),)


def mix(recipe: Recipe) -> list[TextSource]:
    """Sources without a count share what `samples` leaves."""
    parsed = [parse(entry) for entry in recipe.calib or [BUILT_IN]]
    uncounted = [index for index, source in enumerate(parsed) if not source.count]
    left = recipe.samples - sum(source.count for source in parsed)
    if uncounted and left < len(uncounted):
        raise OctavoError(
            f"--samples {recipe.samples} leaves none for {parsed[uncounted[-1]].name}. Raise it, or add :COUNT."
        )
    shares = {index: len(range(place, left, len(uncounted))) for place, index in enumerate(uncounted)}
    return [TextSource(one.name, one.files, one.count or shares[index]) for index, one in enumerate(parsed)]


def parse(entry: str) -> TextSource:
    name, count = split_count(entry)
    if count == 0:
        raise OctavoError(f"{entry} asks for no samples. Give a count of 1 or more.")
    path = Path(name).expanduser()
    if name == BUILT_IN:
        return TextSource(name, (documents.CALIBRATION,), count or 0)
    if name and path.exists():
        # Not resolved: a file in the Hub's cache links to one without a suffix.
        path = path.parent.resolve() / path.name
        return TextSource(str(path), _files(path) if path.is_dir() else (path,), count or 0)
    if _DATA_SET.fullmatch(name) and path.suffix.lower() not in documents.SUFFIXES and not Path(path.parts[0]).exists():
        return TextSource(name, (), count or 0)
    raise OctavoError(
        f"There is no file {name!r}. Give a file of text, a folder or a data set's id, such as owner/name."
    )


def _files(folder: Path) -> tuple[Path, ...]:
    found = []
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        paths = (Path(root, name) for name in names if not name.startswith((".", "~$")))
        found += [p for p in paths if p.suffix.lower() in documents.SUFFIXES and p.stem.lower() not in _DESCRIPTIONS]
    if not found:
        raise OctavoError(f"{folder} holds no text. Give a folder with {', '.join(documents.SUFFIXES)} files.")
    return tuple(sorted(found))


def read(source: TextSource, passage_length: int, digest: "hashlib._Hash") -> Iterator[Document]:
    """The source's documents. `digest` is fed what identifies a folder or a data set."""
    for path in source.files:
        if not source.single:
            digest.update(_line(source, path))
        yield from documents.documents(path, passage_length)
    if not source.files:
        for document in documents.read(_data_set(source.name)):
            digest.update(ascii(document).encode())
            yield document


def fingerprint(entry: str) -> str:
    """The hash that a run would record for a file or a folder."""
    source = parse(entry)
    if source.single:
        return sha256(source.files[0])
    return hashlib.sha256(b"".join(_line(source, path) for path in source.files)).hexdigest()


def _line(source: TextSource, path: Path) -> bytes:
    return f"{sha256(path)}  ".encode() + os.fsencode(path.relative_to(source.name)) + b"\n"


def _data_set(name: str) -> documents.Records:
    with needs_extra("datasets", f"{name} is no file, and reading it from the Hub"):
        import datasets
    parts = _DATA_SET.fullmatch(name)
    assert parts
    try:
        splits = datasets.load_dataset(parts["path"], parts["name"], revision=parts["revision"], streaming=True)
        split = parts["split"] or next((key for key in splits if key.startswith("train")), next(iter(splits)))
        if split not in splits:
            raise ValueError(f"its splits are {', '.join(splits)}")
        for number, record in enumerate(islice(splits[split], HUB_RECORDS), 1):
            yield record, f"Record {number} of {name}"
    except Exception as error:  # The library passes on the errors of many others.
        raise OctavoError(
            f"{name} is no file, and did not load as a data set from the Hub ({summary(error)}). Check the name, which "
            "may be owner/name/subset@revision#split, and your access to it."
        ) from None
