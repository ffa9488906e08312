"""Whether the files beside a model's weights are sound. `quantize` and `convert` refuse what `check` would fail."""

from collections.abc import Iterator

from octavo.errors import OctavoError
from octavo.files import read_json, read_json_list
from octavo.models.folder import LOADER_FILES, VOCABULARY
from octavo.models.source import Source, with_listing


def damaged_files(source: Source) -> Iterator[tuple[str, OctavoError]]:
    """The JSON files that a loader reads and that do not parse, or are beyond a limit."""
    for name in source.listed:
        if name.endswith(".json") and LOADER_FILES.fullmatch(name) and (source.folder / name).is_file():
            try:
                (read_json_list if name == "modules.json" else read_json)(source.folder / name)
            except OctavoError as error:
                yield name, error


def has_tokenizer(source: Source) -> bool:
    if any(map(VOCABULARY.fullmatch, source.listed)):
        return True
    # A tokenizer with its own code may call its vocabulary anything, and one of bytes has none.
    try:
        settings = read_json(source.folder / "tokenizer_config.json")
    except (OSError, OctavoError):
        return False
    return "auto_map" in settings or settings.get("tokenizer_class") in ("ByT5Tokenizer", "CanineTokenizer")


def require_sound_files(source: Source) -> None:
    for _, error in damaged_files(source):
        raise error
    # If only the cache was seen, the true cause may be that the Hub cannot be reached.
    if not has_tokenizer(source) and not has_tokenizer(with_listing(source)):
        raise OctavoError(
            f"{source.name} has no tokenizer, and an engine does not start without one. Put the tokenizer.json and "
            "tokenizer_config.json that it was trained with in its folder."
        )
