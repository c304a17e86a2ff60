"""A rule for each TFLite operator that can be imported. Rules compute with real values, whatever the file stores."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kestrel.graph import shapes
from kestrel.graph.convolution import Ints, Padding, convolve, pool, same_padding
from kestrel.graph.elementwise import tanh_gelu
from kestrel.graph.node import Array, Node, apply
from kestrel.graph.shapes import BATCH
from kestrel.graph.structural import pad
from kestrel.interop.tflite.reader import MAX_LISTED, Tensor, names_in

Value: TypeAlias = Node | Array  # an array is a constant
Rule: TypeAlias = Callable[..., Node | list[Node]]  # (site, *inputs); an omitted input is None

ACTIVATIONS = names_in(schema.ActivationFunctionType)
RULES: dict[str, Rule] = {}


class Layers:
    """The parameters so far, named as a network built by hand names them."""

    def __init__(self) -> None:
        self.parameters: dict[str, Node] = {}
        self.arrays: list[Array] = []
        self._counts: Counter[str] = Counter()

    def add(self, kind: str, product: Callable[[Node], Node], weight: Array, bias: Value | None) -> Node:
        name = f"{kind}{self._counts[kind]}"
        self._counts[kind] += 1
        result = product(self._parameter(f"{name}.weight", weight))
        if isinstance(bias, np.ndarray):
            bias = self._parameter(f"{name}.bias", bias.reshape(weight.shape[-1]))
        return result if bias is None else result + bias

    def _parameter(self, name: str, array: Array) -> Node:
        if array.dtype != np.float32 or not np.isfinite(array).all():
            raise ValueError(f"{name} must hold finite real values")
        self.parameters[name] = Node("parameter", (), {}, array.shape)
        self.arrays.append(array)
        return self.parameters[name]


class Site(NamedTuple):
    """What a rule knows of one operator, besides its inputs."""

    options: Any  # None if the file leaves them all at zero
    result: Tensor  # the first
    layers: Layers

    def option(self, name: str) -> Any:
        if self.options is not None and not hasattr(self.options, name):
            raise ValueError(f"it has another operator's options, {type(self.options).__name__.removesuffix('T')}")
        return 0 if self.options is None else getattr(self.options, name)


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(lower: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, lower))
        return lower

    return register


def as_node(value: Value) -> Node:
    if isinstance(value, Node):
        return value
    if _constant(value, "input").dtype != np.float32:
        raise ValueError(f"it computes with {value.dtype} that has no scale")
    return Node.constant(value)


def _constant(value: Value | None, role: str) -> Array:
    if not isinstance(value, np.ndarray):
        raise ValueError(f"its {role} {'is missing' if value is None else 'must be constant'}")
    return value


def _integers(value: Value, role: str) -> list[int]:
    array = _constant(value, role)
    if array.dtype.kind != "i" or array.size > MAX_LISTED:
        raise ValueError(f"its {role} must be a short list of integers")
    return list(array.ravel().tolist())


def _clipped(x: Node, low: float, high: float) -> Node:
    return x.apply("maximum", low).apply("minimum", high)


def activated(x: Node, options: Any) -> Node:
    """With the activation that an operator's options fuse into it."""
    name = ACTIVATIONS.get(getattr(options, "fusedActivationFunction", 0), "of an unknown kind")
    if name not in ("NONE", "RELU", "RELU6", "RELU_N1_TO_1"):
        raise ValueError(f"a fused activation {name} is not supported")
    return x if name == "NONE" else ELEMENTWISE[name](x)


ELEMENTWISE: dict[str, Callable[..., Node]] = {
    **{
        op: functools.partial(apply, op.lower())
        for op in ("ABS", "ADD", "EXP", "HARD_SWISH", "LOG", "MAXIMUM", "MINIMUM", "RELU", "RELU6", "SQRT", "TANH")
    },
    "SUB": operator.sub,
    "MUL": operator.mul,
    "DIV": operator.truediv,
    "POW": operator.pow,
    "NEG": operator.neg,
    "SQUARE": lambda x: x * x,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) ** 2,
    "RSQRT": lambda x: 1 / x.apply("sqrt"),
    "LOGISTIC": lambda x: x.apply("sigmoid"),
    "ELU": lambda x: x.apply("elu", 1),
    "PRELU": lambda x, slope: x.apply("leaky_relu", slope),
    "RELU_N1_TO_1": lambda x: _clipped(x, -1, 1),
    "RELU_0_TO_1": lambda x: _clipped(x, 0, 1),
    "LOG_SOFTMAX": lambda x: x.apply("log_softmax"),
    "QUANTIZE": operator.pos,  # the importer rounds every result to its tensor's scale
    "DEQUANTIZE": operator.pos,
}


