"""Other systems' models, in and out. Each system's own package is imported when it is first needed."""

import os

from kestrel.atomic import write_atomically
from kestrel.interop.pytorch import from_torch
from kestrel.interop.scikit import from_sklearn
from kestrel.network import Network

__all__ = ["export_onnx", "from_sklearn", "from_torch"]


def export_onnx(net: Network, path: str | os.PathLike[str]) -> None:
    """Write the network as an ONNX file, atomically, with its own input and output names and a free batch.

    >>> export_onnx(Network([4, 8, 2], seed=0), "model.onnx")
    """
    from kestrel.interop.onnx.exporter import serialize

    if not isinstance(net, Network):
        raise TypeError(f"export_onnx takes a Network, got {type(net).__name__}")
    write_atomically(serialize(net._model.graph, net.get_weights()), path)
