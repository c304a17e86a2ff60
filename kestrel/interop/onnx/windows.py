"""Rules for convolution, pooling and padding. ONNX has channels first, so a window op lies between two transposes."""

import functools
from collections.abc import Callable

import numpy as np

from kestrel.graph import convolution, shapes, structural
from kestrel.graph.convolution import MAX_SPACE_RANK, Ints, Padding
from kestrel.graph.node import Node
from kestrel.interop.onnx.arithmetic import add
from kestrel.interop.onnx.builder import NODE_ELEMENTS, Builder, Value, constant, integers, rule
from kestrel.interop.onnx.movement import reshaped, transposed

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
WINDOW_NOTE = f"1 to {MAX_SPACE_RANK} axes of space"


def _channels_last(b: Builder, x: Value) -> Node:
    node = b.node(x)
    if len(node.shape) < 3 or node.batch_axis:
        raise ValueError(f"it needs a value shaped (batch, channels, *space), got {node.shape}")
    return node.moveaxis(1, -1)


def _window(
    x: Node, kernel: Ints, auto_pad: str, pads: list[int] | None, strides: list[int] | None, dilations: list[int] | None
) -> tuple[Ints, Ints, Padding]:
    """The stride, dilation and padding."""
    rank = len(kernel)
    stride, dilation, pads = tuple(strides or [1] * rank), tuple(dilations or [1] * rank), pads or [0] * 2 * rank
    convolution.check_window(x.shape, kernel, stride, dilation)
    if len(pads) != 2 * rank or min(pads) < 0 or (any(pads) and auto_pad != "NOTSET"):
        raise ValueError(f"its pads {pads!s:.80} do not go with a window of {kernel} and auto_pad={auto_pad}")
    if auto_pad.startswith("SAME"):
        same = convolution.same_padding(x.shape[1:-1], kernel, stride, dilation)
        return stride, dilation, same if auto_pad == "SAME_UPPER" else [(after, before) for before, after in same]
    return stride, dilation, list(zip(pads[:rank], pads[rank:], strict=True))


@rule("Conv", note=WINDOW_NOTE, auto_pad=AUTO_PADS)
def _conv(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    node, kernel = _channels_last(b, x), shapes.at(weight.shape[2:])
    if tuple(kernel_shape or kernel) != kernel or (bias is not None and bias.shape != weight.shape[:1]):
        raise ValueError(f"its kernel_shape or its bias does not fit weights of shape {weight.shape}")
    window = _window(node, kernel, auto_pad, pads, strides, dilations)
    b.spend(group if weight.shape[1] != 1 else 1, NODE_ELEMENTS)
    weight = transposed(weight, [*range(2, len(weight.shape)), 1, 0])

    def run(w: Node) -> Node:
        return convolution.convolve(node, w, *window, group)

    if isinstance(x, Node) and isinstance(weight, np.ndarray):
        result = b.layer(f"conv{len(kernel)}d_", run, weight, axis=1)
    else:
        result = run(b.node(weight)).moveaxis(-1, 1)
    return result if bias is None else add(b, result, reshaped(b, bias, [-1, *[1] * len(kernel)]))


def _pooling(op: str, average: bool, note: str) -> None:
    @rule(op, note=note, auto_pad=AUTO_PADS)
    def pooling(
        b: Builder,
        x: Value,
        *,
        kernel_shape: list[int],
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        dilations: list[int] | None = None,
        pads: list[int] | None = None,
        storage_order: int = 0,
        strides: list[int] | None = None,
    ) -> Node:
        """The storage order applies only to the output of indices, which is refused."""
        node, kernel = _channels_last(b, x), tuple(kernel_shape)
        window = _window(node, kernel, auto_pad, pads, strides, dilations)
        b.spend(*(size + sum(pair) for size, pair in zip(shapes.at(node.shape[1:-1]), window[2], strict=True)))
        pool = functools.partial(convolution.pool, node, kernel, *window, average=average)
        result = pool(ceil_mode=bool(ceil_mode), count_padding=bool(count_include_pad))
        if ceil_mode and count_include_pad and max(window[1]) > 1 and result.shape != pool(count_padding=True).shape:
            raise ValueError("ONNX and its runtime disagree on count_include_pad for a dilated window that overhangs")
        return result.moveaxis(-1, 1)


_pooling("MaxPool", False, f"{WINDOW_NOTE}; no output of indices")
_pooling("AveragePool", True, WINDOW_NOTE)


def _global_pooling(op: str, reduce: Callable[[Node, int], Node]) -> None:
    @rule(op)
    def global_pooling(b: Builder, x: Value) -> Node:
        rows, *space, channels = (node := _channels_last(b, x)).shape
        return reduce(node.reshape(rows, -1, channels), 1).reshape(rows, channels, *[1] * len(space))


_global_pooling("GlobalAveragePool", Node.mean)
_global_pooling("GlobalMaxPool", Node.max)


@rule("Pad", note="constant pads and value", mode=structural.PAD_MODES)
def _pad(
    b: Builder,
    x: Value,
    given: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    pads: list[int] | None = None,
    value: float = 0.0,
) -> Node:
    """A negative count removes elements, before any are added."""
    node, counts = b.node(x), integers(pads if given is None else given, "pads")
    listed = range(len(node.shape)) if axes is None else integers(axes, "axes")
    chosen = [shapes.checked_axis(axis, node.shape) for axis in listed]
    if len(counts) != 2 * len(set(chosen)) or len(set(chosen)) != len(chosen):
        raise ValueError(f"it has {len(counts)} pads for axes {chosen!s:.80}")
    margins = [(0, 0)] * len(node.shape)
    for axis, before, after in zip(chosen, counts, counts[len(chosen) :], strict=False):
        kept = shapes.length(node.shape[axis]) + min(before, 0) + min(after, 0)
        if min(before, after) < 0:
            node = node.apply("slice", axis=axis, start=max(-before, 0), count=kept, step=1)
        margins[axis] = (max(before, 0), max(after, 0))
        if mode != "constant":  # each pass over the axis is a slice
            b.spend(sum(margins[axis]) // max(kept - 1, 1), NODE_ELEMENTS)
    return structural.pad(node, margins, mode, value if fill is None else constant(fill, "value").item())
