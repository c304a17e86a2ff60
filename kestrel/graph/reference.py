"""Evaluates a graph in float64 NumPy, for checking the kernels and the gradient rules."""

from collections.abc import Mapping, Sequence

import numpy as np

from kestrel.graph import shapes
from kestrel.graph.node import OPS, Array, Node

BRANCHES = ("keep", "drop")


def evaluate(order: Sequence[Node], values: dict[Node, Array], rows: int, conditions: Mapping[Node, Array]) -> None:
    """Add each node in `order` to `values`, which holds the inputs and parameters. All must be primitives.

    A keep or drop that is in `conditions` branches on that array instead of on its own condition.
    """
    with np.errstate(all="ignore"):
        for node in order:
            if node.op == "constant":
                values[node] = node.array.astype(np.float64)
            elif node.op == "row_count":
                values[node] = np.array(float(rows))
            elif node.inputs:
                reference, attributes = OPS[node.op].reference, dict(node.attributes)
                assert reference is not None, f"{node.op} should have been expanded"
                arrays = [values[source] for source in node.inputs]
                if node in conditions:
                    arrays[1] = conditions[node]
                if "shape" in attributes:
                    attributes["shape"] = shapes.at(node.shape, rows)
                values[node] = np.asarray(reference(*arrays, **attributes), np.float64)
