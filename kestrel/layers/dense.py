"""The layers that work on the last axis, or on every element alike."""

from kestrel import checks, functions
from kestrel.graph import shapes
from kestrel.graph.node import Node
from kestrel.layers.base import INITIALISERS, ONES, Layer, checked_input, filled


class Dense(Layer):
    """x @ weight + bias on the last axis. Calling one layer twice shares its weights.

    `init` is "xavier" or "he", both uniform; the bias starts at zero.

    >>> import kestrel as ks
    >>> Dense(16)(ks.Input(784)).shape
    (n, 16)
    """

    def __init__(
        self, units: int, *, bias: bool = True, init: str = "xavier", trainable: bool = True, name: str | None = None
    ) -> None:
        super().__init__(trainable, name)
        self.units, self.bias = checks.whole(units, "units"), bias
        self._initial = checks.choice(init, "init", INITIALISERS)

    def __call__(self, x: Node) -> Node:
        weight = self._parameter("weight", (checked_input(self, x), self.units), self._initial)
        return x @ weight + self._parameter("bias", (self.units,)) if self.bias else x @ weight


class BatchNorm(Layer):
    """Normalises each channel, the last axis, by the mini-batch in training and by running statistics otherwise.

    Its weights are the scale, shift, mean and variance. `momentum` is the newest batch's share, as in PyTorch.

    >>> import kestrel as ks
    >>> BatchNorm()(ks.Input((28, 28, 8))).shape
    (n, 28, 28, 8)
    """

    def __init__(
        self, *, momentum: float = 0.1, epsilon: float = 1e-5, trainable: bool = True, name: str | None = None
    ) -> None:
        super().__init__(trainable, name)
        self.momentum, self.epsilon = checks.real(momentum, "momentum"), checks.real(epsilon, "epsilon", positive=True)

    def __call__(self, x: Node) -> Node:
        shape = (checked_input(self, x),)
        scale, shift = self._parameter("scale", shape, ONES), self._parameter("shift", shape)
        mean, variance = self._parameter("mean", shape), self._parameter("variance", shape, ONES)
        return x.apply("batch_norm", scale, shift, mean, variance, epsilon=self.epsilon, momentum=self.momentum)


class LayerNorm(Layer):
    """Gives the last axis a mean of 0 and a variance of 1, then a learned scale and shift.

    >>> import kestrel as ks
    >>> LayerNorm()(ks.Input(8)).shape
    (n, 8)
    """

    def __init__(self, *, epsilon: float = 1e-5, trainable: bool = True, name: str | None = None) -> None:
        super().__init__(trainable, name)
        self.epsilon = checks.real(epsilon, "epsilon", positive=True)

    def __call__(self, x: Node) -> Node:
        shape = (checked_input(self, x),)
        centred = x - x.mean(-1, keepdims=True)
        deviation = functions.sqrt((centred * centred).mean(-1, keepdims=True) + self.epsilon)
        return centred / deviation * self._parameter("scale", shape, ONES) + self._parameter("shift", shape)


class PReLU(Layer):
    """A leaky ReLU that learns a slope for each entry of the last axis, starting from 0.25.

    >>> import kestrel as ks
    >>> PReLU()(ks.Input(8)).shape
    (n, 8)
    """

    def __init__(self, *, trainable: bool = True, name: str | None = None) -> None:
        super().__init__(trainable, name)

    def __call__(self, x: Node) -> Node:
        slope = self._parameter("slope", (checked_input(self, x),), filled(0.25))
        return x.apply("leaky_relu", slope)


class Flatten:
    """Joins all the axes after the first, in row-major order.

    >>> import kestrel as ks
    >>> Flatten()(ks.Input((4, 4, 8))).shape
    (n, 128)
    """

    def __call__(self, x: Node) -> Node:
        checked_input(self, x)
        return x.reshape(x.shape[0], shapes.merged(x.shape[1:]))


class Dropout:
    """`dropout` as a layer.

    >>> import kestrel as ks
    >>> Dropout(0.2)(ks.Input(8)).shape
    (n, 8)
    """

    def __init__(self, rate: float) -> None:
        self.rate = checks.real(rate, "a dropout rate", below=1)

    def __call__(self, x: Node) -> Node:
        return functions.dropout(x, self.rate)
