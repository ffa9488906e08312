"""Exporting a model's ONNX graph without its weights. Each quantized linear layer is left as one placeholder node."""

import inspect
import logging
import warnings
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any, cast
from unittest.mock import patch

import onnx
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from octavo.errors import OctavoError, summary
from octavo.formats.layout import Layout
from octavo.models.architecture import context_length
from octavo.models.model import linear_shape

OPSET = 21  # the first in which QuantizeLinear takes a scale for each token
CONTRIB = "com.microsoft"  # the domain of ONNX Runtime's own operators
PLACEHOLDER = "octavo"  # the domain of the placeholders, whose attribute `module` names the layer


class _Exported(nn.Module):
    def __init__(self, model: PreTrainedModel, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)), return_dict=True)
        return [result[name] for name in self.outputs]


def export(layout: Layout) -> onnx.ModelProto:
    """The float weights and the embedding are further inputs, under the names that they have in the model."""
    model = layout.model
    quantized = {name for name, key in model.stored_as.items() if key in layout.layers}
    try:
        return deepcopy(_export(model.skeleton, frozenset(quantized), model.kind == "embedder"))
    except torch.onnx.OnnxExporterError as error:
        raise OctavoError(
            f"torch cannot export {model.source.name} to ONNX ({summary(error.__cause__ or error)}). Use another "
            "--format, such as compressed-tensors."
        ) from None


# A run exports before it calibrates, so that a failure shows early, and needs the graph again when it writes.
@lru_cache(maxsize=1)
def _export(skeleton: PreTrainedModel, quantized: frozenset[str], embeds: bool) -> onnx.ModelProto:
    inputs, outputs = ["input_ids", "attention_mask"], ["last_hidden_state" if embeds else "logits"]
    has_segments = "token_type_ids" in inspect.signature(skeleton.forward).parameters
    if has_segments and getattr(skeleton.config, "type_vocab_size", 0) > 1:
        inputs.append("token_type_ids")
    if embeds and getattr(skeleton, "pooler", None) is not None:
        outputs.append("pooler_output")
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    # The exporter's warnings are about its own internals.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with (
        warnings.catch_warnings(action="ignore"),
        patch("torch.nn.functional.scaled_dot_product_attention", _attention),
    ):
        program = torch.onnx.export(
            _Exported(_without_weights(skeleton, quantized), inputs, outputs).eval(),
            tuple(torch.ones(2, 9, dtype=torch.long) for _ in inputs),
            input_names=inputs,
            output_names=outputs,
            dynamic_shapes=(tuple(axes for _ in inputs),),
            opset_version=OPSET,
            optimize=False,  # That comes below, once the stand-in weights cannot be taken for constants.
            verbose=False,
        )
    assert program and program.exported_program
    # Where a model takes another path for longer texts, the graph has only the first, and nothing would show it.
    longest = min(bounds.upper for bounds in program.exported_program.range_constraints.values())
    if longest < min(context_length(skeleton), 2**31) - 1:
        raise torch.onnx.OnnxExporterError(f"its graph would be right only for up to {longest} tokens")
    program.rename_axes(
        dict(zip(map(str, program.model.graph.inputs[0].shape or ()), ("batch", "sequence"), strict=True))
    )
    graph, weights = program.model.graph, skeleton.state_dict()
    for name in [name for name in graph.initializers if name.removeprefix("model.") in weights]:
        value = graph.initializers.pop(name)
        value.name, value.const_value = name.removeprefix("model."), None
        graph.inputs.append(value)
    program.optimize()
    proto = program.model_proto
    if any(attribute.HasField("g") for node in proto.graph.node for attribute in node.attribute):
        raise torch.onnx.OnnxExporterError("its graph has branches or loops")
    # The exporter's notes hold stack traces, with the paths of this machine.
    parts: list[Any] = [proto, proto.graph, *proto.graph.node]
    for part in [*parts, *proto.graph.value_info, *proto.graph.input, *proto.graph.output]:
        part.ClearField("metadata_props")
    return proto


def _without_weights(skeleton: PreTrainedModel, quantized: frozenset[str]) -> PreTrainedModel:
    model = deepcopy(skeleton)
    model.config.use_cache = False
    for name, module in model.named_modules():
        for leaf, parameter in list(module.named_parameters(recurse=False)):
            # The exporter runs on shapes alone, and the number of a table's rows does not show in the graph.
            is_stub = leaf == "weight" and f"{name}.weight" in quantized
            setattr(
                module,
                leaf,
                nn.Parameter(torch.zeros((2, *parameter.shape[1:]) if is_stub else parameter.shape), False),
            )
        if f"{name}.weight" in quantized and (shape := linear_shape(module)):
            module.forward = partial(_placeholder, module, name, shape[0])
    return model


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    """SDPA as ONNX Runtime's fused operator, which is faster on long texts. Shapes are [batch, heads, tokens, size]."""
    if attn_mask is None or attn_mask.ndim != 4 or options.get("is_causal") or options.get("enable_gqa"):
        return scaled_dot_product_attention(query, key, value, attn_mask, **options)
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, torch.finfo(query.dtype).min)
    batch, heads, length, size = query.shape
    merged = [part.transpose(1, 2).flatten(2) for part in (query, key, value)]
    output = torch.onnx.ops.symbolic(
        f"{CONTRIB}::MultiHeadAttention",
        [*merged, None, None, attn_mask.expand(-1, -1, length, -1)],
        {"num_heads": heads, "scale": float(options.get("scale") or size**-0.5)},
        dtype=query.dtype,
        shape=[batch, length, merged[2].shape[2]],
        version=1,
    )
    return output.unflatten(2, (heads, -1)).transpose(1, 2)


def _placeholder(layer: nn.Module, name: str, width: int, x: Tensor) -> Tensor:
    """The bias stays a node of its own, which ONNX Runtime fuses with a GELU after it."""
    shape = [*x.shape[:-1], width]
    y = torch.onnx.ops.symbolic(f"{PLACEHOLDER}::Linear", [x], {"module": name}, dtype=x.dtype, shape=shape, version=1)
    return y if layer.bias is None else y + cast(Tensor, layer.bias)
