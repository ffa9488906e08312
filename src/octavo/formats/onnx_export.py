"""Exporting a model's ONNX graph without its weights. Each quantized linear layer is left as one placeholder node."""

import inspect
import logging
import warnings
from copy import deepcopy
from functools import lru_cache, partial
from typing import cast

import onnx
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from octavo.errors import OctavoError, summary
from octavo.formats.layout import Layout
from octavo.models.model import linear_shape

OPSET = 21  # the first in which QuantizeLinear takes a scale for each token
PLACEHOLDER = "octavo"  # the domain of those nodes. Their attribute `module` names the layer.


class _Exported(nn.Module):
    def __init__(self, model: PreTrainedModel, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)), return_dict=True)
        return [result[name] for name in self.outputs]


def export(layout: Layout) -> onnx.ModelProto:
    """Its initializers are named after the model's parameters and buffers, and only the buffers have their values."""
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
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Exported(_without_weights(skeleton, quantized), inputs, outputs).eval(),
            tuple(torch.ones(2, 9, dtype=torch.long) for _ in inputs),
            input_names=inputs,
            output_names=outputs,
            dynamic_shapes=(tuple(axes for _ in inputs),),
            opset_version=OPSET,
            optimize=False,  # It would fold the stand-ins for the weights into constants.
            verbose=False,
        )
    assert program
    program.rename_axes(dict(zip(map(str, program.model.graph.inputs[0].shape or ()), ("batch", "sequence"), strict=True)))
    for value in list(program.model.graph.initializers.values()):
        value.name = str(value.name).removeprefix("model.")
    proto = program.model_proto
    # The exporter's notes hold stack traces, with the paths of this machine.
    for part in proto, proto.graph, *proto.graph.node, *proto.graph.value_info, *proto.graph.input, *proto.graph.output:
        part.ClearField("metadata_props")
    return proto


def _without_weights(skeleton: PreTrainedModel, quantized: frozenset[str]) -> PreTrainedModel:
    model = deepcopy(skeleton)
    model.config.use_cache = False
    # The exporter adds a pass over the attention weights to SDPA, to replace NaNs that eager attention never makes.
    model.set_attn_implementation("eager")
    for name, module in model.named_modules():
        for leaf, parameter in list(module.named_parameters(recurse=False)):
            # The exporter runs on shapes alone, and the number of a table's rows does not show in the graph.
            is_stub = leaf == "weight" and f"{name}.weight" in quantized
            setattr(module, leaf, nn.Parameter(torch.zeros((2, *parameter.shape[1:]) if is_stub else parameter.shape), False))
        if f"{name}.weight" in quantized and (shape := linear_shape(module)):
            module.forward = partial(_placeholder, module, name, shape[0])
    return model


def _placeholder(layer: nn.Module, name: str, width: int, x: Tensor) -> Tensor:
    """The bias stays a node of its own, which ONNX Runtime fuses with the GELU or the LayerNorm after it."""
    shape = [*x.shape[:-1], width]
    y = torch.onnx.ops.symbolic(f"{PLACEHOLDER}::Linear", [x], {"module": name}, dtype=x.dtype, shape=shape, version=1)
    return y if layer.bias is None else y + cast(Tensor, layer.bias)
