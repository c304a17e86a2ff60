"""The ops that act one way in training and another in inference: dropout and batch normalisation."""

import itertools
from collections import Counter
from collections.abc import Container, Sequence

from kestrel.graph import passes, shapes
from kestrel.graph.elementwise import keep
from kestrel.graph.node import OPS, Node, Op, apply, topological_order
from kestrel.graph.shapes import Batch, Shape

LARGEST_STATISTIC = 1e38  # a running variance stays finite, like every weight


def _dropout_shape(x: Shape, *, rate: float) -> Shape:
    if not 0 <= rate < 1:
        raise ValueError(f"a dropout rate must be at least 0 and below 1, got {rate}")
    return x


def _active_dropout(x: Node, rate: float, stream: int) -> Node:
    """Noise has the batch first, so that a short batch fills the front of it."""
    axis = x.batch_axis or 0
    noise = apply("noise", shape=x.moveaxis(axis, 0).shape if axis else x.shape, stream=stream)
    return keep(x * (1 / (1 - rate)), (noise.moveaxis(0, axis) if axis else noise) - rate)


def _batch_norm_shape(
    x: Shape, scale: Shape, shift: Shape, mean: Shape, variance: Shape, *, epsilon: float, momentum: float
) -> Shape:
    if len(x) < 2 or isinstance(x[-1], Batch) or {scale, shift, mean, variance} != {x[-1:]}:
        raise ValueError(f"batch normalisation of {x} needs four vectors with an entry for each channel, the last axis")
    if not (0 < epsilon < 1e30 and 0 <= momentum <= 1):
        raise ValueError(f"epsilon must be above 0 and momentum from 0 to 1, got {epsilon} and {momentum}")
    return x


def _inverse_deviation(node: Node) -> Node:
    return 1 / (node.inputs[4] + float(node.attributes["epsilon"])).apply("sqrt")


def _batch_norm(
    x: Node, scale: Node, shift: Node, mean: Node, variance: Node, *, epsilon: float, momentum: float
) -> Node:
    factor = scale / (variance + epsilon).apply("sqrt")
    return x * factor + (shift - mean * factor)


def _batch_norm_gradient(g: Node, node: Node, i: int, **attributes: float) -> Node:
    x, scale, _, mean, _ = node.inputs
    inverse, others = _inverse_deviation(node), list(range(len(x.shape) - 1))
    if i == 0:
        return g * (scale * inverse)
    if i in (2, 3):
        return g.sum(others) if i == 2 else -g.sum(others) * scale * inverse
    by_scale = (g * (x - mean)).sum(others) * inverse
    return by_scale if i == 1 else by_scale * scale * inverse * inverse * -0.5


OPS["dropout"] = Op(_dropout_shape, lambda g, node, i, rate: g, formula=lambda x, rate: x)
OPS["batch_norm"] = Op(_batch_norm_shape, _batch_norm_gradient, formula=_batch_norm)


def _normalised_by_batch(node: Node, statistics: dict[Node, Node], rows: int) -> Node:
    """As in PyTorch, the running variance takes the unbiased estimate, and each call of a layer moves it in turn."""
    x, scale, shift, running_mean, running_variance = node.inputs
    others = list(range(len(x.shape) - 1))
    mean = x.mean(others)
    centred = x - mean
    variance = (centred * centred).mean(others)
    samples = shapes.merged(x.shape[:-1])
    if shapes.size(x.shape[:-1], rows) == 1:
        raise ValueError(
            f"batch normalisation of {x.shape} cannot train on batches of one row, which have no variance; "
            "use larger batches, or freeze the layer"
        )
    count = apply("row_count") * samples.times if isinstance(samples, Batch) else Node.constant(samples)
    unbiased = (variance * (count / (count - 1).apply("maximum", 1))).apply("minimum", LARGEST_STATISTIC)
    momentum = (count - 1).apply("minimum", 1) * node.attributes["momentum"]  # a lone last row measures no variance
    for running, measured in ((running_mean, mean), (running_variance, unbiased)):
        statistics[running] = statistics.get(running, running) * (1 - momentum) + measured * momentum
    return centred * (scale / (variance + float(node.attributes["epsilon"])).apply("sqrt")) + shift


def for_training(outputs: Sequence[Node], trained: Container[Node], rows: int) -> tuple[list[Node], list[Node]]:
    """The outputs as they are in training, and the updates of running statistics. A frozen layer keeps its own."""
    streams = itertools.count()
    statistics: dict[Node, Node] = {}

    def rule(node: Node, _: Node) -> Node:
        if node.op == "dropout":
            return _active_dropout(node.inputs[0], node.attributes["rate"], next(streams))
        if node.op == "batch_norm" and node.inputs[1] in trained and {x.op for x in node.inputs[3:]} == {"parameter"}:
            return _normalised_by_batch(node, statistics, rows)
        return node

    rewritten = passes.rewrite(outputs, rule)
    return rewritten, [Node("assign", pair, {}, ()) for pair in statistics.items()]


def fold_batch_norms(roots: Sequence[Node]) -> list[Node]:
    """Scale the weights of the layer before each normalisation instead of its result.

    That arithmetic needs no input, so the planner runs it only when the weights have changed.
    """
    uses = Counter([source for node in topological_order(roots) for source in node.inputs] + list(roots))

    def rule(node: Node, original: Node) -> Node:
        if node.op != "batch_norm" or any(passes.source_of(x).inputs for x in node.inputs[1:]):
            return node
        (layer, *vectors), old, bias = node.inputs, original.inputs[0], Node.constant(0)
        if layer.op == "add" and uses[old] == 1 and layer.inputs[1].shape == node.shape[-1:]:
            (layer, bias), old = layer.inputs, old.inputs[0]
        if layer.op not in ("matmul", "conv", "depthwise") or uses[old] != 1 or layer.shape != node.shape:
            return node
        x, weights = layer.inputs
        if passes.source_of(weights).op not in ("parameter", "constant"):
            return node
        factor = vectors[0] * _inverse_deviation(node)
        scaled = x.apply(layer.op, weights * factor, **layer.attributes)
        scaled.name = layer.name
        return scaled + _batch_norm(bias, *vectors, **node.attributes)

    return passes.rewrite(roots, rule)
