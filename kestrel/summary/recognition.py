"""Finds, in a graph of ops, the layers that a user would name: a graph keeps only the ops that they were made of."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kestrel.graph import shapes
from kestrel.graph.node import OPS, Node
from kestrel.graph.passes import source_of

PRODUCTS = {"matmul": "dense", "conv": "conv", "depthwise": "depthwise"}
SELU_SCALE = np.float32(1.0507009873554805)
CELL_OPS = ("add", "subtract", "multiply", "sigmoid", "tanh")

# A pattern is (op, *patterns of its inputs), or a name, which stands for one node wherever it appears.
CENTRED = ("subtract", "x", ("mean", "x"))
DEVIATION = ("sqrt", ("add", ("mean", ("multiply", CENTRED, CENTRED)), "epsilon"))
NORMALISED = (("divide", CENTRED, DEVIATION), ("multiply", CENTRED, ("divide", "one", DEVIATION)))


class Part(NamedTuple):
    """A layer or an op, which covers every node from the one that it was found at back to `sources`."""

    op: str
    sources: Sequence[Node]


def _plain_op(node: Node) -> str:
    return node.op.removeprefix("integer_")


def _number(node: Node) -> Any:
    """The value of a constant whose elements are all the same."""
    source = source_of(node)
    return source.array.flat[0] if source.op == "constant" and source.array.min() == source.array.max() else None


def _averaged(node: Node) -> Node | None:
    """What the node is a mean of."""
    if node.op != "divide":
        return None
    total, count = source_of(node.inputs[0]), 1
    while total.op == "sum":
        count *= shapes.length(total.inputs[0].shape[total.attributes["axis"]])
        total = total.inputs[0]
        if count == _number(node.inputs[1]):
            return total
    return None


def _matches(pattern: Any, node: Node, names: dict[str, Node]) -> bool:
    if isinstance(pattern, str):
        return names.setdefault(pattern, node) is node
    op, *inputs = pattern
    if op == "mean":
        x = _averaged(node)
        return x is not None and _matches(inputs[0], x, names)
    return node.op == op and all(_matches(*pair, names) for pair in zip(inputs, node.inputs, strict=True))


def _layer_norm(node: Node, varying: Container[Node]) -> Part | None:
    for op in ("add", "multiply"):  # the shift and the scale, where it has them
        if node.op == op and node.inputs[1] not in varying:
            node = node.inputs[0]
    for pattern in NORMALISED:
        names: dict[str, Node] = {}
        if _matches(pattern, node, names):
            return Part("layer_norm", [names["x"]])
    return None


def _is_average_pool(node: Node) -> bool:
    if _plain_op(node) != "depthwise" or node.name:
        return False
    return shapes.size(node.inputs[1].shape[:-1]) > 1 and _number(node.inputs[1]) is not None


def is_product(node: Node) -> bool:
    """Means and scalings run as depthwise convolutions too, with no weights of a layer."""
    scales = node.op == "integer_depthwise" and not node.name
    return _plain_op(node) in PRODUCTS and not scales and not _is_average_pool(node)


def _repeated(node: Node) -> Node | None:
    """What the node pads with its own elements, an axis at a time."""
    found = None
    while node.op == "concatenate":
        pieces = [piece.inputs[0] if piece.op == "broadcast" else piece for piece in node.inputs]
        wholes = {piece.inputs[0] if piece.op == "slice" else None for piece in pieces}
        whole = wholes.pop()
        if wholes or whole is None or shapes.size(node.shape) <= shapes.size(whole.shape):
            break
        node = found = whole
    return found


def _unpadded(x: Node) -> Node:
    padded = source_of(x)
    return padded.inputs[0] if padded.op == "pad" else x


def _windowed(node: Node, varying: Container[Node]) -> Part | None:
    """A product or a pool, with its padding."""
    op, x = _plain_op(node), node.inputs[0]
    if _is_average_pool(node):
        return Part("average_pool", [_unpadded(x)])
    if op == "multiply" and _is_average_pool(x) and _number(x.inputs[1]) == 1 and node.inputs[1] not in varying:
        return _windowed(x, varying)  # at the edges, a window holds fewer values
    if op == "max_pool":
        return Part(op, [_unpadded(x)])
    if op == "concatenate" and all(group.op == "conv" and group.inputs[1].op == "slice" for group in node.inputs):
        operands = {tuple(map(source_of, group.inputs)) for group in node.inputs}
        return _windowed(x, varying) if len(operands) == 1 else None
    if op not in PRODUCTS or x not in varying or node.inputs[1] in varying:
        return None
    if not is_product(node):
        return Part("scale", [x])
    return Part(PRODUCTS[op], [x if op == "matmul" else _unpadded(x)])


def _reduction(node: Node) -> Part | None:
    x = node.inputs[0] if node.op == "max" else _averaged(node)
    if x is None:
        return None
    over_positions = len(x.shape) > 2 and shapes.size(node.shape) == x.shape[-1] and node.shape[-1] == x.shape[-1]
    plain, pool = ("max", "global_max_pool") if node.op == "max" else ("mean", "global_average_pool")
    return Part(pool if over_positions else plain, [x])


def part_at(node: Node, varying: Container[Node]) -> Part:
    """What ends at this node. `varying` holds the nodes that depend on an input."""
    x = node.inputs[0]
    if node.op == "add" and node.inputs[1] not in varying and source_of(x).inputs:  # a bias
        product = _windowed(source_of(x), varying)
        if product and product.op in PRODUCTS.values():
            return product
    if node.op == "multiply" and x.op == "elu" and _number(node.inputs[1]) == SELU_SCALE:
        return Part("selu", x.inputs[:1])
    if node.op == "leaky_relu" and source_of(node.inputs[1]).op == "parameter":
        return Part("prelu", [x])
    if padded := _repeated(node):
        return Part("pad", [padded])
    if node.op == "reshape" and x.op == "max":  # which kept its axis
        return part_at(x, varying)
    if node.op == "reshape" and len(node.shape) == 2 < sum(dim != 1 for dim in x.shape):
        return Part("flatten", [x])
    found = _windowed(node, varying) or _layer_norm(node, varying) or _reduction(node)
    return found or Part(_plain_op(node), [source for source in node.inputs if source in varying])


def _ends_a_step(node: Node) -> bool:
    """Whether this node of an LSTM's or a GRU's cell is its h."""
    lstm, gru = ("multiply", "gate", ("tanh", ("add", "kept", "new"))), ("add", ("tanh", "candidate"), "change")
    return _matches(lstm, node, {}) or _matches(gru, node, {})


def unrolled(nodes: Sequence[Node], layer_of: Mapping[Node, str]) -> dict[Node, str]:
    """The layer of each node that lies within a recurrent one, from the layers of their parameters."""
    inside, unfinished = dict(layer_of), set(layer_of)
    for node in filter(lambda node: node.inputs, nodes):
        view, layer = OPS[node.op].view, inside.get(node.inputs[0])
        continued = [x for x in node.inputs if x in unfinished]
        if continued and (view or node.op in ("matmul", *CELL_OPS)):
            inside[node] = inside[continued[0]]
            if not _ends_a_step(node):
                unfinished.add(node)
        elif (view or node.op == "concatenate") and layer and all(inside.get(x) == layer for x in node.inputs):
            inside[node] = layer
    return inside
