"""Rules for products, normalisations and reductions."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kestrel.graph import shapes
from kestrel.graph.node import Array, Node
from kestrel.interop.onnx.arithmetic import add
from kestrel.interop.onnx.builder import Builder, Value, constant, integers, rule, settled
from kestrel.interop.onnx.movement import transposed


def _is_matrix(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 2


def _swapped(x: Value) -> Value:
    rank = len(x.shape)
    return x if rank < 2 else transposed(x, [*range(rank - 2), rank - 1, rank - 2])


@rule("MatMul")
def _matmul(b: Builder, x: Value, y: Value) -> Node:
    if isinstance(x, Node) and _is_matrix(y):
        return b.dense(x, constant(y, "weight"))
    if isinstance(y, Node) and _is_matrix(x):
        return b.node(_swapped(b.dense(b.node(_swapped(y)), constant(x, "weight").T)))
    return b.node(x) @ b.node(y)


def _scaled(b: Builder, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return b.folded(b.node(x) * factor) if isinstance(x, np.ndarray) else b.node(x) * factor


@rule("Gemm")
def _gemm(
    b: Builder,
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    product = _matmul(b, _swapped(x) if transA else x, _scaled(b, _swapped(y) if transB else y, alpha))
    return product if bias is None or beta == 0 else add(b, product, _scaled(b, bias, beta))


@rule("BatchNormalization", note="constant statistics", training_mode=(0,), spatial=(1,))
def _batch_normalization(b: Builder, x: Value, *given: Value, epsilon: float = 1e-5, momentum: float = 0.9) -> Node:
    """Momentum applies only while training."""
    if b.output_count > 1:
        raise ValueError("it is in training mode")
    gamma, beta, mean, variance = (constant(each, "statistics").astype(np.float64) for each in given)
    scale, node = gamma / np.sqrt(variance + epsilon), b.node(x)
    product, channels = b.products.get(node), (-1, *[1] * (len(node.shape) - 2))
    if product and b.sole_reader and product.axis == 1:
        weight: Array = b.parameters[product.weight][2]
        bias = b.parameters[product.bias][2] if product.bias else 0
        folded = b.layer(b.kinds[product.weight], product.run, (weight * scale).astype(np.float32), axis=1)
        return b.node(add(b, folded, ((bias - mean) * scale + beta).astype(np.float32).reshape(channels)))
    return (node - mean.reshape(channels)) * scale.reshape(channels) + beta.reshape(channels)


def _from_axis(x: Node, axis: int) -> list[int]:
    return list(range(shapes.checked_axis(axis, x.shape), len(x.shape)))


@rule("LayerNormalization", stash_type=(1,))
def _layer_normalization(
    b: Builder, x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> list[Node]:
    node = b.node(x)
    mean = node.mean(_from_axis(node, axis), keepdims=True)
    centred = node - mean
    inverse = 1 / ((centred * centred).mean(_from_axis(node, axis), keepdims=True) + epsilon).apply("sqrt")
    result = centred * inverse * b.node(scale)
    return [result if bias is None else result + b.node(bias), mean, inverse]


@rule("InstanceNormalization")
def _instance_normalization(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Node:
    gamma, beta = (b.node(each).reshape(-1, *[1] * (len(x.shape) - 2)) for each in (scale, bias))
    return _layer_normalization(b, x, gamma, beta, axis=2, epsilon=epsilon)[0]


@rule("RMSNormalization", stash_type=(1,))
def _rms_normalization(b: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5) -> Node:
    node = b.node(x)
    return node / ((node * node).mean(_from_axis(node, axis), keepdims=True) + epsilon).apply("sqrt") * b.node(scale)


def _along(x: Node, axis: int, op: str) -> Node:
    return x.moveaxis(axis, -1).apply(op).moveaxis(-1, axis)


def _softmax(op: str, kestrel_op: str) -> None:
    @rule(op)
    def softmax(b: Builder, x: Value, *, axis: int | None = None) -> Node:
        node = b.node(x)
        if b.opset >= 13:
            return _along(node, -1 if axis is None else axis, kestrel_op)
        first = shapes.checked_axis(1 if axis is None else axis, node.shape)  # it took all the axes from here as one
        rows = node.reshape(*node.shape[:first], shapes.merged(node.shape[first:]))
        return rows.apply(kestrel_op).reshape(node.shape)


_softmax("Softmax", "softmax")
_softmax("LogSoftmax", "log_softmax")


def _arg_extreme(op: str, sign: Callable[[Node], Node]) -> None:
    @rule(op, note="gives int32")
    def arg_extreme(b: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
        node = sign(b.node(x))
        axis = shapes.checked_axis(axis, node.shape)
        if select_last_index:  # the largest of the winners' positions
            length = shapes.length(node.shape[axis])
            b.spend(length)
            if length > 2**24:
                raise ValueError(f"select_last_index needs at most {2**24:,} elements, got {length:,}")
            positions = np.arange(length).reshape(-1, *[1] * (len(node.shape) - axis - 1))
            node = node.apply("equal", node.max(axis, keepdims=True)) * positions
        result = _along(node, axis, "argmax")
        return result if keepdims else result.reshape(node.shape[:axis] + node.shape[axis + 1 :])


_arg_extreme("ArgMax", operator.pos)
_arg_extreme("ArgMin", operator.neg)


def _reduction(op: str, lower: Callable[[Node, list[int]], Node], fold: Callable[..., Any] | None = None) -> None:
    """`lower` keeps the reduced axes. `fold` is for integer constants."""

    @rule(op)
    def reduction(
        b: Builder,
        x: Value,
        given: Value | None = None,
        *,
        axes: list[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        listed = (axes or []) if given is None else integers(given, "axes")
        chosen = sorted({shapes.checked_axis(axis, x.shape) for axis in listed})
        chosen = chosen if chosen or noop_with_empty_axes else list(range(len(x.shape)))
        if fold and isinstance(x, np.ndarray) and x.dtype != np.float32:
            b.spend(x.size)
            return settled(fold(x, axis=tuple(chosen), keepdims=bool(keepdims)))
        result = lower(b.node(x), chosen)
        return result if keepdims else result.reshape([dim for i, dim in enumerate(x.shape) if i not in chosen])


def _sum(x: Node, axes: list[int]) -> Node:
    return x.sum(axes, keepdims=True)


def _log_sum_exp(x: Node, axes: list[int]) -> Node:
    limit = float(np.finfo(np.float32).max)  # an infinite shift would make NaN of an infinite result
    shift = x.max(axes, keepdims=True).apply("maximum", -limit).apply("minimum", limit)
    return _sum((x - shift).apply("exp"), axes).apply("log") + shift


def _product(x: Node, axes: list[int]) -> Node:
    """Each axis is multiplied by halves."""
    for axis in axes:
        length, odd = x.shape[axis], []
        if not isinstance(length, int) or length == 0:
            raise ValueError(f"it multiplies along axis {axis} of shape {x.shape}")
        while length > 1:
            part, half = functools.partial(x.apply, "slice", axis=axis, step=1), length // 2
            odd += [part(start=length - 1, count=1)] * (length % 2)
            x, length = part(start=0, count=half) * part(start=half, count=half), half
        x = functools.reduce(operator.mul, odd, x)
    return x


_reduction("ReduceSum", _sum, np.sum)
_reduction("ReduceProd", _product, np.prod)
_reduction("ReduceMean", lambda x, axes: x.mean(axes, keepdims=True))
_reduction("ReduceMax", lambda x, axes: x.max(axes, keepdims=True), np.max)
_reduction("ReduceMin", lambda x, axes: x.min(axes, keepdims=True), np.min)
_reduction("ReduceL1", lambda x, axes: _sum(abs(x), axes))
_reduction("ReduceL2", lambda x, axes: _sum(x * x, axes).apply("sqrt"))
_reduction("ReduceSumSquare", lambda x, axes: _sum(x * x, axes))
_reduction("ReduceLogSum", lambda x, axes: _sum(x, axes).apply("log"))
_reduction("ReduceLogSumExp", _log_sum_exp)
