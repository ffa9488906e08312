"""Merging a PEFT adapter into a model as its tensors are read, with the arithmetic of PEFT's `merge_and_unload`."""

from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from octavo.checkpoint.adapter_files import MERGE_REMEDY, Adapter, Lora
from octavo.checkpoint.folder import EMBEDDINGS
from octavo.checkpoint.store import Store, Stored
from octavo.checkpoint.views import Rows, computed_view, read_rows
from octavo.errors import OctavoError
from octavo.models import stack_layouts, weight_names
from octavo.models.model import Model
from octavo.models.stack_layouts import Slot

# `skeleton` below is the model as transformers builds it, and None if transformers lacks the architecture.
Skeleton = PreTrainedModel | None


def with_saved_tensors(store: Store, adapter: Adapter, skeleton: Skeleton, has_new_head: bool) -> Store:
    """The base's tensors, with those that the adapter holds whole or by rows. Their shapes may have changed."""
    keys, converted = weight_names.match(skeleton, store) if skeleton else ({key: key for key in store}, {})
    if has_new_head:
        # The old head goes, and the other tensors take the names that they have under the new one.
        sources = {key: store[key] for conversion in converted.values() for key in conversion.sources}
        store, keys = sources | {name: store[key] for name, key in keys.items()}, {name: name for name in keys}
    store, usual = dict(store), max(store.values(), key=lambda stored: stored.nbytes).dtype
    ties = dict(skeleton.all_tied_weights_keys) if skeleton else {}
    ties |= {origin: target for target, origin in ties.items()}
    parameters = _parameter_names(skeleton, [*adapter.saved, *(f"{module}.weight" for module in adapter.tokens)])

    def put(name: str, stored: Stored, stays_tied: bool) -> None:
        key, other = keys.setdefault(name, name), ties.get(name)
        if other and stays_tied:
            store.pop(keys.get(other, ""), None)
        elif other and keys.get(other) not in store and key in store and store[key].shape == stored.shape:
            store[keys.setdefault(other, other)] = replace(store[key], name=other)
        store[key] = replace(stored, name=key)

    for saved_name, stored in adapter.saved.items():
        if not (name := parameters.get(saved_name, saved_name if saved_name in store else None)) or name in converted:
            raise adapter.mismatch(f"it has no place for {saved_name[:200]}")
        dtype = store[keys[name]].dtype if keys.get(name) in store else usual
        if stored.dtype != dtype and stored.dtype.is_floating_point and stored.shape:
            stored = computed_view(replace(stored, dtype=dtype), partial(read_rows, stored))
        # PEFT trains a copy of each of `modules_to_save`, which ends any tie.
        is_copy = saved_name.rpartition(".")[0].endswith(tuple(adapter.settings.modules_to_save or ()))
        is_alone = ties.get(name) not in parameters.values()
        put(name, stored, stays_tied=is_alone and (not is_copy or adapter.settings.ensure_weight_tying))
    for module, values in adapter.tokens.items():
        name, ids = parameters.get(f"{module}.weight", ""), adapter.settings.token_ids(module)
        table = store.get(keys.get(name, "")) or store.get(keys.get(ties.get(name, ""), ""))
        if table and not ids and name in ties:
            continue  # These are the rows of the table that it is tied to.
        if not table or values.shape != (len(ids), *table.shape[1:]):
            raise adapter.mismatch(f"it has no place for the trained tokens of {module[:200]}")
        count = max(table.shape[0], max(ids, default=0) + 1)
        if not {*range(table.shape[0], count)} <= {*ids}:
            raise _missing_rows(adapter, name)
        grown = replace(table, shape=(count, *table.shape[1:]))
        put(name, computed_view(grown, partial(_with_tokens, table, values, ids)), stays_tied=True)
    for name, expected in skeleton.named_parameters() if skeleton and (adapter.saved or adapter.tokens) else ():
        if EMBEDDINGS.search(name) and keys.get(name) in store and store[keys[name]].shape[0] < len(expected):
            raise _missing_rows(adapter, name)
    return store


def _missing_rows(adapter: Adapter, table: str) -> OctavoError:
    return OctavoError(
        f"The adapter {adapter.name} has added tokens, but does not hold their rows of {table}. Put that layer in "
        "modules_to_save, or give --base a model that was saved with those tokens."
    )


def _parameter_names(skeleton: Skeleton, names: list[str]) -> dict[str, str]:
    """An earlier transformers may have given a parameter another name."""
    if not skeleton:
        return {name: name for name in names}
    return {old: new for new, old in weight_names.match(skeleton, names)[0].items()}


def _with_tokens(table: Stored, values: Stored, ids: list[int], rows: Rows) -> Tensor:
    wanted, position = list(rows), {token: number for number, token in enumerate(ids)}
    is_stored = max(wanted) < table.shape[0]
    result = read_rows(table, rows if is_stored else [min(row, table.shape[0] - 1) for row in wanted])
    if trained := [number for number, row in enumerate(wanted) if row in position]:
        result[trained] = values.take([position[wanted[number]] for number in trained]).to(result.dtype)
    return result


