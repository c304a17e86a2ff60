"""Writes a graph as ONNX. An op with no entry in `EXPORTS` is written as its formula."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

import kestrel
from kestrel.graph import passes, shapes
from kestrel.graph.convolution import Ints
from kestrel.graph.model import Graph
from kestrel.graph.node import OPS, Array, Node, topological_order
from kestrel.graph.shapes import Batch, Shape
from kestrel.interop.onnx.reader import CLASSES_KEY, MAX_FILE_BYTES
from kestrel.interop.simplify import scalar

OPSET, IR_VERSION = 17, 8  # old enough for most runtimes


class Writer:
    """Collects nodes and tensors. Its methods return the name of the value that they make."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        self._taken = {*graph.inputs, *graph.outputs}

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{name}_{len(self._taken)}"
        self._taken.add(name)
        return name

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = self._fresh(op.lower())
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: Any = np.float32, stem: str = "constant") -> str:
        self.tensors.append(onnx.numpy_helper.from_array(np.asarray(value, dtype), self._fresh(stem)))
        return str(self.tensors[-1].name)

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def shape(self, shape: Shape) -> str:
        """A shape, with the batch read from an input."""
        fixed, axis = self.integers(*shapes.at(shape)), shapes.batch_axis(shape)
        if axis is None:
            return fixed
        name, at = next((name, x.batch_axis) for name, x in self.graph.inputs.items() if x.batch_axis is not None)
        rows = self.op("Shape", name, start=at, end=at + 1)
        factors = [rows if i == axis else self.integers(1) for i in range(len(shape))]
        return self.op("Mul", fixed, self.op("Concat", *factors, axis=0))


Export = Callable[..., str]  # (writer, node, *the names of its inputs, **its attributes)


def _plain(op: str, **attributes: Any) -> Export:
    return lambda w, node, *inputs, **given: w.op(op, *inputs, **attributes, **given)


def _comparison(op: str) -> Export:
    return lambda w, node, x, y: w.op("Cast", w.op(op, x, y), to=TensorProto.FLOAT)


def _zero_where(op: str) -> Export:
    return lambda w, node, x, condition: w.op("Where", w.op(op, condition, w.constant(0)), w.constant(0), x)


def _with_alpha(op: str) -> Export:
    return lambda w, node, x, _: w.op(op, x, alpha=float(node.inputs[1].array))


def _slice(w: Writer, node: Node, x: str, *, axis: int, start: int, count: int, step: int) -> str:
    step = step if count > 1 else 1  # it may not fit an int64
    end = start + count * step
    return w.op("Slice", x, *map(w.integers, (start, end if end >= 0 else -(2**63), axis, step)))


def _pad(
    w: Writer, node: Node, x: str, *, shape: Shape, starts: Sequence[int], steps: Sequence[int], value: float
) -> str:
    if set(steps) != {1}:
        raise ValueError(f"pad with steps of {steps} cannot be exported to ONNX")
    ends = np.subtract(shapes.at(shape), shapes.at(node.inputs[0].shape)) - starts
    return w.op("Pad", x, w.integers(*starts, *ends), w.constant(value))


def _window(w: Writer, op: str, node: Node, x: str, *weights: str, **attributes: Any) -> str:
    """An op that has its channels first. Runtimes cancel the transposes between two of them."""
    last = len(node.shape) - 1
    x = w.op("Transpose", x, perm=[0, last, *range(1, last)])
    result = w.op(op, x, *weights, strides=node.attributes["stride"], **attributes)
    return w.op("Transpose", result, perm=[0, *range(2, last + 1), 1])


def _conv(w: Writer, node: Node, x: str, weight: str, *, dilation: Ints, group: int = 1, **_: Ints) -> str:
    rank = len(dilation)
    weight = w.op("Transpose", weight, perm=[rank + 1, rank, *range(rank)])
    return _window(w, "Conv", node, x, weight, dilations=dilation, group=group)


def _depthwise(w: Writer, node: Node, x: str, weight: str, *, dilation: Ints, **_: Ints) -> str:
    *kernel, channels = shapes.at(node.inputs[1].shape)
    if (share := scalar(node.inputs[1])) is not None and set(dilation) == {1}:  # AveragePool dilates from opset 19
        mean = _window(w, "AveragePool", node, x, kernel_shape=kernel)
        return w.op("Mul", mean, w.constant(share * math.prod(kernel)))
    weight = w.op("Reshape", weight, w.integers(*kernel, 1, channels))
    return _conv(w, node, x, weight, dilation=dilation, group=channels)


