"""Finding a model's folder, on disk or on the Hub."""

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from octavo.checkpoint import gguf_file, gguf_folder, hub, mlx_config, scratch, training_runs
from octavo.checkpoint.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    FORMAT_FILES,
    LOADER_FILES,
    list_folder,
    may_be_loaded,
    read_json_or_empty,
    read_optional_json,
    side_files,
    weight_entry,
    weight_files,
)
from octavo.checkpoint.gguf_file import Gguf, Read
from octavo.errors import OctavoError, abbreviate
from octavo.manifest import MANIFEST, Manifest
from octavo.manifest import find as find_manifest
from octavo.registry import GGUF_FILE
from octavo.util.files import (
    check_json_size,
    copy_without_bom,
    format_size,
    has_bom,
    local_path,
    read_json,
    refuse_lfs_pointer,
    write_json,
)
from octavo.util.progress import log

MAX_MODULES = 10_000  # the most layers, or experts in a layer, that a config may name
# Small files that say what a model is, besides config.json.
_DESCRIPTIONS = ["modules.json", "README.md", MANIFEST, *FORMAT_FILES]
# What an adapter and a tokenizer have instead of config.json.
_PART_CONFIGS = ADAPTER_CONFIG, "tokenizer_config.json"
_HUB_ID = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(:(?P<tag>[^@]+))?(@(?P<revision>.+))?", re.ASCII)
_CACHE_ONLY = "Only the cached files of %s are used, because the Hub is switched off or did not answer."


@dataclass(frozen=True)
class Source:
    folder: Path
    name: str  # the Hub id, or the absolute path
    revision: str | None
    config: dict[str, Any]
    listed: tuple[str, ...]  # every file, downloaded or not
    remote: Mapping[str, hub.HubFile] = field(default_factory=dict)  # empty for a folder, or if the Hub did not answer
    # The header of another tool's GGUF. `folder` is then a temporary one, which `gguf_folder.py` makes.
    gguf: Gguf | None = field(default=None, compare=False, repr=False)
    # Set if it is put together from several sources. `folder` is then a temporary one, which `composite.py` makes.
    parts: "Parts | None" = None

    @property
    def folders(self) -> list[Path]:
        """Its own, and those of its parts."""
        parts = vars(self.parts).values() if self.parts else ()
        return [self.folder, *(part.folder for part in parts if isinstance(part, Source))]

    @property
    def repo(self) -> str:
        """The Hub id, without the tag that chooses one of several GGUF files."""
        return self.name.partition(":")[0]

    @property
    def gguf_files(self) -> tuple[str, ...]:
        """Empty unless its weights are in GGUF."""
        if self.gguf:
            return self.gguf.files
        return (GGUF_FILE,) if GGUF_FILE in self.listed and not self.weights else ()

    @property
    def weights(self) -> str | None:
        """The file that holds or lists the weights, in any format but GGUF."""
        return weight_entry(self.listed, self.config)

    @property
    def has_adapter(self) -> bool:
        """Whether it holds a whole PEFT adapter: both the config and the weights."""
        return ADAPTER_CONFIG in self.listed and any(name in self.listed for name in ADAPTER_WEIGHTS)

    @cached_property
    def manifest(self) -> Manifest | None:
        """Its octavo.json, if it has one that can be read."""
        return find_manifest(self.folder)


@dataclass(frozen=True)
class Parts:
    weights: Source
    adapter: Source | None = None
    tokenizer: Source | None = None
    in_memory: bool = False  # `weights` and `adapter` are temporary copies of a model that is in memory
    loaded_from: Source | None = None  # where that model came from, if it is known


