"""ONNX Runtime with I/O binding."""

import os

from ..timing import Call, fastest
from ..workloads import Array, Model
from .onnx_model import serialize

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ahead of the import, which loads the library that reads it

import onnxruntime as ort


def run(model_bytes: bytes, inputs: list[Array], threads: int) -> Call:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(model_bytes, options, providers=["CPUExecutionProvider"])
    wrap = ort.OrtValue.ortvalue_from_numpy
    source, sink, buffer = session.get_inputs()[0].name, session.get_outputs()[0].name, inputs[0].copy()
    (y,) = session.run([sink], {source: buffer})

    def way(feed: str, pool: list[object]) -> Call:
        binding = session.io_binding()
        binding.bind_ortvalue_input(source, wrap(buffer))
        binding.bind_ortvalue_output(sink, wrap(y))
        names = {"session": session, "binding": binding, "buffer": buffer, "y": y}
        return Call(f"{feed}; session.run_with_iobinding(binding)", names, pool)

    return fastest(
        way("buffer[...] = x", list(inputs)),
        way(f"binding.bind_ortvalue_input({source!r}, x)", [wrap(x) for x in inputs]),
    )


def predict(model: Model, inputs: list[Array], threads: int) -> Call:
    return run(serialize(model, len(inputs[0])), inputs, threads)
