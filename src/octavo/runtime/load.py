"""Opening a quantized checkpoint: block by block for measuring, or whole for use."""

import os
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from octavo.checkpoint.side_checks import generation_config
from octavo.checkpoint.source import Source, locate, weights_note
from octavo.checkpoint.store import Stored
from octavo.checkpoint.views import Quantized
from octavo.deploy import hardware
from octavo.errors import OctavoError, abbreviate
from octavo.formats.opening import cache_scales, open_quantized
from octavo.kernels import dispatch
from octavo.models.materialize import embed, embed_in_float32, materialize
from octavo.models.model import Model, Substitute, linear_shape
from octavo.recipe import Kind
from octavo.runtime import fast_generate, safeguards
from octavo.runtime.float_tables import Head, TableOnDisk
from octavo.runtime.fused.install import fuse
from octavo.runtime.modules import (
    GpuLinear,
    QuantizedLinear,
    StoredLinear,
    WithoutWeight,
    has_kernel,
    linear_for,
    with_fp8_cache,
)
from octavo.util import devices, pages
from octavo.util.files import format_size
from octavo.util.progress import log

# An embedding's or a head's weight.
_Table = nn.Parameter | QuantizedLinear | GpuLinear | TableOnDisk


def load(checkpoint: str | os.PathLike[str], device: str | torch.device = "auto") -> PreTrainedModel:
    """A transformers model whose linear layers stay 8-bit and run on Octavo's kernels.

    `checkpoint` is a folder, a GGUF file or a Hub id, in any format that Octavo reads.
    `device` is auto, cpu or cuda[:N]. Activations are float32 on the CPU, and of the checkpoint's dtype on a GPU.
    """
    device = devices.choose(device)
    log.info("Device: %s", devices.describe(device))
    with devices.using(device):
        return assemble(open_checkpoint(locate(checkpoint), device=device))


def open_checkpoint(source: Source, kind: Kind | None = None, device: torch.device = devices.CPU) -> Model:
    """The checkpoint, with its quantized layers on Octavo's kernels wherever one supports the scheme."""
    dispatch.cpu_kernel()  # An invalid choice of kernel is refused before any download.
    model = open_quantized(source, kind)
    for note in weights_note(model.source):
        log.warning("%s", note)
    substitutes: dict[str, Substitute] = {}
    without_kernel: dict[str, list[str]] = {}
    for parameter, key in model.stored_as.items():
        name, stored = parameter.removesuffix(".weight"), model.store[key]
        if isinstance(stored, Quantized) and name not in (model.head, model.embedding):
            if linear_shape(model.skeleton.get_submodule(name)):
                substitutes[name] = partial(_quantized_linear, stored, device)
            if name not in substitutes or not has_kernel(stored.scheme, device):
                without_kernel.setdefault(str(stored.scheme), []).append(name)
    for scheme, names in without_kernel.items():
        log.warning(
            "Octavo has no kernel for %s in %s, so they run dequantized, with the memory and speed of float32.",
            scheme,
            abbreviate(names, 1),
        )
    substitutes |= {name: partial(with_fp8_cache, scales, device) for name, scales in cache_scales(model).items()}
    if device == devices.CPU:
        substitutes |= {name: partial(fuse, model.family) for name in model.blocks if name not in model.vision_blocks}
    return with_substitutes(replace(model, device=device), substitutes)


def with_substitutes(model: Model, substitutes: dict[str, Substitute]) -> Model:
    def without_weight(substitute: Substitute, original: nn.Module) -> nn.Module:
        return WithoutWeight(substitute(original))

    # T5's MLP casts its activations to the dtype of the weight of `wo`, if that has one.
    hidden = {name: partial(without_weight, value) for name, value in substitutes.items() if name.endswith("Dense.wo")}
    return replace(model, substitutes=substitutes | hidden)


def _quantized_linear(stored: Quantized, device: torch.device, original: nn.Module) -> nn.Module:
    return linear_for(stored.weight().to(device), original)


def in_stored_dtype(model: Model) -> Model:
    """A float model whose linear layers keep their weights in the stored dtype, and compute in float32."""

    def layer(name: str, original: nn.Module) -> nn.Module:
        weight = nn.Parameter(model.stored(f"{name}.weight").read().to(model.device), False)
        return StoredLinear(weight, cast(nn.Parameter | None, original.bias))

    linear = [name for name, module in model.skeleton.named_modules() if type(module) is nn.Linear]
    names = [name for name in linear if name != model.head and f"{name}.weight" in model.stored_as]
    return with_substitutes(model, {name: partial(layer, name) for name in names})