def locate(model: str | os.PathLike[str], needs_config: bool = True) -> Source:
    """Find the model and read its config. No large file is downloaded until `fetch`.

    Without `needs_config`, it may be an adapter or a tokenizer alone, whose config is then empty.
    """
    text = os.fspath(model)
    path = local_path(text)
    if text and path.is_dir():
        folder = _snapshot(path.resolve())
        _refuse_broken_links(folder)
        listed = _local_files(folder)
        if _is_foreign_gguf(folder, listed):
            return _local_gguf(folder / gguf_folder.choose(gguf_folder.models(listed), None, text.rstrip("/"), "/"))
        return Source(folder, str(folder), None, _read_config(folder, text, needs_config), listed)
    if gguf_folder.is_gguf_name(path.name) and (path.is_file() or ":" not in text):
        if not path.is_file():
            raise OctavoError(f"There is no file {text!r}. Give a GGUF file, or a Hub id such as owner/name:Q8_0.")
        beside = os.listdir(path.parent)  # noqa: PTH208  Only the names are needed.
        is_own = path.name == GGUF_FILE and gguf_folder.is_described(beside) and not weight_entry(beside, {})
        return locate(path.parent) if is_own else _local_gguf(path.parent.resolve() / path.name)
    if path.is_file():
        raise OctavoError(f"{text} is a file. Give the model's folder, which holds config.json and the weights.")
    hub_id = _HUB_ID.fullmatch(text)
    if not hub_id or isinstance(model, os.PathLike):
        raise OctavoError(f"There is no folder {text!r}. Give a model's folder, or a Hub id such as owner/name.")
    return _locate_on_hub(hub_id["repo"], hub_id["revision"], hub_id["tag"], text, needs_config)


def _is_foreign_gguf(folder: Path, names: Collection[str]) -> bool:
    """Whether GGUF files are the only weights. A config.json beside them describes the original, if anything."""
    if not gguf_folder.models(names) or gguf_folder.is_described(names):
        return False
    return not weight_entry(names, read_json_or_empty(folder / "config.json")) and ADAPTER_CONFIG not in names


def _local_gguf(path: Path) -> Source:
    paths = {name: path.with_name(name) for name in gguf_folder.parts(path.name)}
    if missing := [name for name, part in paths.items() if not part.is_file()]:
        raise OctavoError(f"{path} is one part of a model, and {abbreviate(missing)} is missing. Download that too.")
    name, readers = (
        str(next(iter(paths.values()))),
        {name: gguf_file.local_reader(part) for name, part in paths.items()},
    )
    model = gguf_file.read_headers(path.parent, readers)
    identity = [(part, part.stat().st_size, part.stat().st_mtime_ns) for part in paths.values()]
    folder, made = gguf_folder.make(identity, model, readers, name)
    for part in paths.values():
        scratch.link(folder, part.name, part)
    return Source(folder, name, None, _read_config(folder, name), (*made, *paths), gguf=model)


def _hub_gguf(repo: str, snapshot: Path, tag: str | None, remote: Mapping[str, hub.HubFile]) -> Source:
    """Only the headers are fetched. Without `remote`, the files are those in the cache."""
    listed, commit = remote.keys() or _local_files(snapshot), snapshot.name
    choices = gguf_folder.models(listed)
    names = gguf_folder.parts(gguf_folder.choose(choices, tag, repo, ":"))
    if missing := [name for name in names if name not in listed]:
        raise OctavoError(f"{abbreviate(missing)} is not in {repo}, or the Hub did not answer. Try again, or another.")
    # A name that is recorded must find the same file again.
    label = repo if gguf_folder.matching(choices, None) == names[:1] and remote else f"{repo}:{tag or names[0]}"

    def read_remote(name: str, start: int, count: int) -> bytes:
        count = min(count, remote[name].size - start)
        return hub.read_range(repo, commit, name, start, count) if count > 0 else b""

    cached = {name: gguf_file.local_reader(snapshot / name) for name in names if (snapshot / name).is_file()}
    readers: dict[str, Read] = {name: cached.get(name) or partial(read_remote, name) for name in names}
    model = gguf_file.read_headers(repo, readers)
    folder, made = gguf_folder.make((snapshot, names), model, readers, label)
    names += [name for name in listed if re.fullmatch(r"README\.md|(LICEN[CS]E|NOTICE)[\w.-]*", name)]
    for name in (name for name in names if (snapshot / name).is_file()):
        scratch.link(folder, name, snapshot / name)
    files = {name: remote[name] for name in names if name in remote}
    return Source(folder, label, commit, _read_config(folder, label), (*made, *names), files, model)


