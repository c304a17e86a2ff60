"""Rules for elementwise ops. Exact arithmetic on constants, which are often shapes, folds in NumPy."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from kestrel.graph import elementwise, shapes
from kestrel.graph.node import Array, Node, apply
from kestrel.graph.shapes import Batch, Dim
from kestrel.interop.onnx.builder import NODE_ELEMENTS, Builder, Labels, Value, constant, rule, settled
from kestrel.interop.onnx.reader import type_name


def _exact(b: Builder, function: Callable[..., Any], *values: Value) -> Array | None:
    """The function of the values, if all are constant. They keep their type, and may hold the batch."""
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    if len(arrays) < len(values):
        return None
    has_batch = any(array.dtype == object for array in arrays)  # each element then costs a Python call
    b.spend(*np.broadcast_shapes(*[x.shape for x in arrays]), max(len(arrays) - 1, 1), NODE_ELEMENTS**has_batch)
    try:
        return settled(function(*arrays))
    except TypeError:
        if has_batch:
            raise ValueError("it computes with the number of rows") from None
        raise


def _whole_quotient(a: Dim, divisor: Dim) -> Dim:
    """Rounded towards zero."""
    if isinstance(a, int) and isinstance(divisor, int):
        return abs(a) // abs(divisor) * (1 if (a < 0) == (divisor < 0) else -1)
    quotient, remainder = divmod(shapes.length(a), shapes.length(divisor))
    if remainder or not isinstance(a, Batch):
        raise ValueError("it divides the number of rows")
    return quotient if isinstance(divisor, Batch) else Batch(quotient)


def _divide(a: Array, divisor: Array) -> Any:
    if object in (a.dtype, divisor.dtype):
        return np.frompyfunc(_whole_quotient, 2, 1)(a, divisor)
    if a.dtype.kind in "iu" and not divisor.all():
        raise ValueError("it divides an integer by zero")
    return (a - np.fmod(a, divisor)) // divisor if a.dtype.kind in "iu" else a / divisor


def _equal(a: Array, other: Array) -> Any:
    """The batch differs from every negative number, which is what exporters ask. Other answers depend on it."""
    if object in (a.dtype, other.dtype):
        for x, y in np.broadcast(a, other):
            if x != y and Batch in (type(x), type(y)) and shapes.length(x) * shapes.length(y) >= 0:
                raise ValueError("it compares the number of rows")
    return np.equal(a, other)


def _binary(op: str, fold: Callable[..., Any], lower: Callable[[Node, Node], Node], flag: bool = False) -> None:
    @rule(op)
    def binary(b: Builder, x: Value, y: Value) -> Value:
        if (result := _exact(b, fold, x, y)) is not None:
            return result
        node = lower(b.node(x), b.node(y))
        return b.flag(node) if flag else node


def _at_least(x: Node, y: Node) -> Node:
    return x.apply("greater", y) + x.apply("equal", y)


_binary("Sub", np.subtract, operator.sub)
_binary("Mul", np.multiply, operator.mul)
_binary("Div", _divide, operator.truediv)
_binary("Equal", _equal, lambda x, y: x.apply("equal", y), flag=True)
_binary("Greater", np.greater, lambda x, y: x.apply("greater", y), flag=True)
_binary("Less", np.less, lambda x, y: y.apply("greater", x), flag=True)
_binary("GreaterOrEqual", np.greater_equal, _at_least, flag=True)
_binary("LessOrEqual", np.less_equal, lambda x, y: _at_least(y, x), flag=True)
_binary("And", np.logical_and, operator.mul, flag=True)
_binary("Or", np.logical_or, lambda x, y: x.apply("maximum", y), flag=True)


@rule("Add")
def add(b: Builder, x: Value, y: Value) -> Value:
    if (result := _exact(b, np.add, x, y)) is not None:
        return result
    return b.with_bias(x, y) or b.with_bias(y, x) or b.node(x) + b.node(y)


@rule("Mod", note="constants only")
def _mod(b: Builder, x: Value, y: Value, *, fmod: int = 0) -> Value | None:
    return _exact(b, np.fmod if fmod else np.mod, constant(x, "dividend"), constant(y, "divisor"))


@rule("Pow")
def _power(b: Builder, x: Value, y: Value) -> Value:
    if (result := _exact(b, lambda base, exponent: np.power(base, exponent).astype(base.dtype), x, y)) is not None:
        return result
    if isinstance(y, np.ndarray) and y.dtype != object:
        if y.size == 1 and y.ndim <= len(x.shape) and y.item() in (1, 2, 3):
            return x if y.item() == 1 else b.node(x) ** int(y.item())
        y = y.astype(np.float32)
    return b.node(x) ** b.node(y)


def _variadic(op: str, fold: Callable[..., Any], kestrel_op: str) -> None:
    @rule(op)
    def variadic(b: Builder, *values: Value) -> Value:
        if (result := _exact(b, lambda *arrays: functools.reduce(fold, arrays), *values)) is not None:
            return result
        return functools.reduce(lambda x, y: x.apply(kestrel_op, y), map(b.node, values))


_variadic("Max", np.maximum, "maximum")
_variadic("Min", np.minimum, "minimum")
_variadic("Sum", np.add, "add")


@rule("Mean")
def _mean(b: Builder, *values: Value) -> Value:
    return functools.reduce(operator.add, map(b.node, values)) / len(values)


@rule("Where")
def _where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    if (result := _exact(b, np.where, condition, x, y)) is not None:
        return result
    return elementwise.where(b.node(condition), b.node(x), b.node(y))


def _unary(op: str, lower: Callable[[Node], Node] | None, fold: Callable[..., Any] | None = None) -> None:
    @rule(op, note="" if lower else "constants only")
    def unary(b: Builder, x: Value) -> Value | None:
        if lower and not (fold and isinstance(x, np.ndarray)):
            return lower(b.node(x))
        assert fold is not None
        return _exact(b, fold, constant(x, "input"))


def _absolute(x: Array) -> Any:
    if x.dtype != object:
        return np.abs(x)
    return np.frompyfunc(lambda dim: Batch(abs(dim.times)) if isinstance(dim, Batch) else abs(dim), 1, 1)(x)


def _hard_sigmoid(x: Node, alpha: float, beta: float) -> Node:
    if (np.float32(alpha), beta) == (np.float32(1 / 6), 0.5):
        return x.apply("hard_sigmoid")
    return (x * alpha + beta).apply("relu").apply("minimum", 1)


for _op in ("Relu", "Sigmoid", "Tanh", "Softplus", "Exp", "Expm1", "Log", "Log1p", "Erf"):
    _unary(_op, operator.methodcaller("apply", _op.lower()))
_unary("Sqrt", lambda x: x.apply("sqrt"), np.sqrt)
_unary("Neg", operator.neg, np.negative)
_unary("Abs", abs, _absolute)
_unary("Reciprocal", lambda x: 1 / x, np.reciprocal)
_unary("Softsign", lambda x: x / (abs(x) + 1))
_unary("Mish", lambda x: x * x.apply("softplus").apply("tanh"))
_unary("HardSwish", lambda x: x.apply("hard_swish"))
_unary("Floor", None, np.floor)
_unary("Ceil", None, np.ceil)


@rule("Not")
def _not(b: Builder, x: Value) -> Value:
    return np.asarray(~x) if isinstance(x, np.ndarray) else b.flag(1 - b.node(x))


@rule("LeakyRelu")
def _leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Node:
    return b.node(x).apply("leaky_relu", alpha)


@rule("PRelu")
def _prelu(b: Builder, x: Value, slope: Value) -> Node:
    return b.node(x).apply("leaky_relu", b.node(slope))


@rule("Elu")
def _elu(b: Builder, x: Value, *, alpha: float = 1.0) -> Node:
    return b.node(x).apply("elu", alpha)


@rule("Celu")
def _celu(b: Builder, x: Value, *, alpha: float = 1.0) -> Node:
    node = b.node(x)
    return elementwise.where(node, node, (node / alpha).apply("expm1") * alpha)


@rule("Selu")
def _selu(b: Builder, x: Value, *, alpha: float = 1.67326319217681885, gamma: float = 1.05070102214813232) -> Node:
    return b.node(x).apply("elu", alpha) * gamma


@rule("HardSigmoid")
def _hard_sigmoid_rule(b: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return _hard_sigmoid(b.node(x), alpha, beta)


@rule("Swish")
def _swish(b: Builder, x: Value, *, alpha: float = 1.0) -> Node:
    node = b.node(x)
    return node * (node * alpha).apply("sigmoid")


@rule("Gelu", approximate=("none", "tanh"))
def _gelu(b: Builder, x: Value, *, approximate: str = "none") -> Node:
    return b.node(x).apply("gelu") if approximate == "none" else elementwise.tanh_gelu(b.node(x))


@rule("Clip")
def _clip(
    b: Builder, x: Value, low: Any = None, high: Any = None, *, min: float | None = None, max: float | None = None
) -> Value:
    for bound, old, fold, op in ((low, min, np.maximum, "maximum"), (high, max, np.minimum, "minimum")):
        limit = bound if old is None else np.array(old, np.float32)
        if limit is None:
            continue
        if (result := _exact(b, fold, x, limit)) is not None:
            x = result
        elif op == "maximum" and isinstance(limit, np.ndarray) and limit.shape == () and limit == 0:
            x = b.node(x).apply("relu")
        else:
            x = b.node(x).apply(op, b.node(limit))
    return x


@rule("Scaler")
def _scaler(b: Builder, x: Value, *, offset: list[float], scale: list[float]) -> Node:
    return (b.node(x) - offset) * scale


@rule("Binarizer")
def _binarizer(b: Builder, x: Value, *, threshold: float = 0.0) -> Node:
    return b.flag(b.node(x).apply("greater", threshold))


def flags_as_integers(x: Node) -> Node:
    """Zeros and ones as int32, which only argmax gives."""
    column = x.reshape(*x.shape, 1)
    pair = apply("concatenate", Node.constant(0.5).broadcast_to(column.shape), column, axis=len(x.shape))
    return pair.apply("argmax").reshape(x.shape)


def _converted(b: Builder, x: Value, dtype: np.dtype[Any]) -> Value:
    if isinstance(x, Labels):
        return x._replace(table=constant(_converted(b, x.table, dtype), "labels"))
    if isinstance(x, np.ndarray):
        if x.dtype == object and dtype in (np.int32, np.int64):
            return x
        if x.dtype == object:
            raise ValueError("it computes with the number of rows")
        b.spend(x.size * (x.dtype != dtype))
        return x.astype(dtype, copy=False)
    x = b.node(x)
    if dtype == np.float32:
        return x.apply("to_float") if x.dtype == "int32" else x
    if dtype == np.bool_:
        return x if b.is_flag(x) else b.flag(1 - b.node(_converted(b, x, np.dtype(np.float32))).apply("equal", 0))
    if dtype in (np.int32, np.int64) and (x.dtype == "int32" or b.is_flag(x)):
        return x if x.dtype == "int32" else flags_as_integers(x)
    raise ValueError(f"it converts {x.dtype} to {dtype} at run time")


CAST_NOTE = "at run time, to float32 or bool, and indices and booleans to integers"


@rule("Cast", note=CAST_NOTE)
def _cast(b: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """The last two attributes apply only to the types of 8 bits and fewer, which are refused."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
    if dtype.isbuiltin != 1 or dtype.kind not in "biuf":
        raise ValueError(f"it converts to {type_name(to)}")
    return _converted(b, x, dtype)


@rule("CastLike", note=CAST_NOTE)
def _cast_like(b: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    dtype = np.dtype((like if isinstance(like, np.ndarray) else b.node(like)).dtype)
    return _cast(b, x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(np.int64) if dtype.kind == "O" else dtype))
