"""Kestrel's model file: safetensors, with the graph, a version and a checksum in its metadata.

docs/file-format.md describes it.
"""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kestrel.atomic import write_atomically
from kestrel.errors import FormatError
from kestrel.graph import shapes
from kestrel.graph.damage import DAMAGE, cause
from kestrel.graph.model import MAX_NODES, Graph
from kestrel.graph.node import OPS, Array, Node, apply
from kestrel.graph.shapes import Batch

VERSION = 1
MAX_HEADER_BYTES = 16 * 2**20  # a graph of MAX_NODES takes about 3 MiB
MAX_EDGES = 2 * MAX_NODES  # inputs of all nodes together; a concatenation is planned as a copy for each of its own


class Contents(NamedTuple):
    """All that a file holds. Pickles hold the same."""

    metadata: dict[str, str]
    tensors: dict[str, Array]


def _to_json(value: Any) -> Any:
    return {"batch": value.times} if isinstance(value, Batch) else value.item()


def _from_json(value: Any) -> Any:
    """An attribute: a number, the batch, or a tuple of those."""
    if isinstance(value, list) and not any(isinstance(each, list) for each in value):
        return tuple(_from_json(each) for each in value)
    if isinstance(value, dict) and list(value) == ["batch"] and type(value["batch"]) is int:
        return Batch(value["batch"])
    if type(value) not in (int, float):
        raise ValueError(f"{value!r:.40} is not a number, a batch axis or a list of those")
    return value


def _checksum(contents: Contents) -> str:
    metadata = sorted(item for item in contents.metadata.items() if item[0] != "checksum")
    tensors = sorted(contents.tensors.items())
    total = zlib.crc32(json.dumps([metadata, [[name, a.dtype.name, a.shape] for name, a in tensors]]).encode())
    for _, array in tensors:
        total = zlib.crc32(array.data, total)
    return f"{total:08x}"


def _check_size(description: Mapping[str, Any]) -> None:
    """Saving checks this too, so that what is saved can be loaded."""
    nodes = description["nodes"]
    for what, count, limit in (
        ("nodes", len(nodes), MAX_NODES),
        ("edges", sum(len(node["inputs"]) for node in nodes), MAX_EDGES),
    ):
        if count > limit:
            raise FormatError(f"the graph has {count:,} {what}, and a file's limit is {limit:,}")


def _check_labelled(graph: Graph) -> None:
    """Whatever the input, a labelled output must give indices that the classes have."""
    pending = [graph.outputs[name] for name in graph.labelled]
    seen: set[Node] = set()
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.op == "constant":
            ends = [node.array.min(), node.array.max()]
        elif node.op == "argmax":
            ends = [shapes.size(node.inputs[0].shape[-1:]) - 1]
        else:  # every other op on indices moves them, and a pad adds its own
            ends = [node.attributes["value"]] if node.op == "pad" else []
            pending += node.inputs
        if not all(0 <= end < len(graph.classes) for end in ends):
            raise ValueError(f"a labelled output can give an index outside its {len(graph.classes)} classes")


def encode(graph: Graph, weights: Sequence[Array], training: Mapping[str, Any], extra: Mapping[str, Array]) -> Contents:
    numbers = {node: i for i, node in enumerate(graph.nodes)}
    tensors = {f"parameter/{name}": array for name, array in zip(graph.parameters, weights, strict=True)}
    tensors |= {f"constant/{i}": node.array for node, i in numbers.items() if node.op == "constant"} | dict(extra)
    description = {
        "nodes": [
            {
                "op": node.op,
                "inputs": [numbers[source] for source in node.inputs],
                "attributes": dict(node.attributes),
                "shape": node.shape,
                "dtype": node.dtype,
                **({"name": node.name} if node.name and node.inputs else {}),
            }
            for node in graph.nodes
        ],
        "classes": graph.classes,
        "labelled": graph.labelled,
        **{
            role: {name: numbers[node] for name, node in getattr(graph, role).items()}
            for role in ("inputs", "outputs", "parameters")
        },
    }
    _check_size(description)
    metadata = {"format": "kestrel", "version": str(VERSION)} | {
        key: json.dumps(value, default=_to_json, separators=(",", ":"))
        for key, value in (("graph", description), ("training", training))
    }
    metadata["checksum"] = _checksum(Contents(metadata, tensors))
    return Contents(metadata, tensors)


@contextlib.contextmanager
def inconsistency(where: str) -> Iterator[None]:
    """Turns whatever a description that makes no sense raises into a FormatError."""
    try:
        yield
    except FormatError:
        raise
    except DAMAGE as error:
        raise FormatError(f"{where} is inconsistent: {cause(error)}") from error


