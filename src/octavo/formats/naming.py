"""The names under which other programs look for a layer, to tell them its scheme or that it stays float."""

import re

from torch import nn
from transformers.pytorch_utils import Conv1D

from octavo.families.known import NO_CACHE_SCALES_IN_VLLM, STACKED_IN_VLLM
from octavo.families.layer_names import PREFIXES, draft_head, fused_group, fused_name, is_routed, without_prefix
from octavo.formats.layout import Layout
from octavo.models import architecture, weight_names
from octavo.models.model import Model, unused
from octavo.scheme import W8A8, W8A8_ASYMMETRIC, Scheme


def float_layers(layout: Layout) -> list[str]:
    """The linear layers that stay float, by their names in the files. Some only vLLM builds, such as a draft head."""
    model = layout.model
    modules = model.skeleton.named_modules(remove_duplicate=False)
    embeddings = {model.stored_as.get(f"{name}.weight") for name, module in modules if isinstance(module, nn.Embedding)}
    matrices = (key for key, stored in model.store.items() if key.endswith(".weight") and len(stored.shape) == 2)
    names = [key.removesuffix(".weight") for key in matrices if key not in embeddings and key not in layout.layers]
    if model.head and model.stored_as[f"{model.head}.weight"] in embeddings and not layout.head:
        names.append(model.head)
    if model.tensors_only and not model.head and model.kind == "generator":
        names.append("lm_head")  # A tied head is not in the files, and this is its usual name.
    return names


def float_modules(layout: Layout) -> list[str]:
    """The linear layers that stay float, by their names in the model."""
    model = layout.model
    quantized = {name for layer in layout.layers.values() for name in (layer.module, layer.stored)}
    quantized |= {model.head or ""} if layout.head else set()
    modules = model.skeleton.named_modules(remove_duplicate=False)
    floats = [name for name, module in modules if isinstance(module, nn.Linear | Conv1D) and name not in quantized]
    return _with_values(model, floats)


def ignore_list(layout: Layout) -> list[str]:
    """Every name and pattern under which a loader might look for a linear layer that stays float."""
    model, floats = layout.model, float_modules(layout)
    ignore = [*floats, *float_layers(layout)]
    if model.tensors_only:
        # The other names that a tied head may have. No layer of a numbered block matches them.
        ignore.append(r"re:\D*(head|output|output_layer|embed_out)$")
    if _loads_as_other_classes(model):
        blocks = tuple(f"{block}." for block in model.blocks)
        ignore += [f"re:{_under_any_prefix(name)}" for name in floats if name.startswith(blocks)]
        if not (layout.head or architecture.is_encoder(model.skeleton.config)):
            ignore.append("lm_head")
    if layout.embedding:
        tables = (name for name, module in model.skeleton.named_modules() if isinstance(module, nn.Embedding))
        ignore += [name for name in tables if name != model.embedding]
    ignore += [f"re:{pattern}" for pattern in tower_patterns(layout)]
    ignore += [f"re:{inside(without_prefix(stack))}" for stack in float_experts(layout)]
    return list(dict.fromkeys(ignore))


def float_experts(layout: Layout) -> list[str]:
    """vLLM looks up three layers of the first expert, even if the experts are stored stacked or have only two."""
    model, stacks = layout.model, []
    for parameter, key in model.stored_as.items():
        if key in model.store and key not in layout.layers:
            is_stack = len(model.store[key].shape) == 3
            if is_stack or (is_routed(parameter) and len(model.store[key].shape) == 2):
                stacks += [found[0] for name in (parameter, key) if (found := re.match(r".*experts(?=\.)", name))]
    # A draft head's stacks stay float even if its other layers are included.
    drafts = [key for key in unused(model) if len(model.store[key].shape) == 3] if _has_draft(layout) else []
    stacks += [found[0] for key in drafts if (found := re.match(r".*experts(?=\.)", key))]
    quantized = {fused_group(name) for layer in layout.layers.values() for name in (layer.module, layer.stored)}
    return [stack for stack in dict.fromkeys(stacks) if stack not in quantized]


def targets(layout: Layout) -> dict[Scheme, list[str]]:
    """Each scheme's `targets` in compressed-tensors. The most common scheme has "Linear", which matches the rest."""
    default = layout.usual_scheme
    if default == W8A8 and any(layer.scheme == W8A8_ASYMMETRIC for layer in layout.layers.values()):
        # Symmetric experts outnumber the other layers, which would lose their zero point if an engine renamed them.
        default = W8A8_ASYMMETRIC
    by_scheme = {default: ["Linear"]}
    for layer in layout.layers.values():
        if layer is layout.embedding:
            # For Llama, vLLM gives this module no name, so only its class can match.
            by_scheme.setdefault(layer.scheme, []).append("Embedding")
            continue
        if layer is layout.head:
            # In vLLM it is no `Linear`. In a wrapper it has a prefix, and in StableLM its name starts with a dot.
            by_scheme.setdefault(layer.scheme, []).extend([layer.module, rf"re:\.?{_under_any_prefix(layer.module)}"])
            continue
        if layer.scheme == default:
            continue
        modules = _with_values(layout.model, [layer.module])
        names = [*modules, layer.stored]
        if is_routed(layer.module):
            names = [f"re:{inside(without_prefix(fused_group(name)))}" for name in names]
        elif _loads_as_other_classes(layout.model):
            names += [f"re:{_under_any_prefix(name)}" for name in modules]
        by_scheme.setdefault(layer.scheme, []).extend(names)
    return {scheme: list(dict.fromkeys(names)) for scheme, names in by_scheme.items()}


