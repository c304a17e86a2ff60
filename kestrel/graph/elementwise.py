"""The elementwise half of the op table.

A primitive has a NumPy reference, and every back end must implement it. Any other op has a formula over the rest,
which runs wherever there is no kernel of the op's name. Gradient rules take the result's gradient g, the result y and
the inputs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kestrel.graph import shapes
from kestrel.graph.node import OPS, Node, Op, Operand, apply
from kestrel.graph.shapes import Shape

Rule = Callable[..., Node]


def unbroadcast(gradient: Node, shape: Shape) -> Node:
    """A value that was repeated gets the sum of its copies' gradients."""
    if gradient.shape == shape:
        return gradient
    ones = [axis for axis, dim in enumerate(shapes.padded(shape, len(gradient.shape))) if dim == 1]
    return gradient.sum(ones, keepdims=True).reshape(shape)


def define(name: str, *gradients: Rule | None, **rules: Any) -> None:
    """Add an op with one gradient rule, or None, for each of its inputs."""

    def shape(*inputs: Shape) -> Shape:
        if len(inputs) != len(gradients):
            raise ValueError(f"{name} takes {len(gradients)} inputs, got {len(inputs)}")
        return functools.reduce(shapes.broadcast, inputs)

    def gradient(g: Node, node: Node, i: int) -> Node | None:
        rule = gradients[i]
        return None if rule is None else unbroadcast(rule(g, node, *node.inputs), node.inputs[i].shape)

    OPS[name] = Op(shape, gradient, elementwise=True, **rules)


def keep(x: Operand, condition: Node) -> Node:
    """x where the condition is positive or NaN, and 0 elsewhere."""
    return apply("keep", x, condition)


def drop(x: Operand, condition: Node) -> Node:
    """0 where the condition is positive, and x elsewhere."""
    return apply("drop", x, condition)


def where(condition: Node, positive: Operand, otherwise: Operand) -> Node:
    """Every kink goes through keep and drop, which is how gradcheck finds them."""
    return keep(positive, condition) + drop(otherwise, condition)


def tanh_gelu(x: Node) -> Node:
    """The approximation of GELU that other systems offer."""
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u)
    return x * (x * (x * x * (0.044715 * scale) + scale)).apply("sigmoid")


def _silu_gradient(g: Node, y: Node, x: Node) -> Node:
    s = x.apply("sigmoid")
    return g * (s + y * (1 - s))


def _normal_cdf(x: Node) -> Node:
    return (x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5


def _normal_density(x: Node) -> Node:
    return (x * x * -0.5).apply("exp") * (1 / math.sqrt(2 * math.pi))


def _unless_zero(x: Node, condition: Node) -> Node:
    return drop(x, condition.apply("equal", 0))


# Primitives
define("add", lambda g, y, a, b: g, lambda g, y, a, b: g, reference=np.add, commutes=True)
define("subtract", lambda g, y, a, b: g, lambda g, y, a, b: -g, reference=np.subtract)
define("multiply", lambda g, y, a, b: g * b, lambda g, y, a, b: g * a, reference=np.multiply, commutes=True)
define("divide", lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y, reference=np.divide)
define(
    "power",
    lambda g, y, a, b: _unless_zero(g * b * a ** (b - 1), b),
    lambda g, y, a, b: _unless_zero(g * y * a.apply("log"), a),
    reference=np.power,
)
define("greater", None, None, reference=np.greater)
define("equal", None, None, reference=np.equal, commutes=True)
define("keep", lambda g, y, x, c: keep(g, c), None, reference=lambda x, c: np.where(c <= 0, 0, x), zeros=True)
define("drop", lambda g, y, x, c: drop(g, c), None, reference=lambda x, c: np.where(c > 0, 0, x))
define("sqrt", lambda g, y, x: g * 0.5 / y, reference=np.sqrt)
define("exp", lambda g, y, x: g * y, reference=np.exp)
define("expm1", lambda g, y, x: g * x.apply("exp"), reference=np.expm1)
define("log", lambda g, y, x: g / x, reference=np.log)
define("log1p", lambda g, y, x: g / (x + 1), reference=np.log1p)
define("tanh", lambda g, y, x: g.apply("tanh_gradient", y), reference=np.tanh)
define(
    "erf",
    lambda g, y, x: g * (2 / math.sqrt(math.pi)) * (-x * x).apply("exp"),
    reference=np.vectorize(math.erf, otypes=[float]),
)
define("to_float", None, reference=np.asarray, takes="int32", gives="float32")

# Ops with a formula
define("abs", lambda g, y, x: keep(g, x) - keep(g, -x), formula=lambda x: keep(x, x) - keep(x, -x))
define(
    "maximum",
    lambda g, y, a, b: keep(g, a - b),
    lambda g, y, a, b: drop(g, a - b),
    formula=lambda a, b: where(a - b, a, b),
)
define(
    "minimum",
    lambda g, y, a, b: keep(g, b - a),
    lambda g, y, a, b: drop(g, b - a),
    formula=lambda a, b: where(b - a, a, b),
)
define("relu", lambda g, y, x: keep(g, y), formula=lambda x: keep(x, x), zeros=True)
define("sigmoid", lambda g, y, x: g.apply("sigmoid_gradient", y), formula=lambda x: 1 / (1 + (-x).apply("exp")))
define(
    "leaky_relu",
    lambda g, y, x, slope: where(x, g, g * slope),
    lambda g, y, x, slope: drop(g * x, x),
    formula=lambda x, slope: where(x, x, x * slope),
)
define(
    "elu",
    lambda g, y, x, alpha: where(x, g, g * (y + alpha)),
    lambda g, y, x, alpha: drop(g * x.apply("expm1"), x),
    formula=lambda x, alpha: where(x, x, x.apply("expm1") * alpha),
)
define("silu", _silu_gradient, formula=lambda x: x * x.apply("sigmoid"))
define("gelu", lambda g, y, x: g * (_normal_cdf(x) + x * _normal_density(x)), formula=lambda x: x * _normal_cdf(x))
define(
    "softplus",
    lambda g, y, x: g * x.apply("sigmoid"),
    formula=lambda x: keep(x, x) + where(x, -x, x).apply("exp").apply("log1p"),
)
define(
    "relu6", lambda g, y, x: keep(keep(g, x), 6 - x), formula=lambda x: x.apply("relu").apply("minimum", 6), zeros=True
)
define("hard_sigmoid", lambda g, y, x: keep(keep(g / 6, x + 3), 3 - x), formula=lambda x: (x + 3).apply("relu6") / 6)
define(
    "hard_swish",
    lambda g, y, x: keep(where(3 - x, g * (x / 3 + 0.5), g), x + 3),
    formula=lambda x: x * x.apply("hard_sigmoid"),
)

# Backward ops that are worth a kernel, since they follow a product
define("tanh_gradient", None, None, formula=lambda g, y: g * (1 - y * y), internal=True)
define("sigmoid_gradient", None, None, formula=lambda g, y: g * (y * (1 - y)), internal=True)
