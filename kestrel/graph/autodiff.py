"""Reverse-mode differentiation. Networks and Values both use it: a gradient is just more nodes."""

from collections.abc import Callable, Mapping

from kestrel.graph.node import OPS, Node, topological_order
from kestrel.graph.structural import add_up


def backpropagate(seeds: Mapping[Node, Node], wanted: Callable[[Node], bool]) -> dict[Node, Node]:
    """The gradient of every node that lies between a wanted node and a seeded one.

    `seeds` gives the gradient of the cost with respect to each of its keys. Going backwards, a node is reached only
    after all of its users, so its gradient is complete by then. It hands each input a share, by its op's rule, and
    an input with several users adds up their shares.
    """
    order = topological_order(seeds)

    relevant: set[Node] = set()
    for node in order:
        if wanted(node) or not relevant.isdisjoint(node.inputs):
            relevant.add(node)

    shares = {node: [seed] for node, seed in seeds.items()}
    gradients: dict[Node, Node] = {}
    for node in reversed(order):
        if node not in shares:
            continue
        gradients[node] = add_up(shares.pop(node))
        for i, source in enumerate(node.inputs):
            rule = OPS[node.op].gradient
            share = rule(gradients[node], node, i, **node.attributes) if rule and source in relevant else None
            if share is not None:
                shares.setdefault(source, []).append(share)
    return gradients
