"""Gives a graph for one row a batch axis in front, so that each row of a batch gets what it would get alone."""

from collections.abc import Callable

from kestrel.graph import passes, shapes
from kestrel.graph.node import OPS, Node, apply, topological_order
from kestrel.graph.shapes import BATCH

Ports = dict[str, Node]
Lift = Callable[[Ports, Ports], tuple[Ports, Ports]]


def _ranked(node: Node, rank: int) -> Node:
    """With `rank` axes behind the batch, so that broadcasting lines up the axes that it did before."""
    return node if node.batch_axis is None else node.reshape(BATCH, *shapes.padded(node.shape[1:], rank))


def _batched(node: Node, inputs: list[Node]) -> Node:
    x, rank, attributes = inputs[0], len(node.shape), dict(node.attributes)
    if node.op == "reshape":
        return x.reshape(BATCH, *node.shape)
    if node.op == "transpose":
        return x.transpose(0, *[axis + 1 for axis in attributes["axes"]])
    if node.op == "broadcast":
        return _ranked(x, rank).broadcast_to((BATCH, *node.shape))
    if node.op == "matmul" and node.shape[:-1] == (1,) and inputs[1].batch_axis is None:  # a layer: keep it 2-D
        return (x.reshape(BATCH, x.shape[-1]) @ inputs[1]).reshape(BATCH, *node.shape)
    if node.op == "matmul" or OPS[node.op].elementwise:
        return apply(node.op, *[_ranked(each, rank) for each in inputs])
    if node.op in ("softmax", "log_softmax", "argmax", "quantize", "dequantize"):
        return x.apply(node.op, **attributes)
    if node.op in ("sum", "max", "slice", "concatenate"):
        parts = [new.broadcast_to((BATCH, *old.shape)) for new, old in zip(inputs, node.inputs, strict=True)]
        return apply(node.op, *parts, **attributes | {"axis": attributes["axis"] + 1})
    if node.op == "pad":
        layout = {"starts": (0, *attributes["starts"]), "steps": (1, *attributes["steps"])}
        return x.apply("pad", **attributes | layout | {"shape": (BATCH, *node.shape)})
    if node.op in ("conv", "depthwise", "max_pool"):
        images = x.reshape(shapes.merged(x.shape[:2]), *x.shape[2:])
        return images.apply(node.op, *inputs[1:], **attributes).reshape(BATCH, *node.shape)
    raise ValueError(f"{node.op} cannot take one more axis")


def with_batch(inputs: Ports, outputs: Ports) -> tuple[Ports, Ports]:
    new = {node: Node("input", (), {}, (BATCH, *node.shape)) for node in inputs.values()}
    for node in topological_order(outputs.values(), new):
        sources = [new[source] for source in node.inputs]
        new[node] = _batched(node, sources) if any(source.batch_axis == 0 for source in sources) else node
    return (
        {name: new[node] for name, node in inputs.items()},
        {name: new[node].broadcast_to((BATCH, *node.shape)) for name, node in outputs.items()},
    )


def with_batch_for_one(inputs: Ports, outputs: Ports) -> tuple[Ports, Ports]:
    """The same, with the batch in place of the first axis of every input and output, which must have length 1."""
    if any(node.shape[:1] != (1,) for node in (*inputs.values(), *outputs.values())):
        raise ValueError("an input or output does not have one row")
    rows = {name: Node("input", (), {}, node.shape[1:]) for name, node in inputs.items()}
    restored = {node: rows[name].reshape(node.shape) for name, node in inputs.items()}
    results = passes.rewrite(list(outputs.values()), lambda node, _: node, restored)
    return with_batch(rows, {name: node.reshape(node.shape[1:]) for name, node in zip(outputs, results, strict=True)})
