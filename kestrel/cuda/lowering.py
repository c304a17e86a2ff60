"""What the GPU asks of the planner: weights that lie row by row, and steps that follow any strides."""

from collections.abc import Sequence

import numpy as np

from kestrel.graph import passes, shapes
from kestrel.graph.lowering import Lowering
from kestrel.graph.model import Graph
from kestrel.graph.node import Node
from kestrel.graph.shapes import Shape
from kestrel.graph.storage import IntegerGeometry, Target, View

TARGET = Target(
    name="cuda",
    alignment=256,
    lanes=1,
    panel=2**31,  # one panel
    kernels=frozenset(),  # every op with a formula is written out, since that costs nothing in registers
    max_stages=0,
    max_learn_depth=0,
    integer=IntegerGeometry("none", 1, 1, 0),
)
WINDOW_OPS = ("conv", "depthwise", "max_pool")
MOST_CHOICES = 2**24  # for argmax, which counts them in float32


def check_supported(graph: Graph) -> None:
    found = {node.op for node in graph.nodes if node.op in WINDOW_OPS or node.dtype not in ("float32", "int32")}
    refused = sorted(found - {"constant", "reshape", "transpose", "slice", "broadcast", "pad", "concatenate"})
    refused += [f"recurrent ({layer})" for layer in graph.layers if f"{layer}.recurrent" in graph.parameters]
    if refused:
        raise ValueError(
            f"the GPU runs dense float networks, with no convolution, recurrence or int8, but this one has: "
            f"{', '.join(refused)}; run it on the CPU"
        )


def _from_folds(node: Node, _: Node) -> Node:
    """The other reductions, from sums and maxima."""
    if node.op not in ("softmax", "log_softmax", "argmax"):
        return node
    (x,) = node.inputs
    largest = x.max(-1, keepdims=True)
    if node.op == "argmax":  # of the largest elements, or of the NaNs, the first is the furthest from the end
        count = shapes.length(x.shape[-1])
        if count > MOST_CHOICES:
            raise ValueError(f"on the GPU, argmax chooses from at most {MOST_CHOICES:,} values, got {count:,}")
        chosen = x.apply("equal", largest) + (1 - x.apply("equal", x))
        index = count - (chosen * np.arange(count, 0, -1)).max(-1, keepdims=True)
        return Node("to_index", (index,), {}, node.shape, "int32")
    shifted = x - largest
    powers = shifted.apply("exp")
    total = powers.sum(-1, keepdims=True)
    return powers / total if node.op == "softmax" else shifted - total.apply("log")


class GpuLowering(Lowering):
    """A step for each primitive. `schedule` joins them into kernels, once views have become strides."""

    ports_in_scratch = False

    @staticmethod
    def fused(roots: Sequence[Node], target: Target, rows: int) -> list[Node]:
        return passes.share_duplicates(passes.rewrite(roots, _from_folds))

    def _vector(self, node: Node, shape: Shape, steps: tuple[int, ...] = ()) -> View:
        return self._strided(node).broadcast_to(shape)

    def _right_matrix(self, node: Node) -> View:
        return self._strided(node)

    def _update(self, node: Node) -> View:
        parameter, value = map(self._strided, node.inputs)
        return self._emit(node.op, parameter, value)

    def _lower(self, node: Node) -> View:
        if node.op == "to_index":
            return self._emit("to_index", self._new(node.shape, node.dtype), self._strided(node.inputs[0]))
        if node.op == "matmul":
            a, b = self._strided(node.inputs[0]), self._right_matrix(node.inputs[1])
            return self._emit("matmul", self._new(node.shape), a, b)
        return super()._lower(node)


class HalfLowering(GpuLowering):
    """Products read float16 copies of the weights, which are made again only when the weights have changed."""

    def _right_matrix(self, node: Node) -> View:
        if node in self._varying:
            return self._strided(node)
        if node not in self._panels:
            self._panels[node] = self._emit("copy", self._new(node.shape, "float16"), self._strided(node))
        return self._panels[node]
