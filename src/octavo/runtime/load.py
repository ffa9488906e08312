"""Opening a quantized checkpoint: block by block for measuring, or whole for use."""

import os
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from octavo.errors import OctavoError
from octavo.files import read_json
from octavo.formats import compressed_tensors
from octavo.kernels import cpu
from octavo.models import kinds
from octavo.models.cache import attention_layers
from octavo.models.fill import embed, fill
from octavo.models.model import Model, Substitute, linear_shape, open_model
from octavo.models.source import Source, fetch, locate
from octavo.models.store import Store, open_store
from octavo.recipe import Kind
from octavo.runtime.modules import Head, QuantizedLinear, with_fp8_cache
from octavo.scheme import Scheme


def load(checkpoint: str | os.PathLike[str], device: str | torch.device = "auto") -> PreTrainedModel:
    """A transformers model whose linear layers stay 8-bit and run on Octavo's kernels.

    `checkpoint` is a folder or a Hub id. Activations are float32; the embedding and head keep their stored dtype.
    """
    if str(device) not in ("auto", "cpu"):
        raise OctavoError(
            f"Octavo's kernels run on the CPU, not on {str(device)!r}. Use device='cpu', or vLLM for a GPU."
        )
    return assemble(open_checkpoint(locate(checkpoint)))


def open_checkpoint(source: Source, kind: Kind | None = None) -> Model:
    # Both can refuse, which they should do before any download.
    cpu.chosen()
    compressed_tensors.layers(source.config, {})
    source = fetch(source)
    store = open_store(source.folder)
    layers = compressed_tensors.layers(source.config, store)
    substitutes: dict[str, Substitute] = {name: partial(_layer, store, name, scheme) for name, scheme in layers.items()}
    model = open_model(source, store, kind or kinds.detect(source) or "generator", substitutes)
    if not compressed_tensors.has_cache(source.config):
        return model
    caches = {
        name: partial(with_fp8_cache, compressed_tensors.read_cache(store, stored))
        for name, stored in attention_layers(model).items()
    }
    return replace(model, substitutes=model.substitutes | caches)


def _layer(store: Store, name: str, scheme: Scheme, original: nn.Module) -> nn.Module:
    shape = linear_shape(original)
    if shape is None:
        raise OctavoError(f"{name} is quantized, but is not a linear layer. Run `octavo quantize` on the original.")
    weight = compressed_tensors.read(store, name, scheme, shape, transposed=isinstance(original, Conv1D))
    return QuantizedLinear(weight, cast(nn.Parameter | None, original.bias))


def assemble(model: Model) -> PreTrainedModel:
    # A head that is more than a product stays as transformers has it.
    head = model.head if model.head and linear_shape(model.skeleton.get_submodule(model.head)) else None
    tables = {name: model.stored_as[f"{name}.weight"] for name in (model.embedding, head) if name}
    whole = cast(PreTrainedModel, fill(model, "", skip={f"{name}.weight" for name in tables}))
    # One read for each stored tensor, so that a tie stays a tie.
    read = {key: nn.Parameter(model.store[key].read(), False) for key in set(tables.values())}
    embedding = whole.get_submodule(model.embedding)
    embedding.weight = read[tables[model.embedding]]
    embedding.forward = partial(embed, embedding, embedding.weight.__getitem__)
    if head:
        whole.set_submodule(head, Head(read[tables[head]], cast(nn.Parameter | None, whole.get_submodule(head).bias)))

    settings = model.source.folder / "generation_config.json"
    if model.head and settings.is_file():
        whole.generation_config = GenerationConfig.from_dict(read_json(settings))
    whole.save_pretrained = _refuse_to_save  # type: ignore[method-assign]
    return whole


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise OctavoError(
        "A loaded model holds weights packed for this CPU, which nothing reads. Copy the checkpoint's folder."
    )
