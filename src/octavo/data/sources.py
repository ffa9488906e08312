"""The sources of a calibration mix: files, folders and data sets on the Hub."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from octavo.data import documents, records
from octavo.data.chats import Chat
from octavo.data.fields import field_name
from octavo.data.layouts import Document
from octavo.data.read_context import COLUMNS_FLAGS, UNREAD, ReadContext, join_names, quoted
from octavo.errors import OctavoError, needs_extra, summary
from octavo.recipe import Recipe, split_count
from octavo.results import BUILT_IN, BUILT_IN_TITLES, MODEL_WRITTEN
from octavo.util.files import local_path, sha256

# The entry that asks for text that the model writes itself, unless a file or a folder has that name.
SELF = "self"
# A data set may hold terabytes, so samples are drawn from this many of its first records.
HUB_RECORDS = 10_000
# Named columns are looked for in this many records of each file, so that a misspelt name is refused at once.
SURVEYED_RECORDS = 1000

_DATA_SET = re.compile(
    r"(?P<path>\w[\w.-]*/\w[\w.-]*)(/(?P<name>[\w.-]+))?(@(?P<revision>[^#]+))?(#(?P<split>\w+))?", re.ASCII
)
# Files that describe the data set in their folder, and are not part of it.
_METADATA_FILES = "readme", "license", "dataset_info", "dataset_infos", "dataset_dict", "state"


@dataclass(frozen=True)
class TextSource:
    name: str  # an absolute path, a data set's id, BUILT_IN or MODEL_WRITTEN
    files: tuple[Path, ...]  # none for a data set
    count: int  # the most samples that it gives
    unread: tuple[str, ...] = ()  # the names of a folder's other files

    def file_hash(self) -> str:
        """The SHA-256 of its file, or for a folder that of the lines that `sha256sum` prints for its files."""
        if self.name in BUILT_IN_TITLES or self.files == (Path(self.name),):
            return sha256(self.files[0])
        lines = (f"{sha256(path)}  {path.relative_to(self.name)}\n" for path in self.files)
        return hashlib.sha256(os.fsencode("".join(lines))).hexdigest()

    @property
    def has_records(self) -> bool:
        return not self.files or any(documents.suffix_of(path) in documents.RECORD_SUFFIXES for path in self.files)

    @property
    def label(self) -> str:
        """Its name without local folders."""
        return Path(self.name).name if self.files else self.name


def mix(recipe: Recipe) -> list[TextSource]:
    """The recipe's sources. Those without a count share the remaining samples equally."""
    parsed = [parse(entry) for entry in recipe.calib or [BUILT_IN]]
    uncounted = [index for index, source in enumerate(parsed) if not source.count]
    remaining = recipe.samples - sum(source.count for source in parsed)
    if uncounted and remaining < len(uncounted):
        raise OctavoError(
            f"--samples {recipe.samples} leaves none for {parsed[uncounted[-1]].name}. Raise it, or add :COUNT."
        )
    shares = {index: len(range(position, remaining, len(uncounted))) for position, index in enumerate(uncounted)}
    # Writing a sample takes far longer than reading one, so the model writes at most half of them unless told to.
    half = max(1, recipe.samples // 2)
    shares |= {index: min(shares[index], half) for index in uncounted if parsed[index].name == MODEL_WRITTEN}
    return [replace(source, count=source.count or shares[index]) for index, source in enumerate(parsed)]


def has_self(recipe: Recipe) -> bool:
    """Whether the model is to write some of its calibration text."""
    return any(source.name == MODEL_WRITTEN for source in mix(recipe))


def parse(entry: str) -> TextSource:
    name, count = split_count(entry)
    if count == 0:
        raise OctavoError(f"{entry} asks for no samples. Give a count of 1 or more.")
    path = local_path(name)
    if name == BUILT_IN:
        return TextSource(name, (documents.CALIBRATION,), count or 0)
    if name and os.path.exists(path):  # noqa: PTH110  Path.exists raises an error for a name that is too long.
        # Only the folder is resolved, because a file in the Hub's cache is a link to a file without a suffix.
        path = path.parent.resolve() / path.name
        return _folder(path, count or 0) if path.is_dir() else TextSource(str(path), (path,), count or 0)
    if name == SELF:
        return TextSource(MODEL_WRITTEN, (documents.PROMPTS,), count or 0)
    looks_like_file = documents.suffix_of(path) in documents.SUFFIXES
    if _DATA_SET.fullmatch(name) and not looks_like_file and not Path(path.parts[0]).exists():
        return TextSource(name, (), count or 0)
    hint = " In Python, text itself goes in the `calib` argument of `quantize`." if " " in name else ""
    raise OctavoError(
        f"There is no file {name[:200]!r}. Give a file of text, a folder or a data set's id, such as owner/name.{hint}"
    )


def _folder(folder: Path, count: int) -> TextSource:
    """A folder without any text may hold images or recordings, each of which is then a record."""
    files, media, unread = [], [], []
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        unread += [name for name in folders if Path(root, name).is_symlink()]
        for path in (Path(root, name) for name in names if not name.startswith((".", "~$"))):
            plain = documents.unpacked(path)
            is_data = plain.suffix.lower() in documents.SUFFIXES and plain.stem.lower() not in _METADATA_FILES
            # An archive that was unpacked beside itself would give each record twice.
            if is_data and (plain == path or not plain.exists()):
                files.append(path)
            else:
                unread.append(path.name)
            if documents.medium_of(path):
                media.append(path)
    if media and not files:
        files, unread = media, [name for name in unread if not documents.medium_of(Path(name))]
    if not files:
        raise OctavoError(f"{folder} holds no text. Give a folder with {', '.join(documents.SUFFIXES)} files.")
    return TextSource(str(folder), tuple(sorted(files)), count, tuple(sorted(unread)))


def columns_in(source: TextSource, columns: tuple[str, ...]) -> tuple[str, ...]:
    """Those of the named columns that the source has."""
    fields = _field_names(source, columns) if columns else {}
    return tuple(name for name in columns if field_name(name) in fields)


def columns_of_each(sources: list[TextSource], columns: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The columns to read in each source. Each name must be in some source."""
    present = [columns_in(source, columns) for source in sources]
    if absent := [name for name in columns if name not in chain(*present)]:
        available = dict.fromkeys(quoted(name) for source in sources for name in _field_names(source, columns).values())
        labels = ", ".join(source.label for source in sources)
        problem = f"The text of {labels} has no field {quoted(absent[0])}"
        if not available:
            raise OctavoError(f"{problem}. It has no fields. Drop {COLUMNS_FLAGS}.")
        raise OctavoError(
            f"{problem}. Its fields are {join_names(list(available))}. Give some of those to {COLUMNS_FLAGS}."
        )
    return present


def _field_names(source: TextSource, columns: tuple[str, ...]) -> dict[str, str]:
    """The names of the fields in the first records, keyed by `field_name`."""
    if source.name == MODEL_WRITTEN:
        return {}
    context, fields = ReadContext(columns), dict[str, str]()
    streams = (documents.file_records(path, context) for path in source.files)
    for stream in streams if source.files else [_hub_records(source.name)]:
        for record, _ in islice(stream, SURVEYED_RECORDS):
            for flat in records.flatten(record, context):
                fields |= {field_name(name): name for name in records.names_in(flat)}
            if all(field_name(name) in fields for name in columns):
                return fields
    return fields


def read(source: TextSource, passage_length: int, digest: "hashlib._Hash", context: ReadContext) -> Iterator[Document]:
    """The source's documents. A data set has no files to hash, so `digest` is updated with its documents."""
    for path in source.files:
        yield from documents.documents(path, passage_length, context)
    if not source.files:
        for document in documents.from_records(_hub_records(source.name), context):
            # A chat without tools is hashed as its list of messages, to match the hashes in existing checkpoints.
            hashed = document.messages if isinstance(document, Chat) and not document.tools else document
            digest.update(ascii(hashed).encode())
            yield document
    # The records may have named the folder's images or recordings.
    unread = (name for name in source.unread if not context.media or documents.medium_of(Path(name)) != context.media)
    context.note(UNREAD, map(quoted, unread))


def fingerprint(entry: str) -> str:
    """The hash that a run would record for a file or a folder."""
    return parse(entry).file_hash()


def _hub_records(name: str) -> documents.Records:
    with needs_extra("datasets", f"{name} is no file, and reading it from the Hub"):
        import datasets
    parts = _DATA_SET.fullmatch(name)
    assert parts
    try:
        splits = datasets.load_dataset(parts["path"], parts["name"], revision=parts["revision"], streaming=True)
        split = parts["split"] or next((key for key in splits if key.startswith("train")), next(iter(splits)))
        if split not in splits:
            raise ValueError(f"its splits are {', '.join(splits)}")
        # Images and recordings stay encoded, because few of them are drawn.
        stream = splits[split].decode(False) if splits[split].features else splits[split]
        for number, record in enumerate(islice(stream, HUB_RECORDS), 1):
            yield record, f"Record {number} of {name}"
    except Exception as error:  # The library passes on the errors of many others.
        raise OctavoError(
            f"{name} is no file, and did not load as a data set from the Hub ({summary(error)}). Check the name, which "
            "may be owner/name/subset@revision#split, and your access to it."
        ) from None
