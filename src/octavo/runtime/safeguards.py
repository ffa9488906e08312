"""Making a loaded model behave as any transformers model does, or fail with the reason where it cannot."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from octavo.errors import OctavoError
from octavo.models.materialize import embed_in_float32
from octavo.runtime.float_tables import Head
from octavo.runtime.fused.overrides import Lasting, own_hook
from octavo.runtime.modules import GpuLinear, QuantizedLinear, refusing_gradient


def install(loaded: Any, embeddings: list[nn.Module], dtype: torch.dtype) -> None:
    """`dtype` is that of the activations."""
    for embedding in embeddings:
        # A cast of the model changes this buffer's dtype too, which the embedding's output then follows.
        embedding.register_buffer("activations", torch.empty(0, dtype=dtype, device=loaded.device), persistent=False)
        embedding.register_forward_hook(_follow_casts)
    loaded.save_pretrained = loaded.push_to_hub = _refuse_to_save
    loaded.num_parameters, loaded.resize_token_embeddings = _CountParameters(loaded), _Resize(loaded)
    loaded.register_forward_hook(_explain_loss)
    for module in {loaded, loaded.base_model}:
        module.register_forward_pre_hook(_cast_embeddings, with_kwargs=True)


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise OctavoError("A loaded model holds its weights in a form that nothing reads. Copy the checkpoint's folder.")


@own_hook
def _explain_loss(model: nn.Module, args: Any, output: Any) -> None:
    """Otherwise `backward` would say only that the loss has no gradient."""
    if isinstance(output, dict) and isinstance(loss := output.get("loss"), Tensor) and not loss.requires_grad:
        output["loss"] = refusing_gradient(loss, torch.empty(0, requires_grad=True))


@own_hook
def _cast_embeddings(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`model.dtype` is that of the embedding table, which on the CPU may be narrower than the activations."""
    names = [name for name in ("inputs_embeds", "decoder_inputs_embeds") if isinstance(kwargs.get(name), Tensor)]
    if not names or not hasattr(embedding := model.get_input_embeddings(), "activations"):
        return None
    return args, kwargs | {name: kwargs[name].to(embedding.activations.dtype) for name in names}


@own_hook
def _follow_casts(embedding: Any, args: Any, output: Any) -> Any:
    return output.to(embedding.activations.dtype) if isinstance(output, Tensor) else None


class _CountParameters(Lasting):
    """A quantized weight is not an `nn.Parameter`, so transformers would leave it out."""

    def __call__(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        model: Any = self.module() or self.spare
        embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding) and exclude_embeddings]
        excluded = {id(part) for module in embeddings for part in (*module.modules(), *module.parameters(False))}
        counts = {id(value): value.numel() for value in model.parameters() if value.requires_grad or not only_trainable}
        for layer in () if only_trainable else model.modules():
            if isinstance(layer, QuantizedLinear | GpuLinear):
                counts[id(layer)] = layer.in_features * layer.out_features
        return sum(count for part, count in counts.items() if part not in excluded)


class _Resize(Lasting):
    def __call__(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        model: Any = self.module() or self.spare
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if new_num_tokens in (None, embedding.num_embeddings) and not pad_to_multiple_of:
            return embedding
        if hasattr(embedding, "table") or not isinstance(head, Head | None) or model.config.is_encoder_decoder:
            raise OctavoError(
                "This model's embedding cannot be resized, because it or the head is 8-bit, or is shared with an "
                "encoder. Add the tokens to the original, and quantize that."
            )
        is_tied, looks_up = head is not None and head.weight is embedding.weight, vars(embedding).pop("forward", None)
        if head is not None:
            model.set_output_embeddings(_plain_linear(head))
        type(model).resize_token_embeddings(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)
        embedding = model.get_input_embeddings().requires_grad_(False)
        if looks_up:
            embed_in_float32(embedding)
        if head is not None:
            resized = model.get_output_embeddings().requires_grad_(False)
            model.set_output_embeddings(Head(embedding.weight if is_tied else resized.weight, resized.bias))
        return embedding


def _plain_linear(head: Head) -> nn.Linear:
    linear = nn.Linear(head.in_features, head.out_features, device="meta")
    linear.weight, linear.bias = head.weight, head.bias
    return linear
