"""NumPy, writing into preallocated buffers. Its threads are set by the process's environment."""

import numpy as np

from ..timing import Call, fastest
from ..workloads import Array, Model
from .unrolled import unroll

PRODUCTS = ("dot", "matmul")  # `dot` has the cheaper call, but clears its output first
ACTIVATIONS = {
    "relu": "np.maximum({h}, zero, out={h})",
    "tanh": "np.tanh({h}, out={h})",
    "elu": "np.minimum({h}, zero, out={t}); np.exp({t}, out={t}); {t} -= one; np.maximum({h}, {t}, out={h})",
}


def predict(model: Model, inputs: list[Array], threads: int) -> Call:
    def way(product: str) -> Call:
        dense = "product({x}, {w}, out={h}); {h} += {b}"
        statement, names = unroll(model, len(inputs[0]), dense, ACTIVATIONS[model.activation], np.asarray)
        constants = {"zero": np.zeros((), np.float32), "one": np.ones((), np.float32)}
        return Call(statement, names | constants | {"np": np, "product": getattr(np, product)}, inputs)

    return fastest(*map(way, PRODUCTS))


def multiply(a: Array, b: Array, y: Array) -> Call:
    names = {"np": np, "a": a, "b": b, "y": y}
    return fastest(*(Call(f"np.{product}(a, b, out=y)", names) for product in PRODUCTS))