def _numbered(nodes: Sequence[Node], number: Any) -> Node:
    if type(number) is not int or not 0 <= number < len(nodes):
        raise ValueError(
            f"it refers to node {number!r:.20}, which does not come before it (a cycle, or a missing node)"
        )
    return nodes[number]


def _decode_node(entry: Mapping[str, Any], earlier: Sequence[Node], tensors: Mapping[str, Array]) -> Node:
    """Shapes are worked out again by each op's rule, and only compared with those in the file."""
    op, shape = entry["op"], shapes.checked_shape(_from_json(entry["shape"]))
    if op in ("input", "parameter"):
        node = Node(op, (), {}, shape)
    elif op == "constant":
        array = tensors[f"constant/{len(earlier)}"]
        node = Node.constant(array, array.dtype.name)
    elif op in OPS and not OPS[op].internal:
        attributes = {name: _from_json(value) for name, value in entry["attributes"].items()}
        node = apply(op, *[_numbered(earlier, number) for number in entry["inputs"]], **attributes)
    else:
        raise ValueError(f"its op {op!r:.40} is unknown")
    if (node.shape, node.dtype, len(node.inputs)) != (shape, entry["dtype"], len(entry["inputs"])):
        raise ValueError(f"it claims {entry['dtype']:.20} {shape}, but {op} gives {node.dtype} {node.shape}")
    node.name = str(entry["name"]) if "name" in entry else None
    return node


def _check_version(metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != "kestrel":
        raise FormatError("it is a safetensors file with no Kestrel graph; build the network and call set_weights")
    version = metadata.get("version", "")
    if version != str(VERSION):
        if version.isdecimal() and len(version) < 9 and int(version) > VERSION:
            raise FormatError(f"it has format version {version}, newer than this Kestrel's {VERSION}; upgrade Kestrel")
        raise FormatError(f"it is damaged: its format version is {version!r:.20}")


def decode(contents: Contents) -> tuple[Graph, list[Array], Any]:
    """The graph, its weights, and the description of its training."""
    metadata, tensors = contents
    _check_version(metadata)
    if metadata.get("checksum") != _checksum(contents):
        raise FormatError("it is damaged: its checksum does not match its contents")
    with inconsistency("its graph"):
        description = json.loads(metadata["graph"])
        _check_size(description)
        nodes: list[Node] = []
        for entry in description["nodes"]:
            with inconsistency(f"node {len(nodes)} of its graph"):
                nodes.append(_decode_node(entry, nodes, tensors))
        inputs, outputs, parameters = (
            {name: _numbered(nodes, number) for name, number in description[role].items()}
            for role in ("inputs", "outputs", "parameters")
        )
        weights = [tensors[f"parameter/{name}"] for name in parameters]
        graph = Graph(inputs, outputs, parameters, description["classes"], description["labelled"])
        _check_labelled(graph)
        return graph, weights, json.loads(metadata["training"])


def read(path: str | os.PathLike[str]) -> Contents:
    import safetensors

    with open(path, "rb") as file:
        start = file.read(9)
    if start[8:] != b"{":
        raise FormatError(f"it is not a Kestrel model, or is cut short: it starts with {start!r}")
    if int.from_bytes(start[:8], "little") > MAX_HEADER_BYTES:
        raise FormatError(f"it is damaged, or its header is over the limit of {MAX_HEADER_BYTES:,} bytes")
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as opened:
            metadata, names = opened.metadata() or {}, opened.keys()
            _check_version(metadata)
            if any(opened.get_slice(name).get_dtype() not in ("F32", "I32", "I8", "U8") for name in names):
                raise FormatError("it is damaged: it holds a tensor of a type that no model has")
            with inconsistency("a tensor"):
                return Contents(metadata, {name: opened.get_tensor(name) for name in names})
    except safetensors.SafetensorError as error:
        raise FormatError(f"it is damaged or truncated: {error}") from error


def write(contents: Contents, path: str | os.PathLike[str]) -> None:
    import safetensors.numpy

    data = safetensors.numpy.save(
        {name: np.asarray(a, order="C") for name, a in contents.tensors.items()}, contents.metadata
    )
    if int.from_bytes(data[:8], "little") > MAX_HEADER_BYTES:
        raise ValueError(f"the network's names and graph take more than the limit of {MAX_HEADER_BYTES:,} bytes")
    write_atomically(data, path)
