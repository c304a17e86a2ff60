"""Rules for LSTM and GRU, which are unrolled as the layers of those names are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kestrel.graph import recurrent, shapes
from kestrel.graph.node import Node, apply
from kestrel.graph.recurrent import NODES_A_STEP
from kestrel.interop.onnx.builder import NODE_ELEMENTS, Builder, Value, constant, rule

DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # whether each run is reversed
NOTE = "the default activations; no `clip`; every sequence has the full length"
PROJECTION = "nn.LSTM with proj_size is not supported, since ONNX's LSTM has no projection"


def _joined(parts: Sequence[Node], axis: int) -> Node:
    """Side by side on a new axis."""
    parts = [part.reshape(*part.shape[:axis], 1, *part.shape[axis:]) for part in parts]
    return parts[0] if len(parts) == 1 else apply("concatenate", *parts, axis=axis)


class _Layer:
    """One node's inputs, checked. The sequence and the states have the batch first, whatever the node's layout."""

    def __init__(
        self, b: Builder, kind: str, gates: int, x: Value, weights: Sequence[Any], direction: str, layout: int
    ) -> None:
        self.b, self.kind, self.layout, self.reversals = b, kind, layout, DIRECTIONS[direction]
        self.trains = isinstance(x, Node)
        self.first: Node | None = None  # of its parameters
        checked: list[Any] = [w if w is None or isinstance(w, np.ndarray) else b.node(w) for w in weights]
        self.weight, self.recurrent, self.bias = checked
        self.x = b.node(x) if layout else b.node(x).moveaxis(1, 0)
        if len(x.shape) != 3 or self.x.batch_axis:
            raise ValueError(f"its sequence, of shape {x.shape}, needs three axes and a fixed number of steps")
        self.units = shapes.length(weights[1].shape[-1])
        count, width = len(self.reversals), gates * self.units
        wanted = [(count, width, x.shape[2]), (count, width, self.units), (count, 2 * width)]
        for name, given, shape in zip("WRB", weights, wanted, strict=True):
            if given is not None and given.shape != shape:
                raise ValueError(f"its {name} has shape {given.shape}, and must have {shape}")

    def check(self, size: int | None, activations: list[str] | None, usual: list[str], lengths: Value | None) -> None:
        if size not in (None, self.units):
            raise ValueError(f"its hidden_size is {size}, and its weights have {self.units} units")
        if activations and [name.capitalize() for name in activations] != usual * len(self.reversals):
            raise ValueError(f"activations={activations!s:.80} is not supported, only {usual}")
        if lengths is not None and (constant(lengths, "sequence_lens") != self.x.shape[1]).any():
            raise ValueError(f"its sequence_lens must all be the full length, {self.x.shape[1]}")

    def parameter(self, value: Any, role: str, run: int, source: Any = None) -> Node:
        if not (self.trains and isinstance(value, np.ndarray)):
            return self.b.node(value)
        node = self.b.parameter(value, "reverse_" * run + role, self.first, self.kind, source)
        self.first = self.first or node
        return node

    def matrices(self, run: int) -> tuple[Node, Node]:
        """The product of the whole sequence and the weight, and the recurrent matrix."""
        weight = self.parameter(self.weight[run].T, "weight", run)
        return self.x @ weight, self.parameter(self.recurrent[run].T, "recurrent", run)

    def biases(self, run: int) -> tuple[Any, Any]:
        half = shapes.length(self.bias.shape[1]) // 2
        return self.bias[run, :half], self.bias[run, half:]

    def state(self, given: Value | None, run: int) -> Node:
        if given is None:
            return recurrent.zero_state(self.x, self.units)
        node = self.b.node(given) if self.layout else self.b.node(given).moveaxis(1, 0)
        if node.shape[1:] != (len(self.reversals), self.units):
            raise ValueError(f"an initial state of shape {given.shape} does not fit its weights")
        return node[:, run].broadcast_to((self.x.shape[0], self.units))

    def unroll(self, cell: recurrent.Cell, inflow: Node, states: Sequence[Value | None], run: int) -> list[Node]:
        self.b.spend(shapes.length(self.x.shape[1]), NODES_A_STEP, NODE_ELEMENTS)
        every, last = recurrent.unroll(cell, inflow, [self.state(each, run) for each in states], self.reversals[run])
        return [every, *last]

    def outputs(self, runs: list[list[Node]]) -> list[Node]:
        sequences, *states = zip(*runs, strict=True)
        results = [_joined(sequences, 2), *(_joined(state, 1) for state in states)]
        return results if self.layout else [result.moveaxis(0, -2) for result in results]


@rule("LSTM", note=f"{NOTE}; no peepholes", direction=tuple(DIRECTIONS), layout=(0, 1), input_forget=(0,))
def _lstm(
    b: Builder,
    x: Value,
    weight: Value,
    carried: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Node]:
    if peepholes is not None and (not isinstance(peepholes, np.ndarray) or peepholes.any()):
        raise ValueError("peepholes are not supported")
    if h is not None and c is not None and shapes.size(h.shape[-1:]) < shapes.size(c.shape[-1:]):
        raise ValueError(f"its h is narrower than its c: {PROJECTION}")
    layer, runs = _Layer(b, "lstm", 4, x, (weight, carried, bias), direction, layout), []
    layer.check(hidden_size, activations, ["Sigmoid", "Tanh", "Tanh"], lengths)
    for run in range(len(layer.reversals)):
        inflow, matrix = layer.matrices(run)
        if bias is not None:
            first, second = layer.biases(run)
            inflow += layer.parameter(first + second, "bias", run, source=first)
        runs.append(layer.unroll(recurrent.lstm_cell(matrix), inflow, (h, c), run))
    return layer.outputs(runs)


@rule("GRU", note=NOTE, direction=tuple(DIRECTIONS), layout=(0, 1))
def _gru(
    b: Builder,
    x: Value,
    weight: Value,
    carried: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Node]:
    layer, runs = _Layer(b, "gru", 3, x, (weight, carried, bias), direction, layout), []
    layer.check(hidden_size, activations, ["Sigmoid", "Tanh"], lengths)
    for run in range(len(layer.reversals)):
        inflow, matrix = layer.matrices(run)
        recurrent_bias = Node.constant(np.zeros(3 * layer.units))
        if bias is not None:
            first, second = layer.biases(run)
            inflow += layer.parameter(first, "bias", run)
            recurrent_bias = layer.parameter(second, "recurrent_bias", run)
        cell = recurrent.gru_cell(matrix, recurrent_bias, reset_after=bool(linear_before_reset))
        runs.append(layer.unroll(cell, inflow, (h,), run))
    return layer.outputs(runs)
