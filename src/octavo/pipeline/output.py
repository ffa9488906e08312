"""The files that go beside the shards: the config, the format's own files and the source's side files."""

from pathlib import Path
from typing import Any

from octavo import privacy
from octavo.card import page
from octavo.checkpoint.folder import FORMAT_FILES, config_sections, read_json_or_empty, side_files
from octavo.checkpoint.quant_config import CONFIG_KEYS
from octavo.manifest import MANIFEST
from octavo.models.model import is_tied
from octavo.pipeline.job import Job
from octavo.util.files import copy_without_bom, front_matter, write_json


def make_loadable(job: Job, folder: Path) -> None:
    for name, path in files_to_copy(job).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        copy_without_bom(path, folder / name)
        _remove_paths(folder / name)
    files = job.format.writer.metadata(job.layout, [folder / shard.file for shard in job.shards])
    config, added = _config(job), files.get("config.json", {})
    files["config.json"] = config | added
    if "text_config" in config.keys() & added.keys():
        files["config.json"]["text_config"] = config["text_config"] | added["text_config"]
    for name, value in files.items():
        write_json(folder / name, value)
    if job.format.write_samples and job.calibration:
        job.format.write_samples(job.model, job.calibration.tokens, folder)


def _remove_paths(copy: Path) -> None:
    """Training leaves local paths in side files. A file that has none stays the same, byte for byte."""
    if copy.name.endswith("config.json"):
        config = read_json_or_empty(copy)
        if (public := privacy.without_path_keys(config)) != config:
            write_json(copy, public)
    elif copy.name == page.SOURCE_CARD:
        named = front_matter(copy).get("base_model", [])
        copy.write_bytes(privacy.without_paths(copy.read_bytes(), [named] if isinstance(named, str) else named))


def files_to_copy(job: Job) -> dict[str, Path]:
    """The source's files that are copied, by their names in the output."""
    source, rewritten = job.model.source, ("config.json", MANIFEST, *FORMAT_FILES, *page.PLOTS)
    files: dict[str, Path] = {}
    for name in side_files(source.folder, source.listed):
        # Letter case is ignored, because some file systems would take readme.md for our card.
        if name.lower() == page.CARD.lower():
            # A checkpoint of ours already has its original's card, and its own card would be out of date.
            if MANIFEST not in source.listed:
                files.setdefault(page.SOURCE_CARD, source.folder / name)
        elif name not in rewritten:
            files[name] = source.folder / name
    return files


def _config(job: Job) -> dict[str, Any]:
    """Edited as JSON. transformers 5 would rename keys such as rope_theta, which version 4 then silently misses."""
    config, dtype = privacy.without_path_keys(job.model.source.config), job.recipe.dtype
    config.pop("transformers_weights", None)  # It names the source's file.
    for section in config_sections(config):
        for key in CONFIG_KEYS:
            section.pop(key, None)
        if dtype:
            section |= {key: dtype for key in ("dtype", "torch_dtype") if key in section}
    if dtype and "torch_dtype" not in config:
        config["dtype"] = dtype
    if getattr(job.model.skeleton.config, "tie_word_embeddings", False) and job.model.head and not is_tied(job.model):
        for section in config, config.get("text_config", {}):
            section["tie_word_embeddings"] = False
    return config
