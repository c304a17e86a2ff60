"""A whole model: named inputs, outputs and parameters, and the limits on its size."""

from collections.abc import Mapping, Sequence, Sized

import numpy as np

from kestrel.core.program import MAX_PORTS
from kestrel.graph import shapes
from kestrel.graph.integer import check_tables
from kestrel.graph.node import OPS, Node, topological_order
from kestrel.graph.shapes import Batch

MAX_NODES = 20_000  # a dense layer takes five
MAX_ELEMENTS = 2**31 - 1  # in a parameter or constant
MAX_ROW_ELEMENTS = 2**28  # in all the other values together, for one row
MAX_LABEL_CHARACTERS = 2**26  # an array of strings gives each one the room of the longest
LABEL_TYPES: tuple[set[type], ...] = (set(), {bool}, {int}, {float}, {str})


def check_label_size(labels: Sequence[Sized]) -> None:
    if (size := len(labels) * max(map(len, labels), default=0)) > MAX_LABEL_CHARACTERS:
        raise ValueError(f"the labels take {size:,} characters as an array, and the limit is {MAX_LABEL_CHARACTERS:,}")


def mixes_rows(node: Node) -> bool:
    if node.op in ("softmax", "log_softmax", "integer_softmax"):
        return isinstance(node.shape[-1], Batch)
    if node.op == "matmul" and isinstance(node.inputs[0].shape[-1], Batch):
        return True
    return node.batch_axis is None and any(source.batch_axis is not None for source in node.inputs)


class Graph:
    """Its rows are independent, so a batch can go through in tiles. A graph with no batch axis runs whole.

    An imported classifier keeps the label of each column in `classes`. Its `labelled` outputs hold indices into them.
    """

    def __init__(
        self,
        inputs: Mapping[str, Node],
        outputs: Mapping[str, Node],
        parameters: Mapping[str, Node],
        classes: Sequence[int | float | str] = (),
        labelled: Sequence[str] = (),
    ) -> None:
        self.classes, self.labelled = list(classes), list(labelled)
        if len(set(self.classes)) != len(self.classes) or {*map(type, self.classes)} not in LABEL_TYPES:
            raise ValueError("class labels must be distinct, and all integers, all floats or all strings")
        check_label_size(list(map(str, self.classes)))
        if any(not self.classes or outputs[name].dtype != "int32" for name in self.labelled):
            raise ValueError("a labelled output needs class labels, and must hold int32 indices")
        self.inputs, self.outputs, self.parameters = dict(inputs), dict(outputs), dict(parameters)
        leaves = [*inputs.values(), *parameters.values()]
        self.nodes = topological_order([*leaves, *outputs.values()])
        self.batched = any(node.batch_axis is not None for node in inputs.values())
        if not inputs or not outputs or len(inputs) + len(outputs) > MAX_PORTS:
            raise ValueError(
                f"a network needs an input and an output, and takes at most {MAX_PORTS} of them together; "
                f"got {len(inputs)} and {len(outputs)}"
            )
        if len(self.nodes) > MAX_NODES:
            raise ValueError(f"the graph has {len(self.nodes):,} nodes, and the limit is {MAX_NODES:,}")
        known = set(leaves)
        if len(known) != len(leaves):
            raise ValueError("an input or a parameter is listed twice")
        for role, listed in (("input", inputs), ("parameter", parameters)):
            if any(node.op != role for node in listed.values()):
                raise ValueError(f"the {role}s include a node of another kind")
        for node in self.nodes:
            self._check(node, node in known)
        for name, node in (*inputs.items(), *outputs.items()):
            if node.dtype not in ("float32", "int32"):
                raise ValueError(f"{name!r} holds {node.dtype}, but a network takes and gives real values")
            if any(isinstance(dim, Batch) and dim.times != 1 for dim in node.shape):
                raise ValueError(f"{name!r} has shape {node.shape}, but must have one entry for each row")
        row_elements = sum(shapes.size(node.shape) for node in self.nodes if node.op not in ("parameter", "constant"))
        if row_elements > MAX_ROW_ELEMENTS:
            raise ValueError(f"one row takes {row_elements:,} values, and the limit is {MAX_ROW_ELEMENTS:,}")
        tables = [table for node in self.nodes if node.op in OPS and OPS[node.op].tables for table in node.inputs[1:]]
        copied = sum(shapes.size(x.shape) for x in tables) - sum(shapes.size(x.shape) for x in set(tables))
        if copied > MAX_ROW_ELEMENTS:  # each layer packs its own
            raise ValueError(f"integer layers share {copied:,} weights, and the limit is {MAX_ROW_ELEMENTS:,}")
        for node in self.nodes:
            if node.op in OPS and OPS[node.op].tables:
                check_tables(node)

    @property
    def layers(self) -> dict[str, list[str]]:
        """The names of each layer's parameters, which are "layer.role"."""
        layers: dict[str, list[str]] = {}
        for name in self.parameters:
            layers.setdefault(name.rpartition(".")[0] or name, []).append(name)
        return layers

    @property
    def quantized(self) -> bool:
        return any(node.op == "quantize" for node in self.nodes)

    @property
    def constant_bytes(self) -> int:
        return sum(node.array.nbytes for node in self.nodes if node.op == "constant")

    @property
    def statistics(self) -> set[str]:
        """The parameters that training measures instead of learning."""
        measured = {source for node in self.nodes if node.op == "batch_norm" for source in node.inputs[3:]}
        return {name for name, parameter in self.parameters.items() if parameter in measured}

    @property
    def parameter_count(self) -> int:
        return sum(shapes.size(parameter.shape) for parameter in self.parameters.values())

    def _check(self, node: Node, listed: bool) -> None:
        if node.eager:
            raise TypeError("a network is made from an Input and layers, not from Values")
        if node.op in ("input", "parameter") and not listed:
            raise ValueError(f"the outputs depend on {node}, which is not among the network's {node.op}s")
        if not 0 < shapes.size(node.shape) <= MAX_ELEMENTS:
            raise ValueError(f"{node} must have from 1 to {MAX_ELEMENTS:,} elements")
        if mixes_rows(node):
            raise ValueError(
                f"{node.op} of {node.inputs[0]} mixes the rows of the batch, which must be independent; "
                "name another axis, or use Input(..., batch=False) to run at one fixed shape"
            )
        if node.batch_axis is not None and (node.op == "parameter" or not self.batched):
            raise ValueError(f"{node} has a batch axis that comes from no input")
        if node.op == "pad" and node.dtype != "float32":
            value, bounds = node.attributes["value"], np.iinfo(node.dtype)
            if not bounds.min <= value <= bounds.max or value % 1:
                raise ValueError(f"{node} pads {node.dtype} with {value}, which that type cannot hold")
        if node.op == "max_pool" and node.dtype not in ("float32", "uint8"):
            raise ValueError(f"max_pool takes float32 or uint8, got {node.dtype}")
        if node.op in OPS and OPS[node.op].internal:
            raise ValueError(f"{node.op} cannot be part of a network")
