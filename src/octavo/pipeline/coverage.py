"""How much of a model a job puts in 8 bits, and why each other tensor stays in float."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from torch import nn

from octavo.families.layer_names import ROUTERS, by_pattern, draft_head, fused_group, stays_float
from octavo.formats.layout import Layout, block_layers
from octavo.manifest import Budget, Coverage, FloatTensors
from octavo.models.model import owners
from octavo.pipeline.job import Job
from octavo.recipe import Recipe
from octavo.scheme import W8A16
from octavo.util.files import format_size

# There is a warning if more than this share of the blocks' matrices stays in float without being asked to.
MAX_UNASKED = 0.1

IGNORED = "--ignore names it, or a layer that engines fuse with it"
OVER_BUDGET = "--max-kl moved it to float"
FLOAT_IN_SOURCE = "it was float in the quantized checkpoint that this one was made from"


def measure(job: Job, recipe: Recipe | None, budget: Budget | None = None) -> Coverage:
    """`recipe` and `budget` chose the layers, which for `convert` was earlier. Without a recipe, another tool did."""
    model, layout = job.model, job.layout
    keys = [key for key in (model.store if job.format.holds_unused else owners(model)) if key not in model.duplicates]
    matrices = {key for block in layout.block_keys for key in block if _is_matrix(layout, key)}

    def size(keys: Iterable[str]) -> int:
        return sum(model.store[key].nbytes for key in keys)

    floats = _by_reason(job, [key for key in keys if key not in layout.layers], matrices, recipe, budget)
    groups = [
        FloatTensors(name=name, count=len(group), bytes=size(group), reason=reason)
        for reason, members in floats.items()
        for name, group in by_pattern(members).items()
    ]
    unasked = Counter({reason: size(matrices.intersection(members)) for reason, members in floats.items()})
    del unasked[IGNORED], unasked[OVER_BUDGET], unasked[FLOAT_IN_SOURCE]
    warning = None
    if (share := unasked.total() / size(matrices)) > MAX_UNASKED:
        reason = unasked.most_common(1)[0][0]
        largest = max((group for group in groups if group.reason == reason), key=lambda group: group.bytes)
        warning = (
            f"{share:.0%} of the blocks' matrix bytes ({format_size(unasked.total())}) stay in float, though no option "
            f"asked for that. The main part is {largest.name}: {reason}."
        )
    return Coverage(
        share=size(layout.layers) / size(keys),
        block_share=size(matrices.intersection(layout.layers)) / size(matrices),
        float_bytes=size(keys),
        in_float=sorted(groups, key=lambda group: -group.bytes),
        warning=warning,
    )


def _is_matrix(layout: Layout, key: str) -> bool:
    """The biases of stacked experts have two dimensions too."""
    return len(layout.model.store[key].shape) > 1 and not key.endswith("bias")


def _by_reason(
    job: Job, keys: list[str], block_matrices: set[str], recipe: Recipe | None, budget: Budget | None
) -> dict[str, list[str]]:
    model, layout = job.model, job.layout
    kept_codes = job.kept and recipe is job.recipe  # In a conversion, the recipe is that of an earlier run.
    parameters, uses, quantizable = owners(model), Counter(model.stored_as.values()), block_layers(model, W8A16)
    modules = dict(model.skeleton.named_modules(remove_duplicate=False))
    towers = tuple(f"{tower}." for tower in model.towers)

    def reason(key: str) -> str:
        if key not in parameters:
            is_draft = draft_head(key, model.source.config)
            return "it belongs to a draft head" if is_draft else "transformers does not load it"
        parameter = parameters[key]
        module = parameter.rpartition(".")[0]
        if parameter.startswith(towers) and key not in block_matrices:
            return "it belongs to a vision or audio tower"
        if not _is_matrix(layout, key):
            return "it is not a matrix"
        if key == model.stored_as[f"{model.embedding}.weight"] or isinstance(modules.get(module), nn.Embedding):
            return "it is an embedding"
        if module == model.head:
            return "it is the head"
        if key not in block_matrices:
            return "it is outside the blocks"
        if module in quantizable:
            if budget and fused_group(module) in budget.moved:
                return OVER_BUDGET
            if (size := job.format.smallest_group_size) and quantizable[module].shape[1] % size:
                return f"groups of {size} do not divide its input"
            if not recipe or (kept_codes and not recipe.ignore):
                return FLOAT_IN_SOURCE
            return IGNORED if recipe.ignore else "the release that quantized the model left it in float"
        if ROUTERS.intersection(parameter.split(".")):
            return "it is a router"
        if stays_float(parameter) and parameter not in model.converted:
            return "engines build this layer in float"
        if "experts" in parameter:
            return "Octavo does not know this layout of experts"
        if parameter in model.converted:
            return "transformers rearranges it on loading, which would lose its scales"
        if uses[key] > 1:
            return "several layers share it"
        return "it is not known to be a plain linear layer"

    by_reason = defaultdict(list)
    for key in keys:
        by_reason[reason(key)].append(key)
    return by_reason
