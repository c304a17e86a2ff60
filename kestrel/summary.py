"""A network as a table."""

from kestrel.graph import shapes
from kestrel.graph.node import OPS, Node
from kestrel.model import Model


class Summary(str):
    """Text that shows as itself at a prompt."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def summarise(model: Model, arena_bytes: int) -> Summary:
    graph = model.graph
    layer_of = {graph.parameters[name]: layer for layer, names in graph.layers.items() for name in names}
    rows = {name: [name, "input", str(node.shape), ""] for name, node in graph.inputs.items()}
    table = [["Layer", "Op", "Shape", "Parameters"], *rows.values()]
    shown: set[str] = set()
    output_names: dict[Node, str] = {node: name for name, node in graph.outputs.items()}
    for node in graph.nodes:
        layer = next((layer_of[source] for source in node.inputs if source in layer_of), None)
        if not node.inputs or (OPS[node.op].view and node not in output_names):
            continue
        if layer is None:
            table.append([output_names.get(node, ""), node.op, str(node.shape), ""])
        elif node.op != "add" or layer not in shown:  # a bias belongs to the row of its layer
            names = graph.layers[layer]
            count = f"{sum(shapes.size(graph.parameters[name].shape) for name in names):,}"
            note = "shared" if layer in shown else f"frozen {count}" if model.frozen.issuperset(names) else count
            table.append([layer, "dense" if node.op == "matmul" else node.op, str(node.shape), note])
            shown.add(layer)
    widths = [max(len(row[i]) for row in table) for i in range(4)]
    lines = ["  ".join([*map(str.ljust, row[:3], widths), row[3].rjust(widths[3])]).rstrip() for row in table]
    lines.insert(1, "-" * len(lines[0]))
    lines += [
        lines[1],
        f"Parameters: {graph.parameter_count:,}",
        f"Arena: {arena_bytes:,} bytes (weights {model.layout.size:,}; activations {model.plan.scratch_bytes:,} "
        f"for each of {model.slots} threads, in tiles of {model.code.rows} rows)",
        f"Instruction set: {model.target.name}",
    ]
    return Summary("\n".join(lines))
