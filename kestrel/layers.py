"""Inputs and layers, and the graph that they make."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from kestrel import checks, functions
from kestrel.graph import shapes
from kestrel.graph.model import Graph
from kestrel.graph.node import Array, Node, Parameter, topological_order

Ends: TypeAlias = Node | Sequence[Node] | Mapping[str, Node]
Activation: TypeAlias = str | Callable[[Node], Node]


def _uniform(bound: Callable[[int, int], float]) -> Callable[[np.random.Generator, tuple[int, ...]], Array]:
    def initial(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        values = generator.random(shape, np.float32)
        values -= 0.5
        values *= 2 * bound(*shape)
        return values

    return initial


def _zeros(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.zeros(shape, np.float32)


INITIALISERS = {
    "xavier": _uniform(lambda fan_in, fan_out: math.sqrt(6 / (fan_in + fan_out))),
    "he": _uniform(lambda fan_in, fan_out: math.sqrt(6 / fan_in)),
}


class Input(Node):
    """Where a network's data comes in. `shape` is that of one row; with `batch=False`, that of the whole input.

    >>> Input(784).shape, Input((28, 28), name="image").shape
    ((n, 784), (n, 28, 28))
    """

    __slots__ = ()

    def __init__(self, shape: int | Sequence[int], name: str | None = None, *, batch: bool = True) -> None:
        dims = [checks.whole(dim, "an input's size") for dim in (shape if isinstance(shape, Sequence) else [shape])]
        super().__init__("input", (), {}, shapes.checked_shape([shapes.BATCH] * batch + dims), name=name)


class Dense:
    """x @ weight + bias on the last axis. Calling one layer twice shares its weights.

    `init` is "xavier" or "he", both uniform; the bias starts at zero.

    >>> Dense(16)(Input(784)).shape
    (n, 16)
    """

    def __init__(
        self, units: int, *, bias: bool = True, init: str = "xavier", trainable: bool = True, name: str | None = None
    ) -> None:
        self.units, self.bias, self.trainable, self.name = checks.whole(units, "units"), bias, trainable, name
        self._initial = checks.choice(init, "init", INITIALISERS)
        self._parameters: list[Parameter] = []

    def __call__(self, x: Node) -> Node:
        if not isinstance(x, Node) or x.eager:
            raise TypeError(f"a layer takes an Input or what was made from one, got {type(x).__name__}")
        if not x.shape or not isinstance(x.shape[-1], int):
            raise ValueError(f"Dense needs a last axis of features, got shape {x.shape}")
        if not self._parameters:
            self._parameters.append(Parameter((x.shape[-1], self.units), self, "weight", self._initial, self.trainable))
            if self.bias:
                self._parameters.append(Parameter((self.units,), self, "bias", _zeros, self.trainable))
        weight, *bias = self._parameters
        if x.shape[-1] != weight.shape[0]:
            raise ValueError(f"this layer was first called on {weight.shape[0]} features, and now on {x.shape[-1]}")
        return x @ weight + bias[0] if bias else x @ weight


class Dropout:
    """`dropout` as a layer.

    >>> Dropout(0.2)(Input(8)).shape
    (n, 8)
    """

    def __init__(self, rate: float) -> None:
        self.rate = checks.real(rate, "a dropout rate", below=1)

    def __call__(self, x: Node) -> Node:
        return functions.dropout(x, self.rate)


def stack(sizes: Sequence[int], activation: Activation, output: Activation, init: str, dropout: float) -> Graph:
    """The graph of a plain multilayer perceptron."""
    if np.ndim(sizes) != 1 or len(sizes) < 2:
        raise ValueError(
            f"sizes must list the inputs, any hidden widths and the outputs, such as [4, 8, 2]; got {sizes}"
        )
    hidden, last = (
        given if callable(given) else checks.choice(given, name, functions.ACTIVATIONS)
        for given, name in ((activation, "activation"), (output, "output"))
    )
    drop = Dropout(dropout)
    x: Node = Input(sizes[0])
    first = x
    for width in sizes[1:-1]:
        x = hidden(Dense(width, init=init)(x))
        x = drop(x) if drop.rate else x
    return connect(first, last(Dense(sizes[-1], init=init)(x)))


def _named(ends: Ends, role: str) -> dict[str, Node]:
    if isinstance(ends, Mapping):
        names, nodes = list(ends), list(ends.values())
    else:
        nodes = list(ends) if isinstance(ends, Sequence) else [ends]
        defaults = [role] if len(nodes) == 1 else [f"{role}{i}" for i in range(len(nodes))]
        names = [getattr(node, "name", None) or default for node, default in zip(nodes, defaults, strict=True)]
    for name, node in zip(names, nodes, strict=True):
        if not isinstance(node, Node) or (role == "input" and node.op != "input"):
            raise TypeError(f"each {role} must be an Input{' or made from one' * (role == 'output')}, got {node!r:.60}")
        if not isinstance(name, str) or names.count(name) > 1:
            raise ValueError(f"each {role} needs a name of its own that is a string, got {names}")
    return dict(zip(names, nodes, strict=True))


def connect(inputs: Ends, outputs: Ends) -> Graph:
    """The graph between some inputs and outputs. Layers with no name are numbered in the order of their first call."""
    ends = _named(inputs, "input"), _named(outputs, "output")
    found = [node for node in topological_order(ends[1].values()) if isinstance(node, Parameter)]
    found.sort(key=lambda parameter: parameter.serial)
    layers = list(dict.fromkeys(parameter.layer for parameter in found))
    given = Counter(str(layer.name) for layer in layers if layer.name)
    for name, count in given.items():
        if count > 1:
            raise ValueError(f"{count} layers are named {name!r}; give each a name of its own")
    numbers = itertools.count()
    names = {
        layer: layer.name or next(name for i in numbers if (name := f"{type(layer).__name__.lower()}{i}") not in given)
        for layer in layers
    }
    return Graph(*ends, {f"{names[parameter.layer]}.{parameter.name}": parameter for parameter in found})
