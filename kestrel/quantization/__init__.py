"""Makes an int8 network from a float one and some samples of its input."""

from collections.abc import Sequence

import numpy as np

from kestrel.graph import passes
from kestrel.graph.convolution import LOWEST
from kestrel.graph.integer_fusion import PRODUCTS, Fusion, fused
from kestrel.graph.integer_layers import frozen_outputs, integer_graph
from kestrel.graph.model import Graph
from kestrel.graph.node import Node, topological_order
from kestrel.model import Model
from kestrel.network import Data, Network
from kestrel.quantization.calibration import Samples
from kestrel.quantization.marking import WIDEST_RANGE, Marking, Range
from kestrel.report import LayerError, Report

__all__ = ["LayerError", "Report", "quantize"]

MOST_TRIED_ALONE = 24  # layers, those where the error grows most; more would take time in the square of the depth
REPORTED_ROWS = 256  # of the samples, for the errors; each layer's own takes a run of the whole network
TINY = 1e-30  # added to a sum of squares that divides
MASK_DEPTH = 100  # times the largest logit; a logit below that is a mask, and leaves the others only a level or two


def _prepared_inputs(outputs: Sequence[Node]) -> list[Node]:
    """What the first layers take, where that is more than a view of an input."""
    later: set[Node] = set()
    found = []
    for node in topological_order(outputs):
        if not later.isdisjoint(node.inputs):
            later.add(node)
        elif node.op in PRODUCTS:
            later.add(node)
            found += [node.inputs[0]] * bool(passes.source_of(node.inputs[0]).inputs)
    return found


def _ranges(outputs: Sequence[Node], samples: Samples) -> dict[Node, Range]:
    """Of the values that may become levels. The others stay float."""
    varying: dict[Node, None] = {}
    for node in topological_order(outputs):
        if node.op == "input" or any(source in varying for source in node.inputs):
            varying[node] = None
    nodes = [node for node in varying if node.dtype == "float32"]
    extremes = samples.measure([signed for node in nodes for signed in (-node, node)], "max").reshape(-1, 2)
    ranges = {
        node: (-low, high)
        for node, (low, high) in zip(nodes, extremes.tolist(), strict=True)
        if np.isfinite(low + high) and max(low, 0) + max(high, 0) <= WIDEST_RANGE
    }
    for node in nodes:  # the padding of a max pool never wins
        if node.op == "pad" and node.attributes["value"] == LOWEST and node.inputs[0] in ranges:
            ranges[node] = ranges[node.inputs[0]]
    logits: set[Node] = set()  # what softmaxes take, and what masked ones are made from
    logged: set[Node] = set()  # what logarithms take, which needs probabilities far below 1/256
    for node in reversed(nodes):
        low, high = ranges.get(node, (-np.inf, 0))
        masked = node in logits and node.op not in PRODUCTS and -low > MASK_DEPTH * max(abs(high), 1)
        if masked or (node in logged and passes.source_of(node).op == "softmax"):
            ranges.pop(node, None)
        if masked or node.op == "softmax":
            logits.update(node.inputs)
        if node.op == "log" or (node in logged and passes.source_of(node) is not node):
            logged.update(node.inputs)
    return ranges


def _squares(pairs: Sequence[tuple[Node, Node]], fusion: Fusion) -> list[Node]:
    """For each pair of a float value and its marked form: the squares of their difference, and of the float value."""
    exact, marked = zip(*pairs, strict=True)
    return [x**2 for a, b in zip(exact, fused(marked, fusion), strict=True) for x in (a - b, a)]


def _errors(pairs: Sequence[tuple[Node, Node]], samples: Samples, fusion: Fusion) -> tuple[list[float], float]:
    """For each pair, and for all of them together."""
    sums = samples.thinned(REPORTED_ROWS).measure(_squares(pairs, fusion), "sum").reshape(-1, 2) + np.array([0, TINY])
    differences, values = np.vstack([sums, sums.sum(0)]).T
    with np.errstate(invalid="ignore"):  # where the squares overflow float32
        *each, overall = np.nan_to_num(np.sqrt(differences / values), nan=np.inf, posinf=np.inf).tolist()
    return each, overall


def _output_pairs(outputs: Sequence[Node], marking: Marking) -> list[tuple[Node, Node]]:
    """Indices count only where there is no other output."""
    pairs = list(zip(outputs, marking.outputs, strict=True))
    return [pair for pair in pairs if pair[0].dtype == "float32"] or [
        (a.apply("to_float"), b.apply("to_float")) for a, b in pairs
    ]


def _output_error(outputs: Sequence[Node], marking: Marking, samples: Samples) -> float:
    return _errors(_output_pairs(outputs, marking), samples, marking.fusion)[1]


