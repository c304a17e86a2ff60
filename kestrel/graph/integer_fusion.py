"""Turns float arithmetic between a dequantize and a quantize into integer ops.

`quantize` and the importers of quantized files only mark values, with a quantize and a dequantize in a row. Whatever
lies between two marks and has no integer form stays float, and is still right.
"""

import itertools
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kestrel.graph import compiler, passes, shapes
from kestrel.graph.convolution import LOWEST
from kestrel.graph.integer import LEVELS, MAX_SHIFT, dequantized, largest_power, quantized
from kestrel.graph.integer_weights import on_grid
from kestrel.graph.node import OPS, Array, Node, apply, topological_order
from kestrel.graph.transposes import sink_transposes

PRODUCTS = ("matmul", "conv", "depthwise")
MOVES = ("reshape", "transpose", "slice", "broadcast", "max_pool", "max", "pad")  # they keep each element's level
LONGEST_CHAIN = 24  # of ops that become one integer op
LARGEST_RATIO = 0.249  # of a sum's scale to its result's; the rounding rule shifts right, never left
MOST_REGIONS = 16  # along one axis of a padded average pool, each with its own count of taps
ONE_STEP = {"stride": (1,), "dilation": (1,)}
MOST_CLASSES = 2**15  # of an integer softmax, whose exponentials would otherwise have too few bits


class Scale(NamedTuple):
    """A real value is scale * (level - zero_point)."""

    scale: float
    zero_point: int

    def level(self, value: float) -> int:
        return int(quantized(value, *self))


class Levels(NamedTuple):
    node: Node
    scale: Scale


class Wanted(NamedTuple):
    """The levels that a result is to have, and the bounds that it is held between."""

    scale: Scale
    low: int = 0
    high: int = LEVELS - 1


def mark(x: Node, scale: Scale) -> Node:
    return x.apply("quantize", **scale._asdict()).apply("dequantize", **scale._asdict())


def simplified(roots: Sequence[Node]) -> list[Node]:
    """For a graph whose weights are constants: without dropout or needless transposes, and with batch normalisation
    as a factor and an offset.
    """
    roots = passes.expand(sink_transposes(roots), OPS.keys() - {"dropout", "batch_norm"})
    return passes.share_duplicates(compiler.fold_constants(roots))


def constant_of(node: Node) -> Array | None:
    if node.op == "broadcast" and node.inputs[0].op == "constant" and node.batch_axis is None:
        return np.broadcast_to(node.inputs[0].array, shapes.at(node.shape))
    return node.array if node.op == "constant" else None


def affine(node: Node) -> tuple[Node, Array, Array] | None:
    """x, factor and offset, if the node is x * factor + offset with constants that do not widen x."""
    if node.op not in ("add", "subtract", "multiply", "divide"):
        return None
    for i in (1,) if node.op == "divide" else (1, 0):
        constant, x = constant_of(node.inputs[i]), node.inputs[1 - i]
        if constant is not None and x.shape == node.shape and np.isfinite(constant).all():
            value, zero, one = constant.astype(np.float64), np.zeros(()), np.ones(())
            if node.op == "divide":
                return (x, 1 / value, zero) if value.all() else None
            if node.op == "subtract":
                return (x, one, -value) if i else (x, -one, value)
            return (x, one, value) if node.op == "add" else (x, value, zero)
    return None


def _bounds(node: Node) -> tuple[float, float] | None:
    if node.op in ("relu", "relu6"):
        return 0, 6 if node.op == "relu6" else math.inf
    if node.op in ("maximum", "minimum") and node.inputs[0].shape == node.shape:
        bound = constant_of(node.inputs[1])
        if bound is not None and bound.size == 1 and not np.isnan(bound.item()):
            return (bound.item(), math.inf) if node.op == "maximum" else (-math.inf, bound.item())
    return None


