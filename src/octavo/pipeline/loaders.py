"""Telling other programs which layers stay float, and telling the user which programs can load the result."""

import re
from collections import Counter

from torch import nn
from transformers.pytorch_utils import Conv1D

from octavo.models import architecture, names
from octavo.models.experts import Experts
from octavo.models.families import fused_group, is_routed
from octavo.models.model import Model
from octavo.pipeline.layers import Layer
from octavo.scheme import Scheme

_PREFIXES = r"((model|language_model|bert|roberta)\.)*"


def float_layers(model: Model, chosen: list[Layer]) -> list[str]:
    """The linear layers that stay float, by their names in the files. Some only vLLM builds, such as a draft head."""
    modules = model.skeleton.named_modules(remove_duplicate=False)
    tables = {model.stored_as.get(f"{name}.weight") for name, module in modules if isinstance(module, nn.Embedding)}
    others = tables | {f"{layer.stored}.weight" for layer in chosen}
    matrices = (key for key, stored in model.store.items() if key.endswith(".weight") and len(stored.shape) == 2)
    found = [key.removesuffix(".weight") for key in matrices if key not in others]
    return found if not model.head or model.stored_as[f"{model.head}.weight"] not in tables else [*found, model.head]


def ignore_list(model: Model, chosen: list[Layer]) -> list[str]:
    """Every name under which a loader might look for a linear layer that stays float."""
    quantized = {name for layer in chosen for name in (layer.module, layer.stored)}
    modules = model.skeleton.named_modules(remove_duplicate=False)
    built = [name for name, module in modules if isinstance(module, nn.Linear | Conv1D) and name not in quantized]
    found = [*built, *float_layers(model, chosen)]

    if model.kind != "generator" or model.language:
        # Such files are also loaded into other classes, which have another prefix and may add a head.
        inside = tuple(f"{block}." for block in model.blocks)
        found += [_under_any_prefix(name) for name in built if name.startswith(inside)]
        found += [] if architecture.is_encoder(model.skeleton.config) else ["lm_head"]

    # Engines rename and fuse what is inside a vision tower or a draft head, so each is also covered whole.
    towers = [name.rpartition(".")[2] for name in model.towers]
    towers += ["mtp"] if any(key.startswith("mtp.") for key in model.store) else []
    found += [rf"re:{_PREFIXES}{re.escape(tower)}\..*" for tower in towers]
    # vLLM asks about experts one by one, even where they are stored stacked.
    for parameter, key in model.stored_as.items():
        if key in model.store and len(model.store[key].shape) == 3 and (stack := re.match(r".*experts\.", parameter)):
            found.append(f"re:{re.escape(stack[0])}.*")
    return list(dict.fromkeys(found))


def targets(model: Model, chosen: list[Layer]) -> dict[Scheme, list[str]]:
    """Each scheme's layers. The commonest takes every linear layer that no other names."""
    usual = Counter(layer.scheme for layer in chosen).most_common(1)[0][0]
    found = {usual: ["Linear"]}
    for layer in (layer for layer in chosen if layer.scheme != usual):
        names = [layer.module, layer.stored]
        if is_routed(layer.module):
            names = [rf"re:{_PREFIXES}{_without_prefix(fused_group(name))}\..*" for name in names]
        elif model.kind != "generator" or model.language:
            names.append(_under_any_prefix(layer.module))
        found.setdefault(layer.scheme, []).extend(names)
    return {scheme: list(dict.fromkeys(names)) for scheme, names in found.items()}


def _without_prefix(name: str) -> str:
    return re.escape(re.sub(f"^{_PREFIXES}", "", name))


def _under_any_prefix(name: str) -> str:
    rest = _without_prefix(name)
    # vLLM files BERT's query, key and value under attention.output. Were they missed, it would load them as int8
    # without scales, and without a word.
    rest = re.sub(r"attention\\\.self\\\.(\w+)$", r"attention\\.(self|output)\\.(\1|qkv_proj)", rest)
    return f"re:{_PREFIXES}{rest}$"


def transformers_fault(model: Model, chosen: list[Layer]) -> str | None:
    """Why plain transformers cannot load the result, if it cannot."""
    if any(layer.transposed for layer in chosen):
        return "it cannot apply scales to Conv1D layers, and only warns"
    stacks = [name for name, module in model.skeleton.named_modules() if isinstance(module, Experts)]
    if not stacks:
        return None
    first = model.stored_as[f"{stacks[0]}.0.down_proj.weight"]
    if not names.joins(model.skeleton, first):
        return "it cannot read this family's experts one by one, so it fills them at random and only warns"
    schemes = {layer.module: layer.scheme.name for layer in chosen}
    experts, everywhere = {schemes.get(f"{stack}.0.up_proj") for stack in stacks}, set(schemes.values())
    if everywhere != {"fp8"} and not everywhere == experts == {"w8a16"}:
        return "it reads experts only where every layer is fp8, or where all of them are w8a16"
    return None
