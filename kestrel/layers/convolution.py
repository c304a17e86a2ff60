"""Convolution, pooling and padding. Channels come last, after the batch and the axes of space."""

from collections.abc import Sequence
from typing import ClassVar, TypeAlias

from kestrel import checks
from kestrel.graph import convolution, shapes, structural
from kestrel.graph.convolution import Ints
from kestrel.graph.model import MAX_NODES
from kestrel.graph.node import Node
from kestrel.layers.base import INITIALISERS, Layer, checked_input

Sizes: TypeAlias = int | Sequence[int]  # one for all the axes of space, or one for each
Margins: TypeAlias = int | Sequence[int | Sequence[int]]  # the same, and for an axis perhaps (before, after)

LINE, IMAGE = ("length",), ("height", "width")


def _each(given: Sizes, count: int, name: str, least: int = 1) -> Ints:
    values = given if isinstance(given, Sequence) else [given] * count
    if len(values) != count:
        raise ValueError(f"{name} must be one number or {count}, got {given!r}")
    return tuple(checks.whole(value, name, least) for value in values)


def _margins(given: Margins, count: int) -> list[tuple[int, int]]:
    axes = given if isinstance(given, Sequence) else [given] * count
    if len(axes) != count:
        raise ValueError(
            f"padding must be a number, or a number or (before, after) for each of {count} axes; got {given!r}"
        )
    return [(before, after) for before, after in (_each(axis, 2, "padding", 0) for axis in axes)]


class _Window:
    """A kernel that slides over the axes of space."""

    SPACE: ClassVar[tuple[str, ...]]

    def __init__(self, kernel: Sizes, stride: Sizes, padding: str | Margins, dilation: Sizes) -> None:
        rank = len(self.SPACE)
        self.kernel, self.stride = _each(kernel, rank, "the kernel's size"), _each(stride, rank, "stride")
        self.dilation = _each(dilation, rank, "dilation")
        self.same = isinstance(padding, str) and checks.choice(padding, "padding", {"valid": False, "same": True})
        self.padding = _margins(0 if isinstance(padding, str) else padding, rank)

    def _margins_for(self, x: Node) -> list[tuple[int, int]]:
        checked_input(self, x, *self.SPACE, "channels")
        if self.same:
            return convolution.same_padding(x.shape[1:-1], self.kernel, self.stride, self.dilation)
        return self.padding


