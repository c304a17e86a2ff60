"""Opens a model file."""

import os
from collections.abc import Mapping

from kestrel import checkpoint
from kestrel.errors import FormatError
from kestrel.graph import file
from kestrel.network import Network


def _is_onnx(path: str | os.PathLike[str]) -> bool:
    """ONNX starts with the tag of its version field. Safetensors starts with a 64-bit length and then JSON."""
    with open(path, "rb") as opened:
        start = opened.read(9)
    return start[4:8] != bytes(4) and (start[:1] == b"\x08" or os.fspath(path).lower().endswith(".onnx"))


def load(path: str | os.PathLike[str], *, dims: Mapping[str, int] | None = None) -> Network:
    """The network in a Kestrel or ONNX file, ready to predict or to train on. No code in the file is run.

    `dims` gives sizes to an ONNX file's free dimensions, other than the batch, by name. A file that is damaged,
    inconsistent, too new or unsupported raises FormatError.

    >>> Network([2, 3, 1], seed=0).save("model.safetensors")
    >>> load("model.safetensors").predict([1, 2]).shape
    (1,)
    """
    try:
        if _is_onnx(path):
            from kestrel.interop.onnx import importer, reader

            return importer.import_model(reader.read(path), dims)
        if dims:
            raise ValueError(f"dims is for ONNX files, and {path} is not one")
        return Network._of(checkpoint.restore(file.read(path)))
    except FormatError as error:
        raise FormatError(f"cannot load {path}: {error}") from error.__cause__