def _locate_on_hub(repo: str, revision: str | None, tag: str | None, label: str, needs_config: bool) -> Source:
    try:
        [config] = hub.download(repo, revision, ["config.json"])
    except hub.AbsentError as no_config:
        commit, remote = hub.describe(repo, revision)
        if gguf_folder.models(remote) and ADAPTER_CONFIG not in remote:
            return _hub_gguf(repo, hub.snapshot_folder(repo, commit), tag, remote)
        if not (others := [name for name in _PART_CONFIGS if name in remote]):
            raise no_config from None
        [config] = hub.download(repo, revision, others[:1])
    except OctavoError:
        snapshot = hub.snapshot_folder(repo, revision)
        if not (config := snapshot / ADAPTER_CONFIG).is_file():
            if not gguf_folder.models(_local_files(snapshot)):
                raise
            log.info(_CACHE_ONLY, repo)
            return _hub_gguf(repo, snapshot, tag, {})
    folder = config.parent  # The cache names it after the commit.
    source = Source(folder, repo, folder.name, _read_config(folder, label, needs_config), _local_files(folder))
    try:
        source = with_listing(source)
    except OctavoError:
        log.info(_CACHE_ONLY, repo)
    if tag or _is_foreign_gguf(folder, source.listed):
        return _hub_gguf(repo, folder, tag, source.remote)
    download(source, [name for name in _DESCRIPTIONS if name in source.listed])
    return source


def with_listing(source: Source) -> Source:
    """The source with the Hub's full list of its files. If the Hub does not give one, the error says why."""
    if source.revision is None or source.remote or source.gguf or source.parts:
        return source
    remote = hub.list_files(source.name, source.revision)
    return replace(source, listed=tuple(sorted(remote)), remote=remote)


def fetch(source: Source, weights: bool = True) -> Source:
    """Download one set of weights and the side files, unless they are on disk already."""
    if source.parts:
        return source  # Its side files are here already, and its weights are fetched through `parts`.
    if source.gguf:
        gguf_folder.add_tokenizer(source.folder, source.gguf, source.name)
    if source.revision is None:
        if weights:
            for name in filter(LOADER_FILES.fullmatch, source.listed):
                refuse_lfs_pointer(source.folder / name)
        return source
    if not (source.weights or source.gguf_files or source.has_adapter):
        source = with_listing(source)  # The cache has no weights, so the Hub is needed.
    wanted = []
    if weights:
        wanted = shard_names(source, source.weights) if source.weights else list(source.gguf_files)
    # Side files name others, so this goes on until none is missing.
    while missing := _missing(source, wanted + side_files(source.folder, source.listed)):
        download(source, missing)
    return source


def shard_names(source: Source, entry: str) -> list[str]:
    """A Hub model's weight files. If `entry` is an index, it is downloaded."""
    if entry.endswith(".json"):
        download(source, [entry])
    return weight_files(source.folder, entry)


def download(source: Source, names: list[str]) -> None:
    """Download files of a Hub model, after checking that the cache has room for all of them."""
    if not (missing := _missing(source, names)):
        return
    needed = sum(source.remote[name].size for name in missing if name in source.remote)
    snapshot = hub.snapshot_folder(source.repo, source.revision) if source.gguf else source.folder
    if needed > (free := shutil.disk_usage(next(filter(Path.exists, (snapshot, *snapshot.parents)))).free):
        raise OctavoError(
            f"Downloading {source.name} needs {format_size(needed)}, and {snapshot.parents[2]} has "
            f"{format_size(free)} free. Free some space, or set HF_HOME to a larger disk."
        )
    if needed and any(may_be_loaded(name) or name in source.gguf_files for name in missing):
        log.info("Downloading %s of %s.", format_size(needed), source.name)
    paths = hub.download(source.repo, source.revision, missing)
    if source.gguf:
        for name, path in zip(missing, paths, strict=True):
            scratch.link(source.folder, name, path)


def _missing(source: Source, names: list[str]) -> list[str]:
    return [name for name in names if not (source.folder / name).exists()]


def refuse_adapter(source: Source, quantized: bool = False) -> None:
    """transformers applies an adapter that is in the model's folder, so the weights alone are a different model."""
    if source.has_adapter:
        raise OctavoError(
            f"{source.name} holds a PEFT adapter beside its weights, and Octavo applies one only while it quantizes. "
            f"Run `octavo quantize` on the adapter and the 16-bit model. To use these weights alone, move "
            f"{ADAPTER_CONFIG} and the adapter's weights elsewhere."
        )
    # The first release copied this file into checkpoints, and those must still open.
    if ADAPTER_CONFIG in source.listed and not quantized:
        raise OctavoError(
            f"{source.name} holds {ADAPTER_CONFIG} without the adapter's weights. If they are merged into the model "
            "already, delete that file. If not, give the folder that has them."
        )


