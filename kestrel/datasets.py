"""IDX files and the MNIST digits.

An IDX file holds one array: two zero bytes, a byte for the element type, a byte for the rank, a 32-bit length for
each axis, and then the elements in row-major order. Every number is big-endian.
"""

import gzip
import io
import math
import os
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kestrel.errors import FormatError

__all__ = ["mnist", "read_idx"]

_Split = tuple[NDArray[np.float32], NDArray[np.int64]]

_ELEMENT_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
# Gzip expands up to a thousandfold, so the size of a file does not bound the memory it takes. This is about twice
# the largest file of EMNIST.
_MAX_UNZIPPED_BYTES = 1 << 30
# Small enough that a chunk is still in the cache when it is appended.
_CHUNK_BYTES = 1 << 18

_MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
# The checksums of the published .gz files: images then labels, training set then test set.
_MNIST_FILES = {
    "train-images-idx3-ubyte": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}
# To connect to one address, and between two pieces of the reply: a slow download finishes and a dead one ends soon.
_TIMEOUT_SECONDS = (2.0, 4.0)


def read_idx(path: str | os.PathLike[str]) -> NDArray[Any]:
    """Read an IDX file into a writable array of the file's shape and element type, in native byte order.

    Gzip is recognised by the file's contents, whatever its name. A gzipped file may hold up to 1 GiB of elements;
    unzip a larger one first. Memory is taken only for data that is there, never on the word of the header.

    Raises:
        FormatError: The file is truncated, damaged, over the limit or not an IDX file.

    Example:
        >>> images = read_idx("t10k-images-idx3-ubyte.gz")
        >>> images.shape, images.dtype
        ((10000, 28, 28), dtype('uint8'))
    """
    with Path(path).open("rb") as file:
        zipped = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
        try:
            return _read_zipped(file) if zipped else _read_plain(file)
        except EOFError:
            cause = "truncated: the gzip stream ends early. Download the file again."
        except (gzip.BadGzipFile, zlib.error) as error:
            cause = f"damaged gzip data ({error}). Download the file again."
        except FormatError as error:
            cause = str(error)
    raise FormatError(f"{os.fspath(path)}: {cause}")


def _read_plain(file: io.BufferedReader) -> NDArray[Any]:
    dtype, shape = _read_header(file)
    held = os.fstat(file.fileno()).st_size - file.tell()
    _check_length(held, dtype, shape)
    return _as_array(np.fromfile(file, np.uint8, held), dtype, shape)


def _read_zipped(file: io.BufferedReader) -> NDArray[Any]:
    with gzip.GzipFile(fileobj=file) as stream:
        dtype, shape = _read_header(stream)
        claimed = math.prod(shape) * dtype.itemsize
        if claimed > _MAX_UNZIPPED_BYTES:
            raise FormatError(
                f"the header claims {claimed:,} bytes for shape {shape}, and the limit for a gzipped file is "
                f"{_MAX_UNZIPPED_BYTES:,}. If the file really is that large, unzip it first."
            )
        # Asking for one byte too many makes gzip verify its checksum, or finds trailing data without expanding it.
        data = bytearray()
        while chunk := stream.read(min(_CHUNK_BYTES, claimed + 1 - len(data))):
            data += chunk
    _check_length(len(data), dtype, shape)
    return _as_array(np.frombuffer(data, np.uint8), dtype, shape)


def _read_header(stream: io.BufferedIOBase) -> tuple[np.dtype[Any], tuple[int, ...]]:
    magic = _read_header_bytes(stream, 4)
    if magic[:2] != b"\0\0" or magic[2] not in _ELEMENT_TYPES:
        opening = (magic + stream.read(1024)).lower()
        if any(tag in opening for tag in (b"<!doctype html", b"<html", b"<head", b"<body")):
            raise FormatError(
                "this is an HTML page, not an IDX file: a download saved an error or sign-in page under this name. "
                "Download the file again."
            )
        types = ", ".join(f"{code:02x}" for code in _ELEMENT_TYPES)
        raise FormatError(
            f"wrong magic number {magic.hex(' ')}: an IDX file starts with 00 00 and an element type ({types}). "
            "Check that this is the right file."
        )
    rank = magic[3]
    return np.dtype(_ELEMENT_TYPES[magic[2]]), struct.unpack(f">{rank}I", _read_header_bytes(stream, 4 * rank))


def _read_header_bytes(stream: io.BufferedIOBase, count: int) -> bytes:
    data = stream.read(count)
    if len(data) < count:
        raise FormatError(f"truncated: it ends inside the header, after {stream.tell()} bytes. Download it again.")
    return data


