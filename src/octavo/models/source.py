"""Finding a model's folder, on disk or on the Hub, and telling its weights from its other files."""

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from octavo.errors import OctavoError, summary
from octavo.files import copy_plain, is_marked, read_json, require_pulled, size_text
from octavo.progress import console, log

# In the order of transformers' preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

MAX_MODULES = 10_000  # layers, or experts in one

GGUF_FILE = "model.gguf"
# Where quantized formats describe themselves, besides config.json.
FORMAT_FILES = "quant_model_description.json", "quantization_config.json", "quantize_config.json"

# Small files that say what a model is.
_DESCRIPTIONS = ["config.json", "adapter_config.json", "modules.json", "README.md", "octavo.json", *FORMAT_FILES]
_HUB_ID = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>.+))?", re.ASCII)
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pth?|ckpt|pkl|h5|msgpack|ot|gguf|onnx(_data)?|tflite|mlmodel|npz|nemo)(\.index\.json)?$"
)
# What a model does not work without, unlike its pictures.
_NEEDED = re.compile(r"[^/]*(\.json|\.jinja|\.model|\.safetensors|merges\.txt|vocab\.txt)")


@dataclass(frozen=True)
class Source:
    folder: Path
    name: str  # the Hub id, or the absolute path
    revision: str | None
    config: dict[str, Any]
    listed: tuple[str, ...]  # every file, downloaded or not


def locate(model: str | os.PathLike[str]) -> Source:
    """Find the model and read its config. No large file is downloaded until `fetch`."""
    text = os.fspath(model)
    path = Path(text).expanduser()
    if text and path.is_dir():
        folder = _snapshot(path.resolve())
        _require_targets(folder)
        return Source(folder, str(folder), None, _config(folder, text), _list(folder))
    if path.is_file():
        raise OctavoError(f"{text} is a file. Give the model's folder, which holds config.json and the weights.")
    hub_id = _HUB_ID.fullmatch(text)
    if not hub_id or isinstance(model, os.PathLike):
        raise OctavoError(f"There is no folder {text!r}. Give a model's folder, or a Hub id such as owner/name.")
    folder = _download(hub_id["repo"], hub_id["revision"], _DESCRIPTIONS)
    config = _config(folder, text)
    return Source(folder, hub_id["repo"], folder.name, config, _list(folder))


def fetch(source: Source, weights: bool = True) -> Source:
    """Download one set of weights and the side files, unless they are on disk already."""
    if source.revision is None:
        for name in filter(_NEEDED.fullmatch, side_files(source.listed) if weights else ()):
            require_pulled(source.folder / name)
        return source
    from huggingface_hub import HfApi, constants

    try:
        info = HfApi().model_info(source.name, revision=source.revision, files_metadata=True)
    except Exception as error:  # Weights that the cache lacks are reported when it is opened.
        log.info("The Hub did not answer (%s), so only the cached files are used.", summary(error))
        return source
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    wanted = side_files(tuple(sizes))
    if weights and (entry := weight_entry(sizes) or (GGUF_FILE in sizes and GGUF_FILE)):
        download(source, [entry])
        wanted += weight_files(source.folder, entry)
    missing = [name for name in wanted if not (source.folder / name).exists()]
    needed, free = sum(sizes.get(name, 0) for name in missing), shutil.disk_usage(source.folder).free
    if needed > free:
        raise OctavoError(
            f"Downloading {source.name} needs {size_text(needed)}, and {constants.HF_HUB_CACHE} has {size_text(free)} "
            "free. Free some space, or set HF_HOME to a larger disk."
        )
    if missing:
        _download(source.name, source.revision, missing, show=console.is_terminal)
    return Source(source.folder, source.name, source.revision, source.config, tuple(sorted(sizes)))


def download(source: Source, names: list[str]) -> None:
    _download(source.name, source.revision, names)


def weight_entry(names: Collection[str]) -> str | None:
    """The file that holds or lists the weights. msmodelslim and AutoGPTQ have names of their own for it."""
    others = [name for name in names if re.fullmatch(r"(quant_model_weight|gptq_model)(?!.*-of-)[^/]*", name)]
    endings = ".safetensors.index.json", ".safetensors"
    usable = [*WEIGHT_FILES, *(name for ending in endings for name in sorted(others) if name.endswith(ending))]
    return next((name for name in usable if name in names), None)


