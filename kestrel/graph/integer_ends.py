"""A fully integer graph without its float ends: signed levels in, and signed levels out."""

from typing import NamedTuple

from kestrel.graph import passes
from kestrel.graph.integer import bare
from kestrel.graph.integer_fusion import Fusion, Scale
from kestrel.graph.model import Graph
from kestrel.graph.node import Node, topological_order


class IntegerEnds(NamedTuple):
    inputs: dict[str, Node]
    outputs: dict[str, Node]
    input_scales: dict[str, Scale]  # with the zero points of signed levels
    output_scales: dict[str, Scale]


def _signed(scale: Scale) -> Scale:
    return Scale(scale.scale, scale.zero_point - 128)


def integer_ends(graph: Graph) -> IntegerEnds:
    """Raises ValueError, naming the ops, unless everything between the ends is integer."""
    if not graph.quantized:
        raise ValueError("this network is float; make an int8 one with ks.quantize")
    inputs = {node: Node("input", (), {}, node.shape, "int8") for node in graph.inputs.values()}
    scales: dict[Node, Scale] = {}

    def rule(node: Node, _: Node) -> Node:
        source = passes.source_of(node.inputs[0]) if node.op == "quantize" else node
        if (
            source is node
            or source not in inputs
            or scales.setdefault(source, Scale(**node.attributes)) != Scale(**node.attributes)
        ):
            return node
        return passes.rewrite(
            node.inputs,
            lambda view, _: view.inputs[0].apply(view.op, **view.attributes),
            {source: inputs[source].apply("to_unsigned")},
        )[0]

    real = passes.rewrite([bare(output) for output in graph.outputs.values()], rule)
    found = [Fusion(False).levels(output) for output in real]
    roots = [levels.node if levels else output for levels, output in zip(found, real, strict=True)]
    floats = {node.op for node in topological_order(roots) if node.dtype == "float32" and node.op != "constant"}
    if floats or not all(found) or len(scales) < len(inputs):
        left = sorted(floats - {"input", "dequantize"}) or ["its inputs or outputs"]
        raise ValueError(
            f"this network is not fully integer, so it takes only real values; in float: {', '.join(left)}"
        )
    ends = {name: levels for name, levels in zip(graph.outputs, found, strict=True) if levels}
    return IntegerEnds(
        {name: inputs[node] for name, node in graph.inputs.items()},
        {name: levels.node.apply("to_signed") for name, levels in ends.items()},
        {name: _signed(scales[node]) for name, node in graph.inputs.items()},
        {name: _signed(levels.scale) for name, levels in ends.items()},
    )
