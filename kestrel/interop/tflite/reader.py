"""A TFLite model as plain data: the operators that its outputs need, and their tensors."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kestrel.core.arrays import MAX_RANK
from kestrel.errors import FormatError
from kestrel.graph import shapes
from kestrel.graph.damage import DAMAGE, cause
from kestrel.graph.model import MAX_NODES
from kestrel.graph.node import Array

VERSION = 3  # of the schema
MAX_LISTED = 2**10  # inputs or outputs of one operator
MAX_NAME = 200
# Tensors may share their bytes, and operators their tensors, so a small file could otherwise ask for much memory.
TENSOR_COPIES, SPARE_ELEMENTS = 8, 2**26


def names_in(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


OPERATORS, TYPES = names_in(schema.BuiltinOperator), names_in(schema.TensorType)


class Tensor(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    free_axes: list[int]
    data: Array | None  # the bytes of a constant
    scales: Array  # empty unless it is quantized
    zero_points: Array
    axis: int  # that the scales lie along, if there are several
    oddity: str  # a way of storing it that is not supported

    def values(self) -> Array:
        """A constant's numbers. Those that are stored as levels or as float16 become float32."""
        if self.data is None or self.type not in ("float32", "float16", "int8", "uint8", "int32", "int64"):
            raise ValueError(f"the constant {self.name!r} holds {self.type}, which is not supported")
        array = self.data.view(np.dtype(self.type).newbyteorder("<")).reshape(self.shape)
        if array.dtype.kind == "f":
            return array.astype(np.float32)
        if not self.scales.size:
            return array
        # Some converters leave a bias with its weights' axis.
        along = (-1, *[1] * (array.ndim - 1 - self.axis)) if self.scales.size > 1 else ()
        real = (array - self.zero_points.reshape(along)) * self.scales.reshape(along)
        return np.asarray(real.reshape(self.shape), np.float32)


class Call(NamedTuple):
    op: str
    inputs: list[int]  # indices of tensors; -1 for one that is left out
    outputs: list[int]
    options: Any


def _listed(vector: Any) -> list[int]:
    """The schema gives 0 for a vector that is absent."""
    if isinstance(vector, int):
        return []
    if len(vector) > MAX_LISTED:
        raise ValueError(f"it has a list of {len(vector):,} tensors or lengths")
    return list(vector.tolist())


def _text(name: bytes | None) -> str:
    return (name or b"")[:MAX_NAME].decode(errors="replace")


def _entry(table: Any, vector: str, index: int) -> Any:
    """The schema's own accessors check no bounds."""
    if not 0 <= index < getattr(table, f"{vector}Length")():
        raise ValueError(f"{vector} has no entry {index}")
    return getattr(table, vector)(index)


class Source:
    """The first subgraph, which is the model's main one."""

    def __init__(self, content: bytes) -> None:
        self._content, self._model = content, schema.Model.GetRootAs(content)
        if self._model.Version() != VERSION:
            raise FormatError(f"it has version {self._model.Version()} of TFLite's schema, not {VERSION}")
        graph = _entry(self._model, "Subgraphs", 0)
        if graph.OperatorsLength() > MAX_NODES:
            raise FormatError(f"it has {graph.OperatorsLength():,} operators, and the limit is {MAX_NODES:,}")
        self.inputs, self.outputs = _listed(graph.InputsAsNumpy()), _listed(graph.OutputsAsNumpy())
        needed, self.calls = set(self.outputs), list[Call]()
        for index in reversed(range(graph.OperatorsLength())):
            call = self._call(graph, graph.Operators(index))
            if not needed.isdisjoint(call.outputs):
                needed.update(call.inputs, call.outputs)
                self.calls.append(call)
        self.calls.reverse()
        self._room = self.most_elements = SPARE_ELEMENTS + TENSOR_COPIES * len(content)
        named = {*self.inputs, *self.outputs, *(index for call in self.calls for index in call.outputs)}
        self.tensors = {index: self._tensor(_entry(graph, "Tensors", index)) for index in named | (needed - {-1})}

    def _call(self, graph: Any, operator: Any) -> Call:
        code = _entry(self._model, "OperatorCodes", operator.OpcodeIndex())
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())  # older files have only the second
        op = OPERATORS.get(number, f"operator {number}")
        op = f"{op} {_text(code.CustomCode())}" if op == "CUSTOM" else op
        options = schema.BuiltinOptionsCreator(operator.BuiltinOptionsType(), operator.BuiltinOptions())
        inputs = _listed(operator.InputsAsNumpy())
        # The result's own shape says what a reshape does, so any operators that work it out are not needed.
        if op == "RESHAPE" and len(inputs) == 2 and self._data(_entry(graph, "Tensors", inputs[1])) is None:
            del inputs[1]
        return Call(op, inputs, _listed(operator.OutputsAsNumpy()), options)

    def _data(self, tensor: Any) -> Array | None:
        buffer = _entry(self._model, "Buffers", tensor.Buffer())
        if buffer.Offset() > 1:  # it lies behind the flatbuffer
            return np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy() if buffer.DataLength() else None

    def _tensor(self, tensor: Any) -> Tensor:
        shape = shapes.at(shapes.checked_shape(_listed(tensor.ShapeAsNumpy())))
        data = self._data(tensor)
        levels = tensor.Quantization()
        scales, zero_points, axis = np.zeros(0), np.zeros(0), 0
        if levels and levels.ScaleLength():
            with np.errstate(invalid="ignore"):
                scales, axis = levels.ScaleAsNumpy().astype(np.float64), levels.QuantizedDimension()
            zero_points = np.broadcast_to(levels.ZeroPointAsNumpy(), scales.shape)
            if scales.size > 1 and axis not in range(len(shape) if len(shape) > 1 else MAX_RANK):
                raise ValueError(f"a tensor of shape {shape} has scales along axis {axis}")
        self._room -= scales.size + (0 if data is None else math.prod(shape))
        if self._room < 0:
            raise ValueError("its tensors are far larger than the file")
        oddities = {
            "is sparse": tensor.Sparsity(),
            "is a variable": tensor.IsVariable(),
            "lies in another file": tensor.ExternalBuffer(),
            "is quantized in blocks or by a custom scheme": levels and levels.DetailsType(),
        }
        return Tensor(
            _text(tensor.Name()),
            TYPES.get(tensor.Type(), f"type {tensor.Type()}").lower(),
            shape,
            [i for i, dim in enumerate(_listed(tensor.ShapeSignatureAsNumpy())) if dim < 0],
            data,
            scales,
            zero_points,
            axis,
            next((oddity for oddity, present in oddities.items() if present), ""),
        )


def read(path: str | os.PathLike[str]) -> Source:
    try:
        return Source(Path(path).read_bytes())
    except FormatError:
        raise
    except DAMAGE as error:
        raise FormatError(f"it is damaged or truncated: {cause(error)}") from error
