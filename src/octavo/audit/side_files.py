"""Whether the files beside the weights are there, and whether all are as `octavo.json` records."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

from huggingface_hub import HfApi

from octavo.audit.tensors import from_error
from octavo.deploy.findings import Finding
from octavo.errors import OctavoError, some
from octavo.files import read_json, sha256
from octavo.manifest import MANIFEST, Manifest, read
from octavo.models.source import Source, side_files
from octavo.recipe import Kind

_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model"}
_VOCABULARIES |= {"sentencepiece.bpe.model"}
_OBJECTS = "tokenizer.json", "tokenizer_config.json", "generation_config.json", "preprocessor_config.json"
_COPY = "Copy it from the original."


def examine(source: Source, kind: Kind) -> Iterator[Finding]:
    listed, parsed = set(source.listed), {}
    for name in (name for name in _OBJECTS if (source.folder / name).is_file()):
        try:
            parsed[name] = read_json(source.folder / name)
        except OctavoError as error:
            yield from_error("damaged-side-file", error, stops=True if name == "tokenizer.json" else None)
    if not listed & _VOCABULARIES:
        yield Finding(
            "no-tokenizer", "error", "There is no tokenizer.json, nor any other vocabulary.", _COPY, stops=True
        )
    has_template = any("chat_template" in name for name in (*listed, *parsed.get("tokenizer_config.json", ())))
    if kind == "generator" and not has_template:
        message = "There is no chat template, so the model completes text but cannot chat."
        yield Finding("no-chat-template", "note", message, "If the original has one, copy it.")
    if "vision_config" in source.config and not listed & {"preprocessor_config.json", "processor_config.json"}:
        message = "There is no preprocessor_config.json, without which vLLM does not load a vision tower."
        yield Finding("no-processor", "warning", message, "Copy it from the original, or use --language-model-only.")


def manifest(source: Source) -> tuple[Manifest | None, list[Finding]]:
    try:
        return read(source.folder) if (source.folder / MANIFEST).is_file() else None, []
    except OctavoError as error:
        return None, [
            Finding("damaged-manifest", "error", str(error), "Copy it again, or upgrade Octavo.", stops=False)
        ]


def hashes(source: Source, record: Manifest) -> Iterator[Finding]:
    """Of the weights of a Hub model, the Hub's own hashes are compared."""
    # Only listed names are opened: the manifest's could point anywhere. A copy may well lose its hidden files.
    names = [name for name in record.files if not PurePosixPath(name).name.startswith(".")]
    if lost := [name for name in names if name not in source.listed]:
        yield Finding("file-missing", "error", f"{MANIFEST} lists {some(lost)}, which is missing.", "Copy it again.")
    local = [name for name in names if name in source.listed and (source.folder / name).is_file()]
    with ThreadPoolExecutor(4) as pool:
        found = dict(zip(local, pool.map(lambda name: sha256(source.folder / name), local), strict=True))
    if remote := [name for name in names if name not in found and name not in lost]:
        found = _on_hub(source) | found
        if unseen := [name for name in remote if name not in found]:
            yield Finding("hash-unknown", "note", f"The Hub gave no hash for {some(unseen)}.", "Check a copy.")
    changed = [name for name in names if name in found and found[name] != record.files[name].sha256]
    sides = set(side_files(tuple(changed)))
    if weights := [name for name in changed if name not in sides]:
        message = f"These weights are not the ones that were written and measured: {some(weights)}."
        yield Finding("weights-changed", "error", message, "Copy or download them again.", stops=False)
    if sides:
        message = f"These files have changed since the checkpoint was written: {some(sorted(sides))}."
        remedy = f"Copy them again. If that was meant, remove {MANIFEST}, whose figures may no longer hold."
        yield Finding("file-changed", "error", message, remedy, stops=False)


def _on_hub(source: Source) -> dict[str, str]:
    try:
        info = HfApi().model_info(source.name, revision=source.revision, files_metadata=True)
    except Exception:  # The Hub client passes on its HTTP library's errors, which share no base class.
        return {}
    return {file.rfilename: file.lfs.sha256 for file in info.siblings or [] if file.lfs}
