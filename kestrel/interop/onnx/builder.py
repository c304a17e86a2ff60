"""What the rules for ONNX ops work with: the kinds of value, the layers made so far, and the table of rules."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from kestrel.graph import compiler, passes, shapes
from kestrel.graph.node import Array, Node, topological_order
from kestrel.graph.shapes import Batch, Shape

FOLDED_ELEMENTS = 2**26  # that an import may make, beyond some copies of the file's own tensors
TENSOR_COPIES = 8
MAX_LISTED = 2**12  # in a shape, or a list of axes or sizes
NODE_ELEMENTS = 2**10  # what one of the many nodes that a single op expands to counts as


class Labels(NamedTuple):
    """table[indices], which the network looks up after its plan has run."""

    indices: Node
    table: Array

    @property
    def shape(self) -> Shape:
        return self.indices.shape


class Parts(NamedTuple):
    """An ONNX sequence, whose length is known while importing."""

    values: list[Any]

    @property
    def shape(self) -> Shape:
        raise ValueError("it takes a tensor, and got a sequence")


# An array is a constant; one that holds part of a shape with the batch in it has dtype object.
# A node is computed at run time: float32 (booleans too, as 0 and 1), int32, or uint8 levels.
Value: TypeAlias = Array | Node | Labels | Parts
Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    lower: Callable[..., Any]  # (builder, *inputs, **attributes) -> a value or a list; an omitted input is None
    attributes: frozenset[str]
    only: Mapping[str, tuple[Any, ...]]  # attributes that are supported at these values alone
    note: str  # any other limit, for the documentation


RULES: dict[str, Rule] = {}


def rule(*ops: str, note: str = "", **only: tuple[Any, ...]) -> Callable[[Function], Function]:
    """Makes a function the rule for these ops. It supports the attributes that it has as keyword-only parameters.

    An attribute in `only` is refused at any other value, and is passed on only if the function has it.
    """

    def register(lower: Function) -> Function:
        parameters = inspect.signature(lower).parameters.values()
        attributes = frozenset(each.name for each in parameters if each.kind == each.KEYWORD_ONLY)
        RULES.update(dict.fromkeys(ops, Rule(lower, attributes, only, note)))
        return lower

    return register


class Product(NamedTuple):
    """A node that is a layer's result, with what it was made from."""

    run: Callable[[Node], Node]  # from a weight to the product, with the layer's outputs on the last axis
    weight: Node
    axis: int  # of the node, where those outputs lie
    bias: Node | None = None


