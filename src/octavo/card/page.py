"""The model card, rendered from the manifest."""

import re
import shlex
from functools import cache
from pathlib import Path

import jinja2
import yaml

from octavo.card import tables
from octavo.families import qwen3_reranker
from octavo.manifest import Manifest
from octavo.recipe import Recipe, dependent_keys, scheme_of
from octavo.registry import METHODS
from octavo.results import Measurements
from octavo.scheme import Scheme
from octavo.util.files import format_size, front_matter, public_name

CARD = "README.md"
SOURCE_CARD = "README.source.md"
PLOTS = ERROR_PLOT, SPEED_PLOT = "octavo-error.png", "octavo-speed.png"
# The files that the card links to.
ATTACHED = SOURCE_CARD, *PLOTS
# The metadata that is copied from the original's card.
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
# The Hub's names for the libraries of formats that transformers does not load.
_LIBRARIES = {"gguf": "gguf", "mlx": "mlx", "onnx": "onnx"}


class _Titles(dict[str, str]):
    def __missing__(self, name: str) -> str:
        return name


# What users call each program in a manifest's `loaders`. Any other goes by its own name.
LOADERS = _Titles(octavo="octavo.load", vllm="vLLM", sglang="SGLang", qbcompiler="Mobilint's compiler")
LOADERS.update(onnxruntime="ONNX Runtime", optimum="Optimum")


def render(manifest: Manifest, main_scheme: Scheme, source_card: Path) -> str:
    """The card's Markdown. It names no local path, because cards get published.

    `main_scheme` is used if no recipe chose the scheme. `source_card` is the original's card, which need not exist.
    """
    source, recipe = manifest.source, manifest.recipe
    scheme = scheme_of(recipe) if recipe and not manifest.kept_codes else main_scheme
    model = source.name if source.revision else Path(source.name).name
    original_metadata = front_matter(source_card)
    metadata = {key: value for key, value in original_metadata.items() if key in _INHERITED}
    if library := _library(manifest, original_metadata.get("library_name")):
        metadata["library_name"] = library
    task = "token-classification" if source.model_class.endswith("TokenClassification") else "text-classification"
    if manifest.kind == "classifier":
        metadata.setdefault("pipeline_tag", task)
    if source.revision:
        metadata |= {"base_model": source.name.partition(":")[0], "base_model_relation": "quantized"}
    metadata["tags"] = ["octavo", manifest.format, scheme.name]

    original = f"{model}@{source.revision}" if source.revision else model
    text = _template().render(
        dict(manifest),
        metadata=yaml.safe_dump(metadata, sort_keys=False),
        model=model,
        task=task,
        scheme=scheme,
        methods=METHODS,
        commands=_shell_block(*_commands(manifest, original)),
        vllm_command=shlex.join(["vllm", "serve", "DIR", *_vllm_flags(manifest)]),
        base_flag="" if recipe else " --base ORIGINAL",
        source_card=SOURCE_CARD if source_card.is_file() else None,
        error_plot=ERROR_PLOT,
        speed_plot=SPEED_PLOT,
        tables=tables,
    )
    return text.encode(errors="replace").decode()  # A folder's name need not be UTF-8.


def _library(manifest: Manifest, original: object) -> str | None:
    """The Hub shows code for this library, so it must be one that loads the checkpoint."""
    if original in manifest.loaders:
        return str(original)
    return _LIBRARIES.get(manifest.format) or ("transformers" if "transformers" in manifest.loaders else None)


def _vllm_flags(manifest: Manifest) -> list[str]:
    flags = {} if manifest.kind == "generator" else {"--runner": "pooling"}
    if qwen3_reranker.is_original(manifest.source.model_type, manifest.source.model_class, manifest.kind):
        flags |= qwen3_reranker.vllm_flags()
    return [word for pair in flags.items() for word in pair]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "text": _escape,
        "size": format_size,
        "shell": _shell_block,
        "without_folders": _without_folders,
    }
    return environment.get_template("page.md.jinja")


def plot_files(measured: Measurements) -> dict[str, bytes]:
    """The plots of the latest measurements, by file name."""
    from octavo.card import plots  # matplotlib is slow to import, and `quantize` needs no plot.

    files = {}
    if measured.quality and measured.quality[-1].blocks:
        files[ERROR_PLOT] = plots.errors(measured.quality[-1].blocks)
    if measured.speed:
        files[SPEED_PLOT] = plots.speed(measured.speed[-1])
    return files


def _commands(manifest: Manifest, original: str) -> list[list[str]]:
    """The commands that reproduce this checkpoint from its original."""
    if not manifest.recipe:
        return []
    steps = manifest.conversion_steps
    folders = [*(f"STEP{number}" for number in range(1, len(steps) + 1)), "DIR"]
    model = f"./{original}" if original.startswith("-") else original
    commands = [["octavo", "quantize", model, "-o", folders[0], *_flags(manifest.recipe)]]
    if not manifest.verification:
        commands[0].append("--no-verify")  # Verification may be what stopped an earlier run.
    for step, origin, target in zip(steps, folders, folders[1:], strict=False):
        dtype = ["--dtype", step.dtype] if step.dtype else []
        commands.append(["octavo", "convert", origin, "-o", target, "--format", step.format, *dtype])
    return commands


def _flags(recipe: Recipe) -> list[str]:
    """A flag is left out only if its value is the default whatever the other flags say.

    A preset is spelt out, because a later release may choose differently.
    """
    flags = ["--scheme", recipe.scheme, "--smooth" if recipe.smooth else "--no-smooth"]
    keys = {*recipe.model_dump(exclude_defaults=True), *dependent_keys(recipe)}
    keys -= {"preset", "scheme", "smooth", "max_memory"}
    for key, value in recipe.model_dump(include=keys).items():
        flag = f"--{key.replace('_', '-')}"
        if isinstance(value, bool):
            flags.append(flag if value else f"--no-{flag[2:]}")
        elif key == "calib_columns":
            flags += [flag, ",".join(value)]
        elif isinstance(value, tuple):
            flags += [word for item in value for word in (flag, public_name(item) if key == "calib" else item)]
        else:
            flags += [flag, "auto" if value is None else str(value)]
    return flags


def _shell_block(*commands: list[str]) -> str:
    text = "\n".join(map(shlex.join, commands))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}sh\n{text}\n{fence}"


def _without_folders(message: str) -> str:
    return re.sub(r"(?<![\w:/.])/(?:[^\s/'\"]+/)+", "", message)


def _escape(value: object) -> str:
    """Markdown that shows as exactly this text, on one line."""
    return re.sub(r"[\\`*_\[\]<>|#&~$]", r"\\\g<0>", " ".join(str(value).split()))
