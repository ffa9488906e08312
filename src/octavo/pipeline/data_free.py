"""What is left of a recipe for a model that transformers cannot build, and that Octavo therefore cannot run."""

from octavo.checkpoint.source import Source
from octavo.errors import OctavoError
from octavo.formats.catalogue import FORMATS
from octavo.manifest import Skipped
from octavo.models.architecture import why_unbuildable
from octavo.recipe import Recipe, scheme_of
from octavo.registry import METHODS


def restrict(source: Source, recipe: Recipe, verify: bool) -> tuple[Recipe, list[Skipped]]:
    """The recipe with plain rounding only, and what that leaves out. It needs only the config, and no weights."""
    # These promise something about the result, so they cannot be dropped with only a report.
    impossible = {
        "--static": recipe.static,
        "--kv-cache": recipe.kv_cache != "none",
        "--max-kl": recipe.max_kl,
        f"--format {recipe.format}": FORMATS[recipe.format].needs_architecture,
    }
    remedies = [f"drop {flag}" for flag, given in impossible.items() if given] + ["add --no-verify"] * verify
    if remedies:
        raise OctavoError(
            f"{why_unbuildable(source)}, so it cannot be calibrated or verified. To round its weights from their names "
            f"and shapes alone, {' and '.join(remedies)}. A later transformers may know it."
        )
    wanted = {
        "rotation": recipe.rotate != "none",
        "smoothing": scheme_of(recipe).activations == "int8" if recipe.smooth is None else recipe.smooth,
        METHODS[recipe.method].title: recipe.method != "rtn",
        "--preset best": recipe.preset == "best",
    }
    skipped = [Skipped(name, [], "Octavo cannot run this model") for name, asked in wanted.items() if asked]
    return recipe.model_copy(update={"rotate": "none", "smooth": False, "method": "rtn"}), skipped


def notes(source: Source, recipe: Recipe) -> list[str]:
    warnings = [
        f"{why_unbuildable(source, 'this model')}. Its linear layers were recognised by their names and shapes, and "
        "rounded without data. Nothing was run or verified, so compare it with the original before you rely on it."
    ]
    if scheme_of(recipe).activations == "int8":
        warnings.append("Without smoothing, outliers can ruin int8 activations. --scheme w8a16 and fp8 are safer.")
    return warnings
