"""Prints each step of a plan as a C function: a nest of loops whose bounds and strides are all constants."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from kestrel.export.fusion import TILE_COLUMNS, Formula, operands
from kestrel.export.kernels import PRIMITIVES
from kestrel.export.source import INDENT, Source, c_type, literal
from kestrel.graph import shapes
from kestrel.graph.encode import Axis, axes_of, merge_axes
from kestrel.graph.lowering import Step
from kestrel.graph.node import Array, Node
from kestrel.graph.plan import Plan
from kestrel.graph.storage import Buffer

WIDTH, LANES = 16, 4  # sums that a float product keeps at once: four vectors of SSE or NEON, or half a Cortex-M4's FPU
MOST_UNROLLED = 25  # taps of a window
LONG_SUM = 2048  # terms, past which the rounding error of a plain float sum can near 1e-5 of it
OUT, X, W, PATCH = range(4)  # places among a step's views


def _blocks(columns: int, width: int, lanes: int) -> Iterator[tuple[int, int, int]]:
    """The first column, count and width of the full blocks, of the whole vectors that are left, and of the rest."""
    rest = columns % width
    for left, count, each in (
        (0, columns // width, width),
        (columns - rest, 1, rest - rest % lanes),
        (columns - rest % lanes, 1, rest % lanes),
    ):
        if count and each:
            yield left, count, each


class StepPrinter:
    """`ports` has the C expression for each of the plan's inputs and outputs, and `scratch` is where that starts."""

    def __init__(self, source: Source, plan: Plan, ports: Sequence[str], scratch: int, step: Step) -> None:
        self._source, self._plan, self._ports, self._scratch, self._step = source, plan, ports, scratch, step
        self._views = [view._replace(shape=shapes.at(view.shape)) for view in (step.out, *step.operands)]
        self._parameters: dict[str, tuple[str, str]] = {}  # the name and declaration for each argument
        self._lines: list[str] = []
        self._depth = 0
        self._open: list[tuple[str | int, tuple[int, ...]]] = []  # each loop's variable, or a fixed index, and strides

    def call(self) -> str:
        """Define the step's function, and return the statement that calls it."""
        step, formula = self._step, self._step.attributes.get("formula")
        self._pointer(OUT)
        if step.op == "copy":
            with self._loops("i", self._kept()):
                self._write(f"{self._element(OUT)} = {self._element(X)};")
        elif formula is None:
            self._rows()
        elif step.op == "dense":
            self._dense(formula)
        elif formula.fold and formula.fold.op in ("matmul", "conv") and self._term_count() <= LONG_SUM:
            self._product(formula)
        else:
            self._elements(formula)
        ops = [node.op for node in (formula.fold, *formula.ops) if node] if formula else [step.op]
        comment = f"{', '.join(dict.fromkeys(ops))}: {' x '.join(map(str, self._views[OUT].shape)) or 1}"
        name = self._source.step(comment, [declared for _, declared in self._parameters.values()], self._lines)
        return f"{name}({', '.join(self._parameters)});"

    def _write(self, line: str) -> None:
        self._lines.append(INDENT * self._depth + line)

    @contextlib.contextmanager
    def _braces(self, head: str = "") -> Iterator[None]:
        self._write(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self._write("}")

    @contextlib.contextmanager
    def _loops(self, letter: str, axes: Sequence[Axis], hint: str = "") -> Iterator[None]:
        before = len(self._open)
        with contextlib.ExitStack() as stack:
            for i, axis in enumerate(axes):
                variable = f"{letter}{i}" if len(axes) > 1 else letter
                head = f"{hint} for (ptrdiff_t {variable} = 0; {variable} < {axis.dim}; {variable}++)"
                stack.enter_context(self._braces(head))
                self._open.append((variable, axis.strides))
            yield
        del self._open[before:]

    def _merged(self, part: slice, shape: shapes.Shape) -> list[Axis]:
        """A view with no such axes, as the result has none that are folded away, stays still along them."""
        cut = [view._replace(strides=view.strides[part]) for view in self._views]
        views = [view if len(view.strides) == len(shape[part]) else None for view in cut]
        return merge_axes(axes_of(views, shape[part]), len(views), 0)

    def _kept(self, but: int = 0) -> list[Axis]:
        shape = self._views[OUT].shape
        return self._merged(slice(len(shape) - but), shape)

    def _folded(self) -> list[Axis]:
        return self._merged(slice(len(self._views[OUT].shape), None), self._views[X].shape)

    def _term_count(self) -> int:
        return math.prod(shapes.length(axis.dim) for axis in self._folded())

    def _values(self, buffer: Buffer) -> Array:
        return np.frombuffer(self._plan.constants, buffer.dtype, buffer.size // buffer.itemsize, buffer.offset)

    def _parameter(self, argument: str, dtype: str, written_as: str = "") -> str:
        name = written_as or f"x{len(self._parameters)}"
        declared = f"{'' if written_as else 'const '}{c_type(dtype)} *@RESTRICT {name}"
        return self._parameters.setdefault(argument, (name, declared))[0]

    def _pointer(self, operand: int, written_as: str = "") -> str:
        view = self._views[operand]
        buffer, offset = view.buffer, view.offset
        if buffer.port is not None:
            base = self._ports[buffer.port]
        elif buffer.region == "constants":
            base = self._source.array(self._values(buffer), tiled=self._step.op == "dense" and operand == W)
        else:
            base = f"({c_type(buffer.dtype)} *)arena"
            offset += (buffer.offset + self._scratch * (buffer.region == "scratch")) // buffer.itemsize
        return self._parameter(f"{base} + {offset}" if offset else base, buffer.dtype, written_as if operand else "out")

    def _index(self, operand: int) -> str:
        moving = [(index, strides[operand]) for index, strides in self._open if strides[operand]]
        terms = [index if n == 1 else f"{n} * {index}" for index, n in moving if isinstance(index, str)]
        fixed = sum(index * n for index, n in moving if isinstance(index, int))
        return " + ".join([*terms, str(fixed)] if fixed or not terms else terms).replace("+ -", "- ")

    def _element(self, operand: int) -> str:
        view = self._views[operand]
        if view.buffer.region == "constants" and not any(view.long_strides()):
            return literal(self._values(view.buffer)[view.offset], view.buffer.dtype)
        return f"{self._pointer(operand)}[{self._index(operand)}]"

    def _settings(self, node: Node) -> dict[str, object]:
        given = dict(node.attributes)
        if node.op == "quantize":
            return {"factor": literal(1 / given["scale"]), "offset": literal(given["zero_point"] + 0.5)}
        if node.op == "dequantize":
            return given | {"scale": literal(given["scale"])}
        if node.op == "lookup":
            return {"table": self._parameter(self._source.array(node.inputs[1].array), "uint8")}
        return given

    def _store(self, formula: Formula, folded: str = "") -> None:
        """One element of the result, from the value of its fold."""
        first = len(self._views) - len(formula.leaves)
        texts = {leaf: self._element(first + i) for i, leaf in enumerate(formula.leaves)}
        if formula.fold:
            texts[formula.fold] = folded
        for i, node in enumerate(formula.ops):
            texts[node] = PRIMITIVES[node.op].format(*[texts[x] for x in operands(node)], **self._settings(node))
            if node is not formula.result:
                self._write(f"const {c_type(node.dtype)} v{i} = {texts[node]};")
                texts[node] = f"v{i}"
        self._write(f"{self._element(OUT)} = {texts[formula.result]};")

    def _elements(self, formula: Formula) -> None:
        """One element at a time. With its window unrolled, the loop over channels is one that vectorises."""
        with self._loops("i", self._kept()):
            if formula.fold:
                self._fold(formula.fold)
            self._store(formula, "folded")

    def _fold(self, fold: Node) -> None:
        count, start = self._term_count(), "0"
        if fold.op in ("max", "max_pool") and fold.dtype == "float32":
            start, statement = "-INFINITY", "folded = $larger(folded, {0});"
        elif fold.op == "max_pool":
            statement = "folded = {0} > folded ? {0} : folded;"
        elif fold.op == "nan_flag":
            statement = "folded = {0} != {0} ? NAN : folded;"
        elif fold.dtype == "uint32":
            statement = "folded += (uint32_t)({0});"
        elif count > LONG_SUM:
            start, statement = "0, lost = 0", "$accumulate(&folded, &lost, {0});"
        else:
            statement = "folded += {0};"
        self._write(f"{c_type(fold.dtype)} folded = {start};")
        with self._loops("k", self._folded(), "@UNROLL" if count <= MOST_UNROLLED else ""):
            self._write(statement.format(" * ".join(self._element(X + i) for i in range(len(fold.inputs)))))

    def _column_blocks(self, strides: tuple[int, ...], width: int, lanes: int) -> Iterator[Axis]:
        """Opens the loop over each run of equal blocks, and yields the axis within a block."""
        for left, count, each in _blocks(shapes.length(self._views[OUT].shape[-1]), width, lanes):
            self._open.append((left, strides))
            blocks = Axis(count, tuple(stride * each for stride in strides))
            with self._loops("block", [blocks]) if count > 1 else self._braces():
                yield Axis(each, strides)
            self._open.pop()

    def _product(self, formula: Formula) -> None:
        """Each term is multiplied into a block of sums. Those do not depend on each other, so they make the lanes."""
        last = len(self._views[OUT].shape) - 1
        with self._loops("i", self._kept(but=1)):
            for block in self._column_blocks(tuple(view.strides[last] for view in self._views), WIDTH, LANES):
                self._write(f"float sums[{block.dim}] = {{0}};")
                with self._loops("k", self._folded()), self._loops("j", [block], "@LANES"):
                    self._write(f"sums[j] += {self._element(X)} * {self._element(W)};")
                with self._loops("j", [block]):
                    self._store(formula, "sums[j]")

    def _dense(self, formula: Formula) -> None:
        """Each row's terms are gathered into the patch, which then meets four columns of weights at a time."""
        views, last = self._views, len(self._views[OUT].shape) - 1
        (depth,), (column_stride,) = shapes.at(views[PATCH].shape), views[W].strides
        terms = views[X].shape[last + 1 :]
        gathers = views[PATCH].buffer is not views[X].buffer
        patch = self._pointer(PATCH, "patch" if gathers else "")
        places = [shapes.size(terms[axis + 1 :]) for axis in range(len(terms))]
        views[W] = views[W]._replace(shape=views[OUT].shape, strides=(*[0] * last, column_stride))
        views[PATCH] = views[PATCH]._replace(shape=views[X].shape, strides=(*[0] * (last + 1), *places))
        if shapes.size(terms) < depth:
            with self._braces(f"for (ptrdiff_t k = {shapes.size(terms)}; k < {depth}; k++)"):
                self._write(f"{patch}[k] = 0;")
        with self._loops("i", self._kept(but=1)):
            if gathers:
                with self._loops("k", self._folded()):
                    self._write(f"{self._element(PATCH)} = {self._element(X)};")
            for block in self._column_blocks(tuple(view.strides[last] for view in views), TILE_COLUMNS, 1):
                self._write(f"uint32_t sums[{TILE_COLUMNS}];")
                self._write(f"$dot(sums, {patch}, &{self._pointer(W)}[{self._index(W)}], {depth});")
                with self._loops("j", [block], "@UNROLL"):
                    self._store(formula, "sums[j]")

    def _rows(self) -> None:
        """An op on the last axis, whose elements are adjacent, by the kernel of its name."""
        op, views = self._step.op, self._views
        settings = [self._pointer(W), str(self._step.attributes["one"])] if op == "integer_softmax" else []
        del views[W:]
        with self._loops("i", self._kept(but=1)):
            rows = [f"&{self._pointer(operand)}[{self._index(operand)}]" for operand in (OUT, X)]
            self._write(f"${op}({', '.join([*rows, str(views[X].shape[-1]), *settings])});")
