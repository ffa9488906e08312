"""Another tool's GGUF as an ordinary model folder: links to its files, beside a config and a tokenizer made from it."""

import hashlib
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from octavo.checkpoint import gguf_config, gguf_tokenizer, scratch
from octavo.checkpoint.folder import VOCABULARY
from octavo.checkpoint.gguf_file import Gguf, Read
from octavo.errors import OctavoError, abbreviate, summary
from octavo.registry import GGUF_FILE
from octavo.util.files import to_json, write_json

TOKENIZER = "tokenizer.json"
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
# A vision tower, and the statistics that llama-quantize takes.
_NOT_MODELS = re.compile("mmproj|imatrix", re.IGNORECASE)
_POOLING = {1: "mean_tokens", 2: "cls_token", 3: "lasttoken"}


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_described(names: Collection[str]) -> bool:
    """Whether these are the files of `--format gguf`, which keeps the source's config and tokenizer."""
    return GGUF_FILE in names and "config.json" in names and any(map(VOCABULARY.fullmatch, names))


def models(names: Collection[str]) -> list[str]:
    """The first file of each model."""
    files = (name for name in names if is_gguf_name(name) and not PurePosixPath(name).name.startswith("."))
    return sorted({parts(name)[0] for name in files if not _NOT_MODELS.search(PurePosixPath(name).name)})


def parts(name: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    if not (part := _PART.fullmatch(name)):
        return [name]
    return [f"{part[1]}-{number:05}-of-{part[3]}{part[4]}" for number in range(1, int(part[3]) + 1)] or [name]


def matching(choices: list[str], tag: str | None) -> list[str]:
    """Those that llama.cpp's `owner/name:TAG` could mean. Without a tag, the only one or those in Q8_0."""
    if tag is None and len(choices) == 1:
        return choices
    if tag in choices:
        return [tag]
    return [name for name in choices if re.search(rf"(?i)(?<![a-z\d]){re.escape(tag or 'Q8_0')}[.-]", name)]


def choose(choices: list[str], tag: str | None, label: str, separator: str) -> str:
    """`separator` comes between `label` and a file's name, in the name that chooses that file."""
    if len(found := matching(choices, tag)) == 1:
        return found[0]
    if not choices:
        raise OctavoError(f"{label} has no GGUF file. Drop :{tag}.")
    wanted, listed = tag or "Q8_0", found or choices
    raise OctavoError(
        f"{label} has {'several GGUF files' if found else 'no GGUF file'} with {wanted} in the name. Choose among "
        f"{abbreviate(listed, 12)}, as in {label}{separator}{listed[0]}."
    )


@contextmanager
def _metadata_errors(label: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise OctavoError(
            f"The metadata of {label} is incomplete or malformed ({type(error).__name__}: {summary(error)}). Download "
            "or convert it again."
        ) from None


def make(identity: object, model: Gguf, readers: dict[str, Read], label: str) -> tuple[Path, list[str]]:
    """The folder and its side files. It lasts as long as the process, and is the same for the same `identity`.

    The tokenizer takes longest and `plan` does not need it, so `add_tokenizer` writes that.
    """
    with _metadata_errors(label):
        files = _side_files(model, readers, label)
    folder = scratch.root() / hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder, [*files, TOKENIZER]


def _side_files(model: Gguf, readers: dict[str, Read], label: str) -> dict[str, bytes]:
    metadata, config = model.metadata, gguf_config.config(model, readers, label)
    ids = gguf_tokenizer.special_ids(metadata)
    tokens = {f"{role}_token_id": ids.get(role) for role in ("bos", "eos", "pad")}
    files: dict[str, object] = {
        "config.json": config | tokens,
        "generation_config.json": tokens | {"eos_token_id": gguf_tokenizer.stop_ids(metadata) or None},
        "tokenizer_config.json": gguf_tokenizer.tokenizer_config(metadata),
    }
    if mode := _POOLING.get(metadata.get(f"{metadata['general.architecture']}.pooling_type", 0)):
        steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        files["modules.json"] = [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{step}"}
            for number, (path, step) in enumerate(steps.items())
        ]
        modes = {f"pooling_mode_{name}": name == mode for name in _POOLING.values()}
        files["1_Pooling/config.json"] = {"word_embedding_dimension": config["hidden_size"], **modes}
    result = {name: to_json(value) for name, value in files.items()}
    for key, template in metadata.items():
        if key == "tokenizer.chat_template":
            result["chat_template.jinja"] = template.encode()
        elif named := re.fullmatch(r"tokenizer\.chat_template\.(\w{1,64})", key):
            result[f"additional_chat_templates/{named[1]}.jinja"] = template.encode()
    return result


def add_tokenizer(folder: Path, model: Gguf, label: str) -> None:
    if not (folder / TOKENIZER).exists():
        with _metadata_errors(label):
            write_json(folder / TOKENIZER, gguf_tokenizer.tokenizer_json(model.metadata, label))
