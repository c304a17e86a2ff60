"""Chooses which values of a float graph become levels, and at what scale."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from kestrel.graph import passes
from kestrel.graph.integer import LARGEST_SCALE, LEVELS, SMALLEST_SCALE, dequantized
from kestrel.graph.integer_fusion import MOVES, PRODUCTS, Fusion, Scale, Wanted, affine, mark
from kestrel.graph.node import Node, topological_order

Range = tuple[float, float]

PROBABILITIES = Scale(1 / LEVELS, 0)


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
    """Products take levels. Any other op joins in only if its inputs are levels already.

    A value is left unmarked where its one user can be fused with it, so that it is rounded only once.
    """

    def __init__(self, outputs: Sequence[Node], ranges: Mapping[Node, Range], fusion: Fusion) -> None:
        self.ranges, self.fusion = ranges, fusion
        self.users: defaultdict[Node, list[Node | None]] = defaultdict(list, {output: [None] for output in outputs})
        for node in topological_order(outputs):
            for source in dict.fromkeys(node.inputs):
                self.users[source].append(node)
        self.new: dict[Node, Node] = {}
        self.layer_ends: dict[str, Node] = {}  # for each quantized layer, the float node at the mark that follows it
        self._open_layer: dict[Node, str] = {}
        self.outputs = passes.rewrite(outputs, self._rule, self.new)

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
        """Where the node's one user is flat, as tanh is far from zero, no levels are spent."""
        if passes.source_of(node).op == "softmax":
            return PROBABILITIES
        scale, user = scale_for(*self.ranges[node]), self._sole_user(node)
        for _ in range(2):  # the second look is at a finer scale
            trial = self._on(user, node, mark(node, scale)) if user else None
            table = self.fusion.table(trial) if trial else None
            if table is None or not np.isfinite(table[1]).all() or not np.ptp(table[1]):
                break
            values, half_step = table[1], np.ptp(table[1]) / (2 * LEVELS)
            first = np.argmax(np.abs(values - values[0]) > half_step) - 1
            last = LEVELS - np.argmax(np.abs(values[::-1] - values[-1]) > half_step)
            scale = scale_for(*dequantized(np.array([first, last]), *scale).tolist())
        return scale

    def _is_integer(self, new: Node | None, original: Node) -> bool:
        if new is None or original not in self.ranges:
            return False
        scale = PROBABILITIES if passes.source_of(original).op == "softmax" else scale_for(*self.ranges[original])
        return self.fusion.integer(new, Wanted(scale)) is not None

    def _leads_to_product(self, node: Node) -> bool:
        """Through moves and scalar arithmetic only. Features with scales of their own are normalised in float."""
        while (user := self._sole_user(node)) and user.op not in PRODUCTS:
            found = affine(user)
            if user.op not in MOVES and not (found and found[1].size == found[2].size == 1):
                return False
            node = user
        return any(user and user.op in PRODUCTS and user.name not in self.fusion.kept for user in self.users[node])

    def _rule(self, node: Node, original: Node) -> Node:
        if original not in self.ranges:
            return node
        if node.op == "input":
            return mark(node, self._scale(original)) if self._leads_to_product(original) else node
        if self.fusion.levels(node):
            return node
        trial = node
        if node.op in PRODUCTS and original.inputs[0] in self.ranges and not self.fusion.levels(node.inputs[0]):
            x = mark(node.inputs[0], scale_for(*self.ranges[original.inputs[0]]))
            trial = Node(node.op, (x, node.inputs[1]), node.attributes, node.shape, node.dtype, node.name)
        if not self._is_integer(trial, original):
            return node
        layer = (
            node.name if node.op in PRODUCTS else next(filter(None, map(self._open_layer.get, original.inputs)), None)
        )
        user = self._sole_user(original)
        if user and self._is_integer(self._on(user, original, trial), user):
            if layer:
                self._open_layer[original] = layer
            return trial
        if layer:
            self.layer_ends[layer] = original
        return mark(trial, self._scale(original))
