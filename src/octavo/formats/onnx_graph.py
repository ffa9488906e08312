"""Putting the weights into an exported graph, with the operators that run them in 8 bits in ONNX Runtime.

W8A8 has a scale for each token, as everywhere in Octavo. ONNX Runtime's own DynamicQuantizeMatMul has one for the whole
batch, which is less exact, and its 8-bit MatMulNBits is slower than float32 on AVX2.
"""

from importlib.metadata import version
from typing import Any

import numpy
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from octavo.errors import OctavoError
from octavo.formats import onnx_export
from octavo.formats.format import Items
from octavo.formats.layout import Layout
from octavo.formats.onnx_export import CONTRIB
from octavo.formats.onnx_tuning import needed_nodes, tuned_nodes
from octavo.weight import QuantizedWeight, pair_sums, quant_max

_ZERO = numpy.uint8(128)  # the unsigned code that stands for 0


class _Builder:
    """Collects nodes in order. An operation that is already there, on the same inputs, is not added again."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.zero_points: dict[str, str] = {}  # one for each token, by the shape of the tokens
        self._known: dict[str, str] = {}

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        if (signature := repr((kind, inputs, attributes))) not in self._known:
            name = self._known[signature] = f"octavo_{kind}_{len(self._known)}"
            self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return self._known[signature]

    def constant(self, value: Any) -> str:
        return self.op("Constant", value=numpy_helper.from_array(numpy.asarray(value)))

    def weight(self, name: str, value: Tensor) -> str:
        self.initializers.append(numpy_helper.from_array(value.contiguous().numpy(), name))
        return name


def build(layout: Layout, items: Items, pair_limit: int) -> onnx.ModelProto:
    """The initializers are the model's weights and nothing else, under their keys in its store."""
    proto, stored_as, builder = onnx_export.export(layout), layout.model.stored_as, _Builder()
    graph = proto.graph
    weights = {key: value for key, value in items.items() if isinstance(value, QuantizedWeight)}
    for key, value in items.items():
        if isinstance(value, Tensor):
            builder.weight(key, value.float() if value.is_floating_point() else value)
    builder.nodes += [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]

    token_axes = {value.name: str(value.type.tensor_type.shape.dim[:-1]) for value in graph.value_info}
    for node in tuned_nodes(graph, rounds_activations=not layout.usual_scheme.weight_only):
        node.input[:] = [stored_as.get(name, name) for name in node.input]
        if node.domain == onnx_export.PLACEHOLDER:
            key, x = stored_as[f"{node.attribute[0].s.decode()}.weight"], node.input[0]
            result = _linear(builder, x, token_axes.get(x, x), key, weights[key], pair_limit)
        elif node.op_type == "Gather" and node.input[0] in weights:
            result = _look_up(builder, node.input[1], node.input[0], weights[node.input[0]])
        elif read := weights.keys() & set(node.input):
            raise OctavoError(
                f"This model reads {min(read)} outside its layer, so ONNX needs it in float. --ignore it."
            )
        else:
            builder.nodes.append(node)
            continue
        builder.nodes.append(helper.make_node("Identity", [result], node.output))

    # ONNX Runtime would warn of each constant that tuning has left unused.
    nodes = needed_nodes(builder.nodes, graph)
    # It needs the shapes of intermediate values for its fusions.
    inputs, shapes = (
        [one for one in values if one.name not in stored_as] for values in (graph.input, graph.value_info)
    )
    initializers = {tensor.name: tensor for tensor in builder.initializers}.values()
    opsets = [helper.make_opsetid("", onnx_export.OPSET), helper.make_opsetid(CONTRIB, 1)]
    return helper.make_model(
        helper.make_graph(nodes, "model", inputs, graph.output, list(initializers), value_info=shapes),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets[:1]),
        producer_name="octavo",
        producer_version=version("octavo"),
    )


def _linear(builder: _Builder, x: str, token_axes: str, key: str, weight: QuantizedWeight, pair_limit: int) -> str:
    op, constant, (n, k) = builder.op, builder.constant, weight.codes.shape
    if weight.scheme.weight_only:
        # ONNX Runtime computes this once, when it loads the file.
        values = op("Reshape", _dequantize(builder, *_groups(builder, key, weight)), constant([n, k]))
        return op("MatMul", x, op("Transpose", values))

    # A token of zeros has the scale 0. Whatever codes that gives, their product is multiplied by 0 again.
    peaks = op("Max", op("ReduceMax", x, constant([-1])), op("Neg", op("ReduceMin", x, constant([-1]))))
    token_scales = op("Div", peaks, constant(numpy.float32(quant_max(weight.scheme))))
    if token_axes not in builder.zero_points:
        builder.zero_points[token_axes] = op("Expand", constant(_ZERO), op("Shape", token_scales))
    inputs = op("QuantizeLinear", x, token_scales, builder.zero_points[token_axes], axis=-1, block_size=k)

    codes, zero = weight.codes.T, constant(numpy.int8(0))
    if pair_sums(weight.codes.short()).abs().max() > pair_limit:
        # Signed codes would saturate on x86 without VNNI. Unsigned ones take a slower kernel there, which does not.
        codes, zero = codes.view(torch.uint8) ^ int(_ZERO), constant(_ZERO)
    matrix, scales = builder.weight(key, codes), builder.weight(f"{key}_scale", weight.scales[:, 0].float())
    return op("MatMulIntegerToFloat", inputs, matrix, token_scales, scales, constant(_ZERO), zero, domain=CONTRIB)


def _look_up(builder: _Builder, ids: str, key: str, table: QuantizedWeight) -> str:
    rows = _dequantize(builder, *(builder.op("Gather", part, ids) for part in _groups(builder, key, table)))
    shape = builder.op("Concat", builder.op("Shape", ids), builder.constant(table.codes.shape[1:]), axis=0)
    return builder.op("Reshape", rows, shape)


def _groups(builder: _Builder, key: str, weight: QuantizedWeight) -> tuple[str, str]:
    """The codes as [N, groups, size], and the scales as [N, groups, 1]."""
    codes = weight.codes.unflatten(1, (weight.scales.shape[1], -1))
    return builder.weight(key, codes), builder.weight(f"{key}_scale", weight.scales.float()[:, :, None])


def _dequantize(builder: _Builder, codes: str, scales: str) -> str:
    return builder.op("Mul", builder.op("Cast", codes, to=TensorProto.FLOAT), scales)
