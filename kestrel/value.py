"""Autodiff on scalars and arrays that are computed as you go."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from kestrel.core.arrays import as_numbers
from kestrel.graph import shapes
from kestrel.graph.autodiff import backpropagate
from kestrel.graph.compiler import run_op
from kestrel.graph.node import Array, Node, topological_order
from kestrel.graph.shapes import Shape


def _plain(array: Array) -> Any:
    return array if array.ndim else float(array)


class Value(Node):
    """A float32 scalar or array that remembers how it was computed.

    >>> a = Value(3.0, name="a")
    >>> y = a * a + 1
    >>> y.backward()
    >>> y.data, a.grad
    (10.0, 6.0)
    """

    __slots__ = ("_grad",)
    eager: ClassVar[bool] = True

    def __init__(self, data: ArrayLike, name: str | None = None) -> None:
        array = Node.constant(data).array
        super().__init__("variable", (), {}, array.shape, name=name)
        self.array = array
        self._grad: Array | None = None

    @classmethod
    def make(cls, op: str, inputs: tuple[Node, ...], attributes: Mapping[str, Any], shape: Shape, dtype: str) -> Value:
        value = Value.__new__(Value)
        Node.__init__(value, op, inputs, attributes, shape, dtype)
        value._grad = None
        if inputs:
            value.array = run_op(value, [source.array for source in inputs])
        return value

    @property
    def data(self) -> Any:
        """A float, or an array. Assigning to it does not recompute the Values that were made from this one."""
        return _plain(self.array)

    @data.setter
    def data(self, data: ArrayLike) -> None:
        self.array = self._same_shape(Node.constant(data).array, "data")

    @property
    def grad(self) -> Any:
        """The sum of what each `backward` has sent here. Assign 0 or None, or call `zero_grad`, to clear it."""
        if self._grad is None:
            self._grad = np.zeros_like(self.array)
        return _plain(self._grad)

    @grad.setter
    def grad(self, grad: ArrayLike | None) -> None:
        array = as_numbers(0 if grad is None else grad, "grad")
        self._grad = self._same_shape(np.full(array.shape or self.array.shape, array, np.float32), "grad")

    def _same_shape(self, array: Array, name: str) -> Array:
        if array.shape != self.shape:
            raise ValueError(f"{name} has shape {array.shape}, but this Value has shape {self.shape}")
        return array

    def zero_grad(self) -> None:
        """Clear the gradient of this Value and of every one that it was made from."""
        for value in topological_order([self]):
            assert isinstance(value, Value)
            value._grad = None

    def backward(self, gradient: ArrayLike | None = None) -> None:
        """Add d(self)/d(v) to `v.grad`, for every Value v that this one was made from.

        An array needs the `gradient` of the final cost with respect to it.
        """
        if gradient is None and self.array.size != 1:
            raise ValueError(
                f"backward() needs a scalar, but this Value has shape {self.shape}; call .sum() or .mean() first, "
                "or pass a gradient of that shape"
            )
        seed = Value.constant(np.ones_like(self.array) if gradient is None else gradient)
        self._same_shape(seed.array, "gradient")
        for value, share in backpropagate({self: seed}, lambda node: node.op == "variable").items():
            assert isinstance(value, Value)
            with np.errstate(all="ignore"):
                value._grad = np.array(share.array if value._grad is None else value._grad + share.array)

    def graphviz(self) -> str:
        """The graph behind this Value in the DOT language, for `dot -Tsvg`."""
        numbers = {value: i for i, value in enumerate(topological_order([self]))}
        lines = ["digraph {", "  rankdir=LR;", "  node [shape=box];"]
        for value, i in numbers.items():
            assert isinstance(value, Value)
            rows = [str(value.name)] if value.name else []
            rows += [value.op] if value.inputs else []
            if value.shape:
                rows.append(f"shape {shapes.at(value.shape)}")
            else:
                rows += [f"data {value.data:.4g}"] + [f"grad {value.grad:.4g}"] * (value.op != "constant")
            label = "\n".join(rows).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
            lines.append(f'  v{i} [label="{"".join(c if c.isprintable() else NEW_LINE for c in label)}"];')
            lines += [f"  v{numbers[source]} -> v{i};" for source in value.inputs]
        return "\n".join([*lines, "}"])

    def __float__(self) -> float:
        return float(self.array.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.array, dtype, copy=copy)

    def __repr__(self) -> str:
        data = np.array2string(self.array, separator=", ", prefix="Value(")
        return f"Value({data}{f', name={self.name!r}' if self.name else ''})"


NEW_LINE = "\\n"  # in a DOT label
