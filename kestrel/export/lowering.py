"""Steps that are plain loops over strided views: no offset tables, and float weights as they are."""

from collections.abc import Sequence

import numpy as np

from kestrel.export.fusion import TILE_COLUMNS, TILE_DEPTH, Formula, fuse
from kestrel.graph import shapes
from kestrel.graph.lowering import Lowering
from kestrel.graph.node import Array, Node
from kestrel.graph.placement import align
from kestrel.graph.shapes import Shape
from kestrel.graph.storage import IntegerGeometry, Target, View

TARGET = Target(
    name="c",
    alignment=4,
    lanes=1,
    panel=2**31,  # one panel, so that a matrix lies row by row
    kernels=frozenset({"conv"}),
    max_stages=0,
    max_learn_depth=0,
    integer=IntegerGeometry("c", TILE_COLUMNS, TILE_COLUMNS, 0),
)


def _arranged(view: View, shape: Shape, axes: Sequence[int | None]) -> View:
    """At `shape`, whose axes are these of the view's; along one that is None, it repeats."""
    return view._replace(shape=shape, strides=tuple(0 if axis is None else view.strides[axis] for axis in axes))


def _tiled(weights: Array) -> Array:
    """Shaped (blocks of columns, blocks of depth, TILE_COLUMNS, TILE_DEPTH), and padded with zeros."""
    depth, columns = weights.shape
    padded = np.pad(weights, [(0, -depth % TILE_DEPTH), (0, -columns % TILE_COLUMNS)])
    return padded.reshape(len(padded) // TILE_DEPTH, TILE_DEPTH, -1, TILE_COLUMNS).transpose(2, 0, 3, 1)


class LoopLowering(Lowering):
    """The operands of a "fused" step are its fold's, with the axes of the result and then those that are folded away,
    and its leaves, at the result's shape. A "dense" step is one whose fold has tiled int8 weights.
    """

    ports_in_scratch = False
    prepares = False

    @staticmethod
    def fused(roots: Sequence[Node], target: Target, rows: int) -> list[Node]:
        return fuse(roots)

    def _lower(self, node: Node) -> View:
        if node.op == "fused":
            return self._formula(self._new(node.shape, node.dtype), node.inputs, **node.attributes)
        if node.op == "learn":
            return self._formula(self._strided(node.inputs[0]), node.inputs[1:], **node.attributes)
        return super()._lower(node)

    def _formula(self, out: View, inputs: Sequence[Node], formula: Formula) -> View:
        fold, first_leaf = formula.fold, len(inputs) - len(formula.leaves)
        leaves = [self._strided(leaf).broadcast_to(out.shape) for leaf in inputs[first_leaf:]]
        if fold is None:
            return self._emit("fused", out, *leaves, formula=formula)
        x = self._terms(fold, self._strided(inputs[0]))
        if fold.dtype == "uint32" and fold.op != "depthwise":
            return self._emit("dense", out, x, *self._tiles(x, inputs[1].array), *leaves, formula=formula)
        weights = [self._factors(fold, self._strided(w), x.shape) for w in inputs[1:first_leaf]]
        return self._emit("fused", out, x, *weights, *leaves, formula=formula)

    def _terms(self, fold: Node, x: View) -> View:
        """For each element of the fold's result, the elements of its first input that it comes from."""
        last, given = len(fold.shape) - 1, fold.attributes
        if fold.op == "matmul":
            x = x.broadcast_to((*fold.shape[:-1], x.shape[-1]))
            return _arranged(x, (*fold.shape, x.shape[-1]), [*range(last), None, last])
        if fold.op in ("sum", "max", "nan_flag"):
            axis = given.get("axis", last)
            return _arranged(x, (*fold.shape, x.shape[axis]), [*range(last + 1), axis])
        kernel = given.get("kernel") or shapes.at(fold.inputs[1].shape[: last - 1])
        x = self._windows(x, kernel, given["stride"], given["dilation"])
        taps, channels = range(last, 2 * last - 1), 2 * last - 1
        if fold.op == "conv":
            return _arranged(x, (*fold.shape, *x.shape[last:]), [*range(last), None, *taps, channels])
        return _arranged(x, (*fold.shape, *kernel), [*range(last), channels, *taps])

    def _factors(self, fold: Node, w: View, shape: Shape) -> View:
        """The weight of each of those terms."""
        last = len(fold.shape) - 1
        if fold.op == "matmul":
            w = w.broadcast_to(fold.shape[:-2] + w.shape[-2:])
            return _arranged(w, shape, [*range(last - 1), None, last, last - 1])
        return _arranged(w, shape, [*[None] * last, -1, *range(len(w.shape) - 1)])

    def _tiles(self, x: View, weights: Array) -> tuple[View, View]:
        """The weights, and the patch: one row's terms side by side as int16, unless x is that already."""
        matrix = weights.reshape(-1, weights.shape[-1])
        depth = align(len(matrix), TILE_DEPTH)
        patch = View(x.buffer, 0, (depth,), (1,)) if x.buffer.dtype == "int16" else self._new((depth,), "int16")
        return View(self._constant(_tiled(matrix)), 0, matrix.shape[1:], (depth,)), patch
