"""An instruction of the CPU executor, and where it may be cut: between threads, and into bands.

Training and scoring heed Ctrl-C between bands. The cuts depend on shapes alone, so a result's bits do not follow the
clock or the threads.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from kestrel.core.program import Dimension, Kind
from kestrel.kernels.table import Layout, Reduction

Extent = tuple[int, bool]  # a count, and whether it is multiplied by the rows

BAND_WORK = 5e8  # multiply-adds, a few milliseconds
BAND_VALUES = 2**21  # read or written; about 15 ms where a virtual machine must first find the pages
BAND_UNITS: dict[int, int] = {  # bands of products and of sums are multiples of these
    Dimension.M: 96,  # of every kernel's height
    Dimension.N: 256,  # of the columns in a cached block
    Dimension.K: 512,  # of that block's depth, so that a sum keeps its order
}


class Cut(NamedTuple):
    axis: int  # a Dimension; loop i is LOOPS + i
    length: int  # of each piece


class Instruction(NamedTuple):
    kind: int
    code: int
    extents: list[Extent]
    operands: list[tuple[int, int, int, int]]  # base, offset in bytes, row stride, column stride
    loops: list[tuple[Extent, list[int]]]  # with each operand's step in bytes
    stages: Sequence[int] = ()
    relu: bool = False
    may_skip_zeros: bool = False

    def axes(self) -> dict[int, Extent]:
        return dict(enumerate(self.extents)) | {Dimension.LOOPS + i: loop[0] for i, loop in enumerate(self.loops)}

    def _batch_rows(self) -> list[Cut]:
        """For each axis that holds the batch, the cut into its rows."""
        return [Cut(axis, count) for axis, (count, by_row) in self.axes().items() if by_row]

    def _reduces_columns(self) -> bool:
        return self.kind == Kind.REDUCE and self.code in (Reduction.SUM, Reduction.MAX) and self.operands[0][3] != 0

    def shares(self) -> Cut | None:
        """Independent rows of the batch, which threads may take some of each. Products find their own."""
        if self.kind not in (Kind.MAP, Kind.COPY, Kind.REDUCE, Kind.WINDOW, Kind.NOISE):
            return None
        joined = Dimension.K
        if self.kind == Kind.REDUCE:
            joined = Dimension.M if self._reduces_columns() else Dimension.N
        return next((cut for cut in self._batch_rows() if cut.axis != joined), None)

    def _finest_cuts(self) -> list[Cut]:
        """The ways to cut this, best first. An update is never cut, since the weights must change all at once."""
        batched = [Cut(axis, BAND_UNITS.get(axis, count)) for axis, count in self._batch_rows()]
        if self.kind == Kind.PRODUCT:
            rows = Cut(Dimension.M, BAND_UNITS[Dimension.M])
            return [rows] if rows in batched else [*batched[:1], rows]
        if shares := self.shares():
            return [shares]
        # What is left sums over the batch: the gradient of a depthwise convolution's weights, or of a bias.
        return batched[:1] if self.kind == Kind.WINDOW or self._reduces_columns() else []

    def _size(self, lengths: dict[int, int]) -> float:
        """How many bands it would fill with axes of these lengths."""
        work = prod(lengths.values())
        if self.kind != Kind.PRODUCT or not work:
            return work / BAND_VALUES
        m, n, k = lengths[Dimension.M], lengths[Dimension.N], lengths[Dimension.K]
        values = m * n + m * k + k * n * (self.code == Layout.STRIDED)
        return max(work / BAND_WORK, work / (m * n * k) * values / BAND_VALUES)

    def bands(self, rows: int) -> list[Cut]:
        """At most two cuts, the outer first, that leave short pieces of a batch of `rows`."""
        lengths = {axis: count * (rows if by_row else 1) for axis, (count, by_row) in self.axes().items()}
        cuts = []
        for axis, unit in self._finest_cuts() if self._size(lengths) > 2 else ():
            length = unit * max(int(1 / self._size(lengths | {axis: unit})), 1)
            if self._size(lengths) > 2 and length < lengths[axis]:
                lengths[axis] = length
                cuts.append(Cut(axis, length))
        return cuts
