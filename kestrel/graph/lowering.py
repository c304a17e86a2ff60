"""Turns the nodes of a fused graph into steps on buffers.

Views (reshape, transpose, slice, broadcast) take no step. A copy is made only for a kernel that cannot follow their
strides.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kestrel.graph import shapes
from kestrel.graph.node import OPS, Array, Node, topological_order
from kestrel.graph.passes import fuse, source_of
from kestrel.graph.placement import align
from kestrel.graph.shapes import Shape
from kestrel.graph.storage import Buffer, Panels, Target, View, WeightLayout, row_major


class Step(NamedTuple):
    op: str
    out: View
    operands: tuple[View, ...]
    attributes: Mapping[str, Any]


def _has_zeros(node: Node) -> bool:
    source = source_of(node)
    stages = source.attributes["stages"] if source.op == "product" else ()
    op = stages[-1][0] if stages else source.op
    return op == "input" or (op in OPS and OPS[op].zeros)


def _matrix_of(node: Node) -> tuple[Node, bool]:
    """The value whose rows, all but its last axis, this node has; and whether as columns instead."""
    transposed = node.op == "transpose" and node.attributes["axes"] == (1, 0)
    node = node.inputs[0] if transposed else node
    flattened = node.op == "reshape" and len(node.shape) == 2 and node.shape[-1:] == node.inputs[0].shape[-1:]
    return node.inputs[0] if flattened else node, transposed


class Lowering:
    """A back end with other kernels than the CPU's gives the planner a subclass."""

    ports_in_scratch = True  # if not, steps read and write the caller's arrays alone
    prepares = True  # whether steps that read no input can run ahead of time, and leave their results in memory

    @staticmethod
    def fused(roots: Sequence[Node], target: Target, rows: int) -> list[Node]:
        """The last pass, which makes the nodes that this class lowers."""
        return fuse(roots, target.kernels, target.max_stages, target.max_learn_depth, rows)

    def __init__(self, weights: WeightLayout, target: Target, rows: int) -> None:
        self.weights, self.target, self.rows = weights, target, rows
        self.steps: list[Step] = []
        self.constants = bytearray()
        self.slots: list[Buffer] = []  # filled from outside the plan
        self.past_forward = False
        self._views: dict[Node, View] = {}
        self._panels: dict[Node, View] = {}
        self._tables: dict[tuple[Any, ...], Buffer] = {}
        self._lowered: set[Node] = set()
        self._varying: set[Node] = set()  # all but the values that come from weights and constants alone

    def add_input(self, node: Node) -> Buffer:
        """Its buffer has the batch first."""
        axis = node.batch_axis or 0
        stored = self._new(node.shape[axis : axis + 1] + node.shape[:axis] + node.shape[axis + 1 :], node.dtype)
        strides = stored.strides[1 : axis + 1] + stored.strides[:1] + stored.strides[axis + 1 :]
        self._views[node] = stored._replace(shape=node.shape, strides=strides)
        self._lowered.add(node)
        self._varying.add(node)
        return stored.buffer

    def keep(self, node: Node) -> Buffer:
        """A scratch buffer that holds just this value, with the batch first."""
        node = node.moveaxis(node.batch_axis, 0) if node.batch_axis else node
        self.lower([node])
        view = self._contiguous(self._strided(node))
        whole = view.buffer.region == "scratch" and view.buffer.size == view.buffer.itemsize * shapes.size(
            node.shape, self.rows
        )
        return view.buffer if whole and view.buffer.port is None else self._copy(view).buffer

    def lower(self, roots: Sequence[Node]) -> None:
        for node in topological_order(roots, self._lowered):
            self._lowered.add(node)
            if (
                node.op in ("noise", "row_count", "slot")
                or node.batch_axis is not None
                or not self._varying.isdisjoint(node.inputs)
            ):
                self._varying.add(node)
            # A product reads these as they lie, so they get a strided view only if something else asks for one.
            matrix, _ = _matrix_of(node)
            if (
                node.op not in ("constant", "parameter")
                and matrix.op != "patches"
                and matrix not in self.weights.matrices
            ):
                self._views[node] = self._lower(node)

    def _new(self, shape: Shape, dtype: str = "float32") -> View:
        size = np.dtype(dtype).itemsize * shapes.size(shape, self.rows)
        return row_major(Buffer("scratch", size, 0, dtype), shape, self.rows)

    def _emit(self, op: str, out: View, *operands: View, **attributes: Any) -> View:
        if shapes.size(out.shape):
            self.steps.append(Step(op, out, operands, attributes))
        return out

    def _constant(self, array: Array) -> Buffer:
        buffer = Buffer("constants", array.nbytes, len(self.constants), array.dtype.name)
        self.constants += array.tobytes().ljust(align(array.nbytes, self.target.alignment), b"\0")
        return buffer

    def _copy(self, view: View) -> View:
        return self._emit("copy", self._new(view.shape, view.buffer.dtype), view)

    def _fill(self, out: View, value: float) -> View:
        return self._emit("copy", out, self._strided(Node.constant(value, out.buffer.dtype)).broadcast_to(out.shape))

    def _contiguous(self, view: View) -> View:
        in_order = view.long_strides() == row_major(view.buffer, view.shape, self.rows).long_strides()
        return view if in_order else self._copy(view)

    def _reshape(self, view: View, shape: Shape) -> View:
        if [dim for dim in shape if dim != 1] == [dim for dim in view.shape if dim != 1]:
            strides = iter(view.long_strides())
            return view._replace(shape=shape, strides=tuple(0 if dim == 1 else next(strides) for dim in shape))
        view = self._contiguous(view)
        return row_major(view.buffer, shape, self.rows, view.offset)

    def _as_matrix(self, view: View) -> View:
        shape = (shapes.merged(view.shape[:-1]), view.shape[-1])
        if not any(stride for dim, stride in zip(view.shape[:-1], view.strides, strict=False) if dim != 1):
            return view._replace(shape=shape, strides=(0, view.strides[-1]))
        return self._reshape(view, shape)

    def _vector(self, node: Node, shape: Shape, steps: tuple[int, ...] = (0, 1)) -> View:
        """The node's value at `shape`, with one of `steps` between the elements that a vector kernel loads together."""
        view = self._strided(node)
        if (view.broadcast_to(shape).long_strides() or [1])[-1] not in steps:
            view = self._copy(view)
        return view.broadcast_to(shape)

    def _along_columns(self, node: Node, steps: tuple[int, ...] = (1,)) -> View:
        """The same for a kernel whose vectors always lie along the last axis."""
        view = self._strided(node)
        return view if node.shape[-1:] in ((), (1,)) or view.strides[-1] in steps else self._copy(view)

    def _strided(self, node: Node) -> View:
        if node not in self._views:
            if node.op == "constant":
                self._views[node] = row_major(self._constant(node.array), node.shape, self.rows)
            elif node in self.weights.matrices:
                buffer, panels = self.weights.places[node]
                self._views[node] = self._new(node.shape)
                for plain, stored in panels.views(self._as_matrix(self._views[node]), buffer):
                    self._emit("copy", plain, stored)
            elif node.op == "parameter":
                self._views[node] = row_major(self.weights.places[node][0], node.shape, self.rows)
            else:
                self._views[node] = self._lower(node)
        return self._views[node]

    def _right_matrix(self, node: Node) -> View:
        """In panels if it does not vary with the input, so that it is packed once for all the products that read it."""
        matrix, transposed = _matrix_of(node)
        if len(node.shape) == 2 and matrix in self.weights.matrices:
            layout: Any = "transposed_panels" if transposed else "panels"
            return View(self.weights.places[matrix][0], 0, node.shape, (0, 0), layout)
        if len(node.shape) != 2 or node in self._varying or not shapes.size(node.shape):
            return self._strided(node)
        if node not in self._panels:
            panels = Panels(shapes.length(node.shape[0]), shapes.length(node.shape[1]), self.target)
            if node.op == "constant":
                packed = np.zeros(panels.size, np.uint8)
                panels.pack(node.array, packed)
                buffer = self._constant(packed.view(np.float32))
            else:
                buffer = Buffer("scratch", panels.size)
                for plain, stored in panels.views(self._strided(node), buffer):
                    self._emit("copy", stored, plain)
            self._panels[node] = View(buffer, 0, node.shape, (0, 0), "panels")
        return self._panels[node]

    def _offsets(self, shape: Shape, strides: Sequence[int]) -> Array:
        """The offset of each element of a strided value."""
        axes = list(zip(shapes.at(shape, self.rows), strides, strict=True))
        if max(shapes.size(shape, self.rows), sum((n - 1) * abs(stride) for n, stride in axes)) >= 2**31:
            raise MemoryError(f"a convolution takes under 2^31 values at once; a batch of {self.rows} has more")
        return functools.reduce(np.add.outer, [(np.arange(n) * stride).astype(np.int32) for n, stride in axes])

    def _table(self, shape: Shape, strides: Sequence[int]) -> Buffer:
        if (shape, strides) not in self._tables:
            self._tables[shape, strides] = self._constant(self._offsets(shape, strides))
        return self._tables[shape, strides]

    def _windows(self, x: View, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> View:
        """x as (batch, *windows, *kernel, channels), whose elements overlap."""
        first, *space, last = x.strides
        counts = [
            (n - (k - 1) * d - 1) // s + 1
            for n, k, s, d in zip(shapes.at(x.shape[1:-1]), kernel, stride, dilation, strict=True)
        ]
        steps = [step * factor for factors in (stride, dilation) for step, factor in zip(space, factors, strict=True)]
        return View(x.buffer, x.offset, (x.shape[0], *counts, *kernel, x.shape[-1]), (first, *steps, last))

    def _indirect(self, windows: View, channels: bool, transposed: bool = False) -> View:
        """A matrix with a row for each window, and a column for each tap or for each channel of each tap."""
        split = len(windows.shape) // 2
        parts = [slice(split), slice(split, None if channels else -1)][:: -1 if transposed else 1]
        rows, cols = (self._table(windows.shape[part], windows.strides[part]) for part in parts)
        shape = tuple(shapes.merged(windows.shape[part]) for part in parts)
        return View(windows.buffer, windows.offset, shape, (0, 0), "indirect", (rows, cols))

    def _product(
        self, op: str, out: View, inputs: Sequence[Node], bias: bool = False, stages: Any = (), window: Any = None
    ) -> View:
        left, right, *rest = inputs
        matrix, transposed = _matrix_of(left)
        if window is not None:
            op, b = "depthwise", self._as_matrix(self._along_columns(right))
            a = self._indirect(self._windows(self._along_columns(left), shapes.at(right.shape[:-1]), **window), False)
        elif matrix.op == "patches":
            a = self._indirect(self._windows(self._strided(matrix.inputs[0]), **matrix.attributes), True, transposed)
            b = self._right_matrix(right)
        else:
            a, b = (
                x.broadcast_to(out.shape[:-2] + x.shape[-2:]) for x in (self._strided(left), self._right_matrix(right))
            )
        extras = [
            self._along_columns(x, (1,) if bias and i == 0 else (0, 1)).broadcast_to(out.shape)
            for i, x in enumerate(rest)
        ]
        flat, *extras = [self._as_matrix(view) if a.tables and len(view.shape) > 2 else view for view in (out, *extras)]
        # Skipping a zero of a drops 0 * b, so b must be finite, or be a gradient, whose overflow is caught elsewhere.
        finite = np.isfinite(right.array).all() if right.op == "constant" else b.buffer.region == "weights"
        skips = _has_zeros(left) and not a.tables and bool(finite or self.past_forward)
        self._emit(op, flat, a, b, *extras, bias=bias, stages=stages, may_skip_zeros=skips)
        return out

    def _pooling(self, node: Node) -> View:
        """These have a product's operands: the windows, then a row of weights or gradients for each column."""
        source, *gradient = node.inputs
        scatters = node.op == "max_pool_gradient"  # into a buffer that must lie like its input
        x = self._contiguous(self._strided(source)) if scatters else self._along_columns(source)
        a = self._indirect(self._windows(x, **node.attributes), False, node.op == "depthwise_gradient")
        b = [self._as_matrix(self._along_columns(g)) for g in gradient]
        out = self._fill(self._new(node.shape), 0) if scatters else self._new(node.shape, node.dtype)
        self._emit("depthwise" if node.op == "depthwise_gradient" else node.op, self._as_matrix(out), a, *b)
        return out

    def _update(self, node: Node) -> View:
        parameter, *sources = node.inputs
        buffer, panels = self.weights.places[parameter]
        out = View(buffer, 0, (panels.rows, panels.cols), (0, 0), "panels")
        if node.op == "learn":
            return self._product("learn", out, sources)
        value = self._reshape(self._contiguous(self._strided(sources[0])), out.shape)
        if node.op == "update":
            return self._emit("update", out, value, matrix=len(parameter.shape) > 1)
        for plain, stored in panels.views(value, buffer):
            self._emit("copy", stored, plain)
        return out

    def _pad(self, x: View, shape: Shape, starts: Sequence[int], steps: Sequence[int], value: float) -> View:
        inside = out = self._new(shape, x.buffer.dtype)
        gaps = any(abs(step) != 1 for step in steps)
        if gaps:
            self._fill(out, value)
        for axis, (dim, start, step) in enumerate(zip(x.shape, starts, steps, strict=True)):
            if isinstance(dim, int):
                low = start if step > 0 else start - dim + 1
                for first, count in ((0, low), (low + dim, shapes.length(shape[axis]) - low - dim)):
                    if count > 0 and not gaps:
                        self._fill(inside.sliced(axis, first, count, 1), value)
                inside = inside.sliced(axis, start, dim, step)
        self._emit("copy", inside, x)
        return out

    def _view(self, node: Node) -> View:
        view = self._strided(node.inputs[0])
        if node.op == "transpose":
            return view._replace(shape=node.shape, strides=tuple(view.strides[i] for i in node.attributes["axes"]))
        if node.op == "slice":
            return view.sliced(**node.attributes)
        if node.op == "patches":
            view = self._windows(view, **node.attributes)
        return view.broadcast_to(node.shape) if node.op == "broadcast" else self._reshape(view, node.shape)

    def _lower(self, node: Node) -> View:
        """Emit the steps for one node, and return where its value lies."""
        if node.op in ("learn", "update", "assign"):
            return self._update(node)
        if node.op == "product":
            return self._product("product", self._new(node.shape), node.inputs, **node.attributes)
        if node.op in ("max_pool", "max_pool_gradient", "depthwise_gradient"):
            return self._pooling(node)
        if node.op == "pad":
            return self._pad(self._strided(node.inputs[0]), **node.attributes)
        if node.op == "patches" or (node.op in OPS and OPS[node.op].view):
            return self._view(node)
        out = self._new(node.shape, node.dtype)
        if node.op == "slot":
            self.slots.append(out.buffer)
        elif node.op == "concatenate":
            axis, start = node.attributes["axis"], 0
            for part in node.inputs:
                count = shapes.length(part.shape[axis])
                self._emit("copy", out.sliced(axis, start, count, 1), self._strided(part))
                start += count
        elif OPS[node.op].elementwise:
            self._emit(node.op, out, *[self._vector(source, node.shape) for source in node.inputs])
        else:
            self._emit(node.op, out, *[self._vector(x, x.shape, (1,)) for x in node.inputs], **node.attributes)
        return out
