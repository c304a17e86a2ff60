"""Nodes, the op table that they refer to, and the order in which they can be computed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kestrel.core.arrays import as_numbers
from kestrel.graph import shapes
from kestrel.graph.shapes import Batch, Dim, Shape

Array: TypeAlias = NDArray[Any]
Operand: TypeAlias = "Node | ArrayLike"
Axes: TypeAlias = int | Sequence[int] | None


class Op(NamedTuple):
    """Everything about one operation. Each rule also takes the node's attributes as keywords."""

    shape: Callable[..., Shape]  # from the inputs' shapes; raises ValueError if they or the attributes do not fit
    gradient: Callable[..., Node | None] | None = None  # (g, node, i): the share of g that goes to input i
    formula: Callable[..., Node] | None = None  # the same value from other ops, for a back end with no kernel
    reference: Callable[..., Array] | None = None  # the value in NumPy, for an op with no formula
    elementwise: bool = False
    commutes: bool = False
    view: bool = False  # only rearranges its input
    zeros: bool = False  # many of its results are exactly zero, so a product may gain by skipping them
    takes: str | tuple[str, ...] | None = "float32"  # the type of all the inputs or of each, or None for any one
    tables: bool = False  # its inputs after the first must be constants
    gives: str | None = None  # the result's type, if it is not the first input's
    internal: bool = False  # made while planning, and never part of a saved graph


OPS: dict[str, Op] = {}


