"""Rules for ops that make constants and shapes, or only move elements. Most take any kind of value."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kestrel.graph import passes, shapes, structural
from kestrel.graph.node import Array, Node, apply
from kestrel.graph.shapes import Batch, Shape
from kestrel.interop.onnx.builder import (
    NODE_ELEMENTS,
    Builder,
    Labels,
    Parts,
    Value,
    constant,
    dimensions,
    integers,
    rule,
    settled,
)
from kestrel.interop.onnx.reader import Body

INDEX_NOTE = "constant indices, or class labels by ArgMax"
SEQUENCE_NOTE = "a sequence is only split and picked from"


def _movable(x: Value) -> Any:
    if isinstance(x, Labels | Parts):
        raise ValueError("it needs a tensor of numbers, and got class labels or a sequence")
    return x


def reshaped(b: Builder, x: Value, shape: Sequence[Any]) -> Value:
    if isinstance(x, Labels):
        return x._replace(indices=x.indices.reshape(shape))
    if isinstance(x, np.ndarray):
        b.spend(x.size * (not x.flags.c_contiguous))
        return x.reshape(integers(np.array(shape, object), "shape"))
    return b.node(x).reshape(shape)


def transposed(x: Value, order: Sequence[int]) -> Value:
    result: Value = _movable(x).transpose(order)
    return result


def _sliced(x: Value, axis: int, part: slice) -> Value:
    result = _movable(x)[(*[slice(None)] * axis, part)]
    return settled(result) if isinstance(result, np.ndarray) else result


def _broadcast(b: Builder, x: Value, shape: Shape) -> Value:
    if isinstance(x, np.ndarray) and shapes.batch_axis(shape) is None:
        b.spend(shapes.size(shape))
        return np.broadcast_to(x, shapes.at(shape))
    return b.node(x).broadcast_to(shape)


@rule("Constant")
def _constant(
    b: Builder,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Array:
    for given, dtype in ((value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8")):
        if given is not None:
            return np.array(given, dtype)
    return constant(value, "value")


@rule("ConstantOfShape")
def _constant_of_shape(b: Builder, shape: Value, *, value: Array | None = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return _broadcast(b, fill, shapes.checked_shape(dimensions(shape, "shape")))


@rule("Range", note="constants only", stash_type=(1,))
def _range(b: Builder, *given: Value) -> Array:
    start, limit, step = (constant(each, "range").reshape(()) for each in given)
    if object in (start.dtype, limit.dtype, step.dtype):
        raise ValueError("it counts the rows")
    count = max(-int((start.item() - limit.item()) // step.item()), 0)
    b.spend(count)
    return np.asarray(start + np.arange(count) * step, start.dtype)


@rule("Shape")
def _shape(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Array:
    return settled(np.array(x.shape[start:end], object))


@rule("Size")
def _size(b: Builder, x: Value) -> Array:
    return settled(np.array(shapes.merged(x.shape), object))


@rule("Identity")
def _identity(b: Builder, x: Value) -> Value:
    return x


@rule("If", note="a condition that folds to a constant")
def _if(b: Builder, condition: Value, *captured: Value, then_branch: Body, else_branch: Body) -> Body:
    """The importer lowers the branch in this node's place."""
    return then_branch if constant(condition, "condition").item() else else_branch


@rule("Dropout", note="not in training mode; stays off in fine-tuning")
def _dropout(
    b: Builder, x: Value, rate: Value | None = None, training: Value | None = None, *, ratio: float = 0.5, seed: int = 0
) -> list[Value]:
    if training is not None and constant(training, "training_mode") and (rate is None or constant(rate, "ratio")):
        raise ValueError("it is in training mode")
    return [x, _broadcast(b, np.array(True), x.shape)] if b.output_count > 1 else [x]