def _marking(outputs: Sequence[Node], samples: Samples, fusion: Fusion) -> Marking:
    ranges = _ranges(outputs, samples)
    return Marking(outputs, ranges, fusion, Marking(outputs, ranges, fusion, ranges).worthwhile())


def _rows_lost(outputs: Sequence[Node], marking: Marking, typical: Samples) -> float:
    """The sum over all of the samples of each row's own squared error, so that a large row counts as one row.

    A row loses at most 1, and one with unusually small outputs is judged by the usual size.
    """
    squares, groups = _squares(_output_pairs(outputs, marking), marking.fusion), (typical, typical.others())
    tables = [group.thinned(REPORTED_ROWS).by_row(squares, "sum") for group in groups]
    sums = [(table[:, 0::2].sum(1), table[:, 1::2].sum(1)) for table in tables]
    usual = np.mean(sums[0][1]) + TINY
    with np.errstate(invalid="ignore"):  # where the squares overflow float32
        lost = [np.fmin(difference / np.maximum(size, usual), 1).mean() for difference, size in sums]
    return float(np.dot(lost, [len(group.rows) for group in groups]))


def _calibrated(outputs: Sequence[Node], samples: Samples, fusion: Fusion) -> tuple[Samples, Marking]:
    """The rows that the ranges cover, and the marking from them.

    A rare large row may be a glitch, or the very thing that the network is for. It is given up only where making room
    for it costs the other rows more than saturating costs it.
    """
    choices = samples.choices(_prepared_inputs(outputs))
    marked = [(rows, _marking(outputs, rows, fusion)) for rows in reversed(choices)]  # a tie goes to the most rows
    return min(marked, key=lambda each: _rows_lost(outputs, each[1], choices[0])) if marked[1:] else marked[0]


def _layer_errors(
    outputs: Sequence[Node], marking: Marking, samples: Samples, layers: Sequence[str]
) -> list[LayerError]:
    ends = marking.layer_ends
    errors, _ = _errors([(node, marking.new[node]) for node in ends.values()], samples, marking.fusion)
    growth = dict(zip(ends, np.diff(np.square([0, *np.minimum(errors, 1e9)])).tolist(), strict=True))
    alone = {
        name: _output_error(
            outputs, Marking(outputs, marking.ranges, Fusion(True, set(layers) - {name}), marking.joining), samples
        )
        for name in sorted(ends, key=growth.__getitem__)[-MOST_TRIED_ALONE:]
    }
    return [LayerError(name, error, alone.get(name)) for name, error in zip(ends, errors, strict=True)]


def _bytes(graph: Graph) -> int:
    return 4 * graph.parameter_count + graph.constant_bytes


def quantize(net: Network, samples: Data, *, keep_float: Sequence[str] = ()) -> Network:
    """An int8 copy of a network, with ranges from `samples`: a few hundred rows like those that it will see.

    Its `predict` still takes and returns real values, and its `report` says what was lost, and where. Layers named in
    `keep_float` stay float, as does whatever has no integer form.

    >>> rows = np.random.default_rng(0).normal(size=(200, 64))
    >>> small = quantize(Network([64, 128, 4], seed=0), rows)
    >>> small.report.error < 0.05, small.predict(rows).shape
    (True, (200, 4))
    """
    if not isinstance(net, Network):
        raise TypeError(f"quantize takes a Network, got {type(net).__name__}")
    graph = net._model.graph
    if graph.quantized:
        raise ValueError("this network is quantized already")
    keep_float = [keep_float] if isinstance(keep_float, str) else list(keep_float)
    outputs, repeated = frozen_outputs(graph, net.get_weights())
    layers = list(dict.fromkeys(node.name for node in topological_order(outputs) if node.op in PRODUCTS and node.name))
    if unknown := [name for name in keep_float if name not in layers]:
        raise ValueError(f"keep_float names {unknown}, but the layers that can take int8 weights are {layers}")
    rows, marking = _calibrated(outputs, Samples(graph.inputs, samples), Fusion(True, {*keep_float, *repeated}))
    if not marking.layer_ends:
        raise ValueError("there is nothing to quantize: no dense or convolution layer is left to take int8 weights")
    result = integer_graph(graph, marking.outputs, marking.fusion)
    small = Network._of(Model(result, []))
    small._model.losses = dict(net._model.losses)
    outliers = rows.others()
    small.report = Report(
        _bytes(graph),
        _bytes(result),
        _output_error(outputs, marking, rows),
        _layer_errors(outputs, marking, rows, layers),
        list(dict.fromkeys(node.name for node in result.nodes if node.op in PRODUCTS and node.name)),
        rows.count,
        len(outliers.rows),
        _output_error(outputs, marking, outliers) if len(outliers.rows) else None,
    )
    return small
