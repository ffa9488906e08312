"""The model card, rendered from the manifest."""

import re
import shlex
from functools import cache
from pathlib import Path

import jinja2
import yaml

from octavo.card import metadata, tables
from octavo.families import qwen3_reranker
from octavo.manifest import Manifest, Origin
from octavo.privacy import without_folders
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
    model = _public(source)
    fields = metadata.build(manifest, model.rpartition("/")[2], scheme.name, front_matter(source_card))
    text = _template().render(
        dict(manifest),
        metadata=yaml.safe_dump(fields, sort_keys=False),
        has_licence="license" in fields or any(name.upper().startswith("LICEN") for name in manifest.files),
        model=model,
        task=metadata.task(manifest),
        base_model=source.base and _public(source.base),
        scheme=scheme,
        methods=METHODS,
        commands=_shell_block(*_commands(manifest)),
        vllm_command=shlex.join(["vllm", "serve", "DIR", *_vllm_flags(manifest)]),
        base_flag="" if recipe and not source.in_memory else " --base ORIGINAL",
        source_card=SOURCE_CARD if source_card.is_file() else None,
        error_plot=ERROR_PLOT,
        speed_plot=SPEED_PLOT,
        tables=tables,
    )
    return text.encode(errors="replace").decode()  # A folder's name need not be UTF-8.


def _public(origin: Origin, with_commit: bool = False) -> str:
    if not origin.revision:
        return Path(origin.name).name
    return f"{origin.name}@{origin.revision}" if with_commit else origin.name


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
        "without_folders": without_folders,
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


def _commands(manifest: Manifest) -> list[list[str]]:
    """The commands that reproduce this checkpoint from its original."""
    if not manifest.recipe:
        return []
    steps = manifest.conversion_steps
    folders = [*(f"STEP{number}" for number in range(1, len(steps) + 1)), "DIR"]
    source = manifest.source
    original = "SAVED_MODEL" if source.in_memory else _public(source, with_commit=True)
    model = f"./{original}" if original.startswith("-") else original
    commands = [["octavo", "quantize", model, "-o", folders[0], *_flags(manifest.recipe)]]
    if source.base and not source.in_memory and source.base.name != source.name:
        commands[0] += ["--base", _public(source.base, with_commit=True)]
    if source.tokenizer and not source.in_memory:
        commands[0] += ["--tokenizer", source.tokenizer]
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


def _escape(value: object) -> str:
    """Markdown that shows as exactly this text, on one line."""
    return re.sub(r"[\\`*_\[\]<>|#&~$]", r"\\\g<0>", " ".join(str(value).split()))
