"""A network as a table of layers."""

from typing import NamedTuple

from kestrel.graph import shapes
from kestrel.graph.integer import bare
from kestrel.graph.model import Graph
from kestrel.graph.node import OPS, Node, topological_order
from kestrel.graph.passes import source_of
from kestrel.graph.shapes import Shape
from kestrel.graph.transposes import sink_transposes
from kestrel.model import Model
from kestrel.summary.recognition import Part, is_product, part_at, unrolled
from kestrel.text import table


class Summary(str):
    """Text that shows as itself at a prompt."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class Row(NamedTuple):
    name: str  # of the layer, input or output, or empty
    op: str
    shape: Shape
    int8: bool = False
    parameters: int = 0  # in a quantized network, weights without biases
    shared: bool = False  # an earlier row has counted its parameters
    frozen: bool = False


def _varying(nodes: list[Node]) -> set[Node]:
    varying: set[Node] = set()
    for node in nodes:
        if node.op == "input" or not varying.isdisjoint(node.inputs):
            varying.add(node)
    return varying


def multiply_adds(graph: Graph) -> int:
    """In the products and convolutions, for one row."""
    total = 0
    for node in _varying(graph.nodes):
        if is_product(node):
            x, w = node.inputs[:2]
            total += shapes.size(node.shape) * shapes.size(x.shape[-1:] if "matmul" in node.op else w.shape[:-1])
    return total


def _parts(graph: Graph, outputs: list[Node]) -> list[tuple[Node, Part, list[Node]]]:
    """Each layer, and each op between layers, in order: its last node, and the nodes that hold its weights."""
    nodes = topological_order(outputs)
    varying, layers = _varying(nodes), graph.layers
    cells = {layer: graph.parameters[name] for layer in layers if (name := f"{layer}.recurrent") in graph.parameters}
    inside = unrolled(nodes, {graph.parameters[name]: layer for layer in cells for name in layers[layer]})
    parts: dict[Node, Part] = {}
    needed, exits = set(outputs), set(outputs)
    for node in reversed(nodes):
        if node in inside:
            needed.update(node.inputs)
            exits.update(x for x in node.inputs if inside.get(x) != inside[node])
        elif node in needed and node in varying and node.inputs:
            parts[node] = part_at(node, varying)
            needed.update(parts[node].sources)
            exits.update(parts[node].sources)
    found = []
    for node in nodes:
        if node in parts and (node in outputs or parts[node].op != node.op or not OPS[node.op].view):
            found.append((node, parts[node], topological_order([node], set(parts[node].sources))))
        elif node in exits and inside.get(node) in cells:
            weights = cells.pop(inside[node])
            gates = shapes.size(weights.shape[1:]) // shapes.size(weights.shape[:1])
            found.append((source_of(node), Part({4: "lstm", 3: "gru"}.get(gates, "recurrent"), ()), [weights]))
    return found


def rows_of(model: Model) -> list[Row]:
    graph, layers = model.graph, model.graph.layers
    layer_of = {graph.parameters[name]: layer for layer, names in layers.items() for name in names}
    outputs = sink_transposes([bare(node) for node in graph.outputs.values()])  # so that channels are always last
    output_names = dict(zip(outputs, graph.outputs, strict=True))
    rows = [Row(name, "input", node.shape) for name, node in graph.inputs.items()]
    shown: set[str] = set()
    for node, part, covered in _parts(graph, outputs):
        row = Row(output_names.get(node, ""), part.op, node.shape, node.dtype == "uint8")
        if products := [x for x in covered if x.name and is_product(x)]:  # its weights are constants
            row = row._replace(
                name=str(products[0].name), parameters=sum(shapes.size(x.inputs[1].shape) for x in products)
            )
        elif own := list(dict.fromkeys(layer_of[x] for x in covered if x in layer_of)):
            names = [name for layer in own if layer not in shown for name in layers[layer]]
            count = sum(shapes.size(graph.parameters[name].shape) for name in names)
            frozen = model.frozen.issuperset(name for layer in own for name in layers[layer])
            row = row._replace(name=own[0], parameters=count, shared=not names, frozen=frozen)
            shown.update(own)
        rows.append(row)
    return rows


def _cells(row: Row, quantized: bool) -> list[str]:
    precision = f" ({'int8' if row.int8 else 'float'})" * (quantized and row.op != "input")
    count = "shared" if row.shared else f"{'frozen ' * row.frozen}{row.parameters:,}" * bool(row.parameters)
    return [row.name, row.op + precision, str(row.shape), count]


def _memory_and_place(model: Model, arena_bytes: int) -> list[str]:
    weights, tiles = model.layout.size + model.plan.fixed_bytes, f"in tiles of {model.code.rows:,} rows"
    if model.back_end.device != "cpu":
        return [
            f"Arena: {arena_bytes:,} bytes (weights {weights:,}; the rest for inputs, activations and outputs {tiles})",
            f"Device: {model.back_end.description}",
        ]
    scratch = model.plan.scratch_bytes + (model.levels.scratch_bytes if model.levels else 0)
    return [
        f"Arena: {arena_bytes:,} bytes (weights {weights:,}; activations {scratch:,} for each of {model.slots} "
        f"threads, {tiles})",
        f"Instruction set: {model.target.name}"
        + f", with {model.target.integer.name} for int8" * model.graph.quantized,
    ]


def summarise(model: Model, arena_bytes: int) -> Summary:
    graph, quantized = model.graph, model.graph.quantized
    heading, *lines = table(
        [["Layer", "Op", "Shape", "Parameters"], *(_cells(row, quantized) for row in rows_of(model))], left=3
    )
    lines = [
        heading,
        "-" * len(heading),
        *lines,
        "-" * len(heading),
        f"Weights: {graph.constant_bytes:,} bytes" if quantized else f"Parameters: {graph.parameter_count:,}",
        f"Operations: {multiply_adds(graph):,} multiply-adds a {'row' if graph.batched else 'call'}",
        *_memory_and_place(model, arena_bytes),
    ]
    return Summary("\n".join(lines))
