"""Finds the single ops that exporters spell out as several, and drops those that do nothing."""

import math
from collections.abc import Iterator, Mapping

from kestrel.graph import passes
from kestrel.graph.node import Node, apply

ROUNDING = 3e-7  # how far a float32 constant may lie from the number that it stands for, relatively
MAX_PEELED = 3  # the scalings and shifts that exporters put around one factor of a GELU
GATED = {"sigmoid": "silu", "hard_sigmoid": "hard_swish"}  # x times the first is the second


def scalar(node: Node) -> float | None:
    """The value of a constant that is one number, however it is broadcast."""
    source = passes.source_of(node)
    return float(source.array.item()) if source.op == "constant" and source.array.size == 1 else None


def _both_ways(node: Node) -> list[tuple[Node, Node]]:
    a, b = node.inputs
    return [(a, b), (b, a)]


def _affine_forms(node: Node) -> Iterator[tuple[Node, float, float]]:
    """Each (x, scale, shift) for which the node is x * scale + shift, from itself inwards."""
    scale, shift = 1.0, 0.0
    for _ in range(MAX_PEELED + 1):
        yield node, scale, shift
        if node.op not in ("add", "multiply", "divide"):
            return
        pairs = _both_ways(node)[: 1 if node.op == "divide" else 2]
        found = [(x, number) for x, other in pairs if (number := scalar(other)) and x.shape == node.shape]
        if not found:
            return
        x, number = found[0]
        if node.op == "add":
            shift += scale * number
        else:
            scale *= number if node.op == "multiply" else 1 / number
        node = x


def _gelu(factor: Node, cdf: Node) -> Node | None:
    """factor * cdf, if they are multiples of x and of 1 + erf(x / sqrt(2))."""
    *_, (erf, scale, shift) = _affine_forms(cdf)
    if erf.op != "erf" or scale != shift:
        return None
    for x, inner, offset in _affine_forms(erf.inputs[0]):
        if offset == 0 and math.isclose(inner, math.sqrt(0.5), rel_tol=ROUNDING):
            for same, outer, moved in _affine_forms(factor):
                if same is x and moved == 0:
                    return x.apply("gelu") if 2 * scale * outer == 1 else x.apply("gelu") * (2 * scale * outer)
    return None


def _multiply(node: Node) -> Node:
    for a, b in _both_ways(node):
        if b.op in GATED and b.inputs[0] is a:
            return a.apply(GATED[b.op])
        if gelu := _gelu(a, b):
            return gelu
    for x, scale, shift in _affine_forms(node):  # times one, or a GELU that was doubled and is now halved
        if x is not node and (scale, shift) == (1, 0) and (x in node.inputs or x.op == "gelu"):
            return x
    return node


def _add(node: Node) -> Node:
    return next((a for a, b in _both_ways(node) if scalar(b) == 0 and a.shape == node.shape), node)


def _divide(node: Node) -> Node:
    x, divisor = node.inputs
    return x if scalar(divisor) == 1 and x.shape == node.shape else node


def _minimum(node: Node) -> Node:
    pairs = [(a, b) for a, b in _both_ways(node) if a.op == "relu" and a.shape == node.shape]
    return next((a.inputs[0].apply("relu6") for a, b in pairs if scalar(b) == 6), node)


def _log(node: Node) -> Node:
    """What the logarithm is taken of would underflow, overflow or round to 1, where the single op is accurate."""
    source = passes.source_of(node.inputs[0])
    if source.op == "softmax":
        logged = source.inputs[0].apply("log_softmax")
    elif source.op == "sigmoid":
        logged = -(-source.inputs[0]).apply("softplus")
    elif p := _complemented(source):
        logged = -p.inputs[0].apply("softplus")
    elif source.op == "add" and (found := [a for a, b in _both_ways(source) if a.op == "exp" and scalar(b) == 1]):
        logged = found[0].inputs[0].apply("softplus")
    else:
        return node
    return passes.rewrite(node.inputs, lambda view, _: view, {source: logged.broadcast_to(source.shape)})[0]


def _log1p(node: Node) -> Node:
    (x,) = node.inputs
    return x.inputs[0].apply("softplus") if x.op == "exp" else node


def _complemented(node: Node) -> Node | None:
    """p, if the node is 1 - p and p is a sigmoid."""
    found = node.op == "subtract" and scalar(node.inputs[0]) == 1 and node.inputs[1].op == "sigmoid"
    return node.inputs[1] if found else None


def two_classes(logit: Node) -> Node:
    """(1 - p, p) for p = sigmoid(logit), as a softmax, which cross-entropy can train."""
    zeros = Node.constant(0).broadcast_to(logit.shape)
    return apply("concatenate", zeros, logit, axis=len(logit.shape) - 1).apply("softmax")


def _concatenate(node: Node) -> Node:
    if len(node.inputs) == 2 and node.shape[-1] == 2:
        rest, p = node.inputs
        if _complemented(rest) is p and p.shape[-1] == 1:
            return two_classes(p.inputs[0])
    return node


def _reshape(node: Node) -> Node:
    (x,) = node.inputs
    return x.inputs[0].reshape(node.shape) if x.op == "reshape" else node


def _transpose(node: Node) -> Node:
    (x,) = node.inputs
    if x.op != "transpose":
        return node
    return x.inputs[0].transpose([x.attributes["axes"][axis] for axis in node.attributes["axes"]])


RULES = {
    "multiply": _multiply,
    "add": _add,
    "divide": _divide,
    "minimum": _minimum,
    "log": _log,
    "log1p": _log1p,
    "concatenate": _concatenate,
    "reshape": _reshape,
    "transpose": _transpose,
}


def simplify(outputs: Mapping[str, Node]) -> dict[str, Node]:
    roots = passes.rewrite(list(outputs.values()), lambda node, _: RULES[node.op](node) if node.op in RULES else node)
    return dict(zip(outputs, roots, strict=True))
