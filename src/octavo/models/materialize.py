"""Materializing a part of a model: replacing its meta tensors with the checkpoint's."""

from collections.abc import Callable, Collection
from copy import copy, deepcopy
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from octavo.models import weight_names
from octavo.models.experts import Expert
from octavo.models.model import Model


def materialize(model: Model, name: str, skip: Collection[str] = (), dtype: torch.dtype | None = None) -> nn.Module:
    """A copy of one module (or of the model, for "") on its device. Modules and parameters in `skip` stay empty."""
    original = model.skeleton.get_submodule(name)
    modules = dict(original.named_modules(prefix=name))
    # Skipped modules and configs are shared with the skeleton. Copying them would take longer than reading the weights.
    shared: list[object] = [child for path, module in modules.items() if path in skip for child in module.children()]
    shared += [
        value for module in modules.values() if isinstance(value := vars(module).get("config"), PreTrainedConfig)
    ]
    copies = {id(part): part for part in shared}
    _copy_plain(original, copies)
    return _fill(model, name, deepcopy(original, copies), skip, dtype or model.compute_dtype, {})


def _copy_plain(module: nn.Module, copies: dict[int, object]) -> None:
    """Add copies of linear layers and experts to `deepcopy`'s memo. It takes ten times as long to make them itself."""
    if id(module) in copies:
        return
    for child in module.children():
        _copy_plain(child, copies)
    if type(module) in (nn.Linear, Expert) and "forward" not in vars(module):
        copies[id(module)] = duplicate = object.__new__(type(module))
        state = {key: value.copy() if isinstance(value, dict | set) else value for key, value in vars(module).items()}
        vars(duplicate).update(state, _modules={key: copies[id(child)] for key, child in module._modules.items()})


def _fill(
    model: Model, name: str, module: nn.Module, skip: Collection[str], dtype: torch.dtype, built: dict[str, Tensor]
) -> nn.Module:
    """One conversion can build several parameters. `built` holds those that are not yet in place."""
    if name in skip:
        return module
    prefix, substitute = f"{name}." if name else "", model.substitutes.get(name)
    for leaf, placeholder in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        key = prefix + leaf
        if key in skip or (substitute and leaf == "weight"):
            continue
        if key in model.converted and key not in built:
            built |= weight_names.convert(model.skeleton, model.store, model.converted[key])
        if key in built or key in model.stored_as:
            value = built.pop(key) if key in built else model.stored(key).read()
            value = value.to(model.device, non_blocking=True)
            is_parameter = isinstance(placeholder, nn.Parameter)
            value = value.to(dtype if is_parameter and placeholder.is_floating_point() else placeholder.dtype)
            setattr(module, leaf, nn.Parameter(value, False) if is_parameter else value)
        elif not placeholder.is_meta:
            setattr(module, leaf, placeholder.to(model.device, non_blocking=True))
    for leaf, child in list(module.named_children()):
        setattr(module, leaf, _fill(model, prefix + leaf, child, skip, dtype, built))
    return substitute(module) if substitute else module


def embed(
    embedding: nn.Module, read: Callable[[Tensor], Tensor], ids: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Run an embedding's own `forward`, which may scale its output, on a table of only the needed rows."""
    rows, renumbered = ids.unique(return_inverse=True)
    # A shallow copy, so that several threads may share the module.
    view = copy(embedding)
    table = read(rows).to(ids.device).to(dtype)
    vars(view).update(_parameters={**embedding._parameters, "weight": table}, padding_idx=None)
    return type(embedding).forward(view, renumbered)


def embed_in_float32(embedding: nn.Module) -> None:
    """Make an embedding return float32, while its table keeps the stored dtype."""
    table = embedding.get_parameter("weight")
    plain = type(embedding) is nn.Embedding and embedding.max_norm is None
    embedding.forward = partial(_look_up, table) if plain else partial(embed, embedding, table.__getitem__)


def _look_up(table: Tensor, ids: Tensor) -> Tensor:
    return nn.functional.embedding(ids, table).float()
