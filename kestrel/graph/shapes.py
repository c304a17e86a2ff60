"""Shapes, one of whose axes may be the batch."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeAlias

from kestrel.core.arrays import MAX_RANK


class Batch:
    """An axis whose length is `times` the number of rows, which is known only when the graph runs."""

    __slots__ = ("times",)

    def __init__(self, times: int = 1) -> None:
        self.times = times

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Batch) and self.times == other.times

    def __hash__(self) -> int:
        return hash((Batch, self.times))

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, Batch):
            raise ValueError("a value can have only one batch axis")
        return Batch(self.times * other) if other else 0

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "n" if self.times == 1 else f"{self.times}n"


Dim: TypeAlias = int | Batch
Shape: TypeAlias = tuple[Dim, ...]

BATCH = Batch()


def checked_shape(shape: Iterable[Any]) -> Shape:
    dims = tuple(dim if isinstance(dim, Batch) else operator.index(dim) for dim in shape)
    if len(dims) > MAX_RANK:
        raise ValueError(f"a value can have at most {MAX_RANK} axes, got {len(dims)}")
    if any(dim.times < 1 if isinstance(dim, Batch) else dim < 0 for dim in dims):
        raise ValueError(f"shape {dims} has a negative length")
    if sum(isinstance(dim, Batch) for dim in dims) > 1:
        raise ValueError(f"a value can have only one batch axis, got shape {dims}")
    return dims


def batch_axis(shape: Shape) -> int | None:
    return next((axis for axis, dim in enumerate(shape) if isinstance(dim, Batch)), None)


def length(dim: Dim, rows: int = 1) -> int:
    return dim.times * rows if isinstance(dim, Batch) else dim


def size(shape: Shape, rows: int = 1) -> int:
    return math.prod(at(shape, rows))


def merged(shape: Shape) -> Dim:
    """The length of one axis that holds all of these."""
    return size(shape) if batch_axis(shape) is None else BATCH * size(shape)


def replaced(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def checked_axis(axis: SupportsIndex, shape: Shape) -> int:
    """`axis` counted from the front."""
    index = operator.index(axis)
    if not -len(shape) <= index < len(shape):
        raise ValueError(f"axis {index} is out of range for shape {shape}")
    return index % len(shape)


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def broadcast(first: Shape, second: Shape) -> Shape:
    """NumPy's rule. The batch matches only itself and 1."""
    if first == second:
        return first
    rank = max(len(first), len(second))
    pairs = list(zip(padded(first, rank), padded(second, rank), strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(f"shapes {first} and {second} do not broadcast together")
    return checked_shape(b if a == 1 else a for a, b in pairs)


def resolved(wanted: Shape, source: Shape) -> Shape:
    """`wanted` with its -1, if it has one, made to hold the rest of `source`."""
    if -1 not in wanted:
        return wanted
    axis = wanted.index(-1)
    others = replaced(wanted, axis, 1)
    rest = size(source) // max(size(others), 1)
    takes_batch = batch_axis(source) is not None and batch_axis(others) is None
    return replaced(wanted, axis, BATCH * rest if takes_batch else rest)


def at(shape: Shape, rows: int = 1) -> tuple[int, ...]:
    """The shape of the array that a batch of `rows` makes."""
    return tuple([length(dim, rows) for dim in shape])


def public(shape: Shape) -> tuple[int | None, ...]:
    return tuple(None if isinstance(dim, Batch) else dim for dim in shape)
