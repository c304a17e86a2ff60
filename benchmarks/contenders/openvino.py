"""OpenVINO at float32, on tensors that share NumPy's memory."""

import sys

from ..timing import Call, fastest
from ..workloads import Array, Model
from .onnx_model import serialize

# Importing the model converter sends a telemetry event. OpenVINO does without it when the import fails.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402


def run(model_bytes: bytes, inputs: list[Array], threads: int) -> Call:
    core = ov.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the CPU has it
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that all contenders share
    }
    compiled = core.compile_model(core.read_model(model_bytes), "CPU", settings)

    def way(statement: str, pool: list[object]) -> Call:
        request, buffer = compiled.create_infer_request(), inputs[0].copy()
        request.set_input_tensor(ov.Tensor(buffer, shared_memory=True))
        return Call(statement, {"request": request, "buffer": buffer}, pool, "y[0]")

    return fastest(
        way("buffer[...] = x; y = request.infer(share_outputs=True)", list(inputs)),
        way("y = request.infer(x, share_outputs=True)", [ov.Tensor(x, shared_memory=True) for x in inputs]),
    )


def predict(model: Model, inputs: list[Array], threads: int) -> Call:
    return run(serialize(model, len(inputs[0])), inputs, threads)