def available_memory(device: torch.device) -> int:
    return hardware.this_cpu().memory if device == devices.CPU else devices.free_memory(device)


def require_memory(model: Model, purpose: str) -> None:
    needed, memory = 2 * model.parameter_count(""), available_memory(model.device)
    if needed > memory:
        raise OctavoError(
            f"{purpose} holds the whole original, which is {format_size(needed)}, and {devices.describe(model.device)} "
            f"has {format_size(memory)} of memory. Use a larger one; `octavo eval --text` works on any."
        )


@pages.huge_pages()
def assemble(model: Model, tables_on_disk: bool = False) -> PreTrainedModel:
    """The whole model in memory. With `tables_on_disk`, the checkpoint's files must stay as they are while it runs."""
    # A head that is not a plain linear layer stays as transformers builds it.
    head = model.head if model.head and linear_shape(model.skeleton.get_submodule(model.head)) else None
    keys = {name: model.stored_as[f"{name}.weight"] for name in (*model.embeddings, head) if name}
    dtype = devices.working_dtype(model.device, model.dtype)
    loaded = cast(PreTrainedModel, materialize(model, "", {f"{name}.weight" for name in keys}, dtype))
    bias = cast(nn.Parameter | None, loaded.get_submodule(head).bias) if head else None
    # Each stored tensor is read once, so that a tied embedding and head share their memory.
    on_disk = tables_on_disk and fast_generate.screens(model) and bias is None
    tables = {keys[head]: _table(model, keys[head], bias, on_disk)} if head else {}
    if keys[model.embedding] not in tables:
        tables[keys[model.embedding]] = _table(model, keys[model.embedding], None, on_disk)
    for embedding in map(loaded.get_submodule, model.embeddings):
        _install_table(embedding, tables[keys[model.embedding]], dtype, model.device)
    if head:
        table = tables[keys[head]]
        if isinstance(table, nn.Parameter) and len(table) != model.head_rows:
            table = nn.Parameter(table[: model.head_rows], False)
        loaded.set_submodule(head, Head(table, bias) if isinstance(table, nn.Parameter) else table)

    settings = model.source.folder / "generation_config.json"
    if model.head and settings.is_file():
        loaded.generation_config = generation_config(settings)
    safeguards.install(loaded, list(map(loaded.get_submodule, model.embeddings)), dtype)
    fast_generate.install(model, loaded)
    pages.release_freed()
    return loaded


def _table(model: Model, key: str, bias: nn.Parameter | None, on_disk: bool) -> _Table:
    """It stays in 8 bits if a kernel can use it as it is."""
    stored = model.store[key]
    is_padded = model.head and key == model.stored_as[f"{model.head}.weight"] and stored.shape[0] != model.head_rows
    if on_disk and not is_padded and type(stored) is Stored and stored.offset is not None:
        return TableOnDisk(stored)
    if (
        is_padded
        or not isinstance(stored, Quantized)
        or not has_kernel(stored.scheme, model.device)
        or stored.scheme.prescaled
    ):
        return nn.Parameter(stored.read().to(model.device), False)
    return (QuantizedLinear if model.device == devices.CPU else GpuLinear)(stored.weight().to(model.device), bias)


def _install_table(embedding: nn.Module, table: _Table, dtype: torch.dtype, device: torch.device) -> None:
    if isinstance(table, nn.Parameter):
        embedding.weight = table
        if table.dtype is not dtype:
            embed_in_float32(embedding)
        return
    embedding.table, embedding.forward = table, partial(embed, embedding, table.rows, dtype=dtype)
    # transformers takes the model's dtype and device from this parameter.
    embedding.weight = nn.Parameter(torch.empty(0, table.in_features, dtype=dtype, device=device), False)
    embedding.__class__ = type(type(embedding).__name__, (type(embedding),), {"weight": property(_float_table)})


def _float_table(embedding: Any) -> Tensor:
    """A float copy, for code that reads such an embedding's weight. During a look-up, the parameter has its rows."""
    rows: Tensor = embedding._parameters["weight"]
    return rows if len(rows) else embedding.table.weight.to(rows.dtype)
