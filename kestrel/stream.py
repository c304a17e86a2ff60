"""Runs a recurrent network one frame at a time, carrying its state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kestrel import checks
from kestrel.core.forward import Executor
from kestrel.graph import shapes
from kestrel.graph.model import Graph
from kestrel.graph.node import Array


def _bind(ports: dict[str, Any], names: list[str], given: Any, role: str) -> None:
    """Counts through the names, since even an iterator would be allocated."""
    i = 0
    while isinstance(given, dict) and i < len(names) and given.get(names[i]) is not None:
        ports[names[i]] = given[names[i]]
        i += 1
    if i < len(names) or i < len(given):
        got = list(given) if isinstance(given, dict) else type(given).__name__
        raise TypeError(f"{role} must be a dict of arrays with the keys {names}, got {got}")


def _picked(results: Mapping[str, Array], names: list[str]) -> dict[str, Array]:
    """A comprehension in `step` itself would allocate a cell at each call."""
    return {name: results[name] for name in names}


class Stream:
    """Made by `Network.stream`. Streams share the network's weights, and each has a state of its own.

    The first frame after a reset settles whether frames are single rows or batches, and of how many rows.
    """

    def __init__(self, network: Executor, graph: Graph, state: Mapping[str, str]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict from each state's output to its input, got {state!r}")
        for output, source in state.items():
            new = checks.choice(output, "each key of state", graph.outputs)
            old = checks.choice(source, "each value of state", graph.inputs)
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                raise ValueError(
                    f"output {output!r} has shape {new.shape}, so it cannot feed {source!r}, of {old.shape}"
                )
        self._frames = [name for name in graph.inputs if name not in state.values()]
        self._results = [name for name in graph.outputs if name not in state]
        if len(set(state.values())) != len(state) or not self._frames or not self._results:
            raise ValueError(
                f"state must feed each input at most once, and leave an input for frames and an output for results "
                f"(one node may be given as two outputs); got {state}"
            )
        self._network, self._graph, self._links = network, graph, dict(state)
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        self._rows: int | None = None
        self._started = False

    @property
    def state(self) -> dict[str, Array]:
        """The state by input name, as arrays that may be read or written. It is empty before the first frame."""
        return {source: self._outputs[output] for output, source in self._links.items() if output in self._outputs}

    def reset(self) -> None:
        """Start again from zeros."""
        self._started = False
        for array in self.state.values():
            array.fill(0)

    def _start(self) -> None:
        node = self._graph.inputs[self._frames[0]]
        shape = np.shape(self._inputs[self._frames[0]])
        rows = shape[node.batch_axis] if node.batch_axis is not None and len(shape) == len(node.shape) else None
        if rows != self._rows or not self.state:
            for output, source in self._links.items():
                dims = shapes.public(self._graph.inputs[source].shape)
                lengths = [length for dim in dims if (length := rows if dim is None else dim) is not None]
                self._inputs[source] = self._outputs[output] = np.zeros(lengths, np.float32)
        self._rows = rows

    def step(self, frame: Any, out: Any = None) -> Any:
        """The outputs that are not state, for one frame. With `out`, nothing is allocated.

        Each of `frame`, `out` and the result is an array, or a dict by name where the network has several.
        """
        if len(self._frames) == 1 and not isinstance(frame, dict):
            self._inputs[self._frames[0]] = frame
        else:
            _bind(self._inputs, self._frames, frame, "a frame")
        if not self._started:
            self._start()
        several = len(self._results) > 1
        if out is None:
            for name in self._results:
                self._outputs.pop(name, None)
        elif several or isinstance(out, dict):
            _bind(self._outputs, self._results, out, "out")
        else:
            self._outputs[self._results[0]] = out
        results = self._network.run(self._inputs, self._outputs)
        self._started = True
        if out is not None:
            return out
        return _picked(results, self._results) if several else results[self._results[0]]
