"""On random graphs, every instruction set and the exported C agree with the float64 reference."""

import pickle

import numpy as np
import pytest

from kestrel.graph import passes, reference
from kestrel.graph.node import topological_order
from kestrel.kernels import table

from ..export.programs import Program
from ..graph.recipes import ChainRecipe, LayeredRecipe
from .conftest import COUNT

pytestmark = pytest.mark.native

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
        self.graph, self.rows = net._model.graph, rows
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


def on_each_instruction_set(net):
    floats, integers = table.available(), table.integer_available()
    before, saved = (table.isa(), table.integer_isa()), pickle.dumps(net)
    try:
        for i in range(max(len(floats), len(integers) * net._model.graph.quantized)):
            table.use(floats[i % len(floats)], integers[i % len(integers)])
            yield pickle.loads(saved)
    finally:
        table.use(*before)


def compare(recipe, net, folder):
    rows, graph = recipe.pick((1, 2, 7, 33, 97)), net._model.graph
    x = recipe.draw(recipe.inputs, rows)
    expected = Expected(net, x, rows)
    for twin in on_each_instruction_set(net):
        outputs = [batch_first(value, graph.outputs[name], rows) for name, value in twin.run(x).items()]
        expected.check(outputs, f"on {twin._model.target.name} with {twin._model.target.integer.name}")
    options = {"flags": [recipe.pick(("-O1", "-O2"))], "sanitize": True} if COUNT else {"flags": ["-O0"]}
    program = Program(net, folder, **options)
    expected.check(program.predict(*(batch_first(x[name], node, rows) for name, node in graph.inputs.items())), "in C")
    if all(np.isinf(slack).all() for _, slack in expected.outputs.values()):
        return "too near the edge of a level"
    if "predict_int8" not in program.entries:
        return "partly integer" if graph.quantized else "float"
    assert not any(slack.any() for _, slack in expected.outputs.values())
    program.check()
    return "fully integer"


def test_float(fuzz, tmp_path):
    def case(number):
        recipe = LayeredRecipe(number)
        return compare(recipe, recipe.network(), tmp_path)

    fuzz(case, 4, 1 / 100)


def test_quantized(fuzz, tmp_path):
    def case(number):
        recipe = (ChainRecipe, LayeredRecipe)[number % 2](number)
        net = recipe.quantized()
        return compare(recipe, net, tmp_path) if net else "with nothing to quantize"

    fuzz(case, 4, 1 / 100)
