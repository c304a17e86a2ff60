"""A plan as the CPU executor's instructions: each step becomes a 2-D kernel call inside a nest of loops."""

from collections.abc import Sequence
from typing import NamedTuple

from kestrel.core.program import TABLES, Base, Kind
from kestrel.graph import shapes
from kestrel.graph.instruction import Extent, Instruction
from kestrel.graph.lowering import Step
from kestrel.graph.plan import Plan, Port
from kestrel.graph.shapes import Batch, Dim
from kestrel.graph.storage import View
from kestrel.kernels.table import Function, IntegerFunction, Layout, Reduction, Window

BASES = {"weights": Base.WEIGHTS, "constants": Base.CONSTANTS, "scratch": Base.SCRATCH}


class Axis(NamedTuple):
    dim: Dim
    strides: tuple[int, ...]  # one for each operand


class EncodedPort(NamedTuple):
    name: str
    shape: tuple[int | None, ...]
    dtype: str
    offset: int


def _extent(dim: Dim) -> Extent:
    return shapes.length(dim), isinstance(dim, Batch)


def axes_of(views: Sequence[View | None], shape: shapes.Shape) -> list[Axis]:
    return [Axis(dim, tuple(view.strides[i] if view else 0 for view in views)) for i, dim in enumerate(shape)]


def merge_axes(axes: Sequence[Axis], operands: int, at_least: int) -> list[Axis]:
    """Drop axes of length 1, and join neighbours that every operand steps through as if they were one."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.dim == 1:
            continue
        if merged and isinstance(axis.dim, int) and merged[-1].strides == tuple(s * axis.dim for s in axis.strides):
            axis = Axis(merged.pop().dim * axis.dim, axis.strides)
        merged.append(axis)
    return [Axis(1, (0,) * operands)] * (at_least - len(merged)) + merged


def _instruction(kind: int, code: int, views: Sequence[View | None], axes: Sequence[Axis]) -> Instruction:
    """The last two axes are the kernel's rows and columns."""
    *outer, rows, cols = axes
    operands = []
    for view, row, col in zip(views, rows.strides, cols.strides, strict=True):
        if view is None:
            operands.append((int(Base.NOWHERE), 0, 0, 0))
        elif view.buffer.port is None:
            operands.append((BASES[view.buffer.region], view.buffer.offset + view.byte_offset, row, col))
        else:
            operands.append((Base.PORTS + view.buffer.port, view.byte_offset, row, col))
    sizes = [view.buffer.itemsize if view else 0 for view in views]
    loops = [(_extent(axis.dim), [size * n for size, n in zip(sizes, axis.strides, strict=True)]) for axis in outer]
    return Instruction(kind, code, [_extent(rows.dim), _extent(cols.dim)], operands, loops)


def _add_tables(operands: list[tuple[int, int, int, int]], x: View) -> None:
    if x.tables:
        operands += [(int(Base.NOWHERE), 0, 0, 0)] * (TABLES - len(operands))
        operands += [(int(Base.CONSTANTS), table.offset, row, 0) for table, row in zip(x.tables, (1, 0), strict=True)]


def _integer(step: Step) -> Instruction:
    """The operands are out, x, y and the settings."""
    x, y = (*step.operands, None)[:2]
    assert x is not None
    views = [step.out, x, y]
    axes = axes_of(views, step.out.shape)
    if step.op == "integer_softmax":
        axes = [*merge_axes(axes[:-1], 3, 1), axes[-1]]
    elif not x.tables:
        axes = merge_axes(axes, 3, 2)
    name = step.op if step.op.upper() in IntegerFunction.__members__ else f"integer_{step.op}"
    instruction = _instruction(Kind.INTEGER, IntegerFunction[name.upper()], views, axes)
    if "settings" in step.attributes:
        instruction.operands.append((int(Base.CONSTANTS), step.attributes["settings"].offset, 0, 0))
    _add_tables(instruction.operands, x)
    if x.tables:
        instruction.extents.append(_extent(x.shape[-1]))
    return instruction


