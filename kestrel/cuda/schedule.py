"""Joins steps into as few launches as their order allows.

A group is work that one program does on one block of rows, with the values between its steps in registers. A narrow
group's block has all the columns of each value, so it can chain products and fold rows. A wide group's is one tile of
a single width: a product or a fold that reads memory, and what follows it. Groups at one level need nothing from each
other, so they share a launch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from kestrel.cuda.work import Access, Work
from kestrel.graph import shapes
from kestrel.graph.shapes import Batch, Dim
from kestrel.graph.storage import Buffer

CHUNK = 64  # columns in one tile of a narrow value; tiles of weights this size fit any GPU's shared memory
NARROW = 256  # columns that a block of rows can keep in registers
NARROW_PRODUCT = 128  # and sums of a product; with more, a block has too few rows to pay for reading the weights
MOST_STREAMED = 2**17  # weights in a narrow product; each block reads them all, so more are better shared out
MOST_CHAINED = 4  # tiles of weights in a product whose left side is in registers, since its loop is written out
MOST_DOTS, MOST_GROUPS = 32, 16  # in a group and in a launch; they bound compile time
MOST_TILES = 400  # at which a group or a launch is full; this also keeps a kernel's arguments within CUDA's 32 KB


def chunks(cols: int) -> list[tuple[int, int]]:
    """The first column and the size of each tile of a narrow value. Tensor cores take sizes from 16."""
    if cols == 1:
        return [(0, 1)]
    return [(left, min(CHUNK, max(16, power_of_two(cols - left)))) for left in range(0, cols, CHUNK)]


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclass(eq=False)
class Group:
    level: int
    rows: Dim
    width: int | None  # or None if it is narrow
    works: list[Work] = field(default_factory=list)
    held: dict[tuple[Work, int], Work] = field(default_factory=dict)  # for an operand in registers, what made it
    stored: set[Work] = field(default_factory=set)
    dots: int = 0
    tiles: int = 0


def _is_narrow(work: Work) -> bool:
    if work.op != "product":
        return work.cols <= NARROW and work.parts == 1
    few = work.cols <= NARROW_PRODUCT and work.depth * work.cols <= MOST_STREAMED
    return few and work.parts == 1 and not isinstance(work.whole, Batch)


def _in_registers(work: Work, i: int, maker: Work, group: Group) -> bool:
    """Whether each element of an operand is one that the same program made."""
    access = work.operands[i]
    if maker.parts > 1:
        return False
    if not work.depth:
        return access == maker.out and maker.cols in (1, work.cols)
    tiles = len(chunks(work.depth)) * len(chunks(work.cols))
    chained = (i == 0 and tiles <= MOST_CHAINED) if work.op == "product" else work.cols == 1
    return chained and group.width is None and maker.cols == work.whole and access.depth_as_columns() == maker.out


class Schedule:
    """The launches for some work. The values of `kept` buffers reach memory, as do all outside the scratch.

    Noise, and scalars that come from constants and the count of rows, are `recomputed` by whatever reads them.
    """

    def __init__(
        self, works: Sequence[Work], rows: int, kept: Collection[Buffer], literals: Collection[Buffer]
    ) -> None:
        self._rows = rows
        self.groups: list[Group] = []
        self.recomputed: dict[Buffer, Work] = {}
        self._group_of: dict[Work, Group] = {}
        self._writers: dict[Buffer, list[Work]] = defaultdict(list)
        self._last_read: dict[Buffer, int] = {}
        self._by_batch: dict[tuple[int, Dim, int | None], Group] = {}
        self._last_tally = -1
        folded = {access.buffer for work in works if work.depth for access in work.operands}
        for work in works:
            out = work.out.buffer
            needed = out in kept or out.region != "scratch"
            scalar = out.size == out.itemsize and work.rows == 1 and not work.depth and not needed
            if work.op == "noise" or (scalar and all(self._is_scalar(x, literals) for x in work.operands)):
                self.recomputed[out] = work
                if not needed and out not in folded:
                    continue
            group = self._place(work)
            if needed:
                group.stored.add(work)

    def launches(self) -> list[list[Group]]:
        launches: list[list[Group]] = []
        for group in sorted(self.groups, key=lambda group: group.level):
            last = launches[-1] if launches else []
            room = len(last) < MOST_GROUPS and sum(each.tiles for each in last) < MOST_TILES
            if last and last[0].level == group.level and room:
                last.append(group)
            else:
                launches.append([group])
        return launches

    def _is_scalar(self, access: Access, literals: Collection[Buffer]) -> bool:
        maker = self.recomputed.get(access.buffer)
        return access.buffer in literals or (maker is not None and maker.op != "noise")

    def _makers(self, work: Work, access: Access) -> list[Work]:
        return [] if access.buffer in self.recomputed and not work.depth else self._writers[access.buffer]

    def _earliest(self, work: Work) -> int:
        """The first level at which a result may be written, whatever it is made from."""
        out = work.out.buffer
        after = [self._last_read.get(out, -1), self._last_tally if out.region == "weights" else -1]
        for first in self._writers[out][:1] if work.op != "tally" else ():
            if shapes.length(first.rows, self._rows) * first.cols * out.itemsize == out.size:
                after.append(self._group_of[first].level)  # otherwise each writer has a part of its own
        return max(after) + 1

    def _place(self, work: Work) -> Group:
        makers = [self._makers(work, access) for access in work.operands]
        needs = [self._group_of[maker] for each in makers for maker in each]
        level = max([self._earliest(work), *(group.level for group in needs)])
        latest = {group for group in needs if group.level == level}
        group = latest.pop() if len(latest) == 1 else None
        if group is None or not self._fits(work, group, makers):
            group = self._open(work, level + any(group.level == level for group in needs))
        for i, each in enumerate(makers):
            for maker in each:
                if self._group_of[maker] is group:
                    group.held[work, i] = maker
                else:
                    self._group_of[maker].stored.add(maker)
        for access in work.operands:
            self._last_read[access.buffer] = max(self._last_read.get(access.buffer, -1), group.level)
        if work.op == "tally":  # it stops the updates if the cost is not finite
            self._last_tally = max(self._last_tally, group.level)
        group.works.append(work)
        group.tiles += 1 if group.width else len(chunks(work.cols))
        if work.op == "product":
            chained = (work, 0) in group.held
            group.dots += 1 if group.width else len(chunks(work.cols)) * (len(chunks(work.depth)) if chained else 1)
        self._group_of[work] = group
        self._writers[work.out.buffer].append(work)
        return group

    def _fits(self, work: Work, group: Group, makers: Sequence[Sequence[Work]] = ()) -> bool:
        if group.rows != work.rows or work.parts > 1 or group.tiles >= MOST_TILES:
            return False
        if not (_is_narrow(work) if group.width is None else group.width == work.cols):
            return False
        if work.op == "product" and group.dots >= MOST_DOTS:
            return False
        return all(
            self._group_of[maker] is not group or (len(each) == 1 and _in_registers(work, i, maker, group))
            for i, each in enumerate(makers)
            for maker in each
        )

    def _open(self, work: Work, level: int) -> Group:
        """Work on the batch's rows shares a group with its like, so that branches can meet again in registers."""
        key = (level, work.rows, None if _is_narrow(work) else work.cols)
        group = self._by_batch.get(key)
        if group is None or not self._fits(work, group):
            group = Group(*key)
            self.groups.append(group)
            if isinstance(work.rows, Batch):
                self._by_batch[key] = group
        return group
