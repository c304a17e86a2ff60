"""The planner: a fused graph becomes a flat list of steps, with an offset for every buffer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kestrel.graph import shapes
from kestrel.graph.node import OPS, Array, Node, topological_order
from kestrel.graph.passes import source_of
from kestrel.graph.placement import align, place
from kestrel.graph.shapes import Shape
from kestrel.graph.storage import Buffer, Panels, Target, View, WeightLayout, row_major


class Step(NamedTuple):
    op: str
    out: View
    operands: tuple[View, ...]
    attributes: Mapping[str, Any]


class Port(NamedTuple):
    """An input or output. Its buffer has the batch first, wherever `shape`, the caller's, has it."""

    name: str
    shape: Shape
    dtype: str
    buffer: Buffer


class Roots(NamedTuple):
    """What a plan computes. Besides the outputs, the values of `costs` and `gradients` stay in the scratch."""

    outputs: Sequence[Node] = ()
    costs: Sequence[Node] = ()
    gradients: Sequence[Node] = ()
    updates: Sequence[Node] = ()


def _has_zeros(node: Node) -> bool:
    source = source_of(node)
    stages = source.attributes["stages"] if source.op == "product" else ()
    op = stages[-1][0] if stages else source.op
    return op == "input" or (op in OPS and OPS[op].zeros)


