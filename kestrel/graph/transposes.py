"""Moves transposes towards the outputs until they cancel.

A model with its channels first is imported with a transpose on each side of each convolution. What lies between two
of them works as well in either order of the axes, so only those at the model's ends remain.
"""

from collections.abc import Sequence
from typing import Any

from kestrel.graph import passes, shapes
from kestrel.graph.node import OPS, Node, apply, topological_order

ONE_AXIS = ("concatenate", "slice", "sum", "max")


def _transposed(x: Node, axes: Sequence[int]) -> Node:
    if x.op == "transpose":
        x, axes = x.inputs[0], [x.attributes["axes"][axis] for axis in axes]
    return x.transpose(axes)


def _sink(node: Node, _: Node) -> Node:
    if node.op == "transpose":
        return _transposed(node.inputs[0], node.attributes["axes"])
    if node.op not in OPS or not (
        OPS[node.op].elementwise or node.op in (*ONE_AXIS, "pad", "dropout", "quantize", "dequantize")
    ):
        return node
    whole = [x for x in node.inputs if x.op == "transpose" and (x.shape == node.shape or not OPS[node.op].elementwise)]
    if not whole:
        return node
    axes = whole[0].attributes["axes"]
    back = [axes.index(axis) for axis in range(len(axes))]
    attributes: dict[str, Any] = dict(node.attributes)
    if node.op in ONE_AXIS:
        attributes["axis"] = axes[attributes["axis"]]
    elif node.op == "pad":
        attributes |= {key: tuple(attributes[key][axis] for axis in back) for key in ("shape", "starts", "steps")}
    inputs = [_transposed(x.reshape(shapes.padded(x.shape, len(axes))), back) if x.shape else x for x in node.inputs]
    return apply(node.op, *inputs, **attributes).transpose(axes)


def sink_transposes(roots: Sequence[Node]) -> list[Node]:
    """A graph with no windows is left alone: its transposes are views, and at an output one would cost a copy."""
    windowed = any(node.op in ("conv", "depthwise", "max_pool") for node in topological_order(roots))
    return passes.rewrite(roots, _sink) if windowed else list(roots)
