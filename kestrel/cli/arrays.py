"""Reads arrays from .npy, .npz and IDX files, which are recognised by their content. Nothing is unpickled."""

import contextlib
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from kestrel.cli.files import check_source
from kestrel.datasets import read_idx
from kestrel.graph.node import Array

MARKS = {npy.MAGIC_PREFIX: "npy", b"PK": "npz", b"\0\0": "idx", b"\x1f\x8b": "idx"}


def _kind_of(path: str) -> str:
    check_source(path)
    with open(path, "rb") as file:
        start = file.read(8)
    for mark, kind in MARKS.items():
        if start.startswith(mark):
            return kind
    if start.startswith(b"\x80"):
        raise ValueError("it is a pickle, which could run code and is not read; save the rows with numpy.save")
    raise ValueError(f"it is not a .npy, .npz or IDX file: it starts with {start!r}; save the rows with numpy.save")


@contextlib.contextmanager
def _damage() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError) as error:
        raise ValueError(f"it is damaged or truncated: {str(error) or 'it ends early'}") from error


def _check_npy(file: IO[bytes], size: int) -> None:
    """Before any memory is taken on the header's word."""
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise ValueError(f"its array's header is damaged or truncated: {error!s:.200}") from error
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which could run code and are not read; save an array of numbers")
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds {dtype}, but a model takes real numbers")
    claimed, held = math.prod(shape) * dtype.itemsize, size - file.tell()
    if claimed != held:
        raise ValueError(
            f"it {'is truncated' if held < claimed else 'has more after its array'}: {dtype} of shape {shape} takes "
            f"{claimed:,} bytes, and it holds {held:,}"
        )


def keys_in(path: str) -> list[str] | None:
    """The names of a .npz file's arrays; None for a file that is one array."""
    if _kind_of(path) != "npz":
        return None
    with _damage(), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_array(path: str, key: str | None) -> Array:
    """In the file's own type. A .npy file is mapped, so it may be larger than memory."""
    if key is not None:
        with _damage(), zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as member:
            _check_npy(member, archive.getinfo(f"{key}.npy").file_size)
            member.seek(0)
            return npy.read_array(member, allow_pickle=False)
    if _kind_of(path) == "idx":
        return read_idx(path)
    with open(path, "rb") as file:
        _check_npy(file, os.path.getsize(path))
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