def _plain(function: Callable[..., Node]) -> Rule:
    return lambda site, *inputs: function(*map(as_node, inputs))


RULES.update({op: _plain(function) for op, function in ELEMENTWISE.items()})


@rule("LEAKY_RELU")
def _leaky_relu(site: Site, x: Value) -> Node:
    return as_node(x).apply("leaky_relu", site.option("alpha"))


@rule("GELU")
def _gelu(site: Site, value: Value) -> Node:
    return tanh_gelu(as_node(value)) if site.option("approximate") else as_node(value).apply("gelu")


@rule("SOFTMAX")
def _softmax(site: Site, x: Value) -> Node:
    beta = site.option("beta")
    return (as_node(x) if beta == 1 else as_node(x) * beta).apply("softmax")


@rule("L2_NORMALIZATION")
def _l2_normalization(site: Site, value: Value) -> Node:
    x = as_node(value)
    return x / (x * x).sum(-1, keepdims=True).apply("sqrt").apply("maximum", 1e-6)


@rule("FULLY_CONNECTED")
def _fully_connected(site: Site, value: Value, weights: Value, bias: Value | None = None) -> Node:
    if site.option("weightsFormat"):
        raise ValueError("shuffled weights are not supported")
    x, matrix = as_node(value), _constant(weights, "weights").T
    rows = x if site.option("keepNumDims") else x.reshape(-1, len(matrix))
    return site.layers.add("dense", rows.__matmul__, matrix, bias)


@rule("BATCH_MATMUL")
def _batch_matmul(site: Site, a: Value, b: Value) -> Node:
    x = as_node(a).moveaxis(-1, -2) if site.option("adjX") else as_node(a)
    if isinstance(b, np.ndarray) and b.ndim == 2:
        return site.layers.add("dense", x.__matmul__, b.T if site.option("adjY") else b, None)
    return x @ (as_node(b).moveaxis(-1, -2) if site.option("adjY") else as_node(b))


def _window(site: Site, x: Node, kernel: Ints, dilation: Ints) -> tuple[Ints, Ints, Padding]:
    stride = site.option("strideH"), site.option("strideW")
    if len(x.shape) != 4 or min(*stride, *kernel, *dilation) < 1:
        raise ValueError(f"a window of {kernel} with stride {stride} and dilation {dilation} does not fit {x.shape}")
    if site.option("padding") not in (schema.Padding.SAME, schema.Padding.VALID):
        raise ValueError(f"its padding is of an unknown kind, {site.option('padding')}")
    same = site.option("padding") == schema.Padding.SAME
    return stride, dilation, same_padding(x.shape[1:-1], kernel, stride, dilation) if same else [(0, 0)] * 2


def _convolution(site: Site, x: Node, weights: Array, bias: Value | None) -> Node:
    dilation = site.option("dilationHFactor"), site.option("dilationWFactor")
    window, groups = _window(site, x, weights.shape[:2], dilation), shapes.length(x.shape[-1]) // weights.shape[2]
    return site.layers.add("conv", lambda w: convolve(x, w, *window, groups), weights, bias)


@rule("CONV_2D")
def _conv(site: Site, x: Value, weights: Value, bias: Value | None = None) -> Node:
    return _convolution(site, as_node(x), _constant(weights, "weights").transpose(1, 2, 3, 0), bias)


@rule("DEPTHWISE_CONV_2D")
def _depthwise(site: Site, x: Value, weights: Value, bias: Value | None = None) -> Node:
    return _convolution(site, as_node(x), _constant(weights, "weights").transpose(1, 2, 0, 3), bias)


def _pool(site: Site, value: Value, *, average: bool) -> Node:
    x, kernel = as_node(value), (site.option("filterHeight"), site.option("filterWidth"))
    return pool(x, kernel, *_window(site, x, kernel, (1, 1)), average=average)


def _reduce(site: Site, x: Value, axes: Value, *, reduction: Callable[..., Node]) -> Node:
    return reduction(as_node(x), _integers(axes, "axes"), bool(site.option("keepDims")))


RULES["AVERAGE_POOL_2D"] = functools.partial(_pool, average=True)
RULES["MAX_POOL_2D"] = functools.partial(_pool, average=False)
for _op, _reduction in {"MEAN": Node.mean, "SUM": Node.sum, "REDUCE_MAX": Node.max, "REDUCE_MIN": Node.min}.items():
    RULES[_op] = functools.partial(_reduce, reduction=_reduction)


@rule("ARG_MAX")
def _arg_max(site: Site, x: Value, axis: Value) -> Node:
    indices = as_node(x).moveaxis(_integers(axis, "axis")[0], -1).apply("argmax")
    return indices.reshape(indices.shape[:-1])


