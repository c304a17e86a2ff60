"""What a network must give, from the float64 reference of each op."""

import numpy as np

from kestrel.graph import passes, reference
from kestrel.graph.node import topological_order

TOLERANCE = 2e-6  # for each float op on the way to an output, of the largest value in its row
EDGE = 2e-3  # of a level: a computed value this near to the next level may round either way


def batch_first(array, node, rows):
    """Shaped (rows, the rest). A value with no batch is the same in every row."""
    if node.batch_axis is None:
        return np.broadcast_to(array.ravel(), (rows, array.size))
    return np.moveaxis(array, node.batch_axis, 0).reshape(rows, -1)


class Expected:
    """Each output's rows in float64, and how far each row may be from that: for a fully integer network, not at all."""

    def __init__(self, net, x, rows):
        self.graph = net._model.graph
        values = dict(zip(self.graph.parameters.values(), net.get_weights(), strict=True))
        values |= {node: x[name] for name, node in self.graph.inputs.items()}
        values = {node: array.astype(np.float64) for node, array in values.items()}
        roots = dict(zip(self.graph.outputs, passes.expand(list(self.graph.outputs.values())), strict=True))
        order = topological_order(roots.values())
        reference.evaluate(order, values, rows, {})
        slack = {}
        for node in order:
            slack[node] = np.max([np.zeros(rows), *(slack[source] for source in node.inputs)], 0)
            if node.op == "quantize" and slack[node].any():
                (source,), scale = node.inputs, node.attributes["scale"]
                levels = batch_first(values[source], source, rows).clip(-1e30, 1e30) / scale
                unsure = (abs(levels % 1 - 0.5) < EDGE).any(1) | np.isinf(slack[node])
                slack[node] = np.where(unsure, np.inf, 0)
            elif node.dtype == "float32" and self._rounds(node):
                held = np.hstack([abs(batch_first(values[each], each, rows)) for each in (node, *node.inputs)])
                slack[node] += TOLERANCE * held.max(1, initial=1e-3, where=np.isfinite(held))
        self.outputs = {name: (batch_first(values[node], node, rows), slack[node]) for name, node in roots.items()}

    @staticmethod
    def _rounds(node):
        exact = ("input", "constant", "parameter", "dequantize", "nan_flag")
        flagged = node.op == "add" and passes.source_of(node.inputs[1]).op == "nan_flag"
        return node.op not in exact and not flagged and passes.source_of(node) is node

    def check(self, outputs, where):
        for (name, (wanted, slack)), got in zip(self.outputs.items(), outputs, strict=True):
            assert got.shape == wanted.shape
            assert (abs(got - wanted).max(1) <= slack).all(), f"{name} differs {where}"
