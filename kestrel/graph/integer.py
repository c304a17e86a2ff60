"""The ops of quantized networks. A real value is scale * (level - zero point), with levels from 0 to 255.

Their references are exact, and say what every back end must give, bit for bit.
"""

import math
from typing import Any

import numpy as np

from kestrel.graph import shapes
from kestrel.graph.convolution import Ints, windows
from kestrel.graph.node import OPS, Array, Node, Op
from kestrel.graph.passes import source_of
from kestrel.graph.shapes import Shape

LEVELS = 256
MAX_SHIFT = 22  # past the 32 bits that a product drops; a zero point shifted this far still fits an int32
SOFTMAX_BITS = 22  # of the largest exponential, so that 256 times it fits an int32
SMALLEST_SCALE, LARGEST_SCALE = 1e-30, 1e30


def _check_levels(*levels: int) -> None:
    if any(type(level) is not int or not 0 <= level < LEVELS for level in levels):
        raise ValueError(f"a zero point or a bound is a whole number from 0 to 255, got {levels}")


def _check_bounds(low: int, high: int) -> None:
    _check_levels(low, high)
    if low > high:
        raise ValueError(f"the lower bound, {low}, is above the upper one, {high}")


def _scaled_shape(x: Shape, *, scale: float, zero_point: int) -> Shape:
    _check_levels(zero_point)
    if not SMALLEST_SCALE <= scale <= LARGEST_SCALE:
        raise ValueError(f"a scale must lie from {SMALLEST_SCALE} to {LARGEST_SCALE}, got {scale}")
    return x


def quantized(x: Any, scale: float, zero_point: int) -> Array:
    """In float32, as the kernels do it: halves round up, and a NaN becomes 0."""
    with np.errstate(all="ignore"):
        level = np.asarray(x, np.float32) * np.float32(1 / scale) + np.float32(zero_point + 0.5)
    return np.asarray(np.where(level > 0, np.minimum(level, 255), 0), np.uint8)


def dequantized(levels: Array, scale: float, zero_point: int) -> Array:
    return np.asarray((levels.astype(np.float32) - np.float32(zero_point)) * np.float32(scale))


def _lookup_shape(x: Shape, table: Shape) -> Shape:
    if table != (LEVELS,):
        raise ValueError(f"a table has {LEVELS} entries, got shape {table}")
    return x


def _layer_shape(
    op: str, x: Shape, w: Shape, *channels: Shape, zero_point: int, low: int, high: int, **window: Ints
) -> Shape:
    _check_levels(zero_point)
    _check_bounds(low, high)
    shape = OPS[op].shape(x, w, **window)
    if channels != (w[-1:],) * 3 or (op == "matmul" and len(w) != 2) or shapes.batch_axis(x):
        raise ValueError(f"weights of shape {w} need the batch first, and a bias, multiplier and shift for each column")
    return shape


def _layer(
    op: str,
    x: Array,
    w: Array,
    bias: Array,
    multiplier: Array,
    shift: Array,
    *,
    zero_point: int,
    low: int,
    high: int,
    **window: Ints,
) -> Array:
    """The rounding rule: (sum * multiplier + half) >> (32 + shift), where half is 1 << (31 + shift)."""
    x, w = x.astype(np.float64), w.astype(np.float64)  # exact, and quick to multiply
    if op == "matmul":
        sums = x @ w
    elif op == "conv":
        sums = np.tensordot(windows(x, w.shape[:-2], **window), w.reshape(-1, *w.shape[-2:]), 2)
    else:
        sums = (windows(x, w.shape[:-1], **window) * w.reshape(-1, w.shape[-1])).sum(-2)
    sums = (sums + bias).astype(np.int64).astype(np.int32).astype(np.int64)
    bits = 32 + shift.astype(np.int64)
    result: Array = np.clip((sums * multiplier.astype(np.int64) + (1 << (bits - 1)) >> bits) + zero_point, low, high)
    return result


def _define_layer(op: str) -> None:
    OPS[f"integer_{op}"] = Op(
        lambda *inputs, **attributes: _layer_shape(op, *inputs, **attributes),
        reference=lambda *inputs, **attributes: _layer(op, *inputs, **attributes),
        takes=("uint8", "int8", "int32", "int32", "int8"),
        tables=True,
    )


