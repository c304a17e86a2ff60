"""The half of the op table that has axes: products, reductions and rearrangements."""

import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from kestrel.graph import shapes
from kestrel.graph.elementwise import unbroadcast
from kestrel.graph.node import OPS, Array, Node, Op, apply
from kestrel.graph.shapes import Batch, Dim, Shape

PAD_MODES = ("constant", "reflect", "edge", "wrap")
MAX_PADDED = 2**24  # elements, in the modes that list where each one comes from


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


def as_rows(x: Node) -> Node:
    """x as a matrix with the same last axis."""
    x = x.moveaxis(x.batch_axis or 0, 0)
    return x.reshape(shapes.merged(x.shape[:-1]), x.shape[-1])


def _matmul_gradient(g: Node, node: Node, i: int) -> Node:
    a, b = node.inputs
    if i == 0:
        return unbroadcast(g @ b.moveaxis(-1, -2), a.shape)
    if len(b.shape) == 2 and len(a.shape) > 2 and b.batch_axis is None:  # one long product, not a sum of short ones
        return as_rows(a).T @ as_rows(g)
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


def _indices(start: int, count: int, step: int) -> Array:
    """A single element's step may be of any size, even one that NumPy cannot hold."""
    return start + (step if count > 1 else 1) * np.arange(count)


def _taken(axis: int, start: int, count: int, step: int) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, _indices(start, count, step))


def _slice_gradient(g: Node, node: Node, i: int, *, axis: int, start: int, count: int, step: int) -> Node:
    starts, steps = (shapes.replaced((rest,) * len(g.shape), axis, given) for rest, given in ((0, start), (1, step)))
    return g.apply("pad", shape=node.inputs[0].shape, starts=starts, steps=steps, value=0.0)


def _placements(x: Shape, shape: Shape, starts: Sequence[int], steps: Sequence[int]) -> list[dict[str, Any]]:
    """The slices of the padded value that hold x."""
    axes = enumerate(zip(x, shape, starts, steps, strict=True))
    return [
        {"axis": axis, "start": start, "count": count, "step": step}
        for axis, (count, dim, start, step) in axes
        if (count, start, step) != (dim, 0, 1)
    ]


def _pad_shape(x: Shape, *, shape: Shape, starts: Sequence[int], steps: Sequence[int], value: float) -> Shape:
    shape = shapes.checked_shape(shape)
    for where in _placements(x, shape, starts, steps):
        _slice_shape(shape, **where)
    float(value)
    return shape


def _pad_gradient(g: Node, node: Node, i: int, *, value: float, **layout: Any) -> Node:
    for where in _placements(node.inputs[0].shape, **layout):
        g = g.apply("slice", **where)
    return g


def _pad(x: Array, *, shape: Sequence[int], starts: Sequence[int], steps: Sequence[int], value: float) -> Array:
    result = np.full(shape, value, x.dtype)
    result[np.ix_(*map(_indices, starts, x.shape, steps))] = x
    return result


def _concatenate_shape(*parts: Shape, axis: int) -> Shape:
    joined = shapes.replaced(parts[0], axis, sum(_fixed_dim(part, axis) for part in parts))
    if any(shapes.replaced(part, axis, joined[axis]) != joined for part in parts):
        raise ValueError(f"shapes {list(parts)} differ on an axis other than {axis}")
    return joined


# Where each part of a concatenation starts. Adding them up anew for each part would take time in their square.
_starts: weakref.WeakKeyDictionary[Node, list[int]] = weakref.WeakKeyDictionary()


def _concatenate_gradient(g: Node, node: Node, i: int, *, axis: int) -> Node:
    if node not in _starts:
        _starts[node] = [0, *itertools.accumulate(_fixed_dim(part.shape, axis) for part in node.inputs)]
    return g.apply("slice", axis=axis, start=_starts[node][i], count=node.inputs[i].shape[axis], step=1)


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
    _slice_gradient,
    reference=lambda x, **where: x[_taken(**where)],
    view=True,
    takes=None,
)
# `value`, with x where a slice on each axis would read
OPS["pad"] = Op(_pad_shape, _pad_gradient, reference=_pad, takes=None)
OPS["concatenate"] = Op(
    _concatenate_shape, _concatenate_gradient, reference=lambda *parts, axis: np.concatenate(parts, axis), takes=None
)


