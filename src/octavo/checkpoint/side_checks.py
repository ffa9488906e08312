"""Whether the files beside a model's weights are sound. `quantize` refuses what `check` would fail."""

from collections.abc import Iterator
from pathlib import Path

from transformers import GenerationConfig

from octavo.checkpoint.folder import LOADER_FILES, VOCABULARY, read_json_or_empty
from octavo.checkpoint.source import Source, with_listing
from octavo.errors import OctavoError, summary
from octavo.util.files import check_json_size, read_json, read_json_list


def damaged_files(source: Source) -> Iterator[tuple[str, OctavoError]]:
    """The JSON files that a loader reads and would fail on, or that are beyond a limit."""
    for name in source.listed:
        if name.endswith(".json") and LOADER_FILES.fullmatch(name) and (source.folder / name).is_file():
            try:
                _check_json(source.folder / name)
            except OctavoError as error:
                yield name, error


def _check_json(path: Path) -> None:
    if path.name == "modules.json":
        read_json_list(path)
    elif path.name == "generation_config.json":
        generation_config(path)
    elif path.name == "tokenizer.json":
        if "model" not in read_json(path):
            raise OctavoError(f"{path} describes no tokenizer. Repair it, or download it again.")
    elif path.name.endswith(("config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json")):
        read_json(path)
    else:
        check_json_size(path)  # Each tokenizer has its own form of vocabulary, and reads it only if it needs it.


def generation_config(path: Path) -> GenerationConfig:
    try:
        return GenerationConfig.from_dict(read_json(path))
    except (ValueError, TypeError, AttributeError) as error:
        raise OctavoError(f"transformers refuses {path} ({summary(error)}). Repair that file.") from None


def has_tokenizer(source: Source) -> bool:
    if any(map(VOCABULARY.fullmatch, source.listed)):
        return True
    # A tokenizer with its own code may give its vocabulary file any name, and a byte-level one has no such file.
    settings = read_json_or_empty(source.folder / "tokenizer_config.json")
    return "auto_map" in settings or settings.get("tokenizer_class") in ("ByT5Tokenizer", "CanineTokenizer")


def refuse_damaged_files(source: Source) -> None:
    for _, error in damaged_files(source):
        raise error


def require_sound_files(source: Source) -> None:
    refuse_damaged_files(source)
    # If only cached files were listed, ask the Hub again: the real cause may be that it cannot be reached.
    if not has_tokenizer(source) and not has_tokenizer(with_listing(source)):
        raise OctavoError(
            f"{source.name} has no tokenizer, and an engine does not start without one. Give the one that it was "
            "trained with: --tokenizer takes a folder or a Hub id."
        )
