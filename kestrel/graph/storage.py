"""Where values lie: the target that a plan is for, buffers, views of them, and the layout of the weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from kestrel.graph import shapes
from kestrel.graph.node import Array, Node
from kestrel.graph.placement import align
from kestrel.graph.shapes import Shape


class IntegerGeometry(NamedTuple):
    """How a back end's integer kernels want their weights."""

    name: str
    lanes: int
    panel: int
    offset: int  # that its products take from each activation


class Target(NamedTuple):
    """What a back end asks of a plan."""

    name: str
    alignment: int  # bytes
    lanes: int  # a panel's rows are padded to a multiple of this many elements
    panel: int  # columns in a panel of weights
    kernels: frozenset[str]  # ops that it runs as they are, beyond the primitives
    max_stages: int  # elementwise ops that a product can apply to its result
    max_learn_depth: int  # the longest product that can update weights directly
    integer: IntegerGeometry


class Buffer:
    """Bytes in a region: the network's "weights", or the plan's "constants" or "scratch"."""

    def __init__(
        self, region: Literal["weights", "constants", "scratch"], size: int, offset: int = 0, dtype: str = "float32"
    ) -> None:
        self.region, self.size, self.offset = region, size, offset
        self.dtype, self.itemsize = dtype, np.dtype(dtype).itemsize
        self.port: int | None = None  # an input's or output's buffer may be swapped for the caller's array


class View(NamedTuple):
    """A value as strides into a buffer, in elements.

    A matrix in panels has no strides of its own. Nor has an indirect one: its element (i, j) lies at the sum of
    entry i of its first table and entry j of its second, both int32.
    """

    buffer: Buffer
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    layout: Literal["strided", "panels", "transposed_panels", "indirect"] = "strided"
    tables: tuple[Buffer, ...] = ()

    @property
    def byte_offset(self) -> int:
        return self.offset * self.buffer.itemsize

    def broadcast_to(self, shape: Shape) -> View:
        strides = [0 if dim == 1 else stride for dim, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - len(strides)), *strides))

    def sliced(self, axis: int, start: int, count: int, step: int) -> View:
        strides = list(self.strides)
        strides[axis] *= step if count > 1 else 1
        offset = self.offset + start * self.strides[axis]
        return View(self.buffer, offset, shapes.replaced(self.shape, axis, count), tuple(strides))

    def long_strides(self) -> list[int]:
        """The strides of the axes that are longer than 1, the only ones that matter."""
        return [stride for dim, stride in zip(self.shape, self.strides, strict=True) if dim != 1]


def row_major(buffer: Buffer, shape: Shape, rows: int, offset: int = 0) -> View:
    return View(buffer, offset, shape, tuple(shapes.size(shape[axis + 1 :], rows) for axis in range(len(shape))))


class Panels(NamedTuple):
    """A matrix as panels of columns, one after another, so that a product reads it front to back.

    With one row this is just the row, padded, which is how every parameter that is not a product's matrix lies.
    """

    rows: int
    cols: int
    target: Target

    @property
    def size(self) -> int:
        """In bytes."""
        return 4 * self.rows * align(self.cols, self.target.lanes)

    def parts(self) -> Iterator[tuple[int, int, int, int]]:
        """For the full panels and then the narrow one: the first column, panels, columns in each, and row stride."""
        count, rest = divmod(self.cols, self.target.panel)
        if count:
            yield 0, count, self.target.panel, self.target.panel
        if rest:
            yield self.cols - rest, 1, rest, align(rest, self.target.lanes)

    def views(self, matrix: View, packed: Buffer) -> Iterator[tuple[View, View]]:
        """Matching parts of a strided matrix and of a buffer that holds it in panels."""
        row, col = matrix.strides
        for left, count, cols, stride in self.parts():
            shape = (count, self.rows, cols)
            plain = View(matrix.buffer, matrix.offset + left * col, shape, (cols * col, row, col))
            yield plain, View(packed, left * self.rows, shape, (self.rows * stride, stride, 1))

    def _pairs(self, matrix: Array, packed: Array) -> Iterator[tuple[Array, Array]]:
        for left, count, cols, stride in self.parts():
            stored = packed.view(np.float32)[left * self.rows :][: count * self.rows * stride]
            plain = matrix[:, left : left + count * cols].reshape(self.rows, count, cols)
            yield plain.swapaxes(0, 1), stored.reshape(count, self.rows, stride)[..., :cols]

    def pack(self, array: Array, packed: Array) -> None:
        for plain, stored in self._pairs(array.reshape(self.rows, self.cols), packed):
            stored[...] = plain

    def unpack(self, packed: Array) -> Array:
        matrix = np.empty((self.rows, self.cols), np.float32)
        for plain, stored in self._pairs(matrix, packed):
            plain[...] = stored
        return matrix


class WeightLayout:
    """The place of each parameter in a network's weights. An optimizer's moments lie the same way."""

    def __init__(self, parameters: Iterable[Node], nodes: Iterable[Node], target: Target) -> None:
        self.matrices = {  # those that products read, whose last axis makes the columns
            node.inputs[1]
            for node in nodes
            if (node.op == "conv" or (node.op == "matmul" and len(node.inputs[1].shape) == 2))
            and node.inputs[1].op == "parameter"
        }
        self.places: dict[Node, tuple[Buffer, Panels]] = {}
        self.size = 0
        for parameter in parameters:
            rows = shapes.size(parameter.shape[:-1]) if parameter in self.matrices else 1
            panels = Panels(rows, shapes.size(parameter.shape) // rows, target)
            self.places[parameter] = Buffer("weights", panels.size, self.size), panels
            self.size += align(panels.size, target.alignment)

    def pack(self, arrays: Sequence[Array]) -> Array:
        packed = np.zeros(self.size, np.uint8)
        for (buffer, panels), array in zip(self.places.values(), arrays, strict=True):
            panels.pack(array, packed[buffer.offset : buffer.offset + buffer.size])
        return packed

    def unpack(self, packed: Array) -> list[Array]:
        return [
            panels.unpack(packed[buffer.offset : buffer.offset + buffer.size]).reshape(shapes.at(parameter.shape))
            for parameter, (buffer, panels) in self.places.items()
        ]