def pad(x: Node, margins: Sequence[tuple[int, int]], mode: str = "constant", value: float = 0.0) -> Node:
    """x with elements before and after it on each axis: `value`, or by NumPy's "reflect", "edge" or "wrap"."""
    if len(margins) != len(x.shape) or any(margin < 0 for pair in margins for margin in pair):
        raise ValueError(f"padding for shape {x.shape} must be two counts from 0 up for each axis, got {list(margins)}")
    if mode not in PAD_MODES:
        raise ValueError(f"the padding mode must be one of {PAD_MODES}, got {mode!r}")
    shape = tuple(_fixed_dim(x.shape, i) + sum(pair) if any(pair) else x.shape[i] for i, pair in enumerate(margins))
    if shape == x.shape:
        return x
    if mode == "constant":
        starts = tuple(before for before, _ in margins)
        return x.apply("pad", shape=shape, starts=starts, steps=(1,) * len(shape), value=float(value))
    if shapes.size(shape) > MAX_PADDED:
        raise ValueError(f"padding {x.shape} to {shape} makes more than {MAX_PADDED:,} elements")
    for axis, pair in enumerate(margins):
        if any(pair):
            x = take(x, runs_of(np.pad(np.arange(_fixed_dim(x.shape, axis)), pair, cast(Any, mode)).tolist()), axis)
    return x


def runs_of(indices: Sequence[int]) -> list[tuple[int, int, int]]:
    """The start, count and step of each evenly spaced run. The step of a repeated index is 0."""
    runs, first = [], 0
    while first < len(indices):
        step = indices[first + 1] - indices[first] if first + 1 < len(indices) else 1
        end = first + 1
        while end < len(indices) and indices[end] - indices[end - 1] == step:
            end += 1
        runs.append((indices[first], end - first, step))
        first = end
    return runs or [(0, 0, 1)]


def take(x: Node, runs: Sequence[tuple[int, int, int]], axis: int) -> Node:
    """The entries at these runs of indices, from 0 up. Each run is one slice."""
    parts = []
    for start, count, step in runs:
        part = x.apply("slice", axis=axis, start=start, count=count if step else 1, step=step or 1)
        parts.append(part.broadcast_to(shapes.replaced(x.shape, axis, count)))
    return parts[0] if len(parts) == 1 else apply("concatenate", *parts, axis=axis)


def _tiles(share: Node) -> tuple[int, int] | None:
    """The one axis that a share pads with zeros at its ends, and where along it the share starts."""
    if share.op != "pad" or share.attributes["value"] or set(share.attributes["steps"]) != {1}:
        return None
    axes = [axis for axis, dim in enumerate(share.shape) if dim != share.inputs[0].shape[axis]]
    return (axes[0], share.attributes["starts"][axes[0]]) if len(axes) == 1 else None


def add_up(shares: Sequence[Node]) -> Node:
    """The sum of a value's gradients. Those of slices that tile it are joined instead, which is linear in its size."""
    tiles = [(*place, share.inputs[0]) for share in shares if (place := _tiles(share))]
    if 1 < len(tiles) == len(shares):
        tiles.sort(key=lambda tile: tile[:2])
        axis = tiles[0][0]
        edges = [0, *itertools.accumulate(shapes.length(part.shape[axis]) for _, _, part in tiles)]
        if [tile[:2] for tile in tiles] == [(axis, edge) for edge in edges[:-1]] and edges[-1] == shares[0].shape[axis]:
            return apply("concatenate", *(part for _, _, part in tiles), axis=axis)
    return functools.reduce(operator.add, shares)


# Values that the executor supplies
OPS["row_count"] = Op(lambda: (), internal=True)
OPS["noise"] = Op(lambda shape, stream: shape, internal=True)