@rule("Reshape")
def _reshape(b: Builder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    wanted = [x.shape[i] if dim == 0 and not allowzero else dim for i, dim in enumerate(dimensions(shape, "shape"))]
    axis = shapes.batch_axis(x.shape)
    if b.one_row and axis is not None and shapes.batch_axis(tuple(wanted)) is None:
        # The file spells the batch as 1. Any 1 that keeps the rows apart will do, and the nearest is the likeliest.
        known = shapes.resolved(tuple(wanted), shapes.at(x.shape))
        before = shapes.size(x.shape[:axis])
        ones = [i for i, dim in enumerate(known) if dim == 1 and shapes.size(known[:i]) == before]
        if ones:
            wanted = list(shapes.replaced(known, min(ones, key=lambda i: abs(i - axis)), shapes.BATCH))
    return reshaped(b, x, wanted)


@rule("Flatten")
def _flatten(b: Builder, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == len(x.shape) else shapes.checked_axis(axis, x.shape)
    return reshaped(b, x, [shapes.merged(x.shape[:axis]), shapes.merged(x.shape[axis:])])


@rule("Squeeze")
def _squeeze(b: Builder, x: Value, given: Value | None = None, *, axes: list[int] | None = None) -> Value:
    listed = axes if given is None else integers(given, "axes")
    if not listed and shapes.batch_axis(x.shape) is not None:
        raise ValueError("it has no axes, so its result's rank depends on the number of rows")
    chosen = {shapes.checked_axis(axis, x.shape) for axis in listed or [i for i, d in enumerate(x.shape) if d == 1]}
    if any(x.shape[axis] != 1 for axis in chosen):
        raise ValueError(f"axes {sorted(chosen)} of shape {x.shape} do not all have length 1")
    return reshaped(b, x, [dim for axis, dim in enumerate(x.shape) if axis not in chosen])


@rule("Unsqueeze")
def _unsqueeze(b: Builder, x: Value, given: Value | None = None, *, axes: list[int] | None = None) -> Value:
    listed = integers(axes if given is None else given, "axes")
    ranked, shape = shapes.checked_shape((1,) * (len(x.shape) + len(listed))), list(x.shape)
    for axis in sorted(shapes.checked_axis(axis, ranked) for axis in listed):
        shape.insert(axis, 1)
    return reshaped(b, x, shape)


@rule("Transpose")
def _transpose(b: Builder, x: Value, *, perm: list[int] | None = None) -> Value:
    return transposed(x, range(len(x.shape))[::-1] if perm is None else perm)


@rule("Expand")
def _expand(b: Builder, x: Value, shape: Value) -> Value:
    return _broadcast(b, x, shapes.broadcast(x.shape, shapes.checked_shape(dimensions(shape, "shape"))))


@rule("Tile")
def _tile(b: Builder, x: Value, repeats: Value) -> Value:
    for axis, (dim, count) in enumerate(zip(x.shape, dimensions(repeats, "repeats"), strict=True)):
        if count != 1:
            if isinstance(dim, Batch):
                raise ValueError("it repeats the batch")
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            spread = _broadcast(b, reshaped(b, x, (*before, 1, dim, *after)), (*before, count, dim, *after))
            x = reshaped(b, spread, (*before, count * dim, *after))
    return x


@rule("Concat")
def _concat(b: Builder, *parts: Value, axis: int) -> Value:
    axis = shapes.checked_axis(axis, parts[0].shape)
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts):
        b.spend(sum(array.size for array in arrays))
        return np.concatenate(arrays, axis)
    nodes = [b.node(part) for part in parts if 0 not in part.shape] or [b.node(parts[0])]
    batch = next((node.batch_axis for node in nodes if node.batch_axis is not None), None)
    if b.one_row and batch is not None:  # each row gets its own copy of a part that has no batch
        nodes = [node.broadcast_to(shapes.replaced(node.shape, batch, shapes.BATCH)) for node in nodes]
    return nodes[0] if len(nodes) == 1 else apply("concatenate", *nodes, axis=axis)


def _fixed_length(x: Value, axis: int) -> int:
    length = x.shape[axis]
    if isinstance(length, Batch):
        raise ValueError(f"it picks rows from the batch, axis {axis} of shape {x.shape}")
    return length


def _pieces(b: Builder, x: Value, axis: int, sizes: list[int]) -> list[Value]:
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ValueError(f"it cannot split a length of {x.shape[axis]} into {sizes!s:.80}")
    b.spend(len(sizes), NODE_ELEMENTS)
    return [_sliced(x, axis, slice(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@rule("Split")
def _split(
    b: Builder,
    x: Value,
    given: Value | None = None,
    *,
    axis: int = 0,
    split: list[int] | None = None,
    num_outputs: int | None = None,
) -> list[Value]:
    axis = shapes.checked_axis(axis, x.shape)
    length, count = _fixed_length(x, axis), b.output_count
    most = -(-length // count)
    sizes = split if given is None else integers(given, "split")
    sizes = sizes or [max(min(most, length - i * most), 0) for i in range(count)]
    if len(sizes) != count or num_outputs not in (None, count):
        raise ValueError(f"it has {count} outputs for {num_outputs or len(sizes)} parts")
    return _pieces(b, x, axis, sizes)


@rule("SplitToSequence", note=SEQUENCE_NOTE)
def _split_to_sequence(b: Builder, x: Value, given: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Parts:
    axis = shapes.checked_axis(axis, x.shape)
    length, sizes = _fixed_length(x, axis), [1] if given is None else integers(given, "split")
    if given is None or not given.shape:
        b.spend(length // sizes[0], NODE_ELEMENTS)
        sizes = [min(sizes[0], length - start) for start in range(0, length, sizes[0])]
    pieces = _pieces(b, x, axis, sizes)
    return Parts([_squeeze(b, piece, axes=[axis]) for piece in pieces] if given is None and not keepdims else pieces)


@rule("SequenceAt", note=SEQUENCE_NOTE)
def _sequence_at(b: Builder, parts: Parts, position: Value) -> Any:
    return parts.values[integers(position, "position")[0]]


@rule("Slice")
def _slice(
    b: Builder,
    x: Value,
    *given: Value | None,
    starts: list[int] | None = None,
    ends: list[int] | None = None,
    axes: list[int] | None = None,
) -> Value:
    first, last, along, strides = (*given, None, None)[:4] if given else (starts, ends, axes, None)
    begins = integers(first, "starts")
    if len(begins) > len(x.shape):
        raise ValueError(f"it has {len(begins)} starts for shape {x.shape}")
    for start, end, axis, step in zip(
        begins,
        dimensions(last, "ends"),
        range(len(begins)) if along is None else integers(along, "axes"),
        [1] * len(begins) if strides is None else integers(strides, "steps"),
        strict=True,
    ):
        axis = shapes.checked_axis(axis, x.shape)
        dim = x.shape[axis]
        whole = dim.times if isinstance(dim, Batch) and b.one_row else 2**31 - 1  # the least end that means "all"
        if (start, step) == (0, 1) and (end == dim or (isinstance(end, int) and end >= whole)):
            continue
        if isinstance(end, Batch):
            raise ValueError("its end depends on the number of rows")
        # A start before the front is clamped to the first element, even going backwards, where Python takes none.
        x = _sliced(x, axis, slice(max(start, -_fixed_length(x, axis)), end, step))
    return x


def _looked_up(table: Value, indices: Node) -> Labels:
    if not isinstance(table, np.ndarray) or table.ndim != 1 or table.dtype == object or indices.dtype != "int32":
        raise ValueError("its indices come at run time, which is supported only for looking up class labels")
    source = passes.source_of(indices)
    if source.op != "argmax" or shapes.length(source.inputs[0].shape[-1]) > len(table):
        raise ValueError(f"its indices may lie past its {len(table)} class labels")
    return Labels(indices, table)


@rule("Gather", note=INDEX_NOTE)
def _gather(b: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    if isinstance(indices, Node):
        return _looked_up(x, indices)
    axis = shapes.checked_axis(axis, x.shape)
    length, chosen = _fixed_length(x, axis), constant(indices, "indices")
    if chosen.dtype.kind != "i" or not ((-length <= chosen) & (chosen < length)).all():
        raise ValueError(f"its indices must be constant integers within axis {axis} of shape {x.shape}")
    shape = (*x.shape[:axis], *chosen.shape, *x.shape[axis + 1 :])
    if isinstance(x, np.ndarray):
        b.spend(shapes.size(shape))
        return settled(x.take(chosen, axis))
    b.spend(chosen.size, 16)  # as Python's integers
    runs = structural.runs_of((chosen.ravel() % length).tolist())
    b.spend(len(runs), NODE_ELEMENTS)
    return reshaped(b, structural.take(b.node(x), runs, axis), shape)


@rule("GatherND", note="constant indices")
def _gather_nd(b: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    """A Gather on the indexed axes, taken as one."""
    chosen = constant(indices, "indices")
    b.spend(chosen.size, batch_dims + 1)
    columns = [*np.indices(chosen.shape[:-1], sparse=True)[:batch_dims], *np.moveaxis(chosen, -1, 0)]
    lengths = [_fixed_length(x, axis) for axis in range(len(columns))]
    flat = np.ravel_multi_index([i + (i < 0) * length for i, length in zip(columns, lengths, strict=True)], lengths)
    return _gather(b, reshaped(b, x, (math.prod(lengths), *x.shape[len(lengths) :])), np.asarray(flat))


@rule("ArrayFeatureExtractor", note=INDEX_NOTE)
def _array_feature_extractor(b: Builder, x: Value, indices: Value) -> Value:
    result = _gather(b, x, reshaped(b, indices, [-1]), axis=-1)
    return reshaped(b, result, (1, *result.shape)) if len(x.shape) == 1 else result


@rule("ZipMap", note="gives a rows-by-classes array")
def _zip_map(
    b: Builder, x: Value, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Value:
    b.set_classes(classlabels_strings or classlabels_int64s)
    if x.shape[-1] != len(b.classes):
        raise ValueError(f"it has {len(b.classes)} class labels for shape {x.shape}")
    return x
