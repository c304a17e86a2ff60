"""A step as a kernel sees it: a result of rows and columns, and for a fold or a product a third axis, the depth."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kestrel.graph import shapes
from kestrel.graph.encode import Axis, merge_axes
from kestrel.graph.lowering import Step
from kestrel.graph.shapes import Batch, Dim, Shape
from kestrel.graph.storage import Buffer, View, row_major

FOLDS = ("sum", "max")  # of one operand, or for "sum" of the product of two
PROCESSORS = 128  # about as many as a large GPU has, so as many programs as keep it busy
SPLIT_TILE = 64 * 64  # results that one program of a long product makes
LEAST_PART = 256  # of a depth that is split; less would not pay for adding the parts up


class Access(NamedTuple):
    """Where each element of a value lies in a buffer. A row's number counts through all of the `rows` axes."""

    buffer: Buffer
    offset: int
    rows: tuple[tuple[Dim, int], ...]  # lengths and strides
    col: int
    depth: int = 0

    @property
    def by_row(self) -> bool:
        return any(stride for _, stride in self.rows)

    def depth_as_columns(self) -> Access | None:
        """The same elements as the step that made them would write them."""
        return None if self.col else self._replace(col=self.depth, depth=0)


@dataclass(eq=False)
class Work:
    """`op` is elementwise, one of FOLDS, "product", "update", "assign", "noise", "row_count" or "tally".

    With `parts`, each of that many programs takes `depth` of the `whole` depth, and has a result of its own.
    """

    op: str
    rows: Dim
    cols: int
    out: Access
    operands: tuple[Access, ...]
    depth: int = 0  # at the planned rows
    whole: Dim = 0
    parts: int = 1
    number: int = 0  # of a stream of noise or a cost; for an update, whether it is a matrix's


def _arranged(op: str, shape: Shape, views: Sequence[View], depths: Sequence[int] = ()) -> Work:
    """The batch becomes the first of the row axes. The views have `shape`, and the result's comes first."""
    batch = shapes.batch_axis(shape)
    order = sorted(range(len(shape)), key=lambda axis: axis != batch)
    last = order.pop() if order and order[-1] != batch else None
    cols = 1 if last is None else shapes.length(shape[last])
    accesses = []
    for view, depth in zip(views, [0, *depths] if depths else [0] * len(views), strict=True):
        axes = merge_axes([Axis(shape[axis], (view.strides[axis],)) for axis in order], 1, 0)
        col = view.strides[last] if last is not None and cols > 1 else 0
        accesses.append(Access(view.buffer, view.offset, tuple((dim, stride) for dim, (stride,) in axes), col, depth))
    return Work(op, shapes.merged(tuple(shape[axis] for axis in order)), cols, accesses[0], tuple(accesses[1:]))


def _without(view: View, axis: int, shape: Shape) -> View:
    return view._replace(shape=shapes.replaced(view.shape, axis % len(view.shape), 1)).broadcast_to(shape)


def _fold(op: str, out: View, folded: Sequence[tuple[View, int]], rows: int) -> Work:
    """Each operand comes with the axis that is folded away."""
    whole = folded[0][0].shape[folded[0][1]]
    views = [_without(view, axis, out.shape) for view, axis in folded]
    work = _arranged(op, out.shape, [out, *views], [view.strides[axis] * (whole != 1) for view, axis in folded])
    work.depth, work.whole = shapes.length(whole, rows), whole
    if len(folded) == 2 and work.cols > 1:
        for a, b in (work.operands, work.operands[::-1]):
            if not a.col and not b.by_row:  # otherwise each row has a matrix of its own
                work.op, work.operands = "product", (a, b)
                break
    return work


def _split(work: Work, out: View, rows: int) -> list[Work]:
    """A long sum with few results is shared out, and its parts are added in a fixed order, never by atomics."""
    size = shapes.size(out.shape)
    parts = min(work.depth // LEAST_PART, -(-2 * PROCESSORS * SPLIT_TILE // max(size, SPLIT_TILE)))
    brief = isinstance(work.whole, int) and work.depth < 16 * LEAST_PART  # so that a layer keeps its epilogue
    if isinstance(work.rows, Batch) or parts < 2 or brief:
        return [work]
    work.depth = -(-work.depth // (parts * LEAST_PART)) * LEAST_PART
    work.parts = -(-shapes.length(work.whole, rows) // work.depth)
    stacked = row_major(Buffer("scratch", 4 * work.parts * size), (work.parts, *out.shape), rows)
    work.out = _arranged("copy", out.shape, [stacked._replace(shape=out.shape, strides=stacked.strides[1:])]).out
    whole = out._replace(shape=(1, *out.shape), strides=(0, *out.strides))
    return [work, _fold("max" if work.op == "max" else "sum", whole, [(stacked, 0)], rows)]


def works_of(step: Step, rows: int) -> list[Work]:
    if step.op == "matmul":
        return _split(_fold("sum", step.out, list(zip(step.operands, (-1, -2), strict=True)), rows), step.out, rows)
    if step.op in FOLDS:
        return _split(_fold(step.op, step.out, [(step.operands[0], step.attributes["axis"])], rows), step.out, rows)
    work = _arranged(step.op, step.out.shape, [step.out, *step.operands])
    work.number = len(step.out.shape) > 1 if step.op == "update" else step.attributes.get("stream", 0)
    return [work]


def tally(number: int, cost: View, totals: Buffer) -> Work:
    """Adds up a cost in double."""
    work = _arranged("tally", cost.shape, [cost, cost])
    work.out, work.number = Access(totals, 0, (), 0), number
    return work