def _moved(node: Node, levels: Node, scale: Scale) -> Node | None:
    attributes = dict(node.attributes)
    if node.op == "max":  # as a pool with one window
        axis, shape = attributes["axis"], levels.shape
        if levels.batch_axis or axis == levels.batch_axis:
            return None
        rows = levels.reshape(shapes.merged(shape[:axis]), shape[axis], shapes.size(shape[axis + 1 :]))
        return rows.apply("max_pool", kernel=(shape[axis],), **ONE_STEP).reshape(node.shape)
    if node.op == "pad":
        value = attributes["value"]
        attributes["value"] = scale.level(value)
        exact = abs(dequantized(np.array(attributes["value"]), *scale) - value) <= 1e-3 * scale.scale
        if not exact and value != LOWEST:  # the padding of a max pool never wins
            return None
    return levels.apply(node.op, **attributes)


def _per_column(values: Array, columns: int) -> Array | None:
    return np.broadcast_to(values.reshape(-1), columns) if values.shape[-1:] in ((), (values.size,)) else None


def _passes_reshape(node: Node, *constants: Array) -> bool:
    """Whether they act alike before the reshape and after it."""
    columns = node.shape[-1:] if node.shape[-1:] == node.inputs[0].shape[-1:] else None
    return all(values.size == 1 or (values.size,) == values.shape[-1:] == columns for values in constants)


def _joined(parts: Iterable[Node | None], axis: int) -> Node | None:
    """None, as soon as a part is."""
    found = []
    for part in parts:
        if part is None:
            return None
        found.append(part)
    return apply("concatenate", *found, axis=axis) if len(found) > 1 else found[0]