def weights_note(source: Source) -> list[str]:
    """A note on which set of weights is read, if the folder holds several."""
    if source.parts:
        return weights_note(source.parts.weights)
    entry = source.weights or GGUF_FILE
    if entry.endswith(".json") and not (source.folder / entry).is_file():
        return []  # Without the index, it is not known which shards belong to this set.
    used = {entry, *weight_files(source.folder, entry), *(ADAPTER_WEIGHTS if source.has_adapter else ())}
    if not (others := [name for name in source.listed if may_be_loaded(name) and name not in used]):
        return []
    return [
        f"{Path(source.name).name} has more than one set of weights. {entry} is used, and not {abbreviate(others)}."
    ]


@contextmanager
def loadable_folder(source: Source) -> Iterator[Path]:
    """A folder from which transformers can read the config and the tokenizer: a copy, if any file must differ."""
    for path in source.folder.glob("*.json"):
        if LOADER_FILES.fullmatch(path.name):
            check_json_size(path)
    stored = read_optional_json(source.folder / "config.json")
    is_text_model = mlx_config.without_towers(stored) is not stored
    if not is_text_model and not any(map(has_bom, source.folder.glob("*"))):
        yield source.folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for path in source.folder.iterdir():
            if is_text_model and path.name == "config.json":
                write_json(Path(copy, path.name), source.config)
            elif has_bom(path):
                copy_without_bom(path, Path(copy, path.name))
            else:
                Path(copy, path.name).symlink_to(path)
        yield Path(copy)


def _snapshot(folder: Path) -> Path:
    """If this is a repository's folder in the Hub's cache, its only snapshot or that of `main`. Otherwise itself."""
    snapshots = sorted(path.parent for path in folder.glob("snapshots/*/config.json"))
    if not snapshots or (folder / "config.json").exists():
        return folder
    main = (folder / "refs/main").read_bytes()[:64].strip() if (folder / "refs/main").is_file() else None
    for snapshot in snapshots:
        if len(snapshots) == 1 or os.fsencode(snapshot.name) == main:
            return snapshot
    raise OctavoError(f"{folder} holds several revisions. Give one of them, such as {snapshots[0]}.")


def _refuse_broken_links(folder: Path) -> None:
    for path in folder.iterdir():
        if (LOADER_FILES.fullmatch(path.name) or may_be_loaded(path.name)) and not path.exists():
            raise OctavoError(
                f"{path} is a link to a file that is not there. Copy the model again with `cp -rL`, or mount the whole "
                "of the Hub's cache."
            )


def _local_files(folder: Path) -> tuple[str, ...]:
    names = (name for name in list_folder(folder) if "__pycache__" not in name.split("/")[:-1])
    return tuple(sorted(name for name in names if (folder / name).is_file()))


def _read_config(folder: Path, label: str, needs_config: bool = True) -> dict[str, Any]:
    if (folder / "config.json").is_file():
        return mlx_config.without_towers(_within_limits(read_json(folder / "config.json"), label))
    if not needs_config:
        return {}
    if (folder / ADAPTER_CONFIG).is_file():
        raise OctavoError(f"{label} is an adapter. Run `octavo quantize` on it first, or give its base model.")
    raise OctavoError(
        training_runs.choice_of_checkpoint(folder, label)
        or f"{label} has no config.json. Give a model in the Hugging Face layout."
    )


def _within_limits(config: dict[str, Any], label: str) -> dict[str, Any]:
    """transformers builds a module for each layer and expert that a config names, before any file is compared."""
    for key, value in config.items():
        if isinstance(value, dict):
            _within_limits(value, label)
        elif re.search("(layers?|depth|experts)$", key) and isinstance(value, int | float) and value > MAX_MODULES:
            raise OctavoError(
                f"{key} in the config of {label} is over the limit of {MAX_MODULES:,}. Repair the config."
            )
    return config
