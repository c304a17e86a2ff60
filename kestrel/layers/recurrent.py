"""GRU and LSTM, over a sequence of fixed length or for one step of a stream."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from kestrel import checks, functions
from kestrel.graph import recurrent
from kestrel.graph.node import Array, Node
from kestrel.graph.recurrent import Cell
from kestrel.layers.base import INITIALISERS, ZEROS, Initial, Layer, checked_input, uniform

RECURRENT_INITIAL = uniform(lambda units, _: 1 / math.sqrt(units))


class _Recurrent(Layer):
    GATES: ClassVar[int]
    STATES: ClassVar[int]
    FIRST_BIAS: ClassVar[Initial]

    def __init__(
        self,
        units: int,
        *,
        sequences: bool = False,
        bidirectional: bool = False,
        trainable: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(trainable, name)
        self.units = checks.whole(units, "units")
        self.sequences, self.bidirectional = bool(sequences), bool(bidirectional)

    def _cell(self, prefix: str, weights: Node) -> Cell:
        raise NotImplementedError

    def _run(self, x: Node, state: Sequence[Node], reverse: bool) -> tuple[Node, tuple[Node, ...]]:
        prefix, width = "reverse_" * reverse, self.GATES * self.units
        weight = self._parameter(prefix + "weight", (checked_input(self, x), width), INITIALISERS["xavier"])
        carried = self._parameter(prefix + "recurrent", (self.units, width), RECURRENT_INITIAL)
        inflow = x @ weight + self._parameter(prefix + "bias", (width,), type(self).FIRST_BIAS)
        return recurrent.unroll(self._cell(prefix, carried), inflow, state, reverse)

    def with_state(self, x: Node, *state: Node) -> tuple[Node, ...]:
        """The output and then the last state, from a first state or from zeros. x may be one step, (batch, features).

        A state is h for a GRU, and h and c for an LSTM; the reverse direction's follow.
        """
        features = checked_input(self, x)
        one_step = len(x.shape) == 2
        x = x.reshape(x.shape[0], 1, features) if one_step else x
        checked_input(self, x, "time", "features")
        count, shape = self.STATES * (1 + self.bidirectional), (x.shape[0], self.units)
        if state and [getattr(part, "shape", None) for part in state] != [shape] * count:
            raise ValueError(f"this layer's state is {count} values shaped {shape}, got {list(state)}")
        state = state or (recurrent.zero_state(x, self.units),) * count
        runs = [self._run(x, state[first : first + self.STATES], first > 0) for first in range(0, count, self.STATES)]
        outputs = [every if self.sequences and not one_step else last[0] for every, last in runs]
        output = functions.concatenate(outputs) if self.bidirectional else outputs[0]
        return output, *(part for _, last in runs for part in last)

    def __call__(self, x: Node) -> Node:
        checked_input(self, x, "time", "features")
        return self.with_state(x)[0]


def _open_forget_gate(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.repeat(np.array([0, 0, 1, 0], np.float32), shape[0] // 4)


class LSTM(_Recurrent):
    """An LSTM over (batch, time, features). It gives the last h, or with `sequences` the h of every step.

    Its weights are `weight`, `recurrent` and `bias`, with the gates in the order input, output, forget, candidate.

    >>> import kestrel as ks
    >>> LSTM(16, sequences=True, bidirectional=True)(ks.Input((20, 3))).shape
    (n, 20, 32)
    """

    GATES, STATES = 4, 2
    FIRST_BIAS = _open_forget_gate

    def _cell(self, prefix: str, weights: Node) -> Cell:
        return recurrent.lstm_cell(weights)


class GRU(_Recurrent):
    """A GRU over (batch, time, features), as PyTorch and Keras define it. See LSTM.

    Its weights are `weight`, `recurrent`, `bias` and `recurrent_bias`, in the order update, reset, candidate.

    >>> import kestrel as ks
    >>> output, h = GRU(16).with_state(ks.Input(3), ks.Input(16))
    >>> h.shape
    (n, 16)
    """

    GATES, STATES = 3, 1
    FIRST_BIAS = ZEROS

    def _cell(self, prefix: str, weights: Node) -> Cell:
        bias = self._parameter(prefix + "recurrent_bias", (self.GATES * self.units,))
        return recurrent.gru_cell(weights, bias, reset_after=True)
