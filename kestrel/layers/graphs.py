"""The graph that some layers make."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from kestrel import checks, functions
from kestrel.graph.model import Graph
from kestrel.graph.node import Node, Parameter, topological_order
from kestrel.layers.base import Input
from kestrel.layers.dense import Dense, Dropout

Ends: TypeAlias = Node | Sequence[Node] | Mapping[str, Node]
Activation: TypeAlias = str | Callable[[Node], Node]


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
    numbers: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
    names = {}
    for layer in layers:
        kind = type(layer).__name__.lower()
        stem = kind + "_" * kind.endswith(("1d", "2d"))
        names[layer] = layer.name or next(name for i in numbers[kind] if (name := f"{stem}{i}") not in given)
    return Graph(*ends, {f"{names[parameter.layer]}.{parameter.name}": parameter for parameter in found})
