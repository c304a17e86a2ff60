"""Runs a fully integer network on quantized values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kestrel.core.arrays import as_numbers
from kestrel.graph import compiler
from kestrel.graph.integer_ends import integer_ends
from kestrel.graph.node import Array
from kestrel.graph.plan import Roots
from kestrel.model import Model


def _as_int8(q: Any) -> Array:
    array = as_numbers(q, "q")
    if array.dtype == np.int8:
        return array
    if array.dtype.kind != "i":
        raise TypeError(f"predict_int8 takes signed integer levels, got {array.dtype}; pass real values to predict")
    if array.size and not -128 <= array.min() <= array.max() <= 127:
        raise ValueError(f"levels go from -128 to 127, got {array.min()} to {array.max()}")
    return array.astype(np.int8)


class IntegerRunner:
    """It has an arena of its own, planned when a network is first asked for levels."""

    def __init__(self, model: Model) -> None:
        self.ends = ends = integer_ends(model.graph)
        roots = Roots(list(ends.outputs.values()))
        plan = compiler.make_plan(ends.inputs, list(ends.outputs), roots, model.layout, model.target, model.code.rows)
        self._executor = compiler.make_executor(compiler.make_code(plan), model.weights, model.slots)

    def predict(self, q: Any, out: Any) -> Any:
        if type(q) is not np.ndarray and isinstance(q, Mapping):
            return self._executor.run({name: _as_int8(levels) for name, levels in q.items()}, out)
        return self._executor.predict(_as_int8(q), out)
