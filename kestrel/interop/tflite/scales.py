"""Finds scales that break LiteRT's 8-bit specification.

Some or all of its kernels assume what it requires, and ignore what the file states, so such a file would mean one model
there and another here. Differences of less than a step pass.
"""

from collections.abc import Sequence

import numpy as np

from kestrel.graph.node import Array
from kestrel.interop.tflite.reader import Tensor

LOWEST_LEVELS = {"int8": -128, "uint8": 0}
LAYERS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D")
KEEP_LEVELS = (
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SPLIT", "SLICE", "STRIDED_SLICE", "PAD", "PADV2"),
    *("MIRROR_PAD", "AVERAGE_POOL_2D", "MAX_POOL_2D", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN"),
)


def has_one_scale(tensor: Tensor) -> bool:
    return tensor.type in LOWEST_LEVELS and tensor.scales.size == 1


def _range(tensor: Tensor) -> Array:
    """The real values of the lowest and the highest level."""
    return np.asarray((LOWEST_LEVELS[tensor.type] + np.array([0, 255]) - tensor.zero_points) * tensor.scales)


def _check_range(result: Tensor, needed: Array, whose: str) -> None:
    low, high = stated = _range(result)
    if np.abs(stated - needed).max() > result.scales.item():
        raise ValueError(
            f"its levels span {low:.6g} to {high:.6g}, but must span {whose}{needed[0]:.6g} to {needed[1]:.6g}"
        )


def _check_layer(op: str, result: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> None:
    heeded = op == "FULLY_CONNECTED" and weights.scales.size == 1
    if weights.type == "int8" and weights.zero_points.any() and not heeded:
        raise ValueError(f"the int8 weights {weights.name!r} must have a zero point of 0")
    if bias and bias.data is not None and bias.scales.size and weights.scales.size:
        assumed = bias._replace(scales=x.scales * weights.scales, zero_points=np.zeros_like(weights.scales))
        if np.abs(bias.values() - assumed.values()).max() > result.scales.item():
            raise ValueError(f"the scale of the bias {bias.name!r} must be the input's times the weights'")


def check_scales(op: str, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for result in filter(has_one_scale, results):
        if op in KEEP_LEVELS:
            for x in filter(has_one_scale, inputs):
                _check_range(result, _range(x), f"those of {x.name!r}, ")
        elif op == "SOFTMAX":
            _check_range(result, np.array([0, 255 / 256]), "")
        elif op == "NEG" and has_one_scale(x := inputs[0]):  # it negates the levels
            _check_range(result, _range(x._replace(zero_points=-x.zero_points)), "")
        elif op in LAYERS and has_one_scale(inputs[0]):
            _check_layer(op, result, *inputs)
