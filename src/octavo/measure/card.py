"""The model card, drawn from the manifest."""

import os
import re
import shlex
from pathlib import Path

import jinja2
import yaml

from octavo.files import front_matter, size_text
from octavo.manifest import Manifest
from octavo.recipe import Recipe, scheme_of, split_count
from octavo.scheme import Scheme

CARD = "README.md"
SOURCE_CARD = "README.source.md"

# Each program in a manifest's `loaders`, as a user knows it.
LOADERS = {"octavo": "octavo.load", "vllm": "vLLM", "qbcompiler": "Mobilint's compiler"}
LOADERS |= {name: name for name in ("transformers", "vllm-ascend", "llama.cpp")}

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def render(manifest: Manifest, usual: Scheme, folder: Path) -> str:
    """The card for the checkpoint in `folder`. It names no local path, because cards get published."""
    source, recipe = manifest.source, manifest.recipe
    scheme = scheme_of(recipe) if recipe else usual
    model = source.name if source.revision else Path(source.name).name
    metadata = {key: value for key, value in front_matter(folder / SOURCE_CARD).items() if key in _INHERITED}
    if source.revision:
        metadata |= {"base_model": source.name, "base_model_relation": "quantized"}
    metadata["tags"] = ["octavo", manifest.format, scheme.name]

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"text": _text, "size": size_text, "public": _public}
    command = shlex.join(
        ["octavo", "quantize", f"{model}@{source.revision}" if source.revision else model, "-o", "DIR"]
    )
    command += "".join(f" {shlex.quote(flag)}" for flag in _flags(recipe)) if recipe else ""
    return environment.from_string(Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8")).render(
        dict(manifest),
        metadata=yaml.safe_dump(metadata, sort_keys=False),
        model=model,
        scheme=scheme,
        quantized=sum(fate != "float" for fate in manifest.layers.values()),
        command=command,
        fence="`" * max([3, *(len(run) + 1 for run in re.findall("`+", command))]),
        source_card=SOURCE_CARD if SOURCE_CARD in manifest.files else None,
    )


def _flags(recipe: Recipe) -> list[str]:
    flags = ["--scheme", recipe.scheme, "--smooth" if recipe.smooth else "--no-smooth"]
    for key, value in recipe.model_dump(exclude_defaults=True, exclude={"scheme", "smooth", "max_memory"}).items():
        for item in value if isinstance(value, tuple) else [value]:
            flags.append(f"--{key.replace('_', '-')}")
            flags += [] if item is True else [_public(item) if key == "calib" else str(item)]
    return flags


def _public(source: str) -> str:
    """A data set's id whole, and a path without its folders."""
    return Path(source).name if os.path.lexists(Path(split_count(source)[0]).expanduser()) else source


def _text(value: object) -> str:
    """Markdown that shows as exactly this text, on one line."""
    return re.sub(r"[\\`*_\[\]<>|#&~$]", r"\\\g<0>", " ".join(str(value).split()))
