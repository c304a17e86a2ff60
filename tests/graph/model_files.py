"""Model files, taken apart and put together without Kestrel's own code."""

import json
import zlib
from pathlib import Path

import safetensors.numpy

import kestrel as ks
from kestrel.graph.node import OPS

FIXTURE = Path(__file__).with_name("format_1.safetensors")


def every_op():
    """A network that uses each op which a file may hold."""
    x, state = ks.Input(3), ks.Input((2, 2), batch=False)
    h = ks.Dense(4)(x)
    for name, op in OPS.items():
        if op.elementwise and not op.internal and op.takes == "float32":
            inside = ks.sigmoid(h)
            try:
                h = inside.apply(name) + h
            except ValueError:
                h = inside.apply(name, 0.5) + h
    line = ks.Conv1D(2, 3, padding="same", groups=2)(ks.Conv1D(2, 3, padding="same")(h.reshape(-1, 4, 1)))
    h = ks.Flatten()(ks.MaxPool1D(2)(ks.BatchNorm()(line)))
    h = ks.dropout(ks.concatenate([h[:, ::-2], h.sum(1, keepdims=True), h.max(1, keepdims=True)]), 0.1)
    h = ks.softmax(h.reshape(-1, 2, 2).transpose(0, 2, 1)) + ks.log_softmax(state[0].broadcast_to((2, 2)))
    index = h.apply("argmax")
    return ks.Network.from_graph({"x": x, "s": state}, {"z": h + index.apply("to_float"), "a": index}, seed=0)


def opened(path):
    with safetensors.safe_open(path, "numpy") as source:
        metadata = source.metadata()
    return json.loads(metadata["graph"]), json.loads(metadata["training"]), safetensors.numpy.load_file(path)


def write(path, graph, training, tensors, version="1"):
    """A file with a right checksum, made as docs/file-format.md says."""
    metadata = {"format": "kestrel", "version": version, "graph": json.dumps(graph), "training": json.dumps(training)}
    names = sorted(tensors)
    listing = [sorted(metadata.items()), [[name, tensors[name].dtype.name, tensors[name].shape] for name in names]]
    checksum = zlib.crc32(json.dumps(listing).encode() + b"".join(tensors[name].tobytes() for name in names))
    safetensors.numpy.save_file(tensors, path, metadata | {"checksum": f"{checksum:08x}"})
    return path