def weight_files(folder: Path, entry: str) -> list[str]:
    """The files that an entry stands for."""
    if not entry.endswith(".json"):
        return [entry]
    index = read_json(folder / entry).get("weight_map")
    if not isinstance(index, dict) or not index or not all(isinstance(name, str) for name in index.values()):
        raise OctavoError(f"{folder / entry} has no usable weight_map. Download it again.")
    for name in index.values():
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise OctavoError(f"{folder / entry} names {name!r}, outside the model's folder. Use a sound copy.")
    return sorted(set(index.values()))


def side_files(names: tuple[str, ...]) -> list[str]:
    """All but weights, folders with another copy of them (onnx/, checkpoint-500/), and hidden files such as .env."""
    # The numbered folders of sentence-transformers, such as 2_Dense, are part of the model.
    copies = {
        PurePosixPath(name).parts[0] for name in names if _WEIGHTS.search(name) and not re.match(r"\d+_.*/", name)
    }
    visible = (name for name in names if name == ".gitattributes" or "/." not in f"/{name}")
    return [name for name in visible if PurePosixPath(name).parts[0] not in copies]


@contextmanager
def readable(source: Source) -> Iterator[Path]:
    """A folder that transformers can read the config and the tokenizer from."""
    if not any(map(is_marked, source.folder.glob("*"))):
        yield source.folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in source.folder.iterdir():
            copy_plain(path, Path(scratch, path.name)) if is_marked(path) else Path(scratch, path.name).symlink_to(path)
        yield Path(scratch)


def _snapshot(folder: Path) -> Path:
    """In the Hub's cache, the folder that has a model's name holds its files one level down for each revision."""
    found = sorted(path.parent for path in folder.glob("snapshots/*/config.json"))
    if not found or (folder / "config.json").exists():
        return folder
    main = (folder / "refs/main").read_bytes()[:64].strip() if (folder / "refs/main").is_file() else None
    chosen = [path for path in found if os.fsencode(path.name) == main or len(found) == 1]
    if not chosen:
        raise OctavoError(f"{folder} holds several revisions. Give one of them, such as {found[0]}.")
    return chosen[0]


def _require_targets(folder: Path) -> None:
    for path in folder.iterdir():
        if _NEEDED.fullmatch(path.name) and not path.exists():
            raise OctavoError(
                f"{path} is a link to a file that is not there. Copy the model again with `cp -rL`, or mount the whole "
                "of the Hub's cache."
            )


def _list(folder: Path) -> tuple[str, ...]:
    names = []
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        paths = (Path(root, name) for name in files)
        names += [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    return tuple(sorted(names))


def _config(folder: Path, shown: str) -> dict[str, Any]:
    if (folder / "config.json").is_file():
        return _bounded(read_json(folder / "config.json"), shown)
    if (folder / "adapter_config.json").is_file():
        raise OctavoError(f"{shown} is an adapter. Merge it into its base model, and give the merged model.")
    raise OctavoError(f"{shown} has no config.json. Give a model in the Hugging Face layout.")


def _bounded(config: dict[str, Any], shown: str) -> dict[str, Any]:
    """transformers builds a module for each layer and expert that a config names, before any file is compared."""
    for key, value in config.items():
        if isinstance(value, dict):
            _bounded(value, shown)
        elif re.search("(layers?|depth|experts)$", key) and isinstance(value, int | float) and value > MAX_MODULES:
            raise OctavoError(
                f"{key} in the config of {shown} is over the limit of {MAX_MODULES:,}. Repair the config."
            )
    return config


def _download(repo: str, revision: str | None, names: list[str], show: bool = False) -> Path:
    # Imported here because `plan` on a local config must answer within a second.
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "leave": False, "disable": not show})

    patterns = [re.sub(r"[*?[]", r"[\g<0>]", name) for name in names]
    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=Bar))
    except GatedRepoError:
        raise OctavoError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then log in with `hf auth login`."
        ) from None
    except RevisionNotFoundError:
        raise OctavoError(f"{repo} has no revision {revision!r}. Give a branch, tag or commit that it has.") from None
    except RepositoryNotFoundError:
        raise OctavoError(
            f"{repo} is neither a folder nor a model on the Hub. Check the spelling; for a private model, log in with "
            "`hf auth login`."
        ) from None
    except Exception as error:  # The Hub client passes on its HTTP library's errors, which share no base class.
        raise OctavoError(
            f"{repo} is not a folder, and could not be downloaded ({summary(error)}). Check the name, your access to "
            "it and the connection, then run again."
        ) from None
