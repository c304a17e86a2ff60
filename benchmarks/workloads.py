"""The networks and training set-ups, their data, and the float64 reference that answers are checked against."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

import kestrel as ks
from examples.mnist import RECIPES

from .options import Options

Array = NDArray[Any]

ACTIVATIONS = {
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
    "elu": lambda z: np.where(z > 0, z, np.expm1(np.minimum(z, 0))),
}
POOL_BYTES = 1 << 18  # many different inputs, yet too few to push the weights out of a 1 MiB L2
POOL_INPUTS = 512
TOLERANCE = 1e-4  # of the largest output: float32 rounding stays far below it, and bfloat16 far above


def pool_size(shape: Sequence[int]) -> int:
    return min(max(POOL_BYTES // (4 * math.prod(shape)), 2), POOL_INPUTS)


class Examples(NamedTuple):
    x: Array
    labels: Array

    def head(self, count: int) -> "Examples":
        return Examples(self.x[:count], self.labels[:count])


@dataclass(frozen=True)
class Model:
    """Dense layers with one activation between them and a linear output."""

    sizes: tuple[int, ...]
    activation: str = "relu"
    mnist: bool = False  # whether its rows are MNIST's, or dense and normal

    def __str__(self) -> str:
        return "-".join(map(str, self.sizes))

    @cached_property
    def layers(self) -> list[tuple[Array, Array]]:
        """Xavier-uniform weights shaped (inputs, outputs), and biases large enough to be missed if dropped."""
        rng = np.random.default_rng(self.sizes)
        return [
            (np.float32(rng.uniform(-1, 1, (k, n)) * np.sqrt(6 / (k + n))), np.float32(rng.normal(0, 0.02, n)))
            for k, n in pairwise(self.sizes)
        ]

    @property
    def flops(self) -> int:
        """Of one row's forward pass."""
        return sum(2 * k * n for k, n in pairwise(self.sizes))

    @property
    def training_flops(self) -> int:
        """Of one row: three products a layer, less the gradient of the network's input, which nobody needs."""
        return 3 * self.flops - 2 * self.sizes[0] * self.sizes[1]

    def reference(self, x: Array, layers: Sequence[tuple[ArrayLike, ArrayLike]] = ()) -> Array:
        """The output in float64, with this model's own layers unless given others."""
        h = x.astype(np.float64)
        for i, (weight, bias) in enumerate(layers or self.layers):
            h = (ACTIVATIONS[self.activation](h) if i else h) @ np.asarray(weight, np.float64) + np.asarray(bias)
        return h

    def inputs(self, batch: int, options: Options) -> list[Array]:
        """A pool of different batches, so that no branch predictor learns where one input's zeros lie."""
        rng = np.random.default_rng(options.seed)
        count = pool_size((batch, self.sizes[0]))
        if self.mnist:
            x = mnist(options.data)[0].x
            return [x[rng.integers(len(x), size=batch)] for _ in range(count)]
        return [rng.standard_normal((batch, self.sizes[0]), np.float32) for _ in range(count)]


class ConvModel:
    """The `cnn` of examples/mnist.py: convolutions that each have a pooling and a ReLU, dropout, two dense layers."""

    RECIPE, SIDE, DROPOUT = RECIPES["cnn"], 28, 0.25

    def __str__(self) -> str:
        return f"CNN {'-'.join(map(str, self.RECIPE.hidden))}"

    def network(self) -> ks.Network:
        return self.RECIPE.build(self.RECIPE.hidden, 0)

    @cached_property
    def layers(self) -> list[tuple[Array, Array]]:
        """A convolution's weights are shaped (height, width, channels, filters)."""
        weights = self.network().get_weights()
        return list(zip(weights[::2], weights[1::2], strict=True))

    @property
    def training_flops(self) -> int:
        side, flops = self.SIDE, []
        for weight, _ in self.layers:
            side = side - len(weight) + 1 if weight.ndim == 4 else 1
            flops.append(2 * weight.size * side**2)
            side //= 2
        return 3 * sum(flops) - flops[0]

    def reference(self, x: Array, layers: Sequence[tuple[ArrayLike, ArrayLike]] = ()) -> Array:
        h = x.astype(np.float64).reshape(-1, self.SIDE, self.SIDE, 1)
        for i, layer in enumerate(layers or self.layers):
            weight, bias = map(np.asarray, layer)
            h = np.maximum(h, 0) if i else h
            if weight.ndim == 4:
                h = np.tensordot(sliding_window_view(h, weight.shape[:2], (1, 2)), weight, ((4, 5, 3), (0, 1, 2)))
                h = sliding_window_view(h + bias, (2, 2), (1, 2))[:, ::2, ::2].max((4, 5))
            else:
                h = h.reshape(len(h), -1) @ weight + bias
        return h