class Fusion:
    """Finds the integer form of a float node. Products named in `kept` have none.

    With `round_weights` off, nor has a product whose weights do not already lie on a grid of int8.
    """

    def __init__(self, round_weights: bool, kept: Container[str | None] = ()) -> None:
        self.round_weights, self.kept = round_weights, kept

    def levels(self, node: Node, depth: int = 0) -> Levels | None:
        """The node's levels, if it is dequantized ones, perhaps moved about."""
        if node.op == "dequantize":
            return Levels(node.inputs[0], Scale(**node.attributes))
        inner = self.levels(node.inputs[0], depth + 1) if node.op in MOVES and depth < LONGEST_CHAIN else None
        moved = _moved(node, *inner) if inner else None
        return Levels(moved, inner.scale) if inner and moved else None

    def table(self, node: Node) -> tuple[Levels, Array] | None:
        """If the node is an elementwise function of one value's levels: those, and its value at each level."""
        source, chain, waiting = None, {node}, [node]
        while waiting and len(chain) < LONGEST_CHAIN:
            each = waiting.pop()
            if each.op in OPS and OPS[each.op].elementwise and each.op != "to_float":
                waiting += [x for x in dict.fromkeys(each.inputs) if x not in chain]
                chain.update(each.inputs)
            elif each.op != "constant" or each.array.size != 1:
                if source is not None:
                    return None
                source = each
        levels = self.levels(source) if source and not waiting and source.shape == node.shape else None
        if source is None or levels is None:
            return None
        values = Node.constant(dequantized(np.arange(LEVELS), *levels.scale))

        def fold(each: Node, _: Node) -> Node:
            if each.op == "constant":
                return Node.constant(each.array.reshape(()))
            each = apply(each.op, *each.inputs)
            return Node.constant(compiler.run_op(each, [x.array for x in each.inputs]))

        table = passes.rewrite([node], fold, {source: values})[0].array
        return None if np.isnan(table).any() else (levels, table)

    def integer(self, node: Node, wanted: Wanted, depth: int = 0) -> Node | None:
        """The node's value as the wanted levels, from integer ops alone."""
        if found := self.table(node):
            table = quantized(found[1], *wanted.scale).clip(wanted.low, wanted.high)
            return _looked_up(found[0].node, table)
        if depth > LONGEST_CHAIN:
            return None
        if bounds := _bounds(node):
            low, high = (min(max(wanted.scale.level(bound), wanted.low), wanted.high) for bound in bounds)
            return self.integer(node.inputs[0], Wanted(wanted.scale, low, high), depth + 1)
        if node.op in MOVES and (
            node.op != "pad"
            or wanted.low <= wanted.scale.level(node.attributes["value"]) <= wanted.high
            or node.attributes["value"] == LOWEST
        ):
            inner = self.integer(node.inputs[0], wanted, depth + 1)
            return _moved(node, inner, wanted.scale) if inner else None
        if node.op == "concatenate":
            return _joined((self.integer(x, wanted, depth + 1) for x in node.inputs), node.attributes["axis"])
        if node.op == "softmax":
            return self._softmax(node, wanted)
        return self._linear(node, np.ones(()), np.zeros(()), wanted, depth)

    def _softmax(self, node: Node, wanted: Wanted) -> Node | None:
        logits, sharpness = node.inputs[0], 1.0
        if (found := affine(logits)) and found[1].size == found[2].size == 1 and found[1].item() > 0:
            logits, sharpness = found[0], found[1].item()
        x, one, classes = self.levels(logits), round(1 / wanted.scale.scale), shapes.length(node.shape[-1])
        fits = 1 <= one <= LEVELS and abs(one * wanted.scale.scale - 1) < 1e-4 and classes <= MOST_CLASSES
        if x is None or not fits or wanted != Wanted(Scale(wanted.scale.scale, 0)):
            return None
        powers = np.rint(largest_power(classes) * np.exp(-sharpness * x.scale.scale * np.arange(LEVELS)))
        return x.node.apply("integer_softmax", Node.constant(powers, "int32"), one=one)

    def _linear(self, node: Node, factor: Array, offset: Array, wanted: Wanted, depth: int) -> Node | None:
        """node * factor + offset, where the node is a product, a sum or levels, times and plus any constants."""
        shape = node.shape
        for _ in range(LONGEST_CHAIN):
            if found := affine(node):
                node, factor, offset = found[0], factor * found[1], offset + factor * found[2]
            elif node.op == "reshape" and not self.levels(node) and _passes_reshape(node, factor, offset):
                node, factor, offset = node.inputs[0], factor.squeeze(), offset.squeeze()
            else:
                break
        result = None
        if node.batch_axis:
            return None
        if node.op in PRODUCTS:
            x, weights = self.levels(node.inputs[0]), constant_of(node.inputs[1])
            if x and weights is not None and node.name not in self.kept and (node.op != "matmul" or weights.ndim == 2):
                result = self._regions(node, x, weights, factor, offset, wanted)
        elif node.op in ("add", "subtract") and factor.size == offset.size == 1:
            a, b = (self.levels(x) for x in node.inputs)
            sign = 1 if node.op == "add" else -1
            result = _sum_of(a, b, (factor.item(), sign * factor.item()), offset.item(), wanted) if a and b else None
        elif node.op == "sum" and factor.size == offset.size == 1:
            result = self._sum(node, factor.reshape(()), offset.reshape(()), wanted)
        elif node.op == "concatenate" and node.attributes["axis"] == len(node.shape) - 1 and depth < LONGEST_CHAIN:
            result = self._groups(node, factor, offset, wanted, depth + 1)
        elif (x := self.levels(node)) and len(node.shape) > 1:
            result = self._scaled(x, factor, offset, wanted)
        return result.reshape(shape) if result else None

    def _scaled(self, x: Levels, factor: Array, offset: Array, wanted: Wanted) -> Node | None:
        """Each element has a weight of its own, on the last axes that the factor and the offset span."""
        shape = x.node.shape
        spanned = shapes.padded(np.broadcast_shapes(factor.shape, offset.shape), len(shape))
        first = next((axis for axis, dim in enumerate(spanned) if dim != 1), len(shape) - 1)
        tail = shapes.at(shapes.padded(shape[first:], len(shape)))
        factor, offset = (np.broadcast_to(values, tail).ravel() for values in (factor, offset))
        rows = Levels(x.node.reshape(shapes.merged(shape[:first]), 1, len(factor)), x.scale)
        return self._layer("depthwise", rows, np.ones((1, len(factor))), factor, offset, wanted, ONE_STEP)

    def _groups(self, node: Node, factor: Array, offset: Array, wanted: Wanted, depth: int) -> Node | None:
        """Parts that are joined on the last axis, as a grouped convolution's are, each with its share of the bias."""
        edges = [0, *itertools.accumulate(shapes.length(x.shape[-1]) for x in node.inputs)]
        factors, offsets = _per_column(factor, edges[-1]), _per_column(offset, edges[-1])
        if factors is None or offsets is None:
            return None
        shares = zip(node.inputs, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)
        return _joined(
            (self._linear(x, factors[at], offsets[at], wanted, depth) for x, at in shares), len(node.shape) - 1
        )

    def _regions(
        self, node: Node, x: Levels, weights: Array, factor: Array, offset: Array, wanted: Wanted
    ) -> Node | None:
        """A product. A padded average pool has a factor for each place, so each run of equal ones is a pool apart."""
        factor = factor.reshape(shapes.at(shapes.padded(factor.shape, len(node.shape))))
        axis = next((axis for axis in range(1, factor.ndim - 1) if factor.shape[axis] > 1), None)
        if axis is None or node.op != "depthwise" or node.name:
            return self._layer(node.op, x, weights, factor, offset, wanted, node.attributes, node.name)
        places = np.moveaxis(factor, axis, 0).reshape(factor.shape[axis], -1)
        edges = [0, *(np.flatnonzero(np.diff(places, axis=0).any(1)) + 1).tolist(), len(places)]
        stride, dilation = (node.attributes[name][axis - 1] for name in ("stride", "dilation"))

        def region(start: int, end: int) -> Node | None:
            count = (end - start - 1) * stride + (weights.shape[axis - 1] - 1) * dilation + 1
            part = Levels(x.node.apply("slice", axis=axis, start=start * stride, count=count, step=1), x.scale)
            return self._regions(node, part, weights, factor.take([start], axis), offset, wanted)

        return (
            _joined(itertools.starmap(region, itertools.pairwise(edges)), axis) if len(edges) <= MOST_REGIONS else None
        )

    def _sum(self, node: Node, factor: Array, offset: Array, wanted: Wanted) -> Node | None:
        """Over neighbouring axes, as a depthwise convolution with one window."""
        axes = []
        while node.op == "sum":
            axes.append(node.attributes["axis"])
            node = node.inputs[0]
        first, end, x = min(axes), max(axes) + 1, self.levels(node)
        if x is None or node.batch_axis not in (None, 0) or first == node.batch_axis:
            return None
        if any(node.shape[axis] != 1 for axis in range(first, end) if axis not in axes):
            return None
        taps, channels = shapes.size(node.shape[first:end]), shapes.size(node.shape[end:])
        rows = Levels(x.node.reshape(shapes.merged(node.shape[:first]), taps, channels), x.scale)
        return self._layer("depthwise", rows, np.ones((taps, channels)), factor, offset, wanted, ONE_STEP)

    def _layer(
        self,
        op: str,
        x: Levels,
        weights: Array,
        factor: Array,
        offset: Array,
        wanted: Wanted,
        window: Mapping[str, Any],
        name: str | None = None,
    ) -> Node | None:
        columns = weights.shape[-1]
        factors, offsets = _per_column(factor, columns), _per_column(offset, columns)
        if factors is None or offsets is None or not np.isfinite(weights).all():
            return None
        # A column's step is coarse enough for its bias to fit in 30 bits, and for a column of zeros to have one.
        least = np.maximum(np.abs(offsets) / 2**30, wanted.scale.scale / 2**30) / x.scale.scale
        grid = on_grid(weights.reshape(-1, columns) * factors, least, self.round_weights)
        if grid is None:
            return None
        levels, steps = grid
        ratio = steps * x.scale.scale / wanted.scale.scale
        bias = np.rint(offsets / (steps * x.scale.scale)) - x.scale.zero_point * levels.sum(0, np.int64)
        if ratio.max() > LARGEST_RATIO or (np.abs(bias) + 255 * np.abs(levels.astype(np.int64)).sum(0)).max() >= 2**31:
            return None
        shift = np.minimum(-1 - np.frexp(ratio)[1], MAX_SHIFT)
        multiplier = np.minimum(np.rint(np.ldexp(ratio, 32 + shift)), 2**31 - 1)
        tables = zip(
            (levels.reshape(weights.shape), bias, multiplier, shift), ("int8", "int32", "int32", "int8"), strict=True
        )
        bounds = {"zero_point": wanted.scale.zero_point, "low": wanted.low, "high": wanted.high}
        layer = x.node.apply(f"integer_{op}", *(Node.constant(*table) for table in tables), **bounds, **window)
        layer.name = name
        return layer


