"""What layers have in common: parameters that are made at the first call, and their first values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from kestrel import checks
from kestrel.graph import shapes
from kestrel.graph.node import Array, Node, Parameter

Initial: TypeAlias = "Callable[[np.random.Generator, tuple[int, ...]], Array]"


def uniform(bound: Callable[[int, int], float]) -> Initial:
    """Within a bound that depends on how many inputs reach each output, and the reverse."""

    def initial(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        values = generator.random(shape, np.float32)
        values -= 0.5
        values *= 2 * bound(math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1])
        return values

    return initial


def filled(value: float) -> Initial:
    return lambda generator, shape: np.full(shape, value, np.float32)


ZEROS, ONES = filled(0), filled(1)
INITIALISERS = {
    "xavier": uniform(lambda fan_in, fan_out: math.sqrt(6 / (fan_in + fan_out))),
    "he": uniform(lambda fan_in, fan_out: math.sqrt(6 / fan_in)),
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


def checked_input(layer: object, x: Node, *axes: str) -> int:
    """The length of x's last axis, if x is a node with these axes after the batch, or with any if none are named."""
    if not isinstance(x, Node) or x.eager:
        raise TypeError(f"a layer takes an Input or what was made from one, got {type(x).__name__}")
    if not x.shape or not isinstance(x.shape[-1], int) or (axes and (len(x.shape) != len(axes) + 1 or x.batch_axis)):
        raise ValueError(
            f"{type(layer).__name__} needs a value shaped (batch, {', '.join(axes or ['...', 'features'])}), "
            f"got {x.shape}"
        )
    return x.shape[-1]


class Layer:
    """A layer with weights. Calling one layer twice shares them."""

    def __init__(self, trainable: bool, name: str | None) -> None:
        self.trainable, self.name = trainable, name
        self._parameters: dict[str, Parameter] = {}

    def _parameter(self, role: str, shape: tuple[int, ...], initial: Initial = ZEROS) -> Parameter:
        if role not in self._parameters:
            self._parameters[role] = Parameter(shape, self, role, initial, self.trainable)
        made = self._parameters[role]
        if made.shape != shape:
            raise ValueError(
                f"this layer was first called on other features: its {role} is {made.shape}, and now must be {shape}"
            )
        return made