def _add_shape(a: Shape, b: Shape, *, multipliers: Ints, offset: int, shift: int, low: int, high: int) -> Shape:
    _check_bounds(low, high)
    whole = all(type(n) is int for n in (*multipliers, offset, shift))
    if (
        not whole
        or len(multipliers) != 2
        or not 0 <= shift < 31
        or 255 * sum(map(abs, multipliers)) + abs(offset) >= 2**31
    ):
        raise ValueError("the multipliers and the offset of an integer sum must be whole, and keep it within an int32")
    return shapes.broadcast(a, b)


def _add(a: Array, b: Array, *, multipliers: Ints, offset: int, shift: int, low: int, high: int) -> Array:
    total: Array = a.astype(np.int64) * multipliers[0] + b.astype(np.int64) * multipliers[1] + offset
    return (total >> shift).clip(low, high)


def _softmax_shape(x: Shape, powers: Shape, *, one: int) -> Shape:
    _check_levels(one - 1)
    return OPS["softmax"].shape(_lookup_shape(x, powers))


def _softmax(x: Array, powers: Array, *, one: int) -> Array:
    terms = powers.astype(np.int64)[(x.max(-1, keepdims=True) - x).astype(np.intp)]
    total = terms.sum(-1, keepdims=True)
    return np.asarray(np.minimum((terms * one + total // 2) // total, 255))


def largest_power(classes: int) -> int:
    """The most that an exponential may be, so that a row's sum of them fits an int32."""
    return min(2**SOFTMAX_BITS, (2**31 - 1) // classes)


_BEFORE = frozenset(OPS)
OPS["quantize"] = Op(_scaled_shape, reference=quantized, gives="uint8")
OPS["dequantize"] = Op(_scaled_shape, reference=dequantized, takes="uint8", gives="float32")
OPS["lookup"] = Op(
    _lookup_shape, reference=lambda x, table: table[x.astype(np.intp)], takes=("uint8", "uint8"), tables=True
)
OPS["integer_add"] = Op(_add_shape, reference=_add, takes="uint8")
OPS["integer_softmax"] = Op(_softmax_shape, reference=_softmax, takes=("uint8", "int32"), tables=True)
OPS["nan_flag"] = Op(  # NaN for a row that holds one, and otherwise 0: what integers cannot carry goes round them
    lambda x: OPS["sum"].shape(x, axis=len(x) - 1),
    reference=lambda x: np.where(np.isnan(x).any(-1, keepdims=True), math.nan, 0),
)
# Says, for losses and accuracy, what an output was before it was quantized: a softmax if `exclusive`, or else sigmoids.
OPS["probabilities"] = Op(lambda x, *, exclusive: {0: x, 1: x}[exclusive], formula=lambda x, exclusive: x)
for _op in ("matmul", "conv", "depthwise"):
    _define_layer(_op)

# Users see signed levels, 128 lower.
OPS["to_signed"] = Op(lambda x: x, reference=lambda x: x - 128.0, takes="uint8", gives="int8", internal=True)
OPS["to_unsigned"] = Op(lambda x: x, reference=lambda x: x + 128.0, takes="int8", gives="uint8", internal=True)

LAYERS = ("integer_matmul", "integer_conv", "integer_depthwise")
NAMES = frozenset(OPS) - _BEFORE


def check_tables(node: Node) -> None:
    """Refuse values that no shape rule sees, and that a kernel would divide or shift by."""
    if any(table.op != "constant" for table in node.inputs[1:]):
        raise ValueError(f"the weights and tables of {node.op} must be constants")
    last = node.inputs[-1].array
    if node.op in LAYERS and not (last.min() >= 1 and last.max() <= MAX_SHIFT and node.inputs[-2].array.min() >= 0):
        raise ValueError(f"{node.op} needs shifts from 1 to {MAX_SHIFT}, and multipliers from 0 up")
    if node.op == "integer_softmax" and not (
        last[0] > 0 <= last.min() and last.max() <= largest_power(shapes.length(node.shape[-1]))
    ):
        raise ValueError("the exponentials of an integer softmax must be positive, and small enough to add up")


def bare(output: Node) -> Node:
    """A quantized network's output before its NaN flags are added and it is marked as probabilities."""
    while output.op == "probabilities" or (output.op == "add" and source_of(output.inputs[1]).op == "nan_flag"):
        output = output.inputs[0]
    return output
