"""The half of the op table that has axes: products, reductions and rearrangements."""

import operator
from typing import Any

import numpy as np

from kestrel.graph import shapes
from kestrel.graph.elementwise import keep, unbroadcast
from kestrel.graph.node import OPS, Array, Node, Op, apply
from kestrel.graph.shapes import Batch, Dim, Shape


def _dim(shape: Shape, axis: int) -> Dim:
    if shapes.checked_axis(axis, shape) != axis:
        raise ValueError(f"an op counts its axis from the front, got {axis}")
    return shape[axis]


def _fixed_dim(shape: Shape, axis: int) -> int:
    dim = _dim(shape, axis)
    if isinstance(dim, Batch):
        raise ValueError(f"axis {axis} of shape {shape} is the batch, which cannot be cut or joined")
    return dim


def _matmul_shape(a: Shape, b: Shape) -> Shape:
    if len(a) < 2 or len(b) < 2 or a[-1] != b[-2]:
        raise ValueError(f"cannot multiply shapes {a} and {b}: the last axis of the first must match the second's rows")
    return shapes.checked_shape((*shapes.broadcast(a[:-2], b[:-2]), a[-2], b[-1]))


def _as_rows(x: Node) -> Node:
    """x as a matrix with the same last axis."""
    x = x.moveaxis(x.batch_axis or 0, 0)
    return x.reshape(shapes.merged(x.shape[:-1]), x.shape[-1])


def _matmul_gradient(g: Node, node: Node, i: int) -> Node:
    a, b = node.inputs
    if i == 0:
        return unbroadcast(g @ b.moveaxis(-1, -2), a.shape)
    if len(b.shape) == 2 and len(a.shape) > 2 and b.batch_axis is None:  # one long product, not a sum of short ones
        return _as_rows(a).T @ _as_rows(g)
    return unbroadcast(a.moveaxis(-1, -2) @ g, b.shape)


OPS["matmul"] = Op(_matmul_shape, _matmul_gradient, reference=np.matmul)


def _sum_shape(x: Shape, *, axis: int) -> Shape:
    _dim(x, axis)
    return shapes.replaced(x, axis, 1)


def _max_shape(x: Shape, *, axis: int) -> Shape:
    if _dim(x, axis) == 0:
        raise ValueError(f"axis {axis} of shape {x} is empty, so it has no largest element")
    return _sum_shape(x, axis=axis)


def _max_gradient(g: Node, node: Node, i: int, *, axis: int) -> Node:
    """Ties share the gradient equally."""
    winners = node.inputs[0].apply("equal", node)
    return winners * (g / winners.sum(axis, keepdims=True))


def _last_axis_shape(x: Shape) -> Shape:
    shapes.checked_axis(-1, x)
    return x


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    result: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


def _cross_entropy_shape(logits: Shape, target: Shape) -> Shape:
    if logits != target:
        raise ValueError(f"cross-entropy needs logits and targets of one shape, got {logits} and {target}")
    return _sum_shape(logits, axis=len(logits) - 1)


def _cross_entropy_gradient(g: Node, node: Node, i: int) -> Node:
    """Targets sum to one along the last axis, so the logits' gradient is softmax minus target, with no Jacobian."""
    logits, target = node.inputs
    log_probabilities = logits.apply("log_softmax")
    return (log_probabilities.apply("exp") - target) * g if i == 0 else -log_probabilities * g


# Reductions keep their axis, with length 1.
OPS["sum"] = Op(
    _sum_shape,
    lambda g, node, i, axis: g.broadcast_to(node.inputs[0].shape),
    reference=lambda x, axis: x.sum(axis, keepdims=True),
)
OPS["max"] = Op(_max_shape, _max_gradient, reference=lambda x, axis: x.max(axis, keepdims=True))
OPS["argmax"] = Op(
    lambda x: _max_shape(x, axis=len(x) - 1), reference=lambda x: x.argmax(-1, keepdims=True), gives="int32"
)
OPS["softmax"] = Op(
    _last_axis_shape,
    lambda g, y, i: y * (g - (g * y).sum(-1, keepdims=True)),
    reference=lambda x: np.exp(_log_softmax(x)),
)
OPS["log_softmax"] = Op(
    _last_axis_shape, lambda g, y, i: g - y.apply("exp") * g.sum(-1, keepdims=True), reference=_log_softmax
)
OPS["cross_entropy"] = Op(
    _cross_entropy_shape,
    _cross_entropy_gradient,
    formula=lambda logits, target: 0 - (logits.apply("log_softmax") * target).sum(-1, keepdims=True),
    internal=True,
)


