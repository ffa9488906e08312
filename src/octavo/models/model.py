"""A model whose weights stay on disk until a part of it is asked for."""

from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from octavo.errors import OctavoError, some
from octavo.models import architecture, names
from octavo.models.families import FAMILIES, Family
from octavo.models.source import Source
from octavo.models.store import Store, Stored

# Makes the module that stands in for a linear layer, given that layer with only its bias filled.
Substitute = Callable[[nn.Module], nn.Module]


@dataclass(frozen=True)
class Model:
    source: Source
    store: Store
    skeleton: PreTrainedModel  # parameters on the meta device
    family: Family | None
    blocks: list[str]
    stored_as: dict[str, str]  # parameter: its name in the files. A tie gives two parameters one name.
    converted: dict[str, names.Conversion]
    duplicates: dict[str, str]  # a tensor stored for both sides of a tie, and the one that it equals
    substitutes: dict[str, Substitute]  # by module name

    def stored(self, parameter: str) -> Stored:
        return self.store[self.stored_as[parameter]]

    def size(self, module: str) -> int:
        return sum(parameter.numel() for parameter in self.skeleton.get_submodule(module).parameters())


def open_model(source: Source, store: Store, substitutes: Mapping[str, Substitute] | None = None) -> Model:
    """Check that the files hold every parameter. `substitutes` supplies layers, by their names in the files."""
    skeleton = architecture.build(source)
    supplied = {f"{name}.weight": make for name, make in (substitutes or {}).items()}
    stored_as, converted = names.match(skeleton, store.keys() | supplied.keys())
    duplicates = _tie(skeleton, store, stored_as)

    expected = skeleton.state_dict()
    parameters = dict(skeleton.named_parameters(remove_duplicate=False))
    if missing := [name for name in parameters if name not in stored_as and name not in converted]:
        raise OctavoError(
            f"{source.name} lacks {some(missing)}. Check that its config.json and weights belong together."
        )
    for name, key in stored_as.items():
        if key in supplied:
            continue
        if store[key].shape != expected[name].shape:
            raise OctavoError(
                f"{key} has the shape {list(store[key].shape)}, where the config implies {list(expected[name].shape)}. "
                f"Check that the config.json and weights of {source.name} belong together."
            )
        if expected[name].is_floating_point() and store[key].dtype.itemsize == 1 and name in parameters:
            raise OctavoError(
                f"{key} is already quantized ({store[key].dtype}), though config.json does not say so. Start from the "
                "16-bit or 32-bit original."
            )

    by_module = {name.removesuffix(".weight"): supplied[key] for name, key in stored_as.items() if key in supplied}
    family = FAMILIES.get(skeleton.config.model_type)
    return Model(source, store, skeleton, family, _blocks(skeleton), stored_as, converted, duplicates, by_module)


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """N and K, if the module is nothing but a matrix product. Other subclasses of Linear route or reshape too."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    if isinstance(module, nn.Linear) and type(module).__name__ in ("Linear", "FalconLinear"):
        return module.out_features, module.in_features
    return None


def fill(model: Model, name: str, skip: Collection[str] = ()) -> nn.Module:
    """A float32 copy of one module (or of the model, for ""). Parameters in `skip` stay on the meta device."""
    # Copies share the configs, which are slow to copy.
    configs = {id(part.config): part.config for part in model.skeleton.modules() if isinstance(part, PreTrainedModel)}
    module = deepcopy(model.skeleton.get_submodule(name), configs)
    prefix = f"{name}." if name else ""
    made: dict[str, Tensor] = {}
    # Tensors are read one by one, so that only one at a time is held in two dtypes.
    for local, child in list(module.named_modules(remove_duplicate=False)):
        owner = f"{prefix}{local}." if local else prefix
        substitute = model.substitutes.get(owner[:-1])
        for leaf, empty in [*child.named_parameters(recurse=False), *child.named_buffers(recurse=False)]:
            key = owner + leaf
            if key in skip or (substitute and leaf == "weight"):
                continue
            if key in model.converted and key not in made:
                made = names.convert(model.skeleton, model.store, model.converted[key])
            if key in made or key in model.stored_as:
                value = (made.pop(key) if key in made else model.stored(key).read()).to(empty.dtype)
                setattr(child, leaf, nn.Parameter(value, False) if isinstance(empty, nn.Parameter) else value)
        if substitute and f"{owner}weight" not in skip:
            module.set_submodule(local, substitute(child))
    return module


def _blocks(skeleton: PreTrainedModel) -> list[str]:
    """The members of the model's heaviest list of layers."""
    lists = {name: module for name, module in skeleton.named_modules() if isinstance(module, nn.ModuleList)}
    if not any(lists.values()):
        raise OctavoError(
            f"This {type(skeleton).__name__} has no list of blocks. Check the layer count in config.json."
        )
    name = max(lists, key=lambda name: sum(parameter.numel() for parameter in lists[name].parameters()))
    return [f"{name}.{index}" for index in range(len(lists[name]))]


def _tie(skeleton: PreTrainedModel, store: Store, stored_as: dict[str, str]) -> dict[str, str]:
    """Point both sides of each tie at one tensor. Like transformers, leave them apart if the files disagree."""
    duplicates = {}
    for target, origin in skeleton.all_tied_weights_keys.items():
        first, second = stored_as.get(origin), stored_as.get(target)
        if first and second and first != second:
            if first not in store or second not in store or not _equal(store[first], store[second]):
                continue
            duplicates[second] = first
        if kept := first or second:
            stored_as[target] = stored_as[origin] = kept
    return duplicates


def _equal(a: Stored, b: Stored, step: int = 4096) -> bool:
    starts = range(0, a.shape[0], step)
    return a.shape == b.shape and all(torch.equal(a.rows(at, at + step), b.rows(at, at + step)) for at in starts)