def _reshaped(x: Node, lengths: Sequence[int]) -> Node:
    """To a shape that the file gives for one row."""
    shape = shapes.resolved(tuple(lengths), shapes.at(x.shape))
    return x.reshape(shape if x.batch_axis is None else (BATCH * shape[0], *shape[1:]))


@rule("RESHAPE")
def _reshape(site: Site, x: Value, lengths: Value | None = None) -> Node:
    """The result's stated shape has a 1 for a length that is free, which may be many times the batch."""
    stated = site.result.shape
    stated = (-1, *stated[1:]) if site.result.free_axes == [0] else stated
    return _reshaped(as_node(x), stated if lengths is None or len(lengths.shape) != 1 else _integers(lengths, "shape"))


@rule("SQUEEZE")
def _squeeze(site: Site, value: Value) -> Node:
    x, listed = as_node(value), site.option("squeezeDims")
    lengths = shapes.at(x.shape)
    axes = {shapes.checked_axis(axis, lengths) for axis in listed} if np.ndim(listed) else set()
    return _reshaped(x, [n for axis, n in enumerate(lengths) if (axis not in axes if axes else n != 1)])


@rule("EXPAND_DIMS")
def _expand_dims(site: Site, value: Value, axis: Value) -> Node:
    x = as_node(value)
    lengths = list(shapes.at(x.shape))
    lengths.insert(shapes.checked_axis(_integers(axis, "axis")[0], (1, *lengths)), 1)
    return _reshaped(x, lengths)


@rule("TRANSPOSE")
def _transpose(site: Site, x: Value, axes: Value) -> Node:
    return as_node(x).transpose(_integers(axes, "order"))


@rule("CONCATENATION")
def _concatenation(site: Site, *values: Value) -> Node:
    parts = [as_node(value) for value in values]
    if any(part.batch_axis == 0 for part in parts):
        parts = [part.broadcast_to((BATCH, *part.shape[1:])) if part.shape[0] == 1 else part for part in parts]
    return apply("concatenate", *parts, axis=shapes.checked_axis(site.option("axis"), parts[0].shape))


def _margins(margins: Value) -> list[tuple[int, int]]:
    counts = _integers(margins, "padding")
    return list(zip(counts[::2], counts[1::2], strict=True))


@rule("PAD", "PADV2")
def _pad(site: Site, x: Value, margins: Value, value: Value | None = None) -> Node:
    return pad(as_node(x), _margins(margins), value=0 if value is None else _constant(value, "value").item())


@rule("MIRROR_PAD")
def _mirror_pad(site: Site, x: Value, margins: Value) -> Node:
    if site.option("mode") != schema.MirrorPadMode.REFLECT:
        raise ValueError("only the mode REFLECT is supported")
    return pad(as_node(x), _margins(margins), "reflect")


def _sliced(x: Node, parts: list[slice | int]) -> Node:
    """A slice that takes the whole of an axis leaves the batch as it is."""
    spans = zip(parts, map(range, shapes.at(x.shape)), strict=False)
    return x[tuple(slice(None) if span[part] == span else part for part, span in spans)]


@rule("SLICE")
def _slice(site: Site, x: Value, starts: Value, sizes: Value) -> Node:
    pairs = zip(_integers(starts, "starts"), _integers(sizes, "sizes"), strict=True)
    return _sliced(as_node(x), [slice(start, None if size == -1 else start + size) for start, size in pairs])


@rule("STRIDED_SLICE")
def _strided_slice(site: Site, x: Value, *bounds: Value) -> Node:
    if site.option("ellipsisMask") or site.option("newAxisMask") or site.option("offset"):
        raise ValueError("an ellipsis, new axes and relative ends are not supported")
    parts: list[slice | int] = []
    for axis, (start, end, step) in enumerate(zip(*(_integers(each, "bounds") for each in bounds), strict=True)):
        from_first, to_last, single = (
            site.option(f"{name}Mask") >> axis & 1 for name in ("begin", "end", "shrinkAxis")
        )
        span = slice(None if from_first else start, None if to_last else end, step)
        parts.append((span.start or 0) if single else span)
    return _sliced(as_node(x), parts)


@rule("SPLIT")
def _split(site: Site, along: Value, value: Value) -> list[Node]:
    x, count = as_node(value), site.option("numSplits")
    axis = shapes.checked_axis(_integers(along, "axis")[0], x.shape)
    each, rest = divmod(shapes.length(x.shape[axis]), count)
    if rest or not 0 < count <= MAX_LISTED:
        raise ValueError(f"axis {axis} of shape {x.shape} does not split into {count}")
    return [x.apply("slice", axis=axis, start=i * each, count=each, step=1) for i in range(count)]