def _reshape_shape(x: Shape, *, shape: Shape) -> Shape:
    shape = shapes.checked_shape(shape)
    if shapes.merged(shape) != shapes.merged(x):
        raise ValueError(f"cannot reshape {x} to {shape}")
    if shapes.size(x[: shapes.batch_axis(x)]) != shapes.size(shape[: shapes.batch_axis(shape)]):
        raise ValueError(f"reshaping {x} to {shape} would mix the rows of the batch")
    return shape


def _transpose_shape(x: Shape, *, axes: tuple[int, ...]) -> Shape:
    if sorted(axes) != list(range(len(x))):
        raise ValueError(f"{axes} is not an order of the axes of shape {x}")
    return tuple(x[axis] for axis in axes)


def _broadcast_shape(x: Shape, *, shape: Shape) -> Shape:
    shape = shapes.checked_shape(shape)
    if shapes.broadcast(x, shape) != shape:
        raise ValueError(f"cannot broadcast {x} to {shape}")
    return shape


def _slice_shape(x: Shape, *, axis: int, start: int, count: int, step: int) -> Shape:
    dim, last = _fixed_dim(x, axis), operator.index(start) + (operator.index(count) - 1) * operator.index(step)
    if count < 0 or step == 0 or (count and not (0 <= start < dim and 0 <= last < dim)):
        raise ValueError(f"{count} elements from {start} in steps of {step} do not lie in axis {axis} of shape {x}")
    return shapes.replaced(x, axis, count)


def _taken(axis: int, start: int, count: int, step: int) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, start + step * np.arange(count))


def _unslice(x: Array, *, length: int, **where: int) -> Array:
    result = np.zeros((*x.shape[: where["axis"]], length, *x.shape[where["axis"] + 1 :]))
    result[_taken(**where)] = x
    return result


def _concatenate_shape(*parts: Shape, axis: int) -> Shape:
    joined = shapes.replaced(parts[0], axis, sum(_fixed_dim(part, axis) for part in parts))
    if any(shapes.replaced(part, axis, joined[axis]) != joined for part in parts):
        raise ValueError(f"shapes {list(parts)} differ on an axis other than {axis}")
    return joined


def _concatenate_gradient(g: Node, node: Node, i: int, *, axis: int) -> Node:
    start = sum(_fixed_dim(part.shape, axis) for part in node.inputs[:i])
    return g.apply("slice", axis=axis, start=start, count=node.inputs[i].shape[axis], step=1)


OPS["reshape"] = Op(
    _reshape_shape,
    lambda g, node, i, shape: g.reshape(node.inputs[0].shape),
    reference=lambda x, shape: x.reshape(shape),
    view=True,
    takes=None,
)
OPS["transpose"] = Op(
    _transpose_shape,
    lambda g, node, i, axes: g.transpose([axes.index(axis) for axis in range(len(axes))]),
    reference=lambda x, axes: x.transpose(axes),
    view=True,
    takes=None,
)
OPS["broadcast"] = Op(
    _broadcast_shape,
    lambda g, node, i, shape: unbroadcast(g, node.inputs[0].shape),
    reference=np.broadcast_to,
    view=True,
    takes=None,
)
OPS["slice"] = Op(
    _slice_shape,
    lambda g, node, i, **where: g.apply("unslice", length=node.inputs[0].shape[where["axis"]], **where),
    reference=lambda x, **where: x[_taken(**where)],
    view=True,
    takes=None,
)
OPS["unslice"] = Op(  # zeros, with the input where a slice would read
    lambda x, length, **where: shapes.replaced(x, where["axis"], length), reference=_unslice, internal=True
)
OPS["concatenate"] = Op(
    _concatenate_shape, _concatenate_gradient, reference=lambda *parts, axis: np.concatenate(parts, axis), takes=None
)


def _dropout_shape(x: Shape, *, rate: float) -> Shape:
    if not 0 <= rate < 1:
        raise ValueError(f"a dropout rate must be at least 0 and below 1, got {rate}")
    return x


def active_dropout(x: Node, rate: float, stream: int) -> Node:
    """What dropout is while training. Noise has the batch first, so that a short batch fills the front of it."""
    axis = x.batch_axis or 0
    noise = apply("noise", shape=x.moveaxis(axis, 0).shape if axis else x.shape, stream=stream)
    return keep(x * (1 / (1 - rate)), (noise.moveaxis(0, axis) if axis else noise) - rate)


OPS["dropout"] = Op(_dropout_shape, lambda g, node, i, rate: g, formula=lambda x, rate: x)

# Values that the executor supplies
OPS["row_count"] = Op(lambda: (), internal=True)
OPS["noise"] = Op(lambda shape, stream: shape, internal=True)