class Builder:
    def __init__(self, opset: int, file_elements: int, one_row: bool) -> None:
        self.opset = opset
        self.one_row = one_row  # the batch stands for a literal 1 in the file
        self.output_count = 1  # of the node that is being lowered
        self.sole_reader = False  # whether that node alone reads its first input
        self.classes: list[Any] = []
        self.parameters: dict[Node, tuple[Node, str, Array]] = {}  # the first parameter of its layer, role, values
        self.products: dict[Node, Product] = {}
        self.kinds: dict[Node, str] = {}  # how a layer's name starts, by its first parameter
        self.folds: dict[Hashable, tuple[list[Value], list[Array]]] = {}  # results, and operands whose ids are keys
        self.level_types: dict[Node, np.dtype[Any]] = {}  # int8 or uint8, for each result of QuantizeLinear
        self._flags: set[Node] = set()
        self._shared: dict[Hashable, tuple[Node, Array]] = {}  # the array keeps the address in its key in use
        self._limit = FOLDED_ELEMENTS + TENSOR_COPIES * file_elements
        self._spent = 0

    def spend(self, *shape: int) -> None:
        """Call before making an array of this shape, so that a small file cannot ask for much memory or time."""
        size = math.prod(shape)
        if self._spent + size > self._limit:
            raise ValueError(f"its constants would grow past the limit of {self._limit:,} elements")
        self._spent += max(size, 0)

    def node(self, value: Value | None) -> Node:
        if isinstance(value, Node):
            return value
        if not isinstance(value, np.ndarray):
            kind = "nothing" if value is None else "class labels" if isinstance(value, Labels) else "a sequence"
            raise ValueError(f"it needs a tensor of numbers, and got {kind}")
        if value.dtype == object:
            raise ValueError("it computes with the number of rows")
        if value.dtype not in (np.float32, np.bool_):
            raise ValueError(f"it computes with {value.dtype}, and only float32 is supported")
        self.spend(value.size)
        return self.flag(Node.constant(value)) if value.dtype == np.bool_ else Node.constant(value)

    def flag(self, node: Node) -> Node:
        """Notes that the node holds only zeros and ones."""
        self._flags.add(node)
        return node

    def is_flag(self, node: Node) -> bool:
        return passes.source_of(node) in self._flags

    def folded(self, root: Node) -> Value:
        """The node as an array, if it comes from constants alone."""
        order = topological_order([root])
        if any(node.batch_axis is not None for node in order):
            return root
        values: dict[Node, Array] = {}
        for node in order:
            self.spend(shapes.size(node.shape) * bool(node.inputs))
            values[node] = compiler.run_op(node, [values[x] for x in node.inputs]) if node.inputs else node.array
        return values[root]

    def parameter(
        self, array: Array, role: str, layer: Node | None = None, kind: str = "dense", source: Array | None = None
    ) -> Node:
        """A trainable array. `layer` is the first parameter of its layer; one tensor in one role is shared.

        `source` is the file's tensor, where the array was computed from one.
        """
        source = array if source is None else source
        key = (source.__array_interface__["data"][0], source.shape, source.strides, role, layer)
        if key not in self._shared:
            if array.dtype != np.float32:
                raise ValueError(f"its {role} holds {array.dtype}, and only float32 is supported")
            self.spend(array.size)
            if not np.isfinite(array).all():
                raise ValueError(f"its {role} holds a value that is not finite")
            node = Node("parameter", (), {}, array.shape)
            self._shared[key], self.parameters[node] = (node, source), (layer or node, role, array)
            self.kinds.setdefault(layer or node, kind)
        return self._shared[key][0]

    def layer(self, kind: str, run: Callable[[Node], Node], weight: Array, axis: int = -1) -> Node:
        """run(the weight as a parameter), with its last axis moved to `axis`."""
        parameter = self.parameter(weight, "weight", kind=kind)
        result = run(parameter).moveaxis(-1, axis)
        self.products[result] = Product(run, parameter, shapes.checked_axis(axis, result.shape))
        return result

    def dense(self, x: Node, weight: Array) -> Node:
        return self.layer("dense", x.__matmul__, weight)

    def with_bias(self, x: Value, bias: Value) -> Node | None:
        """x + bias with a trainable bias, if x is a layer that lacks one and this fits it."""
        if not isinstance(x, Node) or not isinstance(bias, np.ndarray) or x not in self.products:
            return None
        product, rank = self.products[x], len(x.shape)
        wanted = shapes.replaced((1,) * rank, product.axis, x.shape[product.axis])
        if product.bias or not bias.ndim or shapes.padded(bias.shape, rank) != wanted or not np.isfinite(bias).all():
            return None
        parameter = self.parameter(bias.reshape(-1), "bias", product.weight)
        result = (x.moveaxis(product.axis, -1) + parameter).moveaxis(-1, product.axis)
        self.products[result] = product._replace(bias=parameter)
        return result

    def set_classes(self, labels: Iterable[Any]) -> None:
        classes = list(labels)
        if self.classes and self.classes != classes:
            raise ValueError(f"it has two sets of class labels, {self.classes!s:.80} and {classes!s:.80}")
        self.classes = classes

    def named_parameters(self, outputs: Sequence[Node]) -> dict[str, Node]:
        """Those that the outputs depend on, named as a network built by hand names them."""
        used = set(topological_order(outputs))
        layers: dict[Node, dict[str, Node]] = {}
        for node, (layer, role, _) in self.parameters.items():
            if node in used:
                roles = layers.setdefault(layer, {})
                roles[f"{role}{len(roles)}" if role in roles else role] = node
        named, counts = dict[str, Node](), Counter[str]()
        for layer, roles in layers.items():
            kind = self.kinds[layer]
            named |= {f"{kind}{counts[kind]}.{role}": node for role, node in roles.items()}
            counts[kind] += 1
        return named


def constant(value: Value | None, role: str) -> Array:
    if not isinstance(value, np.ndarray):
        raise ValueError(f"its {role} must be constant, but {'is missing' if value is None else 'comes at run time'}")
    return value


def dimensions(value: Value | Sequence[int] | None, role: str) -> list[Any]:
    """Whole numbers from a constant or an attribute. One of them may be the batch."""
    array = np.array(value, np.int64) if isinstance(value, list) else constant(value, role)  # type: ignore[arg-type]
    if array.dtype.kind not in "iuO" or array.size > MAX_LISTED:
        raise ValueError(f"its {role} must be a short list of integers, got {array.size:,} of {array.dtype}")
    return list(array.ravel().tolist())


def integers(value: Value | Sequence[int] | None, role: str) -> list[int]:
    numbers = dimensions(value, role)
    if any(isinstance(number, Batch) for number in numbers):
        raise ValueError(f"its {role} depends on the number of rows")
    return numbers


def settled(result: Any) -> Array:
    """NumPy's result as a constant: int64 again once it no longer holds the batch."""
    array = np.asarray(result)
    return array.astype(np.int64) if array.dtype == object and Batch not in map(type, array.flat) else array
