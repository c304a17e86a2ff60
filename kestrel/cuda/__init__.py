"""Runs a plan on an NVIDIA GPU, as Triton kernels.

lowering, work, schedule, blocks and source turn a graph into the text of kernels, and need neither PyTorch nor Triton.
The other modules mirror those of the same names in kestrel.core. PyTorch gives them memory, streams and CUDA graphs.
"""

import importlib.util

from kestrel.cuda.lowering import check_supported
from kestrel.graph.back_end import BackEnd
from kestrel.graph.model import Graph


def open_back_end(graph: Graph, index: int | None, precision: str) -> BackEnd:
    check_supported(graph)
    missing = [module for module in ("torch", "triton") if importlib.util.find_spec(module) is None]
    if missing:
        raise RuntimeError(f"the GPU needs Kestrel's 'cuda' extra; install it with `pip install {' '.join(missing)}`")
    from kestrel.cuda.back_end import GpuBackEnd

    return GpuBackEnd(index, precision)