def _loads_as_other_classes(model: Model) -> bool:
    """Whether engines also load these files into model classes that have another prefix and may add a head."""
    return model.kind != "generator" or bool(model.language)


def _with_values(model: Model, names: list[str]) -> list[str]:
    """Where the keys are the values too, as in Gemma 4, vLLM still looks up a v_proj, and wants the keys' scheme."""
    absent = [name.replace(".k_proj", ".v_proj") for name in names if f"{name}.weight" in model.stored_as]
    return names + [name for name in absent if f"{name}.weight" not in model.stored_as]


def _under_any_prefix(name: str) -> str:
    rest = re.escape(without_prefix(name))
    # vLLM puts BERT's query, key and value under attention.output. If the pattern missed them there, it would
    # silently load them as int8 without scales.
    rest = re.sub(r"attention\\\.self\\\.(\w+)$", r"attention\\.(self|output)\\.(\1|qkv_proj)", rest)
    # It also has another name for LFM2's convolution.
    rest = rest.replace(r"\.conv\.", r"\.(short_)?conv\.")
    if re.search(r"\.W(qkv|i|o)$", name):
        # ModernBERT's blocks are one level deeper there, and an embedder's names start with a dot.
        return rf"{PREFIXES}((modernbert)?\.?encoder_layer\.)?{rest}$"
    return f"{PREFIXES}{rest}$"


def float_in_blocks(layout: Layout) -> list[str]:
    """The linear layers and routers of the blocks that stay float, by their names in the model and in the files."""
    model, names = layout.model, []
    blocks = tuple(f"{block}." for block in model.blocks)
    for name, key in model.stored_as.items():
        if name.startswith(blocks) and key not in layout.layers and len(model.store[key].shape) == 2:
            names += [name.removesuffix(".weight"), key.removesuffix(".weight")]
    return list(dict.fromkeys(names))


def towers(layout: Layout) -> list[str]:
    """The vision towers and a float draft head. Engines rename and fuse their layers, so each is ignored as a whole."""
    drafts = [] if _has_draft(layout) else draft_parts(layout.model)
    return [name.rpartition(".")[2] for name in layout.model.towers] + drafts


def _has_draft(layout: Layout) -> bool:
    return any(draft_head(key, layout.model.source.config) for key in unused(layout.model) if key in layout.layers)


def draft_parts(model: Model) -> list[str]:
    return sorted({part for key in unused(model) if (part := draft_head(key, model.source.config))})


def patterns(layer: str) -> list[str]:
    """Regular expressions for this layer under any prefix, fused or not. The two may be the same."""
    fused = PREFIXES + re.escape(without_prefix(fused_name(layer)))
    return [rf"{fused}($|\.)"] if is_routed(layer) else [_under_any_prefix(layer), f"{fused}$"]


def tower_patterns(layout: Layout) -> list[str]:
    model, patterns = layout.model, {tower: inside(tower) for tower in towers(layout)}
    if model.includes_vision:
        tower = next(name for name in model.towers if model.blocks[0].startswith(f"{name}.")).rpartition(".")[2]
        # All of it but its blocks. Engines differ in the levels between the tower and their list.
        blocks = model.blocks[0].split(".")[-2]
        patterns[tower] = rf"{PREFIXES}{re.escape(tower)}\.(?!(.*\.)?{blocks}\.\d).*"
    return list(patterns.values())


def inside(module: str) -> str:
    """A regular expression for everything in this module, under any prefix."""
    return rf"{PREFIXES}{re.escape(module)}\..*"


def unjoined_experts(layout: Layout) -> str | None:
    """Why transformers cannot load experts that are written one by one, if it has no rule for joining them."""
    model = layout.model
    first = next((key for name, key in model.stored_as.items() if is_routed(name)), None)
    if first and not weight_names.is_merged(model.skeleton, first):
        return "it cannot read this family's experts one by one, so it fills them at random and only warns"
    return None


def unread_experts(layout: Layout) -> str | None:
    """Why vLLM cannot load experts that are written one by one, if its loader for the model takes only stacks."""
    model = layout.model
    if model.skeleton.config.model_type.startswith(STACKED_IN_VLLM) and any(map(is_routed, model.stored_as)):
        return "it cannot read this architecture's experts in this format (--ignore experts leaves them as they are)"
    return None


def unread_cache_scales(layout: Layout) -> str | None:
    if layout.kv_scales and layout.model.skeleton.config.get_text_config().model_type in NO_CACHE_SCALES_IN_VLLM:
        return "it has no place for this architecture's KV scales, so leave out --kv-cache"
    return None
