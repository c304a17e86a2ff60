"""An ONNX model as plain data: the nodes that its outputs need, its tensors as arrays, and its inputs' shapes."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import AttributeProto, TensorProto

from kestrel import checks
from kestrel.errors import FormatError
from kestrel.graph.damage import DAMAGE, cause
from kestrel.graph.model import MAX_NODES, check_label_size
from kestrel.graph.node import Array
from kestrel.graph.shapes import BATCH, Shape

OLDEST_OPSET = 7  # the first with NumPy's broadcasting
MAX_FILE_BYTES = 2**31 - 1  # Protocol Buffers' own limit; side files together have it too
CLASSES_KEY = "kestrel.classes"  # metadata that holds class labels, as JSON


class Call(NamedTuple):
    """One node. An op from outside the standard domains has its domain in its name.

    What its subgraphs capture follows its own inputs.
    """

    op: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.op} {self.name or next(iter(self.outputs), '')!r:.80}"


class Body(NamedTuple):
    """A graph or a subgraph, without what its outputs do not need."""

    calls: list[Call]
    constants: dict[str, Array]
    outputs: list[str]
    captured: list[str]  # what it reads and does not make


def type_name(code: int) -> str:
    return str(TensorProto.DataType.Name(code)).lower() if code in TensorProto.DataType.values() else f"type {code}"


class Source:
    def __init__(self, model: onnx.ModelProto, folder: Path | None = None) -> None:
        self._folder, self._side_bytes, self._nodes = folder, 0, 0
        self.elements = 0  # in all of its tensors
        graph = model.graph
        if not graph.output:
            raise FormatError("it is damaged or truncated: it has no graph with outputs")
        self.opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=None)
        if not model.opset_import:
            raise FormatError("it is damaged or truncated: it names no opset")
        newest = onnx.defs.onnx_opset_version()
        if self.opset is not None and not OLDEST_OPSET <= self.opset <= newest:
            advice = "upgrade the onnx package" if self.opset > newest else "convert it with onnx.version_converter"
            raise FormatError(f"it has opset {self.opset}, outside {OLDEST_OPSET} to {newest}; {advice}")

        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.boolean_outputs = {v.name for v in graph.output if v.type.tensor_type.elem_type == TensorProto.BOOL}
        self.calls, self.constants, self.outputs, _ = self.body = self._body(graph)
        stored = {tensor.name for tensor in graph.initializer}
        self.inputs = {value.name: value.type.tensor_type for value in graph.input if value.name not in stored}

    def _body(self, graph: onnx.GraphProto) -> Body:
        self._nodes += len(graph.node)
        if self._nodes > MAX_NODES:
            raise FormatError(f"it has {self._nodes:,} nodes, and the limit is {MAX_NODES:,}")
        if graph.sparse_initializer:
            raise FormatError("it has sparse initializers, which are not supported")
        outputs = [value.name for value in graph.output]
        needed, calls = set(outputs), list[Call]()
        for node in reversed(graph.node):
            if not needed.isdisjoint(filter(None, node.output)):
                calls.append(self._call(node))
                needed.update(calls[-1].inputs)
        constants = {tensor.name: self._array(tensor) for tensor in graph.initializer if tensor.name in needed}
        own = {"", *constants, *(value.name for value in graph.input), *(name for c in calls for name in c.outputs)}
        return Body(calls[::-1], constants, outputs, sorted(needed - own))

    def _call(self, node: onnx.NodeProto) -> Call:
        op = node.op_type if node.domain in ("", "ai.onnx", "ai.onnx.ml") else f"{node.domain}.{node.op_type}"
        attributes = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        captured = [name for value in attributes.values() if isinstance(value, Body) for name in value.captured]
        return Call(op, node.name, [*node.input, *captured], list(node.output), attributes)

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.TENSOR:
            return self._array(value)
        if attribute.type == AttributeProto.GRAPH:
            return self._body(value)
        if attribute.type == AttributeProto.STRINGS:
            return [each.decode() for each in value]
        return value.decode() if attribute.type == AttributeProto.STRING else value

    def _array(self, tensor: TensorProto) -> Array:
        if tensor.data_location == TensorProto.EXTERNAL:
            self._check_side_file(tensor)
        try:
            check_label_size(tensor.string_data)
            array = onnx.numpy_helper.to_array(tensor, os.fspath(self._folder or ""))
        except (*DAMAGE, onnx.checker.ValidationError) as error:
            raise FormatError(f"its tensor {tensor.name!r:.80} is damaged or truncated: {cause(error)}") from error
        self.elements += array.size
        return array.astype(np.str_) if tensor.data_type == TensorProto.STRING else array

    def _check_side_file(self, tensor: TensorProto) -> None:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        where = f"its tensor {tensor.name!r:.80} is in the side file {location!r:.200}"
        path = Path(os.path.realpath(os.path.join(self._folder or "", location)))
        if self._folder is None or not path.is_relative_to(self._folder):
            raise FormatError(f"{where}, which does not lie in the model's folder")
        if not path.is_file():
            raise FormatError(f"{where}, which is missing from {self._folder}")
        self._side_bytes += max(int(entries.get("length", path.stat().st_size)), math.prod(tensor.dims), 0)
        if self._side_bytes > MAX_FILE_BYTES:
            raise FormatError(f"its side files hold more than the limit of {MAX_FILE_BYTES:,} bytes")

    def input_problems(self) -> dict[str, str]:
        return {
            name: f"input {name!r} holds {type_name(tensor.elem_type)}, and only float32 tensors are supported"
            if tensor.elem_type != TensorProto.FLOAT
            else f"input {name!r} has no shape"
            for name, tensor in self.inputs.items()
            if tensor.elem_type != TensorProto.FLOAT or not tensor.HasField("shape")
        }

    def input_shapes(self, dims: Mapping[str, int]) -> tuple[dict[str, Shape], list[str]]:
        """Each input's shape, and the names of the free dimensions that became its batch axis.

        A dimension with no name goes by "input[axis]". The batch is a free one with "batch" in its name, or else the
        first, in every input that has it; another input takes its first axis if that is free, since exporters name
        each input's batch separately.
        """
        declared: dict[str, list[int | str]] = {
            name: [
                dim.dim_value
                if dim.HasField("dim_value") and dim.dim_value >= 0
                else dim.dim_param or f"{name}[{axis}]"
                for axis, dim in enumerate(tensor.shape.dim)
            ]
            for name, tensor in self.inputs.items()
        }
        free = list(dict.fromkeys(dim for shape in declared.values() for dim in shape if isinstance(dim, str)))
        if unknown := [name for name in dims if name not in free]:
            raise ValueError(f"dims names {unknown}, but the model's free dimensions are {free}")
        sizes = {name: checks.whole(size, f"dims[{name!r}]") for name, size in dims.items()}
        first = min((name for name in free if name not in sizes), key=lambda n: "batch" not in n.lower(), default=None)
        result, batch, missing = {}, [], []
        for name, given in declared.items():
            shape: list[Any] = [sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in given]
            axis = shape.index(first) if first in shape else 0
            if shape and isinstance(shape[axis], str):
                batch.append(shape[axis])
                shape[axis] = BATCH
            missing += [dim for dim in shape if isinstance(dim, str)]
            result[name] = tuple(shape)
        if missing:
            raise FormatError(f"besides the batch, {first!r}, it has free dimensions; {dims_advice(missing)}")
        return result, batch


def dims_advice(names: list[str]) -> str:
    return f"give load sizes for them: dims={{{', '.join(f'{name!r}: ...' for name in dict.fromkeys(names))}}}"


def read(path: str | os.PathLike[str]) -> Source:
    if (size := os.path.getsize(path)) > MAX_FILE_BYTES:
        raise FormatError(f"it has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
    try:
        return Source(onnx.load_model_from_string(Path(path).read_bytes()), Path(path).absolute().parent.resolve())
    except FormatError:
        raise
    except (DecodeError, *DAMAGE) as error:
        raise FormatError(f"it is damaged or truncated, or is not ONNX: {cause(error)}") from error
