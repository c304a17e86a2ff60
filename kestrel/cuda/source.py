"""Prints a launch as a Triton kernel. Only numbers and generated names reach the text, never a user's names."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kestrel.cuda.blocks import Block, blocks_across, program_count
from kestrel.cuda.schedule import Group, chunks
from kestrel.cuda.work import Access, Work
from kestrel.graph import shapes
from kestrel.graph.shapes import Dim
from kestrel.graph.storage import Buffer

PRIMITIVES = {
    **dict.fromkeys(("copy", "tally", "update", "assign"), "{0}"),  # these differ in how the value is stored
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "greater": "({0} > {1}).to(tl.float32)",
    "equal": "({0} == {1}).to(tl.float32)",
    "keep": "tl.where({1} <= 0, 0.0, {0})",
    "drop": "tl.where({1} > 0, 0.0, {0})",
    "sqrt": "tl.sqrt_rn({0})",
    "to_float": "{0}.to(tl.float32)",
    "to_index": "{0}.to(tl.int32)",
    "row_count": "(zero + rows).to(tl.float32)",
    "power": "primitives.power({0}, {1})",
    **{name: f"tl.{name}({{0}})" for name in ("exp", "log", "erf")},
    **{name: f"primitives.{name}({{0}})" for name in ("expm1", "log1p", "tanh")},
}
# For each fold: what changes nothing, how two join, and how an axis goes.
FOLDS = {
    "sum": ("0.0", "{} + {}", "tl.sum"),
    "max": ('float("-inf")', "primitives.larger({}, {})", "primitives.largest"),
}
LONG = 2**30  # elements in a buffer, from which positions are 64 bits wide; a tile may reach past its end
RECORD, HALT = "record", "halt"  # a training step's coefficients, and where divergence is noted
Argument = tuple[Buffer, int] | str  # a buffer, with 0, or with 1 or 2 for a moment of those weights


class Settings(NamedTuple):
    """What the text depends on besides the groups."""

    half: bool
    rule: int | None  # the optimizer's, in a plan that trains
    literals: Mapping[Buffer, float]
    recomputed: Mapping[Buffer, Work]
    slots: int  # totals for each cost, one for each program
    per_row: frozenset[int]  # the costs that are one figure for the batch, but count once for each row


class Index(NamedTuple):
    """Positions along one axis of a tile, and which are inside the value, or None if all are."""

    name: str
    mask: str | None
    size: int


def _runtime(dim: Dim) -> str:
    return str(dim) if isinstance(dim, int) else "rows" if dim.times == 1 else f"rows * {dim.times}"


def _masks(*indices: Index | None) -> str | None:
    return " & ".join(index.mask for index in indices if index and index.mask) or None


def _lifted(index: Index, axes: str) -> Index:
    return Index(f"{index.name}[{axes}]", index.mask and f"{index.mask}[{axes}]", index.size)


class Kernel:
    """`text` defines `kernel(rows, *arguments)`. Its programs go to the groups in turn."""

    def __init__(self, groups: Sequence[Group], blocks: Sequence[Block], settings: Settings) -> None:
        self.groups, self.blocks, self.settings = groups, blocks, settings
        self.arguments: dict[Argument, str] = {}
        self.serials = itertools.count()
        self.warps = max(block.warps for block in blocks)
        buffers = [x.buffer for group in groups for work in group.works for x in (work.out, *work.operands)]
        self.widen = ".to(tl.int64)" * any(buffer.size >= LONG * buffer.itemsize for buffer in buffers)
        lines = [f"program = tl.program_id(0){self.widen}", "zero = tl.zeros((1, 1), tl.int32)"]
        lines += [f"rows = rows{self.widen}"] * bool(self.widen)
        for group, block in zip(groups, blocks, strict=True):
            body = _Body(self, group, block)
            if len(groups) == 1:
                lines += body.lines
            else:
                lines += [f"if (program >= 0) & (program < {body.programs}):", *("    " + line for line in body.lines)]
                lines += [f"program -= {body.programs}"] * (group is not groups[-1])
        self.text = "\n    ".join([f"def kernel({', '.join(['rows', *self.arguments.values()])}):", *lines]) + "\n"

    def argument(self, key: Argument) -> str:
        return self.arguments.setdefault(key, key if isinstance(key, str) else f"p{len(self.arguments)}")

    def programs(self, rows: int) -> int:
        return sum(program_count(*pair, rows) for pair in zip(self.groups, self.blocks, strict=True))


class _Body:
    """One group. A value is a list of tiles, each with two axes, of which either may have length 1."""

    def __init__(self, kernel: Kernel, group: Group, block: Block) -> None:
        self.kernel, self.settings, self.group, self.block = kernel, kernel.settings, group, block
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._indent = ""
        self._values: dict[Work, list[str]] = {}
        across, parts = blocks_across(group, block), group.works[0].parts
        self.programs = f"({_runtime(group.rows)} + {block.rows - 1}) // {block.rows} * {across * parts}"
        self.part = f"(program // {across} % {parts})"
        top = f"program // {across * parts} * {block.rows}"
        self.row = self._index(top, block.rows, group.rows, ":, None", block.rows)
        if group.width:
            self.wide = self._index(
                f"program % {across} * {block.cols}", block.cols, group.width, "None, :", block.cols
            )
        for work in group.works:
            columns = self._columns(work.cols)
            tiles = self._product(work) if work.op == "product" else [self._tile(work, *x) for x in enumerate(columns)]
            self._values[work] = tiles
            if work.op == "tally":
                self._tally(work)
            elif work in group.stored:
                for tile, col in zip(tiles, columns, strict=True):
                    self._store(work, tile, col)

    def _line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def _variable(self, expression: str) -> str:
        name = f"v{next(self.kernel.serials)}"
        self._line(f"{name} = {expression}")
        return name

    def _let(self, expression: str) -> str:
        """A name for a value that never changes. One made in a loop is forgotten after it."""
        if expression.isidentifier():
            return expression
        if expression not in self._names:
            self._names[expression] = self._variable(expression)
        return self._names[expression]

    def _index(self, start: str | int, size: int, length: Dim, axes: str, covered: int) -> Index:
        """No mask is needed if the length is a multiple of what is `covered` at a time."""
        name = self._let(f"{start} + tl.arange(0, {size})[{axes}]{self.kernel.widen}")
        exact = isinstance(length, int) and length % covered == 0
        return Index(name, None if exact else self._let(f"{name} < {_runtime(length)}"), size)

    def _chunk(self, left: int, size: int, length: int, axes: str) -> Index:
        return self._index(left, size, length, axes, 1 if left + size <= length else length + 1)

    def _chunks(self, length: int, axes: str) -> list[Index]:
        return [self._chunk(left, size, length, axes) for left, size in chunks(length)]

    def _columns(self, cols: int) -> list[Index]:
        return [self.wide] if self.group.width else self._chunks(cols, "None, :")

    def _offsets(self, access: Access, row: Index | None, col: Index | None, depth: Index | None = None) -> str:
        terms = []
        if row:
            inner = shapes.size(tuple(dim for dim, _ in access.rows))
            for i, (dim, stride) in enumerate(access.rows or [(1, 0)]):
                inner //= shapes.length(dim)
                terms.append(row.name + f" // {inner}" * (inner > 1) + f" % {dim}" * (i > 0) + f" * {stride}")
        terms += [f"{index.name} * {stride}" for index, stride in ((col, access.col), (depth, access.depth)) if index]
        return f"({' + '.join(terms or ['zero'])})" + f" + {access.offset}" * bool(access.offset)

    def _load(self, access: Access, *indices: Index | None, kind: str = "float32") -> str:
        mask = _masks(*indices)
        pointer = f"{self.kernel.argument((access.buffer, 0))} + {self._offsets(access, *indices)}"
        kind = "int32" if access.buffer.dtype == "int32" else kind
        return self._let(f"tl.load({pointer}{f', {mask}, 0' if mask else ''}).to(tl.{kind})")

    def _read(self, access: Access, row: Index, col: Index | None, depth: Index | None = None) -> str:
        """Only along the axes on which it varies."""
        indices = (row if access.by_row else None, col if access.col else None, depth if access.depth else None)
        maker = None if depth else self.settings.recomputed.get(access.buffer)
        if access.buffer in self.settings.literals:
            value = self.settings.literals[access.buffer]
            text = repr(value) if math.isfinite(value) else f'float("{value}")'
            return self._let(f"tl.full((1, 1), {text}, tl.{access.buffer.dtype})")
        if maker is None:
            return self._load(access, *indices)
        if maker.op == "noise":
            offsets = self._offsets(access, *indices)
            return self._let(f"primitives.noise({offsets}, {self.kernel.argument(RECORD)}, {maker.number})")
        return self._let(PRIMITIVES[maker.op].format(*[self._read(x, row, None) for x in maker.operands]))

    def _tile(self, work: Work, i: int, col: Index) -> str:
        if work.depth:
            held = any((work, j) in self.group.held for j in range(len(work.operands)))
            value = self._fold_in_registers(work) if held else self._fold(work, col)
        elif work.op == "noise":
            value = self._read(work.out, self.row, col)
        else:
            operands = []
            for j, access in enumerate(work.operands):
                tiles = self._values.get(self.group.held.get((work, j), work))
                operands.append(tiles[i % len(tiles)] if tiles else self._read(access, self.row, col))
            value = self._let(PRIMITIVES[work.op].format(*operands))
        return value

    def _store(self, work: Work, value: str, col: Index) -> None:
        offsets, mask = self._offsets(work.out, self.row, col), _masks(self.row, col)
        if work.parts > 1:
            offsets += f" + {self.part} * {shapes.length(work.rows) * work.cols}"
        argument, shape = self.kernel.argument, f"({self.row.size}, {col.size})"
        value = f"tl.broadcast_to({value}, {shape})"
        if work.op in ("update", "assign"):
            running = f"primitives.running({argument(RECORD)}, {argument(HALT)})"
            mask = f"tl.broadcast_to({running}{f' & {mask}' if mask else ''}, {shape})"
        if work.op != "update":
            self._line(f"tl.store({argument((work.out.buffer, 0))} + {offsets}, {value}, {mask})")
            return
        at = self._let(offsets)
        pointers = ", ".join(f"{argument((work.out.buffer, moment))} + {at}" for moment in range(3))
        self._line(
            f"primitives.update({pointers}, {mask}, {value}, {argument(RECORD)}, {argument(HALT)}, "
            f"{self.settings.rule}, {int(work.number)})"
        )

    def _filled(self, value: str, shape: Sequence[int], mask: str | None, padding: str = "0.0") -> str:
        """At its whole shape, and harmless past the value's edges, where a tile holds anything."""
        value = f"tl.broadcast_to({value}, {tuple(shape)})"
        return self._let(f"tl.where({mask}, {value}, {padding})" if mask else value)

    def _tally(self, work: Work) -> None:
        sums = [
            f"tl.sum({self._filled(tile, (self.row.size, col.size), _masks(self.row, col))}.to(tl.float64))"
            for tile, col in zip(self._values[work], self._columns(work.cols), strict=True)
        ]
        cost = f"({' + '.join(sums)})" + " * rows" * (work.number in self.settings.per_row)
        argument = self.kernel.argument
        total = f"{argument((work.out.buffer, 0))} + {work.number * self.settings.slots} + program"
        self._line(f"primitives.tally({total}, {cost}, {argument(RECORD)}, {argument(HALT)})")

    def _loop(self, work: Work, step: int) -> str:
        """Opens a loop over the depth, and gives where each pass starts."""
        counter = f"k{next(self.kernel.serials)}"
        self._line(f"for {counter} in range(0, {work.depth}, {step}):")
        self._indent, self._outside = "    ", dict(self._names)
        return f"{self.part} * {work.depth} + {counter}" if work.parts > 1 else counter

    def _end_loop(self) -> None:
        self._indent, self._names = "", self._outside

    def _product(self, work: Work) -> list[str]:
        """Three TF32 products, of each side's leading bits and its remainder, keep float32's accuracy."""
        kind, precision = ("float16", "") if self.settings.half else ("float32", ', input_precision="tf32x3"')
        (a, b), columns = work.operands, self._columns(work.cols)
        sums = [self._variable(f"tl.zeros(({self.row.size}, {x.size}), tl.float32)") for x in columns]

        def accumulate(left: str, depth: Index) -> None:
            for total, col in zip(sums, columns, strict=True):
                self._line(
                    f"{total} = tl.dot({left}, {self._load(b, None, col, depth, kind=kind)}, {total}{precision})"
                )

        maker = self.group.held.get((work, 0))
        if maker:
            pairs = zip(self._values[maker], chunks(max(work.depth, 2)), strict=True)
            for tile, (left, size) in pairs:
                across, down = (self._chunk(left, size, work.depth, axes) for axes in ("None, :", ":, None"))
                accumulate(self._let(f"{self._filled(tile, (self.row.size, size), across.mask)}.to(tl.{kind})"), down)
            return sums
        step = min(self.block.depth(self.settings.half), chunks(max(work.depth, 2))[0][1])
        start, covered = self._loop(work, step), work.depth if work.parts > 1 else step
        across, down = (self._index(start, step, work.whole, axes, covered) for axes in ("None, :", ":, None"))
        accumulate(self._load(a, self.row, None, across, kind=kind), down)
        self._end_loop()
        return sums

    def _fold_in_registers(self, work: Work) -> str:
        padding, join, fold = FOLDS[work.op]
        result = None
        for i, depth in enumerate(self._chunks(work.depth, "None, :")):
            makers = [self.group.held.get((work, j)) for j in range(len(work.operands))]
            factors = [
                self._values[maker][i] if maker else self._read(access, self.row, None, depth)
                for maker, access in zip(makers, work.operands, strict=True)
            ]
            terms = self._filled(" * ".join(factors), (self.row.size, depth.size), depth.mask, padding)
            part = self._let(f"{fold}({terms}, 1)[:, None]")
            result = self._let(join.format(result, part)) if result else part
        assert result
        return result

    def _fold(self, work: Work, col: Index) -> str:
        """Over tiles with the depth as a third axis, in front."""
        padding, join, fold = FOLDS[work.op]
        step = self.block.folded(col.size, work.depth)
        step = math.gcd(step, work.depth) if work.parts > 1 else step
        shape = (step, self.row.size, col.size)
        total = self._variable(f"tl.full({shape}, {padding}, tl.float32)")
        start, covered = self._loop(work, step), work.depth if work.parts > 1 else step
        depth = self._index(start, step, work.whole, ":, None, None", covered)
        row, col = _lifted(self.row, "None, :, :"), _lifted(col, "None, :, :")
        factors = " * ".join(self._read(access, row, col, depth) for access in work.operands)
        terms = self._filled(f"zero[None, :, :] + {factors}", shape, depth.mask, padding)
        self._line(f"{total} = {join.format(total, terms)}")
        self._end_loop()
        return self._let(f"{fold}({total}, 0)")
