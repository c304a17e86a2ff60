"""Runs a plan on an NVIDIA GPU, as Triton kernels.

lowering, work, schedule, blocks and source turn a graph into the text of kernels, and need neither PyTorch nor Triton.
The other modules mirror those of the same names in kestrel.core. PyTorch gives them memory, streams and CUDA graphs.
"""

from kestrel.cuda.lowering import check_supported
from kestrel.extras import require
from kestrel.graph.back_end import BackEnd
from kestrel.graph.model import Graph


def open_back_end(graph: Graph, index: int | None, precision: str) -> BackEnd:
    check_supported(graph)
    try:
        require("cuda", "torch", "triton", subject="the GPU")
    except ModuleNotFoundError as error:
        raise RuntimeError(str(error)) from None
    from kestrel.cuda.back_end import GpuBackEnd

    return GpuBackEnd(index, precision)