def with_updates(model: Model, adapter: Adapter, skeleton: Skeleton) -> Model:
    """The model with the low-rank updates added. Tied weights share a tensor, and so each other's update."""
    store = dict(model.store)
    layouts = stack_layouts.find(skeleton) if skeleton else {}
    modules = dict(skeleton.named_modules()) if skeleton else {}
    parameters = _parameter_names(skeleton, [f"{lora.module}.weight" for lora in adapter.loras])

    # Each update of a tied weight is rounded, so they are added in PEFT's order, which has the embedding first.
    for lora in sorted(adapter.loras, key=lambda lora: not lora.is_embedding):
        weight = f"{lora.module}.weight"
        parameter = parameters.get(weight, weight)
        if key := model.stored_as.get(parameter, weight if weight in store else None):
            module = modules.get(parameter.removesuffix(".weight"))
            store[key] = _merged_matrix(store[key], adapter, lora, module)
            if lora.bias:
                bias = f"{key.removesuffix('weight')}bias"
                if bias not in store or store[bias].shape != lora.bias.shape:
                    raise adapter.mismatch(f"{lora.module} has no bias to add to")
                scaling = adapter.settings.scaling(lora.module, lora.a.shape[0])
                store[bias] = computed_view(store[bias], partial(_with_bias, store[bias], lora.bias, scaling))
            continue

        stack = _stack_update(adapter, lora, modules.get(lora.module))
        if key := model.stored_as.get(f"{lora.module}.{stack.parameter}"):
            store[key] = computed_view(store[key], partial(_merged_stack, store[key], stack))
        elif lora.module in layouts:
            slots = {
                name: slot for name, slot in layouts[lora.module].slots.items() if slot.parameter == stack.parameter
            }
            for name, slot in slots.items():
                for number in range(stack.count):
                    key = model.stored_as[f"{lora.module}.{number}.{name}"]
                    store[key] = computed_view(store[key], partial(_merged_expert, store[key], stack, number, slot))
        else:
            raise OctavoError(f"Octavo cannot merge the update of {lora.module} in this model. {MERGE_REMEDY}")
    return replace(model, store=store)


def _merged_matrix(stored: Stored, adapter: Adapter, lora: Lora, module: nn.Module | None) -> Stored:
    settings = adapter.settings
    transposed = lora.is_embedding or (isinstance(module, Conv1D) if module else settings.fan_in_fan_out)
    shape = (lora.b.shape[0], lora.a.shape[1])[:: -1 if transposed else 1]
    if shape != stored.shape or (lora.magnitude and lora.magnitude.shape != lora.b.shape[:1]):
        raise adapter.mismatch(f"{lora.module} is {list(shape)} in one and {list(stored.shape)} in the other")
    scaling = settings.scaling(lora.module, lora.a.shape[0])
    # PEFT rounds the update before it adds it, except in a linear layer and with DoRA.
    is_linear = module is None or isinstance(module, nn.Linear | Conv1D)
    rounds_first = not lora.magnitude and (lora.is_embedding or not is_linear)

    def updated(rows: Rows) -> Tensor:
        a, b, index = lora.a.read().float(), lora.b.read().float(), torch.tensor(rows)
        delta = ((b @ a[:, index]).T if transposed else b[index] @ a).mul_(scaling)
        return (delta.to(stored.dtype).float() if rounds_first else delta).add_(read_rows(stored, rows))

    @cache
    def factors(magnitude: Stored) -> Tensor:
        """DoRA gives each output channel a trained norm."""
        values = updated(range(stored.shape[0])).contiguous()
        return magnitude.read().float() / torch.linalg.norm(values.T if transposed else values, dim=1)

    def merged(rows: Rows) -> Tensor:
        if not lora.magnitude:
            return updated(rows)
        return updated(rows).mul_(factors(lora.magnitude) if transposed else factors(lora.magnitude)[rows, None])

    return computed_view(stored, merged)


def _with_bias(stored: Stored, update: Stored, scaling: float, rows: Rows) -> Tensor:
    return read_rows(stored, rows) + read_rows(update, rows).float() * scaling


@dataclass(frozen=True)
class _StackUpdate:
    """The update of a parameter that holds all the experts, which PEFT calls one of `target_parameters`."""

    lora: Lora
    parameter: str
    count: int
    scaling: float
    transposed: bool

    def of_expert(self, number: int) -> Tensor:
        rank = self.lora.a.shape[0] // self.count
        a, b = self.lora.a.rows(number * rank, (number + 1) * rank), self.lora.b.read()[:, number :: self.count]
        delta = (b.float() @ a.float()).mul_(self.scaling)
        return delta.T if self.transposed else delta


def _stack_update(adapter: Adapter, lora: Lora, module: nn.Module | None) -> _StackUpdate:
    targets = tuple(f".{name}" for name in adapter.settings.target_parameters or ())
    own = module.named_parameters(recurse=False) if module else ()
    stacks = [(name, value) for name, value in own if value.ndim == 3 and f".{lora.module}.{name}".endswith(targets)]
    if lora.depth >= len(stacks):
        raise adapter.mismatch(f"it has no layer {lora.module[:200]}")
    name, stack = stacks[-1 - lora.depth]
    count, shape = len(stack), (lora.b.shape[0], lora.a.shape[1])
    if sorted(shape) != sorted(stack.shape[1:]) or lora.a.shape[0] % count:
        raise adapter.mismatch(f"{lora.module}.{name} is {list(shape)} in one and {list(stack.shape[1:])} in the other")
    transposed = shape != stack.shape[1:] or (shape[0] == shape[1] and getattr(module, "is_transposed", False))
    scaling = adapter.settings.scaling(f"{lora.module}.{name}", lora.a.shape[0] // count)
    return _StackUpdate(lora, name, count, scaling, transposed)


def _merged_stack(stored: Stored, update: _StackUpdate, experts: Rows) -> Tensor:
    return read_rows(stored, experts) + torch.stack([update.of_expert(number).to(stored.dtype) for number in experts])


def _merged_expert(stored: Stored, update: _StackUpdate, number: int, slot: Slot, rows: Rows) -> Tensor:
    return read_rows(stored, rows) + slot.select(update.of_expert(number))[torch.tensor(rows)].to(stored.dtype)
