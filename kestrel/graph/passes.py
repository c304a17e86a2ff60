"""Rewrites that keep a graph's values and make it cheaper to run. Each takes roots and returns their replacements."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

from kestrel.graph import shapes
from kestrel.graph.node import OPS, Node, topological_order

Rewrite = Callable[[Node, Node], Node]


def rewrite(roots: Sequence[Node], rule: Rewrite, done: dict[Node, Node] | None = None) -> list[Node]:
    """Replace each node, inputs first, by rule(it on its new inputs, the original). Those in `done` are settled."""
    new = {} if done is None else done
    for node in topological_order(roots, new):
        inputs = tuple([new[source] for source in node.inputs])
        same = all(a is b for a, b in zip(inputs, node.inputs, strict=True))
        new[node] = rule(
            node if same else Node(node.op, inputs, node.attributes, node.shape, node.dtype, node.name), node
        )
    return [new[root] for root in roots]


def expand(roots: Sequence[Node], kernels: Container[str] = ()) -> list[Node]:
    """Write out the formula of every op that is not among the kernels."""

    def rule(node: Node, _: Node) -> Node:
        formula = OPS[node.op].formula if node.op in OPS and node.op not in kernels else None
        if formula is None:
            return node
        return rewrite([formula(*node.inputs, **node.attributes)], rule, {source: source for source in node.inputs})[0]

    return rewrite(roots, rule)


def share_duplicates(roots: Sequence[Node]) -> list[Node]:
    """Compute each distinct value once."""
    seen: dict[Hashable, Node] = {}

    def rule(node: Node, _: Node) -> Node:
        if node.op == "constant" and node.array.size == 1:
            return seen.setdefault((node.shape, node.dtype, node.array.tobytes()), node)
        if node.op in OPS:
            return seen.setdefault((node.op, node.inputs, tuple(node.attributes.items())), node)
        return node

    return rewrite(roots, rule)


def source_of(node: Node) -> Node:
    """The node whose memory this one is a view of."""
    while node.op in OPS and OPS[node.op].view:
        node = node.inputs[0]
    return node


def fuse(
    roots: Sequence[Node], kernels: Container[str], max_stages: int, max_learn_depth: int, rows: int
) -> list[Node]:
    """Fold what follows a product into it, when nothing else reads the product.

    A "product" node has the inputs a, b, the bias if `bias` is set, and the second input of each of its `stages` that
    has one; with a `window` it is a depthwise convolution.
    A "learn" node has a parameter, a and b: it updates the parameter with a b, which is never stored.
    """
    uses = Counter([source for node in topological_order(roots) for source in node.inputs] + list(roots))

    def absorb(node: Node, product: Node, others: tuple[Node, ...]) -> Node | None:
        attributes: dict[str, Any] = dict(product.attributes)
        plain = not attributes["bias"] and not attributes["stages"]
        if node.op == "add" and plain and others[0].shape == shapes.padded(node.shape[-1:], len(others[0].shape)):
            attributes["bias"] = True
        elif len(attributes["stages"]) < max_stages:
            attributes["stages"] += ((node.op, bool(others)),)
        else:
            return None
        return Node("product", product.inputs + others, attributes, node.shape)

    def rule(node: Node, original: Node) -> Node:
        if node.op in ("matmul", "depthwise"):
            window = {"window": node.attributes} if node.op == "depthwise" else {}
            return Node("product", node.inputs, {"bias": False, "stages": (), **window}, node.shape)
        alone = [new.op == "product" and uses[old] == 1 for new, old in zip(node.inputs, original.inputs, strict=True)]
        if node.op == "update" and alone[1] and node.attributes["in_panels"] and len(node.inputs[0].shape) == 2:
            parameter, gradient = node.inputs
            if (
                len(gradient.inputs) == 2
                and not gradient.attributes["stages"]
                and shapes.length(gradient.inputs[0].shape[-1], rows) <= max_learn_depth
                and all(source_of(x).op != "parameter" for x in gradient.inputs)  # which may be updated by then
            ):
                return Node("learn", (parameter, *gradient.inputs), {}, node.shape)
        if node.op in kernels and OPS[node.op].elementwise:
            for i in range(len(node.inputs) if OPS[node.op].commutes else 1):
                if alone[i] and node.inputs[i].shape == node.shape:
                    fused = absorb(node, node.inputs[i], node.inputs[:i] + node.inputs[i + 1 :])
                    if fused is not None:
                        return fused
        return node

    return rewrite(roots, rule)
