"""Chooses which values of a float graph become levels, and at what scale."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

import numpy as np

from kestrel.graph import passes
from kestrel.graph.integer import LARGEST_SCALE, LEVELS, SMALLEST_SCALE, dequantized
from kestrel.graph.integer_fusion import MOVES, PRODUCTS, Fusion, Scale, Wanted, affine, mark
from kestrel.graph.node import Node, topological_order

Range = tuple[float, float]

PROBABILITIES = Scale(1 / LEVELS, 0)
WIDEST_RANGE = LARGEST_SCALE / 2 * (LEVELS - 1)  # that a scale can span; a wider value stays float
MOST_WIDENING = 4  # of a scale, so that a layer's sums are fine enough for it; past two bits the layer stays float
FLOAT_FINENESS = 16  # how much flatter a function must be where its result is not rounded
DEAD_SCALES = [Scale(4.0**power, 0) for power in range(-12, 12)]  # for a value that the samples leave at zero


def scale_for(low: float, high: float) -> Scale:
    """Zero is always a level, so that padding and ReLU are exact."""
    low, high = min(low, 0), max(high, 0)
    scale = (
        float(np.float32(min(max((high - low) / (LEVELS - 1), SMALLEST_SCALE * 2), LARGEST_SCALE / 2)))
        if high > low
        else 1.0
    )
    return Scale(scale, min(round(-low / scale), LEVELS - 1))


class Marking:
    """Products take levels. Any other op joins in only if its inputs are levels already, and it is among `joining`.

    A value is left unmarked where its one user can be fused with it, so that it is rounded only once.
    """

    def __init__(
        self, outputs: Sequence[Node], ranges: Mapping[Node, Range], fusion: Fusion, joining: Container[Node]
    ) -> None:
        self.ranges, self.fusion, self.joining = ranges, fusion, joining
        self.users: defaultdict[Node, list[Node | None]] = defaultdict(list, {output: [None] for output in outputs})
        for node in topological_order(outputs):
            for source in dict.fromkeys(node.inputs):
                self.users[source].append(node)
        self.new: dict[Node, Node] = {}
        self.layer_ends: dict[str, Node] = {}  # for each quantized layer, the float node that ends it
        self._open: dict[Node, str | None] = {}  # values that are left for their user, and the layer that each is in
        self._integer: list[Node] = []
        self.outputs = passes.rewrite(outputs, self._rule, self.new)

    def worthwhile(self) -> set[Node]:
        """The integer ops whose levels reach a product or an output. Others would round only to feed float ops."""
        found: set[Node] = set()
        for node in reversed(self._integer):
            if node.op in PRODUCTS or any(user is None or user in found for user in self.users[node]):
                found.add(node)
        return found

    def _sole_user(self, node: Node) -> Node | None:
        return self.users[node][0] if len(self.users[node]) == 1 else None

    def _on(self, user: Node, old: Node, new: Node) -> Node | None:
        """The user with `new` in place of `old`, if its other inputs are settled."""
        inputs = [new if x is old else x if x.op == "constant" else self.new.get(x) for x in user.inputs]
        settled = tuple(x for x in inputs if x is not None)
        return (
            Node(user.op, settled, user.attributes, user.shape, user.dtype, user.name)
            if len(settled) == len(inputs)
            else None
        )

    def _scale(self, node: Node) -> Scale:
        """Where the node's one user is flat, as tanh is far from zero, no levels are spent.

        Flat means one level of the user's own: a value that is nearly flat would bias every unit that saturates.
        """
        scale, user = scale_for(*self.ranges[node]), self._sole_user(node)
        if user is None or user not in self.ranges:
            return scale
        step = scale_for(*self.ranges[user]).scale / (1 if user in self.joining else FLOAT_FINENESS)
        for _ in range(2):  # the second look is at a finer scale
            trial = self._on(user, node, mark(node, scale))
            table = self.fusion.table(trial) if trial else None
            if table is None or not np.isfinite(table[1]).all():
                break
            changes = np.flatnonzero(np.diff(np.rint(table[1].astype(np.float64) / step)))
            if not len(changes):
                break
            ends = np.array([changes[0] - 1, changes[-1] + 2])  # a level to spare, since the zero point is rounded
            scale = scale_for(*dequantized(ends.clip(0, LEVELS - 1), *scale).tolist())
        return scale

    def _scales(self, node: Node) -> list[Scale]:
        """Those that would do for the node, finest first."""
        if passes.source_of(node).op == "softmax":
            return [PROBABILITIES]
        if not any(self.ranges[node]):
            return DEAD_SCALES
        scale, zero_point = scale_for(*self.ranges[node])
        return [Scale(min(scale * times, LARGEST_SCALE), zero_point) for times in (1, MOST_WIDENING / 2, MOST_WIDENING)]

    def _fitting(self, new: Node | None, scales: Sequence[Scale]) -> Scale | None:
        """The first scale at which the node has an integer form."""
        return next((scale for scale in scales if new and self.fusion.integer(new, Wanted(scale))), None)

    def _is_rounded_early(self, start: Node) -> bool:
        """Whether an input leads to a product that takes levels, and to none that is kept in float.

        That is through moves, pooling and scalar arithmetic only. Features with scales of their own, which are
        normalised or cut apart, stay float until then.
        """
        width, waiting, seen, products = np.ptp(self.ranges[start]), [start], {start}, []
        while waiting:
            for user in self.users[waiting.pop()]:
                if user is None or user in seen or user not in self.ranges:
                    continue
                seen.add(user)
                found = affine(user)
                if user.op == "slice" and np.ptp(self.ranges[user]) * MOST_WIDENING < width:
                    return False
                if found and (found[1].size > 1 or found[2].size > 1):
                    return False
                if user.op in PRODUCTS and (user.name or user.op != "depthwise"):
                    products.append(user)
                elif found or user.op in (*MOVES, "concatenate", "sum", "depthwise"):
                    waiting.append(user)
        return bool(products) and not any(product.name in self.fusion.kept for product in products)

    def _rule(self, node: Node, original: Node) -> Node:
        if original not in self.ranges:
            return node
        if node.op == "input":
            return mark(node, self._scale(original)) if self._is_rounded_early(original) else node
        if self.fusion.levels(node):
            self._integer.append(original)
            return node
        continued = [self._open[x] for x in original.inputs if x in self._open]
        if not (node.op in PRODUCTS or continued or original in self.joining):
            return node
        trial = node
        if node.op in PRODUCTS and original.inputs[0] in self.ranges and not self.fusion.levels(node.inputs[0]):
            x = mark(node.inputs[0], scale_for(*self.ranges[original.inputs[0]]))
            trial = Node(node.op, (x, node.inputs[1]), node.attributes, node.shape, node.dtype, node.name)
        scale = self._fitting(trial, self._scales(original))
        if scale is None:
            return node
        self._integer.append(original)
        layer = node.name if node.op in PRODUCTS else next(filter(None, continued), None)
        user = self._sole_user(original)
        # A user that fits only this coarser scale is fused too, and stays float with it: rounding here would ruin it.
        joined = self._on(user, original, trial) if user and user in self.ranges else None
        if user and joined and self._fitting(joined, [*self._scales(user), scale]):
            self._open[original] = layer
            return trial
        if layer:  # an activation counts as part of it, since what that flattens is clipped on purpose
            activation = self._on(user, original, mark(trial, scale)) if user else None
            self.layer_ends[layer] = user if user and activation and self.fusion.table(activation) else original
        if any(self.ranges[original]) and scale != PROBABILITIES:
            scale = self._fitting(trial, [self._scale(original)]) or scale
        return mark(trial, scale)