EXPORTS: dict[str, Export] = {
    **{op: _plain(op.capitalize()) for op in ("add", "sqrt", "exp", "log", "tanh", "erf", "abs", "relu", "sigmoid")},
    "subtract": _plain("Sub"),
    "multiply": _plain("Mul"),
    "divide": _plain("Div"),
    "power": _plain("Pow"),
    "maximum": _plain("Max"),
    "minimum": _plain("Min"),
    "softplus": _plain("Softplus"),
    "relu6": lambda w, node, x: w.op("Clip", x, w.constant(0), w.constant(6)),
    "hard_sigmoid": _plain("HardSigmoid", alpha=1 / 6, beta=0.5),
    "hard_swish": _plain("HardSwish"),
    "elu": _with_alpha("Elu"),
    "leaky_relu": _with_alpha("LeakyRelu"),
    "greater": _comparison("Greater"),
    "equal": _comparison("Equal"),
    "keep": _zero_where("LessOrEqual"),
    "drop": _zero_where("Greater"),
    "expm1": lambda w, node, x: w.op("Sub", w.op("Exp", x), w.constant(1)),
    "log1p": lambda w, node, x: w.op("Log", w.op("Add", x, w.constant(1))),
    "to_float": _plain("Cast", to=TensorProto.FLOAT),
    "matmul": _plain("MatMul"),
    "softmax": _plain("Softmax", axis=-1),
    "log_softmax": _plain("LogSoftmax", axis=-1),
    "sum": lambda w, node, x, axis: w.op("ReduceSum", x, w.integers(axis)),
    "max": lambda w, node, x, axis: w.op("ReduceMax", x, axes=[axis]),
    "argmax": lambda w, node, x: w.op("Cast", w.op("ArgMax", x, axis=-1), to=TensorProto.INT32),
    "reshape": lambda w, node, x, shape: w.op(
        "Reshape", x, w.integers(*[-1 if isinstance(dim, Batch) else dim for dim in shape])
    ),
    "transpose": lambda w, node, x, axes: w.op("Transpose", x, perm=list(axes)),
    "broadcast": lambda w, node, x, shape: w.op("Expand", x, w.shape(shape)),
    "slice": _slice,
    "concatenate": _plain("Concat"),
    "pad": _pad,
    "conv": _conv,
    "depthwise": _depthwise,
    "max_pool": lambda w, node, x, kernel, stride, dilation: _window(
        w, "MaxPool", node, x, kernel_shape=kernel, dilations=dilation
    ),
}


def _general_alpha(node: Node, _: Node) -> Node:
    """ONNX takes these ops' second input as an attribute, so any but one constant number needs the formula."""
    if node.op not in ("elu", "leaky_relu") or (node.inputs[1].op, node.inputs[1].shape) == ("constant", ()):
        return node
    formula = OPS[node.op].formula
    assert formula is not None
    return formula(*node.inputs)


def _port(name: str, node: Node, dtype: Any) -> onnx.ValueInfoProto:
    dims: list[Any] = ["batch" if isinstance(dim, Batch) else dim for dim in node.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims)


def serialize(graph: Graph, weights: Sequence[Array]) -> bytes:
    if graph.quantized:
        raise ValueError("a quantized network cannot be exported to ONNX; export the float one")
    if clashes := [name for name in graph.outputs if name in graph.inputs or not name] + [""] * ("" in graph.inputs):
        raise ValueError(f"in ONNX every input and output needs a name of its own, and {clashes[0]!r} is not one")
    if (size := sum(weight.nbytes for weight in weights)) > MAX_FILE_BYTES:
        raise ValueError(f"the weights take {size:,} bytes, and an ONNX file holds at most {MAX_FILE_BYTES:,}")
    w = Writer(graph)
    names = {node: name for name, node in graph.inputs.items()}
    for (name, node), weight in zip(graph.parameters.items(), weights, strict=True):
        names[node] = w.constant(weight, stem=name)
    roots = passes.rewrite(passes.expand(list(graph.outputs.values()), EXPORTS), _general_alpha)
    for node in topological_order(roots, names):
        if node.op == "constant":
            names[node] = w.constant(node.array, node.dtype)
        elif node.op in EXPORTS:
            names[node] = EXPORTS[node.op](w, node, *[names[source] for source in node.inputs], **node.attributes)
        else:
            raise ValueError(f"{node.op} cannot be exported to ONNX")

    outputs, labels = [], np.array(graph.classes)
    labels = labels.astype(object) if labels.dtype.kind == "U" else labels
    for name, node in zip(graph.outputs, roots, strict=True):
        labelled = name in graph.labelled
        value = w.op("Gather", w.constant(labels, labels.dtype, "classes"), names[node]) if labelled else names[node]
        w.nodes.append(helper.make_node("Identity", [value], [name]))
        outputs.append(_port(name, node, labels.dtype if labelled else node.dtype))
    used = {name for node in w.nodes for name in node.input}
    inputs = [_port(name, node, node.dtype) for name, node in graph.inputs.items()]
    model = helper.make_model(
        helper.make_graph(w.nodes, "kestrel", inputs, outputs, [each for each in w.tensors if each.name in used]),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="kestrel",
        producer_version=kestrel.__version__,
    )
    if graph.classes:
        helper.set_model_props(model, {CLASSES_KEY: json.dumps(graph.classes)})
    return bytes(model.SerializeToString())