def _check_length(held: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    claimed = math.prod(shape) * dtype.itemsize
    claim = f"the header claims {claimed:,} bytes for {dtype.name} of shape {shape}"
    if held < claimed:
        raise FormatError(f"truncated or damaged: {claim}, but the file holds {held:,}. Download it again.")
    if held > claimed:
        raise FormatError(f"trailing bytes: {claim}, but the file holds more. Download it again.")


def _as_array(data: NDArray[np.uint8], dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Give big-endian bytes their shape and native byte order, in place."""
    try:
        array = data.view(dtype.newbyteorder("=")).reshape(shape)
    except ValueError as error:  # Too many axes, or an empty array whose other axes overflow.
        raise FormatError(f"the header claims shape {shape}, which NumPy cannot hold ({error}).") from None
    return array if dtype.isnative else array.byteswap(inplace=True)


def mnist(folder: str | os.PathLike[str] | None = None) -> tuple[_Split, _Split]:
    """Load MNIST as ``(x, y), (x_test, y_test)``: float32 rows of 784 pixels from 0 to 1, and int64 labels.

    ``folder`` holds the four IDX files, gzipped or not, spelled ``train-images-idx3-ubyte`` or
    ``train-images.idx3-ubyte``. They may also lie in subfolders of the same names, as in Kaggle's archive, or in
    torchvision's ``MNIST/raw``. Fashion-MNIST has the same names and loads the same way.

    With no folder, the files (12 MB) are downloaded once into the user's cache and checked against their published
    checksums. The environment variable ``KESTREL_DATA`` names another cache folder, and ``KESTREL_MNIST_URL`` another
    mirror of the published ``.gz`` files.

    Raises:
        FileNotFoundError: A file is missing from ``folder``.
        FormatError: A file is damaged, or the images and labels do not belong together.
        ConnectionError: The download failed.

    Example:
        >>> (x, y), (x_test, y_test) = mnist("data/mnist")
        >>> x.shape, y.shape, x_test.shape
        ((60000, 784), (60000,), (10000, 784))
    """
    images, labels, test_images, test_labels = (
        _download(name) if folder is None else _find(Path(folder).expanduser(), name) for name in _MNIST_FILES
    )
    return _read_split(images, labels), _read_split(test_images, test_labels)


def _find(folder: Path, name: str) -> Path:
    spellings = [name, name.replace("-idx", ".idx")]
    names = [spelling + suffix for spelling in spellings for suffix in ("", ".gz")]
    subfolders = [*spellings, "MNIST/raw"]
    for subfolder in ["", *subfolders]:
        for candidate in names:
            if (path := folder / subfolder / candidate).is_file():
                return path
    problem = "lacks a file of MNIST" if folder.is_dir() else "is not a folder"
    raise FileNotFoundError(
        f"{folder} {problem}. Looked for {', '.join(names)}, there and in the subfolders {', '.join(subfolders)}. "
        "Name the folder that holds the four IDX files, or name none to download them."
    )


def _download(name: str) -> Path:
    import pooch

    cache = Path(os.environ.get("KESTREL_DATA") or pooch.os_cache("kestrel")).expanduser()
    mirror = os.environ.get("KESTREL_MNIST_URL") or _MNIST_URL
    url = f"{mirror.rstrip('/')}/{name}.gz"
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=_TIMEOUT_SECONDS)
    try:
        return Path(pooch.retrieve(url, _MNIST_FILES[name], fname=f"{name}.gz", path=cache, downloader=downloader))
    except (OSError, ValueError) as error:  # A wrong checksum is a ValueError.
        raise ConnectionError(
            f"Could not download {url} into {cache}: {error}\n"
            "Check the connection and whether the network wants you to sign in, set KESTREL_MNIST_URL to another "
            "mirror or KESTREL_DATA to another cache folder, or name a folder that holds the four MNIST files."
        ) from error


def _read_split(images_path: Path, labels_path: Path) -> _Split:
    images, labels = read_idx(images_path), read_idx(labels_path)
    for path, array, expected, fits in (
        (images_path, images, "images of shape (n, 28, 28)", images.shape[1:] == (28, 28)),
        (labels_path, labels, "labels of shape (n,)", labels.ndim == 1),
    ):
        if array.dtype != np.uint8 or not fits:
            raise FormatError(
                f"{path}: holds {array.dtype} of shape {array.shape}, expected uint8 {expected}. "
                "Check that this is the right file."
            )
    if len(images) != len(labels):
        raise FormatError(
            f"{images_path} holds {len(images):,} images but {labels_path} holds {len(labels):,} labels. "
            "Check that both come from the same data set."
        )
    return np.divide(images.reshape(-1, 784), 255, dtype=np.float32), labels.astype(np.int64)
