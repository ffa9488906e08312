"""Presenting a checkpoint's experts one by one, whether it stores them stacked or apart."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from octavo.checkpoint.encoded_stacks import QuantizedStack, expert_layers
from octavo.checkpoint.quant_config import unreadable
from octavo.checkpoint.store import Store, Stored
from octavo.checkpoint.views import rearranged_view
from octavo.errors import MisplacedTensorError
from octavo.models import weight_names
from octavo.models.experts import SparseLlama4Moe
from octavo.models.stack_layouts import StackLayout
from octavo.models.weight_names import Conversion

# Mixtral's names for an expert's layers, which some other checkpoints have too.
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_LEAVES = {leaf: leaf for leaf in _NUMBERED} | {numbered: leaf for leaf, numbered in _NUMBERED.items()}
_EXPERT_TENSOR = re.compile(
    rf"(?P<stack>.*experts)\.(?P<number>\d+)\.(?P<leaf>{'|'.join(_LEAVES)})\.(?P<suffix>weight|bias)"
)

Layouts = Mapping[str, StackLayout]  # by the module's name


def unstack(skeleton: PreTrainedModel, layouts: Layouts, store: Store) -> Store:
    """The store with each stacked tensor of experts split into one view per expert, under names that vLLM loads."""
    if not any(len(stored.shape) == 3 or ".experts.mlp." in key for key, stored in store.items()):
        return store
    stored_as, converted = weight_names.match(skeleton, store)
    result = dict(store)
    for module, layout in layouts.items():
        origins = {
            name: stored_as.get(full_name) or converted.get(full_name)
            for name, slot in layout.slots.items()
            if (full_name := f"{module}.{slot.parameter}")
        }
        if not all(isinstance(at, str) or (at and weight_names.is_by_expert(at, store)) for at in origins.values()):
            continue
        for name, origin in origins.items():
            assert origin
            keys = [origin] if isinstance(origin, str) else list(origin.sources)
            prefix, (leaf, suffix) = _stack_name(keys[0]), name.split(".")
            if weight_names.is_merged(skeleton, f"{prefix}.0.w2.weight"):
                leaf = _NUMBERED[leaf]
            for key in keys:
                result.pop(key, None)
            views = _views(skeleton, store, module, layout, name, origin)
            result |= {f"{prefix}.{number}.{leaf}.{suffix}": view for number, view in enumerate(views)}
    return result


def _stack_name(key: str) -> str:
    """Some have no "experts" in their names, such as Granite's PARENT.output_linear.weight."""
    named = re.match(r".*experts(?=\.)", key)
    return named[0] if named else f"{key.removesuffix('.weight').rpartition('.')[0]}.experts"


def _views(
    skeleton: PreTrainedModel, store: Store, module: str, layout: StackLayout, name: str, origin: str | Conversion
) -> list[Stored]:
    """One weight or bias of every expert."""
    slot, count = layout.slots[name], layout.shape.count
    parameter = f"{module}.{slot.parameter}"
    stack = skeleton.get_parameter(parameter)
    stacks = [store[origin]] if isinstance(origin, str) else [store[key] for key in origin.sources]
    shape = stacks[0].shape
    if isinstance(origin, Conversion):
        convert = partial(weight_names.convert_experts, origin, parameter, stack)
        shape = tuple(convert(*(stack.new_empty(stored.shape) for stored in stacks)).shape)
    if shape != stack.shape:
        raise MisplacedTensorError(
            f"{stacks[0].name} has the shape {list(shape)}, where the config implies {list(stack.shape)}. Check that "
            "config.json and the weights belong together."
        )
    share_shape = stack.shape[1:] if len(stack) == count else (len(stack) // count, *stack.shape[1:])
    shape = tuple(slot.select(stack.new_empty(share_shape)).shape)

    def select(*shares: Tensor) -> Tensor:
        return slot.select((convert(*shares) if isinstance(origin, Conversion) else shares[0]).reshape(share_shape))

    # Where the gate and the up layer have a stack each, each view comes from its own.
    own = -(slot.half or 0)
    if isinstance(quantized := stacks[own], QuantizedStack):
        # The other stack adds nothing to this layer, so the same values can stand in for it.
        if layers := expert_layers(quantized, lambda share: select(*[share] * len(stacks))):
            return layers
        raise unreadable(f"experts whose scales follow neither their channels nor blocks ({quantized.name})")

    views: list[Stored] = []
    for number in range(count):
        shares = [_share(stored, count, number) for stored in stacks]
        if isinstance(origin, str) and not (slot.transposed or slot.interleaved):
            first = shares[0].first + (slot.half or 0) * math.prod(shape)
            views.append(replace(shares[0], shape=shape, first=first))
        else:
            views.append(rearranged_view(shares[own], shape, select, shares))
    return views


def _share(stack: Stored, count: int, number: int) -> Stored:
    shape = (stack.shape[0] // count, *stack.shape[1:])
    return replace(stack, shape=shape, first=number * math.prod(shape))


def install(skeleton: PreTrainedModel, layouts: Layouts, keys: Iterable[str]) -> dict[str, str]:
    """Put `Experts` in place of each stack that `keys` holds expert by expert. Returns each new parameter's key."""
    parts = [part for key in keys if (part := _EXPERT_TENSOR.fullmatch(key))]
    if not parts:
        return {}
    modules = _modules(skeleton, layouts, {part["stack"] for part in parts})
    for name in modules.values():
        skeleton.set_submodule(name, layouts[name].replacement(skeleton.get_submodule(name)))
        if type(skeleton.get_submodule(parent := name.rpartition(".")[0])).__name__ == "Llama4TextMoe":
            skeleton.set_submodule(parent, SparseLlama4Moe(skeleton.get_submodule(parent)))
    stored_as = {
        f"{modules[part['stack']]}.{part['number']}.{_LEAVES[part['leaf']]}.{part['suffix']}": part[0]
        for part in parts
        if part["stack"] in modules
    }
    return {name: stored_as[name] for name, _ in skeleton.named_parameters() if name in stored_as}


def _modules(skeleton: PreTrainedModel, layouts: Layouts, stacks: Collection[str]) -> dict[str, str]:
    """The module of each stored stack. transformers renames a whole stack even if it cannot merge its experts."""
    downs = {f"{name}.{layout.slots['down_proj.weight'].parameter}": name for name, layout in layouts.items()}
    endings = {layout.slots["down_proj.weight"].parameter for layout in layouts.values()}
    probes = {f"{stack}.{ending}": stack for stack in stacks for ending in endings}
    # Step 3 and Ergo keep their stacks directly in the experts' parent.
    parents = {stack.removesuffix(".experts"): stack for stack in stacks if stack.endswith(".experts")}
    probes |= {f"{parent}.down_proj{suffix}": stack for parent, stack in parents.items() for suffix in ("", ".weight")}
    direct, converted = weight_names.match(skeleton, probes)
    direct |= {name: key for name, conversion in converted.items() for key in conversion.sources}
    return {probes[key]: downs[name] for name, key in direct.items() if name in downs}