class Plan:
    """Steps in three parts: forward, backward, and updates, which alone change weights.

    Views (reshape, transpose, slice, broadcast) take no step. A copy is made only for a kernel that cannot follow
    their strides.
    """

    def __init__(
        self,
        inputs: Mapping[str, Node],
        output_names: Sequence[str],
        roots: Roots,
        weights: WeightLayout,
        target: Target,
        rows: int,
    ) -> None:
        self.weights, self.target, self.rows = weights, target, rows
        self.steps: list[Step] = []
        self.constants = bytearray()
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self._views: dict[Node, View] = {}
        self._packed: dict[Node, View] = {}  # constant matrices, in panels
        self._lowered: set[Node] = set()
        self._pinned: list[Buffer] = []  # alive from the first step to the last
        self._past_forward = False

        for name, node in inputs.items():
            self._add_input(name, node)
        for name, node in zip(output_names, roots.outputs, strict=True):
            self._add_output(name, node)
        self.costs = [self._keep(node) for node in roots.costs]
        self.forward_end, self._past_forward = len(self.steps), True
        self.gradients = [self._keep(node) for node in roots.gradients]
        self._lower_all([source for update in roots.updates for source in update.inputs])
        self.backward_end = len(self.steps)
        self._lower_all(roots.updates)
        self.scratch_bytes = self._place()

    def __str__(self) -> str:
        def text(view: View) -> str:
            return f"{view.buffer.region}@{view.buffer.offset + 4 * view.offset}{view.shape}"

        return "\n".join(
            f"{text(step.out)} = {step.op}({', '.join(map(text, step.operands))}) {step.attributes or ''}".rstrip()
            for step in self.steps
        )

    def _add_input(self, name: str, node: Node) -> None:
        axis = node.batch_axis or 0
        stored = self._new(node.shape[axis : axis + 1] + node.shape[:axis] + node.shape[axis + 1 :])
        strides = stored.strides[1 : axis + 1] + stored.strides[:1] + stored.strides[axis + 1 :]
        stored.buffer.port = len(self.inputs)
        self._views[node] = stored._replace(shape=node.shape, strides=strides)
        self._lowered.add(node)
        self.inputs.append(Port(name, node.shape, node.dtype, stored.buffer))

    def _add_output(self, name: str, node: Node) -> None:
        buffer = self._keep(node)
        buffer.port = len(self.inputs) + len(self.outputs)
        self.outputs.append(Port(name, node.shape, node.dtype, buffer))

    def _keep(self, node: Node) -> Buffer:
        """A scratch buffer that holds just this value, with the batch first."""
        node = node.moveaxis(node.batch_axis, 0) if node.batch_axis else node
        self._lower_all([node])
        view = self._contiguous(self._strided(node))
        whole = view.buffer.region == "scratch" and view.buffer.size == 4 * shapes.size(node.shape, self.rows)
        return view.buffer if whole and view.buffer.port is None else self._copy(view).buffer

    def _lower_all(self, roots: Sequence[Node]) -> None:
        for node in topological_order(roots, self._lowered):
            self._lowered.add(node)
            if node.op not in ("constant", "parameter") and not self._transposes_panels(node):
                self._views[node] = self._lower(node)

    def _new(self, shape: Shape) -> View:
        return row_major(Buffer("scratch", 4 * shapes.size(shape, self.rows)), shape, self.rows)

    def _emit(self, op: str, out: View, *operands: View, **attributes: Any) -> View:
        if shapes.size(out.shape):
            self.steps.append(Step(op, out, operands, attributes))
        return out

    def _constant(self, array: Array) -> Buffer:
        buffer = Buffer("constants", array.nbytes, len(self.constants))
        self.constants += array.tobytes().ljust(align(array.nbytes, self.target.alignment), b"\0")
        return buffer

    def _copy(self, view: View) -> View:
        return self._emit("copy", self._new(view.shape), view)

    def _contiguous(self, view: View) -> View:
        in_order = view.long_strides() == row_major(view.buffer, view.shape, self.rows).long_strides()
        return view if in_order else self._copy(view)

    def _vector(self, node: Node, shape: Shape, steps: tuple[int, ...] = (0, 1)) -> View:
        """The node's value at `shape`, with one of `steps` between the elements that a vector kernel loads together."""
        view = self._strided(node)
        if (view.broadcast_to(shape).long_strides() or [1])[-1] not in steps:
            view = self._copy(view)
        return view.broadcast_to(shape)

    def _in_panels(self, node: Node) -> bool:
        return node.op == "parameter" and node in self.weights.matrices

    def _transposes_panels(self, node: Node) -> bool:
        return node.op == "transpose" and self._in_panels(node.inputs[0]) and node.attributes["axes"] == (1, 0)

    def _strided(self, node: Node) -> View:
        """Constants and parameters get a strided view only when something other than a product asks for one."""
        if node not in self._views:
            if node.op == "constant":
                self._views[node] = row_major(self._constant(node.array), node.shape, self.rows)
            elif self._in_panels(node):
                self._views[node] = self._unpack(node)
            elif node.op == "parameter":
                self._views[node] = row_major(self.weights.places[node][0], node.shape, self.rows)
            else:
                self._views[node] = self._lower(node)
        return self._views[node]

    def _unpack(self, parameter: Node) -> View:
        (buffer, panels), out = self.weights.places[parameter], self._new(parameter.shape)
        for left, count, cols, stride in panels.parts():
            shape = (count, panels.rows, cols)
            stored = View(buffer, left * panels.rows, shape, (panels.rows * stride, stride, 1))
            self._emit("copy", View(out.buffer, left, shape, (cols, panels.cols, 1)), stored)
        return out

    def _right_matrix(self, node: Node) -> View:
        if self._in_panels(node):
            return View(self.weights.places[node][0], 0, node.shape, (0, 0), "panels")
        if self._transposes_panels(node):
            return View(self.weights.places[node.inputs[0]][0], 0, node.shape, (0, 0), "transposed_panels")
        if node.op == "constant" and node.array.ndim == 2 and node.array.size and np.isfinite(node.array).all():
            if node not in self._packed:
                panels = Panels(node.array.shape[0], node.array.shape[1], self.target)
                packed = np.zeros(panels.size, np.uint8)
                panels.pack(node.array, packed)
                self._packed[node] = View(self._constant(packed), 0, node.shape, (0, 0), "panels")
            return self._packed[node]
        return self._strided(node)

    def _product(self, op: str, out: View, left: Node, right: Node, rest: Sequence[Node], **attributes: Any) -> View:
        a, b = self._strided(left), self._right_matrix(right)
        a, b = (x.broadcast_to(out.shape[:-2] + x.shape[-2:]) for x in (a, b))
        extras = []
        for i, node in enumerate(rest):
            view = self._strided(node)
            steps = (1,) if i == 0 and attributes["bias"] else (0, 1)
            fits = node.shape[-1:] in ((), (1,)) or view.strides[-1] in steps
            extras.append((view if fits else self._copy(view)).broadcast_to(out.shape))
        # Skipping a zero of a drops 0 * b, so b must be finite, or be a gradient, whose overflow is caught elsewhere.
        skips = _has_zeros(left) and (b.layout != "strided" or self._past_forward)
        return self._emit(op, out, a, b, *extras, may_skip_zeros=skips, **attributes)

    def _reshape(self, view: View, shape: Shape) -> View:
        if [dim for dim in shape if dim != 1] == [dim for dim in view.shape if dim != 1]:
            strides = iter(view.long_strides())
            return view._replace(shape=shape, strides=tuple(0 if dim == 1 else next(strides) for dim in shape))
        view = self._contiguous(view)
        return row_major(view.buffer, shape, self.rows, view.offset)

    def _lower(self, node: Node) -> View:
        """Emit the steps for one node, and return where its value lies."""
        attributes = node.attributes
        if node.op in ("learn", "update"):
            buffer, panels = self.weights.places[node.inputs[0]]
            out = View(buffer, 0, (panels.rows, panels.cols), (0, 0), "panels")
            if node.op == "learn":
                return self._product("learn", out, node.inputs[1], node.inputs[2], (), bias=False, stages=())
            gradient = self._reshape(self._contiguous(self._strided(node.inputs[1])), out.shape)
            return self._emit("update", out, gradient, **attributes)
        if node.op == "product":
            return self._product("product", self._new(node.shape), *node.inputs[:2], node.inputs[2:], **attributes)
        if node.op == "slot":  # filled from outside the plan, which runs its forward part many times to do so
            view = self._new(node.shape)
            self._pinned += [view.buffer, *(port.buffer for port in self.inputs)]
            return view
        if OPS[node.op].view:
            view = self._strided(node.inputs[0])
            if node.op == "transpose":
                return view._replace(shape=node.shape, strides=tuple(view.strides[i] for i in attributes["axes"]))
            if node.op == "slice":
                return view.sliced(**attributes)
            return view.broadcast_to(node.shape) if node.op == "broadcast" else self._reshape(view, node.shape)

        out = self._new(node.shape)
        if node.op == "concatenate":
            axis, start = attributes["axis"], 0
            for part in node.inputs:
                count = shapes.length(part.shape[axis])
                self._emit("copy", out.sliced(axis, start, count, 1), self._strided(part))
                start += count
        elif node.op == "unslice":
            self._emit("copy", out, self._strided(Node.constant(0)).broadcast_to(node.shape))
            where = {key: value for key, value in attributes.items() if key != "length"}
            self._emit("copy", out.sliced(**where), self._strided(node.inputs[0]))
        elif OPS[node.op].elementwise:
            self._emit(node.op, out, *[self._vector(source, node.shape) for source in node.inputs])
        else:
            self._emit(node.op, out, *[self._vector(x, x.shape, (1,)) for x in node.inputs], **attributes)
        return out

    def _place(self) -> int:
        end = len(self.steps)
        lifetimes = {port.buffer: (-1, -1) for port in self.inputs}
        for i, step in enumerate(self.steps):
            for view in (step.out, *step.operands):
                if view.buffer.region == "scratch":
                    lifetimes[view.buffer] = lifetimes.get(view.buffer, (i, i))[0], i
        for buffer in [port.buffer for port in self.outputs] + self.costs + self.gradients:
            lifetimes[buffer] = lifetimes.get(buffer, (end, end))[0], end
        lifetimes.update((buffer, (-1, end)) for buffer in self._pinned)
        if sum(buffer.size for buffer in lifetimes) >= 2**62:
            raise MemoryError(f"a batch of {self.rows} rows needs more memory than can be addressed")
        offsets = place([buffer.size for buffer in lifetimes], list(lifetimes.values()), self.target.alignment)
        for buffer, offset in zip(lifetimes, offsets, strict=True):
            buffer.offset = offset
        return max((buffer.offset + buffer.size for buffer in lifetimes), default=0)
