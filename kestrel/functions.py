"""Activations and other functions. Each takes a Value, or a node of a network's graph; a number becomes a Value."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from kestrel.graph import shapes
from kestrel.graph.node import Node, Operand, apply
from kestrel.value import Value

N = TypeVar("N", bound=Node)


def _apply(op: str, x: N, *others: Operand, **attributes: Any) -> N:
    first = x if any(isinstance(operand, Node) for operand in (x, *others)) else Value(cast(Any, x))
    return cast(N, apply(op, first, *others, **attributes))


def _along(op: str, x: N, axis: int) -> N:
    node = x if isinstance(x, Node) else Value(x)
    return node.moveaxis(axis, -1).apply(op).moveaxis(-1, axis)


def relu(x: N) -> N:
    """max(x, 0).

    >>> relu(Value([-1.0, 2.0]))
    Value([0., 2.])
    """
    return _apply("relu", x)


def leaky_relu(x: N, slope: float = 0.01) -> N:
    """x where it is positive, and slope * x elsewhere.

    >>> leaky_relu(Value([-1.0, 2.0]), 0.5)
    Value([-0.5,  2. ])
    """
    return _apply("leaky_relu", x, slope)


def elu(x: N, alpha: float = 1.0) -> N:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere.

    >>> round(elu(Value(-1.0)).data, 4)
    -0.6321
    """
    return _apply("elu", x, alpha)


def sigmoid(x: N) -> N:
    """1 / (1 + exp(-x)).

    >>> sigmoid(Value(0.0))
    Value(0.5)
    """
    return _apply("sigmoid", x)


def tanh(x: N) -> N:
    """The hyperbolic tangent.

    >>> round(tanh(Value(1.0)).data, 4)
    0.7616
    """
    return _apply("tanh", x)


def silu(x: N) -> N:
    """x * sigmoid(x), also called swish.

    >>> round(silu(Value(1.0)).data, 4)
    0.7311
    """
    return _apply("silu", x)


def gelu(x: N) -> N:
    """x times the normal distribution function at x: the exact form, not the one with tanh.

    >>> round(gelu(Value(1.0)).data, 4)
    0.8413
    """
    return _apply("gelu", x)


def softplus(x: N) -> N:
    """log(1 + exp(x)), with no overflow.

    >>> softplus(Value(1000.0))
    Value(1000.)
    """
    return _apply("softplus", x)


def selu(x: N) -> N:
    """ELU with the scale and alpha that keep activations at zero mean and unit variance.

    >>> round(selu(Value(1.0)).data, 4)
    1.0507
    """
    return elu(x, 1.6732632423543772) * 1.0507009873554805


def relu6(x: N) -> N:
    """x held between 0 and 6.

    >>> relu6(Value([-1.0, 7.0]))
    Value([0., 6.])
    """
    return _apply("relu6", x)


def hard_sigmoid(x: N) -> N:
    """relu6(x + 3) / 6.

    >>> hard_sigmoid(Value(0.0))
    Value(0.5)
    """
    return _apply("hard_sigmoid", x)


def hard_swish(x: N) -> N:
    """x * hard_sigmoid(x).

    >>> hard_swish(Value(4.0))
    Value(4.)
    """
    return _apply("hard_swish", x)


def softmax(x: N, axis: int = -1) -> N:
    """exp(x) scaled to sum to 1 along an axis, with no overflow.

    >>> softmax(Value([1000.0, 1000.0]))
    Value([0.5, 0.5])
    """
    return _along("softmax", x, axis)


def log_softmax(x: N, axis: int = -1) -> N:
    """log(softmax(x)), finite for any finite x.

    >>> log_softmax(Value([0.0, 200.0]))
    Value([-200.,    0.])
    """
    return _along("log_softmax", x, axis)


def exp(x: N) -> N:
    """e to the power x.

    >>> exp(Value(0.0))
    Value(1.)
    """
    return _apply("exp", x)


def log(x: N) -> N:
    """The natural logarithm.

    >>> log(Value(1.0))
    Value(0.)
    """
    return _apply("log", x)


def sqrt(x: N) -> N:
    """The square root.

    >>> sqrt(Value(9.0))
    Value(3.)
    """
    return _apply("sqrt", x)


def maximum(a: N, b: Operand) -> N:
    """The larger of each pair. In a tie the gradient goes to b.

    >>> maximum(Value([1.0, 5.0]), 2)
    Value([2., 5.])
    """
    return _apply("maximum", a, b)


def minimum(a: N, b: Operand) -> N:
    """The smaller of each pair. In a tie the gradient goes to b.

    >>> minimum(Value([1.0, 5.0]), 2)
    Value([1., 2.])
    """
    return _apply("minimum", a, b)


def concatenate(parts: Sequence[N], axis: int = -1) -> N:
    """The parts joined along an axis, by default the last.

    >>> concatenate([Value([1.0]), Value([2.0, 3.0])])
    Value([1., 2., 3.])
    """
    if not parts:
        raise ValueError("concatenate needs at least one part")
    first = parts[0] if isinstance(parts[0], Node) else Node.constant(parts[0])
    return _apply("concatenate", *parts, axis=shapes.checked_axis(axis, first.shape))


def dropout(x: N, rate: float) -> N:
    """While a network trains, zero each element with probability `rate` and scale the rest to match. Otherwise x.

    >>> dropout(Value(1.0), 0.5)
    Value(1.)
    """
    return _apply("dropout", x, rate=float(rate))


ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "linear": lambda x: x,
    **{f.__name__: f for f in (relu, leaky_relu, elu, sigmoid, tanh, silu, gelu, softplus)},
    **{f.__name__: f for f in (selu, relu6, hard_sigmoid, hard_swish, softmax, log_softmax)},
}
