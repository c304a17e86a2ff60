"""ONNX Runtime with I/O binding."""

import os

from ..timing import Call, fastest
from ..workloads import Array, Model
from .onnx_model import serialize

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ahead of the import, which loads the library that reads it

import onnxruntime as ort


def _session(model_bytes: bytes, threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return ort.InferenceSession(model_bytes, options, providers=["CPUExecutionProvider"])


def input_shapes(model_bytes: bytes) -> dict[str, list[int]]:
    """With 1 for every free dimension."""
    ports = _session(model_bytes, 1).get_inputs()
    return {port.name: [size if isinstance(size, int) else 1 for size in port.shape] for port in ports}


def run(model_bytes: bytes, inputs: list[Array], threads: int, others: dict[str, Array] | None = None) -> Call:
    """`inputs` are for the first input, and `others` stay bound to the rest. The answer is the first output."""
    session, wrap = _session(model_bytes, threads), ort.OrtValue.ortvalue_from_numpy
    source, buffer = session.get_inputs()[0].name, inputs[0].copy()
    feeds = {source: buffer} | (others or {})
    outputs = session.run(None, feeds)

    def way(feed: str, pool: list[object]) -> Call:
        binding = session.io_binding()
        for name, array in feeds.items():
            binding.bind_ortvalue_input(name, wrap(array))
        for port, array in zip(session.get_outputs(), outputs, strict=True):
            binding.bind_ortvalue_output(port.name, wrap(array))
        names = {"session": session, "binding": binding, "buffer": buffer, "y": outputs[0], "bound": (feeds, outputs)}
        return Call(f"{feed}; session.run_with_iobinding(binding)", names, pool)

    return fastest(
        way("buffer[...] = x", list(inputs)),
        way(f"binding.bind_ortvalue_input({source!r}, x)", [wrap(x) for x in inputs]),
    )


def predict(model: Model, inputs: list[Array], threads: int) -> Call:
    return run(serialize(model, len(inputs[0])), inputs, threads)