class Node:
    """An N-d value in a graph: the result of `op` on `inputs`. Arithmetic on nodes makes more nodes."""

    __slots__ = ("__weakref__", "array", "attributes", "dtype", "inputs", "name", "op", "shape")
    __array_ufunc__ = None  # so that `array * node` comes here instead of looping over the array
    eager: ClassVar[bool] = False  # whether it is computed as soon as it is made

    array: Array  # only on constants and eager nodes

    def __init__(
        self,
        op: str,
        inputs: tuple[Node, ...],
        attributes: Mapping[str, Any],
        shape: Shape,
        dtype: str = "float32",
        name: str | None = None,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attributes = attributes
        self.shape = shape
        self.dtype = dtype
        self.name = name

    @classmethod
    def make(cls, op: str, inputs: tuple[Node, ...], attributes: Mapping[str, Any], shape: Shape, dtype: str) -> Node:
        return Node(op, inputs, attributes, shape, dtype)

    @classmethod
    def constant(cls, value: ArrayLike, dtype: str = "float32") -> Node:
        with np.errstate(over="ignore"):
            array = as_numbers(value, "a constant").astype(dtype, order="C")
        node = cls.make("constant", (), {}, shapes.checked_shape(array.shape), dtype)
        node.array = array
        return node

    @property
    def batch_axis(self) -> int | None:
        return shapes.batch_axis(self.shape)

    def __repr__(self) -> str:
        return f"<{self.op}{f' {self.name!r}' if self.name else ''} {self.shape}>"

    def apply(self, op: str, *others: Operand, **attributes: Any) -> Self:
        """`op` of this node and the others."""
        return apply(op, self, *others, **attributes)  # type: ignore[return-value]

    def _reflected(self, op: str, other: Operand) -> Self:
        return apply(op, other, self)  # type: ignore[return-value]

    def __add__(self, other: Operand) -> Self:
        return self.apply("add", other)

    def __radd__(self, other: Operand) -> Self:
        return self._reflected("add", other)

    def __sub__(self, other: Operand) -> Self:
        return self.apply("subtract", other)

    def __rsub__(self, other: Operand) -> Self:
        return self._reflected("subtract", other)

    def __mul__(self, other: Operand) -> Self:
        return self.apply("multiply", other)

    def __rmul__(self, other: Operand) -> Self:
        return self._reflected("multiply", other)

    def __truediv__(self, other: Operand) -> Self:
        return self.apply("divide", other)

    def __rtruediv__(self, other: Operand) -> Self:
        return self._reflected("divide", other)

    def __pow__(self, other: Operand) -> Self:
        if isinstance(other, int | float) and other in (2, 3):
            return self * self if other == 2 else self * self * self
        return self.apply("power", other)

    def __rpow__(self, other: Operand) -> Self:
        return self._reflected("power", other)

    def __neg__(self) -> Self:
        return self * -1

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Self:
        return self.apply("abs")

    def __matmul__(self, other: Operand) -> Self:
        """As in NumPy: a vector counts as one row on the left, and as one column on the right."""
        right = other if isinstance(other, Node) else self.constant(other)
        if len(right.shape) == 1:
            product = self @ right.reshape(*right.shape, 1)
            return product.reshape(product.shape[:-1])
        if len(self.shape) == 1:
            product = self.reshape(1, *self.shape) @ right
            return product.reshape(product.shape[:-2] + product.shape[-1:])
        return self.apply("matmul", right)

    def __rmatmul__(self, other: ArrayLike) -> Self:
        return self.constant(other) @ self  # type: ignore[return-value]

    def __getitem__(self, key: Any) -> Self:
        """Whole numbers, slices and one `...`, as in NumPy."""
        parts = list(key) if isinstance(key, tuple) else [key]
        at = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
        parts[at : at + 1] = [slice(None)] * (len(self.shape) - len(parts) + (at < len(parts)))
        if len(parts) != len(self.shape):
            raise IndexError(f"{key!r} has too many indices for shape {self.shape}")
        result, kept = self, []
        for axis, (part, dim) in enumerate(zip(parts, self.shape, strict=True)):
            if not isinstance(part, slice) or part != slice(None):
                if isinstance(dim, Batch):
                    raise IndexError(f"axis {axis} of shape {self.shape} is the batch, which takes only ':'")
                chosen = range(dim)[part]
                span = chosen if isinstance(chosen, range) else range(chosen, chosen + 1)
                result = result.apply("slice", axis=axis, start=max(span.start, 0), count=len(span), step=span.step)
            if isinstance(part, slice):
                kept.append(result.shape[axis])
        return result.reshape(kept)

    def reshape(self, *shape: Dim | Sequence[Dim]) -> Self:
        """One length may be -1, and takes the batch if no other does."""
        dims: Any = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        wanted = shapes.checked_shape(shapes.resolved(tuple(dims), self.shape))
        return self if wanted == self.shape else self.apply("reshape", shape=wanted)

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        """With no axes given, they are reversed."""
        given: Any = axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence) else axes
        unmoved = tuple(range(len(self.shape)))
        order = tuple(shapes.checked_axis(axis, self.shape) for axis in given) or unmoved[::-1]
        return self if order == unmoved else self.apply("transpose", axes=order)

    @property
    def T(self) -> Self:
        return self.transpose()

    def moveaxis(self, source: int, destination: int) -> Self:
        order = list(range(len(self.shape)))
        moved = order.pop(shapes.checked_axis(source, self.shape))
        order.insert(shapes.checked_axis(destination, self.shape), moved)
        return self.transpose(order)

    def broadcast_to(self, shape: Shape) -> Self:
        return self if shape == self.shape else self.apply("broadcast", shape=shape)

    def _axes(self, axis: Axes) -> list[int]:
        listed = range(len(self.shape)) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        return sorted({shapes.checked_axis(each, self.shape) for each in listed})

    def _reduce(self, op: str, axis: Axes, keepdims: bool) -> Self:
        axes, result = self._axes(axis), self
        for each in axes:
            result = result if self.shape[each] == 1 else result.apply(op, axis=each)
        return result if keepdims else result.reshape([dim for i, dim in enumerate(self.shape) if i not in axes])

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return self._reduce("sum", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return self._reduce("max", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return -(-self).max(axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Self:
        count = shapes.merged(tuple(self.shape[each] for each in self._axes(axis)))
        return self.sum(axis, keepdims) / (apply("row_count") * count.times if isinstance(count, Batch) else count)


class Parameter(Node):
    """An array that training changes. Its values lie in each network that is made from the graph."""

    __slots__ = ("initial", "layer", "serial", "trainable")
    _serials = itertools.count()

    def __init__(self, shape: Shape, layer: Any, role: str, initial: Callable[..., Array], trainable: bool) -> None:
        super().__init__("parameter", (), {}, shape, name=role)
        self.layer = layer  # parameters of one layer share this object, whose `name` may be None
        self.initial = initial  # (random generator, shape) -> values
        self.trainable = trainable
        self.serial = next(self._serials)  # networks list parameters in the order that they were made


def apply(op: str, *operands: Operand, **attributes: Any) -> Node:
    """The node for `op` of the operands. Numbers and arrays among them become constants."""
    kinds = {operand.eager: type(operand) for operand in operands if isinstance(operand, Node)}
    if len(kinds) > 1:
        raise TypeError("a Value cannot be combined with a network's Input or layers; pass its .data as a constant")
    kind = kinds.get(True, Node)
    inputs = tuple([operand if isinstance(operand, Node) else kind.constant(operand) for operand in operands])
    rules = OPS[op]
    found = tuple([node.dtype for node in inputs])
    wanted = rules.takes if isinstance(rules.takes, tuple) else (rules.takes or found[0],) * len(found)
    if found != wanted:
        raise ValueError(f"{op} takes {', '.join(wanted)}; got {', '.join(found)}")
    shape = rules.shape(*[node.shape for node in inputs], **attributes)
    return kind.make(op, inputs, attributes, shape, rules.gives or (found[0] if found else "float32"))


def topological_order(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Every node that the roots need, short of those known, each after its inputs. Depth is no limit."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, inputs_done = stack.pop()
        if inputs_done:
            order.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend([(source, False) for source in reversed(node.inputs)])
    return order
