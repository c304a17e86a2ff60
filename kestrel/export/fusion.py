"""Joins elementwise ops, and the sum or product before them, into formulas that each take one loop nest."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kestrel.graph import passes, shapes
from kestrel.graph.integer import LAYERS
from kestrel.graph.node import OPS, Node, topological_order

FOLDS = ("matmul", "conv", "depthwise", "max_pool", "sum", "max", "nan_flag")  # each result comes from many elements
LEVEL_OPS = ("quantize", "dequantize", "lookup", "to_signed", "to_unsigned", "integer_add", "requantize", "widen")
MOST_OPS = 48  # in a formula, which keeps its function under the 127 parameters that C99 promises
TILE_DEPTH, TILE_COLUMNS = 8, 4  # of int8 weights; a Cortex-M4 has the registers for four sums


class Formula(NamedTuple):
    """A "fused" node's inputs are those of the fold, and then one for each leaf."""

    fold: Node | None
    leaves: Sequence[Node]
    ops: Sequence[Node]  # each after its inputs
    result: Node


def operands(node: Node) -> tuple[Node, ...]:
    """Those of an elementwise op's inputs that it takes an element at a time."""
    return node.inputs[:1] if node.op == "lookup" else node.inputs


def _split_layer(node: Node, _: Node) -> Node:
    """An integer layer as its sums, which wrap at 32 bits, and the elementwise rounding rule."""
    if node.op not in LAYERS:
        return node
    x, weights, *channels = node.inputs
    op, window = node.op.removeprefix("integer_"), dict(node.attributes)
    bounds = {key: window.pop(key) for key in ("zero_point", "low", "high")}
    depth = shapes.size(x.shape)
    if op == "matmul" and x.op in ("quantize", "to_unsigned") and depth == x.shape[-1] and depth % TILE_DEPTH == 0:
        x = Node("widen", (x,), {}, x.shape, "int16")  # an input goes straight into the patch, and is not stored twice
    sums = Node(op, (x, weights), window, node.shape, "uint32")
    bias, multiplier, shift = channels
    return Node(
        "requantize", (sums, bias, multiplier, Node.constant(shift.array - 1, "int8")), bounds, node.shape, "uint8"
    )


def _formulas(roots: Sequence[Node]) -> dict[Node, Formula]:
    """Going backwards, a node joins the formula that alone reads it, if the two have one shape."""
    members: dict[Node, list[Node]] = {}
    folds: dict[Node, Node] = {}
    readers: dict[Node, set[Node | None]] = defaultdict(set, {root: {None} for root in roots})
    for node in reversed(topological_order(roots)):
        elementwise = node.op in LEVEL_OPS or (node.op in OPS and OPS[node.op].elementwise)
        result = None
        if elementwise or node.op in FOLDS:
            result = next(iter(readers[node])) if len(readers[node]) == 1 else None
            # The rounding rule brings its sums with it, since stored they would take four times the room of its result.
            fold = node.inputs[0] if node.op == "requantize" else None if elementwise else node
            if (
                result is None
                or shapes.at(result.shape) != shapes.at(node.shape)
                or (elementwise and len(members[result]) >= MOST_OPS)
                or (fold is not None and folds.get(result, fold) is not fold)
            ):
                result, members[node] = node, []
            if elementwise:
                members[result].append(node)
            if fold is not None:
                folds[result] = fold
        for source in node.inputs:
            readers[source].add(result if elementwise else None)
    formulas = {}
    for result, ops in members.items():
        inside = {*ops, folds.get(result)}
        leaves = dict.fromkeys(x for op in ops[::-1] for x in operands(op) if x not in inside)
        formulas[result] = Formula(folds.get(result), list(leaves), ops[::-1], result)
    return formulas


def _in_place(parameter: Node, value: Node) -> bool:
    """Whether a new value reads no weights but the element that it replaces. Others may be updated by then."""
    if value.op != "fused":
        return False
    first_leaf = len(value.inputs) - len(value.attributes["formula"].leaves)
    return all(
        passes.source_of(x).op != "parameter" or (x is parameter and i >= first_leaf)
        for i, x in enumerate(value.inputs)
    )


def fuse(roots: Sequence[Node]) -> list[Node]:
    """A "learn" node is a fused one that is stored over its first input, a parameter."""
    roots = passes.rewrite(roots, _split_layer)
    formulas = _formulas(roots)
    new: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node:
        if formula := formulas.get(original):
            inputs = (*(formula.fold.inputs if formula.fold else ()), *formula.leaves)
            return Node("fused", tuple(new[x] for x in inputs), {"formula": formula}, node.shape, node.dtype)
        if node.op == "assign" and _in_place(*node.inputs):
            parameter, value = node.inputs
            return Node("learn", (parameter, *value.inputs), value.attributes, value.shape)
        return node

    return passes.rewrite(roots, rule, new)
