"""A network as a table."""

from kestrel.graph import passes, shapes
from kestrel.graph.integer import bare
from kestrel.graph.node import OPS, Node, topological_order
from kestrel.model import Model


class Summary(str):
    """Text that shows as itself at a prompt."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def _layer_rows(model: Model) -> list[list[str]]:
    """A row for each layer and for each op between layers; but not for those ops if they include unrolled steps."""
    graph = model.graph
    layers = graph.layers
    recurrent = {layer for layer in layers if f"{layer}.recurrent" in graph.parameters}
    layer_of = {
        graph.parameters[name]: layer
        for layer, names in layers.items()
        for name in names
        if "recurrent" not in name.rpartition(".")[2]
    }
    output_names: dict[Node, str] = {node: name for name, node in graph.outputs.items()}
    rows: list[list[str]] = []
    shown: set[str] = set()
    for node in graph.nodes:
        if not node.inputs or (OPS[node.op].view and node not in output_names):
            continue
        layer = next((layer_of[x] for x in map(passes.source_of, node.inputs) if x in layer_of), None)
        if layer is None and (node in output_names or not recurrent):
            rows.append([output_names.get(node, ""), node.op, str(node.shape), ""])
        elif layer is not None and (layer not in shown or (node.op != "add" and layer not in recurrent)):
            count = f"{sum(shapes.size(graph.parameters[name].shape) for name in layers[layer]):,}"
            note = (
                "shared" if layer in shown else f"frozen {count}" if model.frozen.issuperset(layers[layer]) else count
            )
            op = "recurrent" if layer in recurrent else "dense" if node.op == "matmul" else node.op
            rows.append([layer, op, "" if layer in recurrent else str(node.shape), note])
            shown.add(layer)
    return rows


def _quantized_rows(model: Model) -> list[list[str]]:
    """Its weights are constants, and each product has its layer's name."""
    graph = model.graph
    rows = []
    for node in topological_order([*graph.inputs.values(), *map(bare, graph.outputs.values())]):
        if node.inputs and not OPS[node.op].view:
            op = node.op.removeprefix("integer_").replace("matmul", "dense")
            weights = f"{shapes.size(node.inputs[1].shape):,}" if node.name else ""
            rows.append(
                [node.name or "", f"{op} ({'float' if node.dtype == 'float32' else 'int8'})", str(node.shape), weights]
            )
    return rows


def summarise(model: Model, arena_bytes: int) -> Summary:
    graph = model.graph
    inputs = [[name, "input", str(node.shape), ""] for name, node in graph.inputs.items()]
    table = [
        ["Layer", "Op", "Shape", "Parameters"],
        *inputs,
        *(_quantized_rows if graph.quantized else _layer_rows)(model),
    ]
    widths = [max(len(row[i]) for row in table) for i in range(4)]
    lines = ["  ".join([*map(str.ljust, row[:3], widths), row[3].rjust(widths[3])]).rstrip() for row in table]
    lines.insert(1, "-" * len(lines[0]))
    lines += [
        lines[1],
        f"Weights: {graph.constant_bytes:,} bytes" if graph.quantized else f"Parameters: {graph.parameter_count:,}",
        f"Arena: {arena_bytes:,} bytes (weights {model.layout.size + model.plan.fixed_bytes:,}; activations "
        f"{model.plan.scratch_bytes:,} for each of {model.slots} threads, in tiles of {model.code.rows} rows)",
        f"Instruction set: {model.target.name}" + f", with {model.target.integer.name} for int8" * graph.quantized,
    ]
    return Summary("\n".join(lines))
