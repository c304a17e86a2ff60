"""Convolution and pooling, on values shaped (batch, *space, channels).

The ops take whole windows only; `convolve` and `pool` add padding and groups around them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kestrel.graph import shapes
from kestrel.graph.node import OPS, Array, Node, Op, apply
from kestrel.graph.shapes import Shape
from kestrel.graph.structural import as_rows, pad

Ints: TypeAlias = tuple[int, ...]
Padding: TypeAlias = Sequence[tuple[int, int]]  # before and after, for each axis of space

MAX_SPACE_RANK = 3
MAX_GROUPS = 2**12  # each is three nodes, unless the convolution is depthwise
MAX_POSITIONS = 2**26  # in a padded image; a mean keeps a divisor for each
LOWEST = -math.inf  # the padding of a max pool


def _spans(kernel: Sequence[int], dilation: Ints) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]


def check_window(x: Shape, kernel: Ints, stride: Ints, dilation: Ints) -> None:
    if not 0 < len(x) - 2 == len(kernel) == len(stride) == len(dilation) <= MAX_SPACE_RANK or shapes.batch_axis(x):
        raise ValueError(f"a window of {kernel} needs a value shaped (batch, {len(kernel)} sizes, channels), got {x}")
    if any(type(n) is not int or not 0 < n < 2**31 for n in (*kernel, *stride, *dilation)):
        raise ValueError(f"kernel {kernel}, stride {stride} and dilation {dilation} must be whole numbers from 1 up")


def _windows_shape(x: Shape, kernel: Ints, stride: Ints, dilation: Ints) -> Shape:
    """One entry for each window and channel."""
    check_window(x, kernel, stride, dilation)
    room = [size - span for size, span in zip(shapes.at(x[1:-1]), _spans(kernel, dilation), strict=True)]
    if min(room) < 0:
        raise ValueError(f"a window of {kernel} with dilation {dilation} does not fit in {x[1:-1]}, padding included")
    return (x[0], *(spare // step + 1 for spare, step in zip(room, stride, strict=True)), x[-1])


def windows(x: Array, kernel: Sequence[int], stride: Ints, dilation: Ints) -> Array:
    """Shaped (batch, *windows, taps, channels)."""
    every = sliding_window_view(x, _spans(kernel, dilation), tuple(range(1, x.ndim - 1)))
    taken = every[:, *(slice(None, None, s) for s in stride), :, *(slice(None, None, d) for d in dilation)]
    return np.swapaxes(taken.reshape(*taken.shape[: x.ndim], math.prod(kernel)), -1, -2)


def _patches_shape(x: Shape, *, kernel: Ints, stride: Ints, dilation: Ints) -> Shape:
    return (*_windows_shape(x, kernel, stride, dilation)[:-1], x[-1] * math.prod(kernel))


def _patches(x: Array, **window: Ints) -> Array:
    taps = windows(x, **window)
    return taps.reshape(*taps.shape[:-2], taps.shape[-2] * taps.shape[-1])


def _conv_shape(x: Shape, w: Shape, *, stride: Ints, dilation: Ints) -> Shape:
    if len(w) != len(x) or w[-2:-1] != x[-1:] or shapes.batch_axis(w) is not None:
        raise ValueError(f"a convolution of {x} needs weights shaped (*kernel, channels, filters), got {w}")
    return (*_windows_shape(x, shapes.at(w[:-2]), stride, dilation)[:-1], w[-1])


def _depthwise_shape(x: Shape, w: Shape, *, stride: Ints, dilation: Ints) -> Shape:
    if w[-1:] != x[-1:] or shapes.batch_axis(w) is not None:
        raise ValueError(f"a depthwise convolution of {x} needs weights shaped (*kernel, channels), got {w}")
    return _windows_shape(x, shapes.at(w[:-1]), stride, dilation)


def _conv(x: Node, w: Node, **window: Ints) -> Node:
    """A product whose left matrix is never built: the planner reads each patch where it lies in x."""
    if shapes.size(w.shape[:-2]) == math.prod(window["stride"]) == 1:
        return x @ as_rows(w)
    return x.apply("patches", kernel=w.shape[:-2], **window) @ as_rows(w)


def _conv_gradient(g: Node, node: Node, i: int, *, stride: Ints, dilation: Ints) -> Node:
    x, w = node.inputs
    kernel = shapes.at(w.shape[: len(stride)])
    if i == 1 and node.op == "depthwise":
        return x.apply("depthwise_gradient", g, kernel=kernel, stride=stride, dilation=dilation).reshape(w.shape)
    if i == 1:
        patches = x.apply("patches", kernel=kernel, stride=stride, dilation=dilation)
        return (as_rows(patches).T @ as_rows(g)).reshape(w.shape)
    # Each input gathers from the windows that it was in: the mirrored kernel, over g spread out by the stride.
    margins = [span - 1 for span in _spans(kernel, dilation)]
    ends = [size + margin for size, margin in zip(shapes.at(x.shape[1:-1]), margins, strict=True)]
    spread = g.apply(
        "pad", shape=(x.shape[0], *ends, g.shape[-1]), starts=(0, *margins, 0), steps=(1, *stride, 1), value=0.0
    )
    mirrored = w[(slice(None, None, -1),) * len(kernel)]
    mirrored = mirrored.moveaxis(-1, -2) if node.op == "conv" else mirrored
    return spread.apply(node.op, mirrored, stride=(1,) * len(kernel), dilation=dilation)


def _max_pool_gradient(x: Array, g: Array, **window: Ints) -> Array:
    places = windows(np.arange(x.size).reshape(x.shape), **window)
    winners = np.take_along_axis(places, windows(x, **window).argmax(-2, keepdims=True), -2)
    return np.bincount(winners.ravel(), g.ravel(), x.size).reshape(x.shape)


OPS["conv"] = Op(_conv_shape, _conv_gradient, formula=_conv)
OPS["depthwise"] = Op(
    _depthwise_shape,
    _conv_gradient,
    reference=lambda x, w, **window: (windows(x, w.shape[:-1], **window) * w.reshape(-1, w.shape[-1])).sum(-2),
)
OPS["max_pool"] = Op(  # a tie sends the gradient to the first, as in PyTorch
    lambda x, *, kernel, stride, dilation: _windows_shape(x, kernel, stride, dilation),
    lambda g, node, i, **window: node.inputs[0].apply("max_pool_gradient", g, **window),
    reference=lambda x, **window: windows(x, **window).max(-2),
    zeros=True,
    takes=None,
)
OPS["patches"] = Op(_patches_shape, reference=_patches, internal=True)
OPS["depthwise_gradient"] = Op(
    lambda x, g, kernel, **window: (math.prod(kernel), x[-1]),
    reference=lambda x, g, **window: (windows(x, **window) * g[..., None, :]).sum(tuple(range(x.ndim - 1))),
    internal=True,
)
OPS["max_pool_gradient"] = Op(lambda x, g, **window: x, reference=_max_pool_gradient, internal=True)


def same_padding(space: Shape, kernel: Ints, stride: Ints, dilation: Ints) -> list[tuple[int, int]]:
    """Padding that leaves size / stride windows, rounded up. An odd element goes after."""
    axes = zip(shapes.at(space), _spans(kernel, dilation), stride, strict=True)
    totals = [max((size - 1) // step * step + span - size, 0) for size, span, step in axes]
    return [(total // 2, total - total // 2) for total in totals]


def convolve(x: Node, w: Node, stride: Ints, dilation: Ints, padding: Padding, groups: int = 1) -> Node:
    """With w shaped (*kernel, channels / groups, filters)."""
    *kernel, channels, filters = shapes.at(w.shape)
    if groups < 1 or len(x.shape) != len(w.shape) or x.shape[-1] != channels * groups or filters % groups:
        raise ValueError(f"weights of shape {w.shape} in {groups} groups do not fit a value of shape {x.shape}")
    window: dict[str, Any] = {"stride": stride, "dilation": dilation}
    if groups > 1 and channels == 1:
        copies = x.reshape(*x.shape, 1).broadcast_to((*x.shape, filters // groups))
        x = x if filters == groups else copies.reshape(*x.shape[:-1], filters)
        return pad(x, [(0, 0), *padding, (0, 0)]).apply("depthwise", w.reshape(*kernel, filters), **window)
    x = pad(x, [(0, 0), *padding, (0, 0)])
    if groups == 1:
        return x.apply("conv", w, **window)
    if groups > MAX_GROUPS:
        raise ValueError(f"a convolution that is not depthwise takes up to {MAX_GROUPS:,} groups, got {groups:,}")
    each = filters // groups
    parts = [
        x[..., i * channels : (i + 1) * channels].apply("conv", w[..., i * each : (i + 1) * each], **window)
        for i in range(groups)
    ]
    return apply("concatenate", *parts, axis=len(x.shape) - 1)


def pool(
    x: Node,
    kernel: Ints,
    stride: Ints,
    dilation: Ints,
    padding: Padding,
    *,
    average: bool,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Node:
    """With `ceil_mode`, a last window may hang over the end, unless it would start past the data."""
    check_window(x.shape, kernel, stride, dilation)
    if shapes.size(pad(x, [(0, 0), *padding, (0, 0)]).shape[1:-1]) > MAX_POSITIONS:
        raise ValueError(f"{x.shape}, padded by {list(padding)}, has more than {MAX_POSITIONS:,} positions")
    margins, shares = [], []
    axes = zip(shapes.at(x.shape[1:-1]), padding, kernel, _spans(kernel, dilation), stride, dilation, strict=True)
    for size, (before, after), taps, span, step, gap in axes:
        last = (before + size + after - span + (step - 1) * ceil_mode) // step
        last -= ceil_mode and last * step >= before + size
        margins.append((before, max(last * step + span - before - size, 0)))  # any more would make more windows
        low, high = (0, before + size + after) if count_padding and average else (before, before + size)
        starts = np.arange(last + 1) * step
        counted = np.minimum(taps, -((starts - high) // gap)) - np.maximum(0, -((starts - low) // gap))
        if last < 0 or counted.min() <= 0:
            raise ValueError(
                f"a window of {kernel} over {x.shape[1:-1]}, padded by {list(padding)}, would hold no data"
            )
        shares.append(1 / counted)
    x = pad(x, [(0, 0), *margins, (0, 0)], value=0.0 if average else LOWEST)
    if not average:
        return x.apply("max_pool", kernel=kernel, stride=stride, dilation=dilation)
    share = functools.reduce(np.multiply.outer, shares)
    even = share.min() == share.max()
    weights = x.constant(share.max() if even else 1).broadcast_to((*kernel, x.shape[-1]))
    sums = x.apply("depthwise", weights, stride=stride, dilation=dilation)
    return sums if even else sums * share[..., None]
