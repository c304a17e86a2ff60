"""Lowers a TFLite model to a network, with a batch axis wherever its rows are independent."""

import contextlib
from collections.abc import Sequence

import numpy as np

from kestrel.errors import FormatError
from kestrel.graph import shapes
from kestrel.graph.damage import DAMAGE, cause, refusal
from kestrel.graph.integer_fusion import Scale, mark
from kestrel.graph.integer_layers import with_integer_ops
from kestrel.graph.model import MAX_ROW_ELEMENTS, Graph
from kestrel.graph.node import Node
from kestrel.graph.shapes import BATCH
from kestrel.interop.simplify import simplify
from kestrel.interop.tflite.reader import Call, Source, Tensor
from kestrel.interop.tflite.rules import RULES, Layers, Site, Value, activated, as_node
from kestrel.interop.tflite.scales import LOWEST_LEVELS, check_scales, has_one_scale
from kestrel.model import Model
from kestrel.network import Network


def _as_stored(x: Node, tensor: Tensor) -> Node:
    """x as the tensor holds it: rounded to its levels, if it is quantized."""
    if shapes.size(x.shape) > MAX_ROW_ELEMENTS:
        raise ValueError(f"{tensor.name!r} has shape {x.shape}, and the limit is {MAX_ROW_ELEMENTS:,} values")
    if has_one_scale(tensor):
        return mark(x, Scale(tensor.scales.item(), tensor.zero_points.item() - LOWEST_LEVELS[tensor.type]))
    if tensor.type not in (("int32", "int64") if x.dtype == "int32" else ("float32",)):
        raise ValueError(f"{tensor.name!r} holds {tensor.type}; only float32, and int8 or uint8 with one scale, work")
    return x


def _input(tensor: Tensor, batched: bool) -> Node:
    if free := [axis for axis in tensor.free_axes if axis]:
        raise ValueError(f"{tensor.name!r} has free axes {free} besides the batch; convert it with fixed sizes")
    return Node("input", (), {}, (BATCH, *tensor.shape[1:]) if batched else tensor.shape)


def _named(source: Source, indices: Sequence[int], role: str) -> dict[str, int]:
    """By their tensors' names, unless those do not tell them apart."""
    names = [source.tensors[index].name for index in indices]
    if not all(names) or len(set(names)) < len(names):
        names = [f"{role}{i}" for i in range(len(names))]
    return dict(zip(names, indices, strict=True))


class _Lowering:
    """Every problem is noted. What follows from a refused value is skipped."""

    def __init__(self, source: Source) -> None:
        self.tensors, self.layers = source.tensors, Layers()
        self.values: dict[int, Value] = {}
        self.problems: dict[str, None] = {}
        self._refused: set[int] = set()
        self._room = source.most_elements

    def value(self, index: int) -> Value:
        tensor = self.tensors[index]
        if tensor.oddity:
            raise ValueError(f"{tensor.name!r} {tensor.oddity}, which is not supported")
        if index not in self.values:
            if tensor.data is None:
                raise ValueError(f"{tensor.name!r} is not made before it is used (a cycle, or a missing operator)")
            self.values[index] = tensor.values()
        return self.values[index]

    def refuse(self, problem: str, outputs: Sequence[int]) -> None:
        self.problems[problem] = None
        self._refused.update(outputs)

    def lower(self, call: Call) -> None:
        if call.op not in RULES:
            self.refuse(f"{call.op}: the op is not supported", call.outputs)
        elif not self._refused.isdisjoint(call.inputs):
            self._refused.update(call.outputs)
        else:
            try:
                self.values.update(zip(call.outputs, self._results(call), strict=True))
            except DAMAGE as error:
                self.refuse(f"{call.op} {self.tensors[call.outputs[0]].name!r:.80}: {cause(error)}", call.outputs)

    def _results(self, call: Call) -> Sequence[Value]:
        if any(index in self.values for index in call.outputs):
            raise ValueError("its output is made twice")
        inputs = [None if index == -1 else self.value(index) for index in call.inputs]
        self._room -= sum(x.size for x in inputs if isinstance(x, np.ndarray))  # each use is a copy
        if self._room < 0:
            raise ValueError("its constants are used so often that their copies would pass the limit")
        if call.op == "DEQUANTIZE" and isinstance(inputs[0], np.ndarray):  # weights that are stored small
            return [inputs[0]]
        tensors = [self.tensors[index] for index in call.outputs]
        made = RULES[call.op](Site(call.options, tensors[0], self.layers), *inputs)
        pairs = zip(made if isinstance(made, list) else [made], tensors, strict=True)
        results = [_as_stored(activated(x, call.options), tensor) for x, tensor in pairs]
        check_scales(call.op, [self.tensors[index] for index in call.inputs if index != -1], tensors)
        return results


def _network(source: Source, batched: bool) -> Network:
    lowering, inputs = _Lowering(source), {}
    for name, index in _named(source, source.inputs, "input").items():
        try:
            inputs[name] = _input(source.tensors[index], batched)
            lowering.values[index] = _as_stored(inputs[name], source.tensors[index])
        except DAMAGE as error:
            lowering.refuse(f"input {cause(error)}", [index])
    for call in source.calls:
        lowering.lower(call)
    if lowering.problems:
        raise refusal(lowering.problems)
    try:
        outputs = {name: as_node(lowering.value(i)) for name, i in _named(source, source.outputs, "output").items()}
        graph = Graph(inputs, simplify(outputs), lowering.layers.parameters)
        return Network._of(Model(*with_integer_ops(graph, lowering.layers.arrays)))
    except DAMAGE as error:
        raise refusal([cause(error)]) from error


def import_model(source: Source) -> Network:
    """A model for one row takes any number of them, unless it mixes them."""
    with np.errstate(all="ignore"):
        if all(source.tensors[index].shape[:1] == (1,) for index in source.inputs):
            with contextlib.suppress(FormatError):
                return _network(source, batched=True)
        return _network(source, batched=False)
