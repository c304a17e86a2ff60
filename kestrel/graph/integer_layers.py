"""Takes a graph with parameters to one whose weights are constants, which integer ops can be made from."""

from collections import Counter
from collections.abc import Sequence

from kestrel.graph import passes
from kestrel.graph.integer_fusion import PRODUCTS, Fusion, integer_outputs, simplified
from kestrel.graph.model import Graph
from kestrel.graph.node import Array, Node


def frozen_outputs(graph: Graph, arrays: Sequence[Array]) -> tuple[list[Node], set[str]]:
    """The outputs, with weights as constants and each product named for its layer; and the layers that must stay float.

    Those are the ones that are called more than once, as a recurrent layer is: each call would need a copy.
    """
    values = dict(zip(graph.parameters.values(), arrays, strict=True))
    layer_of = {graph.parameters[name]: layer for layer, names in graph.layers.items() for name in names}
    calls: Counter[tuple[str, Node]] = Counter()

    def rule(node: Node, original: Node) -> Node:
        if node.op not in PRODUCTS:
            return Node.constant(values[node]) if node in values else node
        name = layer_of.get(passes.source_of(original.inputs[1]))
        if name:
            calls[name, original.inputs[1]] += 1
        return Node(node.op, node.inputs, node.attributes, node.shape, node.dtype, name)

    outputs = simplified(passes.rewrite(list(graph.outputs.values()), rule))
    return outputs, {name for (name, _), count in calls.items() if count > 1}


def integer_graph(graph: Graph, marked: Sequence[Node], fusion: Fusion) -> Graph:
    """The graph with these frozen and marked outputs in place of its own, in integer ops where it can be."""
    outputs = dict(zip(graph.outputs, integer_outputs(marked, fusion), strict=True))
    return Graph(graph.inputs, outputs, {}, graph.classes, graph.labelled)


def with_integer_ops(graph: Graph, arrays: Sequence[Array]) -> tuple[Graph, Sequence[Array]]:
    """An imported graph and its parameters' values: as they are, unless the file marks some values as quantized."""
    if not graph.quantized:
        return graph, arrays
    outputs, repeated = frozen_outputs(graph, arrays)
    return integer_graph(graph, outputs, Fusion(False, repeated)), []