class _Conv(_Window, Layer):
    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: str | Margins = "valid",
        *,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        init: str = "xavier",
        trainable: bool = True,
        name: str | None = None,
    ) -> None:
        _Window.__init__(self, kernel_size, stride, padding, dilation)
        Layer.__init__(self, trainable, name)
        self.filters, self.groups, self.bias = checks.whole(filters, "filters"), checks.whole(groups, "groups"), bias
        self._initial = checks.choice(init, "init", INITIALISERS)

    def __call__(self, x: Node) -> Node:
        margins, channels = self._margins_for(x), checked_input(self, x)
        if channels % self.groups or self.filters % self.groups:
            raise ValueError(f"{self.groups} groups must divide the {channels} channels and the {self.filters} filters")
        weight = self._parameter("weight", (*self.kernel, channels // self.groups, self.filters), self._initial)
        y = convolution.convolve(x, weight, self.stride, self.dilation, margins, self.groups)
        return y + self._parameter("bias", (self.filters,)) if self.bias else y


class Conv1D(_Conv):
    """A convolution over (batch, length, channels). See Conv2D.

    >>> import kestrel as ks
    >>> Conv1D(8, 3, padding=[(4, 0)], dilation=2)(ks.Input((100, 2))).shape  # causal
    (n, 100, 8)
    """

    SPACE = LINE


class Conv2D(_Conv):
    """A convolution over (batch, height, width, channels), with weights shaped (*kernel, channels / groups, filters).

    `padding` is "valid", "same", or counts of zeros. With as many `groups` as channels it is depthwise.

    >>> import kestrel as ks
    >>> Conv2D(16, 3, stride=2, padding="same")(ks.Input((28, 28, 1))).shape
    (n, 14, 14, 16)
    """

    SPACE = IMAGE


class _Pool(_Window):
    AVERAGE: ClassVar[bool]

    def __init__(
        self,
        size: Sizes = 2,
        stride: Sizes | None = None,
        padding: str | Margins = "valid",
        *,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        count_padding: bool = False,
    ) -> None:
        super().__init__(size, size if stride is None else stride, padding, dilation)
        self.ceil_mode, self.count_padding = bool(ceil_mode), bool(count_padding)

    def __call__(self, x: Node) -> Node:
        window = (self.kernel, self.stride, self.dilation, self._margins_for(x))
        return convolution.pool(
            x, *window, average=self.AVERAGE, ceil_mode=self.ceil_mode, count_padding=self.count_padding
        )


class MaxPool1D(_Pool):
    """The largest value in each window of (batch, length, channels). The stride defaults to the size.

    >>> import kestrel as ks
    >>> MaxPool1D(2, ceil_mode=True)(ks.Input((7, 4))).shape
    (n, 4, 4)
    """

    SPACE, AVERAGE = LINE, False


class MaxPool2D(_Pool):
    """The largest value in each window of (batch, height, width, channels). The stride defaults to the size.

    >>> import kestrel as ks
    >>> MaxPool2D(2)(ks.Input((28, 28, 8))).shape
    (n, 14, 14, 8)
    """

    SPACE, AVERAGE = IMAGE, False


class AveragePool1D(_Pool):
    """The mean of each window of (batch, length, channels). Padding counts only with `count_padding`.

    >>> import kestrel as ks
    >>> AveragePool1D(3, 1, "same")(ks.Input((7, 4))).shape
    (n, 7, 4)
    """

    SPACE, AVERAGE = LINE, True


class AveragePool2D(_Pool):
    """The mean of each window of (batch, height, width, channels). Padding counts only with `count_padding`.

    >>> import kestrel as ks
    >>> AveragePool2D(2)(ks.Input((28, 28, 8))).shape
    (n, 14, 14, 8)
    """

    SPACE, AVERAGE = IMAGE, True


def _positions(layer: object, x: Node) -> Node:
    channels = checked_input(layer, x)
    if len(x.shape) < 3 or x.batch_axis:
        raise ValueError(f"{type(layer).__name__} needs a value shaped (batch, ..., channels), got {x.shape}")
    return x.reshape(x.shape[0], -1, channels)


class GlobalAveragePool:
    """Each channel's mean over all positions.

    >>> import kestrel as ks
    >>> GlobalAveragePool()(ks.Input((7, 7, 32))).shape
    (n, 32)
    """

    def __call__(self, x: Node) -> Node:
        return _positions(self, x).mean(1)


class GlobalMaxPool:
    """Each channel's largest value over all positions.

    >>> import kestrel as ks
    >>> GlobalMaxPool()(ks.Input((100, 32))).shape
    (n, 32)
    """

    def __call__(self, x: Node) -> Node:
        return _positions(self, x).max(1)


class Pad:
    """Pads the axes between the batch and the channels with `value`, or by "reflect", "edge" or "wrap" as NumPy does.

    >>> import kestrel as ks
    >>> Pad([1, (0, 2)], "reflect")(ks.Input((5, 5, 3))).shape
    (n, 7, 7, 3)
    """

    def __init__(self, padding: Margins, mode: str = "constant", value: float = 0.0) -> None:
        self.padding, self.mode, self.value = padding, mode, value

    def __call__(self, x: Node) -> Node:
        _positions(self, x)
        margins = _margins(self.padding, len(x.shape) - 2)
        for size, pair in zip(shapes.at(x.shape[1:-1]), margins, strict=True):
            if self.mode in ("reflect", "wrap") and sum(pair) > MAX_NODES * size:  # each pass over an axis is a node
                raise ValueError(f"padding of {pair} would repeat an axis of {size} more than {MAX_NODES:,} times")
        return structural.pad(x, [(0, 0), *margins, (0, 0)], self.mode, self.value)