def _product(step: Step) -> Instruction:
    """Also the window kernels, which take the same operands. Theirs, like any with an indirect a, are matrices."""
    a, b, *extras = step.operands if len(step.operands) > 1 else step.operands * 2
    rest = iter(extras)
    bias = next(rest) if step.attributes.get("bias") else None
    stages = [(op, next(rest) if binary else None) for op, binary in step.attributes.get("stages", ())]
    relu = bool(stages) and stages[0][0] == "relu"  # applied in registers
    stages = stages[relu:]
    views = [step.out, a, b, bias, *(operand for _, operand in stages)]
    shape = (*a.shape[:-1], step.out.shape[-1])
    # b has no rows of the result, so where it is shared, the axes outside the rows merge with them.
    *outer, cols = axes_of([*views[:2], b._replace(strides=(*b.strides[:-2], 0, 0)), *views[3:]], shape)
    axes = merge_axes(outer, len(views), 1)
    if axes[-1].strides[2] or axes[-1].strides[3]:
        axes.append(Axis(1, (0,) * len(views)))
    row, col = list(axes[-1].strides), list(cols.strides)
    row[2], col[:3] = b.strides[-2], [1, 1 if a.shape[-1] == 1 and not a.tables else a.strides[-1], b.strides[-1]]
    if cols.dim == 1:
        col[3:] = [0] * len(col[3:])
    windowed = step.op.upper() in Window.__members__
    instruction = _instruction(
        Kind.WINDOW if windowed else Kind[step.op.upper()],
        Window[step.op.upper()] if windowed else Layout[b.layout.upper()],
        views,
        [*axes[:-1], Axis(axes[-1].dim, tuple(row)), Axis(cols.dim, tuple(col))],
    )
    operands = instruction.operands
    for slot, (_, operand) in enumerate(stages, 4):
        operands[slot] = operands[slot] if operand else operands[0]  # a function of x alone is given x for y
    _add_tables(operands, a)
    return instruction._replace(
        extents=[*instruction.extents, _extent(a.shape[-1])],
        stages=[Function[op.upper()] for op, _ in stages],
        relu=relu,
        may_skip_zeros=step.attributes.get("may_skip_zeros", False),
    )


def _reduction(step: Step) -> Instruction:
    (x,) = step.operands
    views = [step.out.broadcast_to(x.shape), x]
    axes = axes_of(views, x.shape)
    axis = step.attributes.get("axis", len(axes) - 1)
    before, after = merge_axes(axes[:axis], 2, 1), merge_axes(axes[axis + 1 :], 2, 0)
    nest = [*before, *after[:-1], axes[axis], *after[-1:]]
    if after:  # the kernel then reduces columns, so the axes before it are loops
        nest = [each for each in nest[:-2] if each.dim != 1] + nest[-2:]
    return _instruction(Kind.REDUCE, Reduction[step.op.upper()], views, nest)


def _encode(step: Step) -> Instruction:
    if step.out.buffer.itemsize == 1 or step.op == "dequantize":
        return _integer(step)
    if step.op in ("product", "learn") or step.op.upper() in Window.__members__:
        return _product(step)
    if step.op.upper() in Reduction.__members__:
        return _reduction(step)
    views = [step.out, *step.operands]
    if step.op == "update":
        return _instruction(Kind.UPDATE, step.attributes["matrix"], views, axes_of(views, step.out.shape))
    if step.op in ("copy", "noise", "row_count"):
        kind, code = Kind[step.op.upper()], step.attributes.get("stream", 0)
    else:
        kind, code, views = Kind.MAP, Function[step.op.upper()], [*views, views[1]][:3]
    return _instruction(kind, code, views, merge_axes(axes_of(views, step.out.shape), len(views), 2))


def _port(port: Port) -> EncodedPort:
    return EncodedPort(port.name, shapes.public(port.shape), port.dtype, port.buffer.offset)


class Encoded:
    """What `Code` is made from."""

    def __init__(self, plan: Plan) -> None:
        self.instructions = [_encode(step) for step in plan.steps]
        self.inputs = [_port(port) for port in plan.inputs]
        self.outputs = [_port(port) for port in plan.outputs]
        self.isa, self.rows, self.constants = plan.target.name, plan.rows, plan.constants
        self.integer_isa = plan.target.integer.name if any(i.kind == Kind.INTEGER for i in self.instructions) else None
        self.part_ends, self.fixed_bytes = (plan.prepare_end, plan.forward_end, plan.backward_end), plan.fixed_bytes
        self.scratch_bytes, self.weight_bytes = plan.scratch_bytes, plan.weights.size
