"""The model card, drawn from the manifest."""

import re
import shlex
from pathlib import Path

import jinja2
import yaml

from octavo.card import tables
from octavo.files import front_matter, public_name, size_text
from octavo.manifest import Manifest
from octavo.measurements import Measurements
from octavo.recipe import Recipe, scheme_of
from octavo.scheme import Scheme

CARD = "README.md"
SOURCE_CARD = "README.source.md"
PLOTS = ERROR_PLOT, SPEED_PLOT = "octavo-error.png", "octavo-speed.png"
# What the page links to.
ATTACHED = SOURCE_CARD, *PLOTS

# Each program in a manifest's `loaders`, as a user knows it.
LOADERS = {"octavo": "octavo.load", "vllm": "vLLM", "qbcompiler": "Mobilint's compiler"}
LOADERS |= {name: name for name in ("transformers", "vllm-ascend", "llama.cpp")}

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def render(manifest: Manifest, usual: Scheme, source_card: Path) -> str:
    """It names no local path, because cards get published. `source_card` is the original's, which need not exist."""
    source, recipe = manifest.source, manifest.recipe
    scheme = scheme_of(recipe) if recipe else usual
    model = source.name if source.revision else Path(source.name).name
    metadata = {key: value for key, value in front_matter(source_card).items() if key in _INHERITED}
    if source.revision:
        metadata |= {"base_model": source.name, "base_model_relation": "quantized"}
    metadata["tags"] = ["octavo", manifest.format, scheme.name]

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"text": _text, "size": size_text, "shell": _shell, "public_paths": _public_paths}
    original = f"{model}@{source.revision}" if source.revision else model
    text = environment.get_template("page.md.jinja").render(
        dict(manifest),
        metadata=yaml.safe_dump(metadata, sort_keys=False),
        model=model,
        scheme=scheme,
        quantized=sum(fate != "float" for fate in manifest.layers.values()),
        command=["octavo", "quantize", original, "-o", "DIR", *(_flags(recipe) if recipe else [])],
        base="" if recipe else " --base ORIGINAL",
        source_card=SOURCE_CARD if source_card.is_file() else None,
        error_plot=ERROR_PLOT,
        speed_plot=SPEED_PLOT,
        tables=tables,
    )
    return text.encode(errors="replace").decode()  # A folder's name need not be UTF-8.


def pictures(measured: Measurements) -> dict[str, bytes]:
    """Of the latest measurements, by the names that the page gives them."""
    from octavo.card import plots  # late, because `quantize` draws none

    blocks = measured.quality[-1].blocks if measured.quality else []
    found = {ERROR_PLOT: plots.errors(blocks)} if blocks else {}
    return found | ({SPEED_PLOT: plots.speed(measured.speed[-1])} if measured.speed else {})


def _flags(recipe: Recipe) -> list[str]:
    flags = ["--scheme", recipe.scheme, "--smooth" if recipe.smooth else "--no-smooth"]
    for key, value in recipe.model_dump(exclude_defaults=True, exclude={"scheme", "smooth", "max_memory"}).items():
        for item in value if isinstance(value, tuple) else [value]:
            flags.append(f"--{key.replace('_', '-')}")
            flags += [] if item is True else [public_name(item) if key == "calib" else str(item)]
    return flags


def _shell(words: list[str]) -> str:
    command = shlex.join(words)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", command))])
    return f"{fence}sh\n{command}\n{fence}"


def _public_paths(message: str) -> str:
    return re.sub(r"(?<![\w:/.])/(?:[^\s/'\"]+/)+", "", message)


def _text(value: object) -> str:
    """Markdown that shows as exactly this text, on one line."""
    return re.sub(r"[\\`*_\[\]<>|#&~$]", r"\\\g<0>", " ".join(str(value).split()))
