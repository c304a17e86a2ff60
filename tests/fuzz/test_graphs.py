"""On random graphs, every instruction set and the exported C agree with the float64 reference."""

import pickle

import numpy as np
import pytest

from kestrel.kernels import table

from ..export.programs import Program
from ..graph.recipes import ChainRecipe, LayeredRecipe
from .conftest import COUNT
from .expected import Expected, batch_first

pytestmark = pytest.mark.native

SHARE = (
    1 / 100
)  # of a long run's cases, since each is compiled. Memory has no cap: AddressSanitizer reserves terabytes.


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

    fuzz(case, 4, SHARE, memory=False)


def test_quantized(fuzz, tmp_path):
    def case(number):
        recipe = (ChainRecipe, LayeredRecipe)[number % 2](number)
        net = recipe.quantized()
        return compare(recipe, net, tmp_path) if net else "with nothing to quantize"

    fuzz(case, 4, SHARE, memory=False)
