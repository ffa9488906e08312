"""Opening a quantized checkpoint: block by block for measuring, or whole for use."""

import os
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from octavo.errors import OctavoError
from octavo.files import read_json
from octavo.formats import compressed_tensors
from octavo.kernels import cpu
from octavo.models.model import Model, fill, linear_shape, open_model
from octavo.models.source import Source, fetch, locate
from octavo.models.store import Store, open_store
from octavo.models.walk import embedding_and_head
from octavo.runtime.modules import Head, QuantizedLinear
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


def open_checkpoint(source: Source) -> Model:
    # Both can refuse, which they should do before any download.
    cpu.chosen()
    compressed_tensors.layers(source.config, {})
    source = fetch(source)
    store = open_store(source.folder)
    layers = compressed_tensors.layers(source.config, store)
    return open_model(source, store, {name: partial(_layer, store, name, scheme) for name, scheme in layers.items()})


def _layer(store: Store, name: str, scheme: Scheme, original: nn.Module) -> nn.Module:
    shape = linear_shape(original)
    if shape is None:
        raise OctavoError(f"{name} is quantized, but is not a linear layer. Run `octavo quantize` on the original.")
    weight = compressed_tensors.read(store, name, scheme, shape, transposed=isinstance(original, Conv1D))
    return QuantizedLinear(weight, cast(nn.Parameter | None, original.bias))


def assemble(model: Model) -> PreTrainedModel:
    embedding, head = embedding_and_head(model)
    tables = f"{embedding}.weight", f"{head}.weight"
    whole = cast(PreTrainedModel, fill(model, "", skip=tables))
    # One read for each stored tensor, so that a tie stays a tie.
    read = {key: nn.Parameter(model.store[key].read(), False) for key in {model.stored_as[name] for name in tables}}
    embedding_weight, head_weight = (read[model.stored_as[name]] for name in tables)
    whole.get_submodule(embedding).weight = embedding_weight
    whole.get_submodule(embedding).register_forward_hook(_widen)
    whole.set_submodule(head, Head(head_weight, cast(nn.Parameter | None, whole.get_submodule(head).bias)))

    settings = model.source.folder / "generation_config.json"
    if settings.is_file():
        whole.generation_config = GenerationConfig.from_dict(read_json(settings))
    whole.save_pretrained = _refuse_to_save  # type: ignore[method-assign]
    return whole


def _widen(module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output.float()


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise OctavoError(
        "A loaded model holds weights packed for this CPU, which nothing reads. Copy the checkpoint's folder."
    )
