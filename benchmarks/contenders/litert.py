"""LiteRT with XNNPACK. The interpreter has the cheaper call, and a compiled model reads large inputs in place."""

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.cpu_options import CpuOptions
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.options import Options
from ai_edge_litert.tensor_buffer import TensorBuffer

from ..timing import Call, fastest
from ..workloads import Array, Model
from .tflite_model import serialize


def _interpreted(model_bytes: bytes, inputs: list[Array], threads: int) -> list[Call]:
    interpreter = Interpreter(model_content=model_bytes, num_threads=threads)  # applies XNNPACK by default
    interpreter.allocate_tensors()
    source, sink = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
    names = {"interpreter": interpreter, "view": interpreter.tensor(sink)}
    invoke = f"interpreter.set_tensor({source}, x); interpreter.invoke()"
    # `invoke` refuses to run while a view of its output is alive, so each call takes a new view or a copy.
    copy = f"interpreter.get_tensor({sink})"
    return [Call(f"{invoke}; {read}", names, inputs, copy) for read in ("view()", copy)]


def _compiled(model_bytes: bytes, inputs: list[Array], threads: int, output: Array) -> Call:
    model = CompiledModel.from_buffer(model_bytes, options=Options(cpu_options=CpuOptions(num_threads=threads)))
    pool = [model.create_input_buffers(0) for _ in inputs]
    for (buffer,), x in zip(pool, inputs, strict=True):
        buffer.write(x)
    block = np.empty(output.nbytes + 64, np.uint8)
    y = np.ndarray(output.shape, output.dtype, block, -block.ctypes.data % 64)  # LiteRT shares only aligned memory
    names = {"model": model, "outputs": [TensorBuffer.create_from_host_memory(y)], "y": y}
    return Call("model.run_by_index(0, x, outputs)", names, pool)


def run(model_bytes: bytes, inputs: list[Array], threads: int) -> Call:
    ways = _interpreted(model_bytes, inputs, threads)
    return fastest(*ways, _compiled(model_bytes, inputs, threads, ways[0].result()))


def predict(model: Model, inputs: list[Array], threads: int) -> Call:
    return run(serialize(model, len(inputs[0])), inputs, threads)