@dataclass(frozen=True)
class Setup:
    """A ReLU classifier trained on cross-entropy in shuffled mini-batches."""

    model: Model | ConvModel
    batch: int
    optimizer: str  # "SGD" or "Adam"

    def __str__(self) -> str:
        return f"{self.model}, batch {self.batch}, {self.optimizer}"

    @property
    def rate(self) -> float:
        return {"SGD": 0.05, "Adam": 1e-3}[self.optimizer]

    def examples(self, options: Options) -> tuple[Examples, Examples]:
        """The training and test sets."""
        if isinstance(self.model, ConvModel):  # a fifth of an epoch, since the peers take many seconds for a whole one
            train, test = mnist(options.data)
            return train.head(2_048 if options.quick else 12_000), test.head(1_000)
        train, test = mnist(options.data) if self.model.mnist else labelled_by_a_rule(self.model, options.seed, 60_000)
        return train.head(12_000) if options.quick else train, test


NETWORKS = {
    "tiny": Model((8, 16, 16, 2)),
    "policy": Model((48, 64, 64, 12), "tanh"),
    "digits": Model((784, 128, 10), mnist=True),
    "locomotion": Model((48, 512, 256, 128, 12), "elu"),
    "anomaly": Model((640, *[128] * 4, 8, *[128] * 4, 640)),
    "wide": Model((1024, 1024, 1024, 10)),
}
LARGEST_SETUP = Setup(Model((784, 512, 256, 10), mnist=True), 128, "Adam")
SETUPS = [
    Setup(Model((784, 16, 16, 10), mnist=True), 64, "SGD"),
    Setup(NETWORKS["digits"], 64, "SGD"),
    Setup(NETWORKS["digits"], 64, "Adam"),
    LARGEST_SETUP,
    Setup(Model((32, 64, 64, 10)), 32, "Adam"),
]
CNN_SETUP = Setup(ConvModel(), ConvModel.RECIPE.batch_size, "Adam")


@cache
def mnist(folder: Path | None) -> tuple[Examples, Examples]:
    train, test = ks.datasets.mnist(folder)
    return Examples(*train), Examples(*test)


def labelled_by_a_rule(model: Model, seed: int, count: int) -> tuple[Examples, Examples]:
    """Training and test sets of dense rows, whose labels come from a random linear rule."""
    rng = np.random.default_rng(seed)
    rule = rng.standard_normal((model.sizes[0], model.sizes[-1]))
    rows = (rng.standard_normal((each, len(rule)), np.float32) for each in (count, 10_000))
    train, test = (Examples(x, (x @ rule).argmax(axis=1)) for x in rows)
    return train, test


def check(who: str, answer: ArrayLike, expected: Array, tolerance: float = TOLERANCE) -> None:
    got = np.asarray(answer)
    if got.shape != expected.shape:
        raise AssertionError(f"{who}: got shape {got.shape}, expected {expected.shape}")
    error = np.abs(got - expected).max() / np.abs(expected).max()
    if not error <= tolerance:
        raise AssertionError(f"{who}: off by {error:.2g} of the largest float64 output, expected {tolerance} at most")
