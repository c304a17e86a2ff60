"""Opens a model file."""

import os
from collections.abc import Mapping

from kestrel import checkpoint
from kestrel.errors import FormatError
from kestrel.graph import file
from kestrel.network import Network


def format_of(path: str | os.PathLike[str]) -> str:
    """Safetensors starts with a 64-bit length. TFLite has its mark in bytes 4 to 7; ONNX starts with a field's tag."""
    with open(path, "rb") as opened:
        start = opened.read(9)
    name = os.fspath(path).lower()
    if start[4:8] == b"TFL3":
        return "tflite"
    if start[4:8] != bytes(4) and (start[:1] == b"\x08" or name.endswith(".onnx")):
        return "onnx"
    if start[4:8] != bytes(4) and name.endswith(".tflite"):
        raise FormatError("it is damaged or truncated, or is not TFLite: it lacks the mark TFL3")
    return "kestrel"


def load(path: str | os.PathLike[str], *, dims: Mapping[str, int] | None = None) -> Network:
    """The network in a Kestrel, ONNX or TFLite file, which is recognised by its content. No code in it is run.

    `dims` gives sizes to an ONNX file's free dimensions, other than the batch, by name. A file that is damaged,
    inconsistent, too new or unsupported raises FormatError.

    >>> Network([2, 3, 1], seed=0).save("model.safetensors")
    >>> load("model.safetensors").predict([1, 2]).shape
    (1,)
    """
    try:
        kind = format_of(path)
        if kind == "onnx":
            from kestrel.interop.onnx import importer, reader

            return importer.import_model(reader.read(path), dims)
        if dims:
            raise ValueError(f"dims is for ONNX files, and {path} is not one")
        if kind == "tflite":
            from kestrel.interop.tflite.importer import import_model
            from kestrel.interop.tflite.reader import read

            return import_model(read(path))
        return Network._of(checkpoint.restore(file.read(path)))
    except FormatError as error:
        raise FormatError(f"cannot load {path}: {error}") from error.__cause__