def _looked_up(levels: Node, table: Array) -> Node:
    return levels if np.array_equal(table, np.arange(LEVELS)) else levels.apply("lookup", Node.constant(table, "uint8"))


def _sum_of(a: Levels, b: Levels, factors: tuple[float, float], offset: float, wanted: Wanted) -> Node | None:
    ratios = [factor * x.scale.scale / wanted.scale.scale for factor, x in zip(factors, (a, b), strict=True)]
    constant = offset / wanted.scale.scale + wanted.scale.zero_point + 0.5
    reach = 2 * 255 * sum(map(abs, ratios)) + abs(constant) + 1
    shift = 30 - math.frexp(reach)[1]
    if shift < 10:  # too few bits would be left to get within a level
        return None
    multipliers = tuple(round(ratio * 2**shift) for ratio in ratios)
    start = round(constant * 2**shift) - multipliers[0] * a.scale.zero_point - multipliers[1] * b.scale.zero_point
    return a.node.apply(
        "integer_add", b.node, multipliers=multipliers, offset=start, shift=shift, low=wanted.low, high=wanted.high
    )


def _with_nans(output: Node) -> Node:
    """Levels cannot hold a NaN, so each row's is noted before it is quantized, and added to the row's result."""
    for node in topological_order([output]) if output.dtype == "float32" else ():
        if node.op == "quantize":
            x = node.inputs[0]
            if x.batch_axis is None:
                output = output + x.reshape(-1).apply("nan_flag").reshape(())
            else:
                flags = x.moveaxis(x.batch_axis, 0).reshape(shapes.BATCH, -1).apply("nan_flag")
                output = output + flags.reshape([dim if dim == shapes.BATCH else 1 for dim in output.shape])
    return output


def _kind_kept(output: Node, marked: Node) -> Node:
    while marked.op in ("quantize", "dequantize", "reshape"):
        marked = marked.inputs[0]
    if marked.op in ("softmax", "sigmoid") and marked.shape[-1:] == output.shape[-1:]:
        return output.apply("probabilities", exclusive=int(marked.op == "softmax"))
    return output


def fused(roots: Sequence[Node], fusion: Fusion) -> list[Node]:
    """Each marked value from integer ops, where it has such a form."""

    def rule(node: Node, _: Node) -> Node:
        if node.op != "quantize":
            return node
        return fusion.integer(node.inputs[0], Wanted(Scale(**node.attributes))) or node

    return passes.share_duplicates(passes.rewrite(roots, rule))


def integer_outputs(outputs: Sequence[Node], fusion: Fusion) -> list[Node]:
    """The outputs of a quantized network, from those of a marked graph that has been simplified."""
    pairs = zip(fused(outputs, fusion), outputs, strict=True)
    return passes.share_duplicates([_kind_kept(_with_nans(output), marked) for output, marked in pairs])
