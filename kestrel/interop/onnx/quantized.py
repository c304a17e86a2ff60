"""Rules for statically quantized models in QDQ form. The importer makes integer ops of what lies between the pairs."""

from typing import Any

import numpy as np
from onnx import TensorProto

from kestrel.graph import shapes
from kestrel.graph.node import Array
from kestrel.interop.onnx.builder import Builder, Value, constant, rule

NOTE = "int8 or uint8; one scale for a value, and one for each channel of a constant"
DEFAULT_OR_FLOAT = (0, TensorProto.FLOAT)
OTHER_FORMS = ("QLinear", "QGemm", "DynamicQuantize", "Integer", "NBits")  # in the names of their ops
ADVICE = "of quantized models, only static ones in QDQ form can be imported"


def _along(x: Array, values: Array, axis: int) -> Array:
    """Scales or zero points, shaped to broadcast with x."""
    if values.size == 1:
        return values.reshape(())
    axis = shapes.checked_axis(axis, x.shape)
    return values.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis))


def _scales(scale: Value) -> Array:
    array = constant(scale, "scale")
    if array.dtype != np.float32:
        raise ValueError(f"its scale holds {array.dtype}, and only float32 is supported")
    return array


def _attributes(scale: Array, zero_point: Array) -> dict[str, Any]:
    if scale.size != 1 or zero_point.size != 1:
        raise ValueError("it has a scale for each channel of a value, and only constants may")
    return {"scale": scale.item(), "zero_point": zero_point.item() - np.iinfo(zero_point.dtype).min}


@rule(
    "QuantizeLinear",
    note=NOTE,
    block_size=(0,),
    output_dtype=(0, TensorProto.UINT8, TensorProto.INT8),
    precision=DEFAULT_OR_FLOAT,
    saturate=(0, 1),
)
def _quantize(
    b: Builder, x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, output_dtype: int = 0
) -> Value:
    default = np.zeros((), np.int8 if output_dtype == TensorProto.INT8 else np.uint8)
    scales, zeros = _scales(scale), default if zero_point is None else constant(zero_point, "zero point")
    if zeros.dtype not in (np.int8, np.uint8):
        raise ValueError(f"it makes {zeros.dtype}, and only int8 and uint8 are supported")
    if isinstance(x, np.ndarray):  # weights, as training with quantization leaves them
        b.spend(x.size)
        if not np.isfinite(levels := np.rint(x / _along(x, scales, axis)) + _along(x, zeros, axis)).all():
            raise ValueError("it quantizes a constant that is not finite")
        return np.asarray(np.clip(levels, np.iinfo(zeros.dtype).min, np.iinfo(zeros.dtype).max), zeros.dtype)
    node = b.node(x).apply("quantize", **_attributes(scales, zeros))
    b.level_types[node] = zeros.dtype
    return node


@rule("DequantizeLinear", note=NOTE, block_size=(0,), output_dtype=DEFAULT_OR_FLOAT)
def _dequantize(b: Builder, x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    kind = x.dtype if isinstance(x, np.ndarray) else b.level_types.get(b.node(x))
    if kind not in (np.int8, np.uint8, np.int32):
        raise ValueError(f"it takes {kind or 'a value that no QuantizeLinear made'}, and only int8 and uint8 work")
    scales, zeros = _scales(scale), np.zeros((), kind) if zero_point is None else constant(zero_point, "zero point")
    if zeros.dtype != kind:
        raise ValueError(f"it takes {kind}, but its zero point holds {zeros.dtype}")
    if isinstance(x, np.ndarray):
        b.spend(x.size)
        return np.asarray((x.astype(np.float64) - _along(x, zeros, axis)) * _along(x, scales, axis), np.float32)
    return b.node(x).apply("dequantize", **_attributes(scales, zeros))
