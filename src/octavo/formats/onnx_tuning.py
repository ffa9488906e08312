"""Changing an exported graph to the forms that ONNX Runtime runs fastest. On a short text, every node counts."""

from onnx import GraphProto, NodeProto, helper


def tuned_nodes(graph: GraphProto, rounds_activations: bool) -> list[NodeProto]:
    """The graph's own nodes are changed too."""
    producers = {name: node for node in graph.node for name in node.output}
    shapes = {value.name: value.type.tensor_type.shape for value in (*graph.input, *graph.value_info)}
    normalized = {node.input[0] for node in graph.node if node.op_type == "LayerNormalization"}

    def made_by(kind: str, name: str) -> NodeProto | None:
        return producers[name] if name in producers and producers[name].op_type == kind else None

    def before_reshapes(name: str) -> str:
        """The same value, before it was split into heads and merged again."""
        origin = name
        while reshape := made_by("Reshape", origin):
            origin = reshape.input[0]
        return origin if name in shapes and len(shapes[name].dim) == 3 and shapes[name] == shapes.get(origin) else name

    def terms(name: str) -> list[str]:
        """A layer's product and its bias, if the value is their sum."""
        add = made_by("Add", name)
        return list(add.input) if add and add.input[1].endswith(".bias") and made_by("Linear", add.input[0]) else [name]

    nodes = []
    for node in graph.node:
        node.input[:] = list(map(before_reshapes, node.input))
        if node.op_type == "Add" and node.output[0] in normalized:
            # An Add would be fused into SkipLayerNormalization, which is slower than the two apart.
            node.op_type = "Sum"
            node.input[:] = [part for name in node.input for part in terms(name)]
        elif node.op_type == "MultiHeadAttention" and all(len(terms(name)) == 2 for name in node.input[:3]):
            products, biases = zip(*map(terms, node.input[:3]), strict=True)
            nodes.append(helper.make_node("Concat", biases, [f"{node.name}_bias"], axis=0))
            node.input[:4] = [*products, nodes[-1].output[0]]
        elif node.op_type == "Gelu" and rounds_activations:
            # This is within 0.0005 of GELU, far less than a step of the 8 bits that the result is rounded to.
            del node.attribute[:]
            node.attribute.append(helper.make_attribute("approximate", "tanh"))
        nodes.append(node)
    return needed_nodes(nodes, graph)


def needed_nodes(nodes: list[NodeProto], graph: GraphProto) -> list[NodeProto]:
    """Those that the graph's outputs depend on."""
    needed, kept = {value.name for value in graph.output}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    return kept[::-1]
