"""IDX files, MNIST folders, downloads from a loopback server, and the sample that the examples use."""

import gzip
import hashlib
import http.server
import socket
import struct
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pooch
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from kestrel import datasets
from kestrel.datasets import read_idx
from kestrel.errors import FormatError

# NumPy's name for each element type, with its IDX code and its struct format.
TYPES = {
    "uint8": (0x08, "B"),
    "int8": (0x09, "b"),
    "int16": (0x0B, "h"),
    "int32": (0x0C, "i"),
    "float32": (0x0D, "f"),
    "float64": (0x0E, "d"),
}
CONTENT_MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
NAMES = list(CONTENT_MD5)
PAGE = b"\n  <!DOCTYPE HTML>\n<title>Sign in to this network</title>"
SAMPLE = Path(__file__).resolve().parents[1] / "examples" / "mnist_sample.npz"


def zipped(data):
    return gzip.compress(data, compresslevel=1, mtime=0)


plain_and_zipped = pytest.mark.parametrize("pack", [bytes, zipped])


def header(shape, code=0x08):
    return struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)


def encode(array):
    code, letter = TYPES[array.dtype.name]
    return header(array.shape, code) + struct.pack(f">{array.size}{letter}", *array.ravel().tolist())


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def refusal(path, data):
    """The cause given for refusing a file that holds data."""
    with pytest.raises(FormatError) as caught:
        read_idx(write(path, data))
    assert str(caught.value).startswith(f"{path}: ")
    return str(caught.value).removeprefix(f"{path}: ")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("idx") / "array.idx"


@pytest.fixture
def peak_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


# IDX files


@plain_and_zipped
@pytest.mark.parametrize("dtype", TYPES)
@given(data=st.data())
def test_any_array_comes_back_native_and_writable(path, pack, dtype, data):
    expected = data.draw(arrays.arrays(dtype, arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)))
    array = read_idx(write(path, pack(encode(expected))))
    np.testing.assert_array_equal(array, expected, strict=True)
    assert array.dtype.isnative and array.flags.writeable and array.flags.aligned and array.flags.c_contiguous


@plain_and_zipped
@pytest.mark.parametrize("name", ["array", "array.gz"])
def test_gzip_is_recognised_by_content_and_not_by_name(tmp_path, pack, name):
    file = write(tmp_path / name, pack(b"\0\0\x0b\x01\0\0\0\x02\x01\x02\xff\xfe"))
    assert read_idx(str(file)).tolist() == [258, -2]


def test_gzip_members_are_joined(path):
    data = header([3]) + b"\1\2\3"
    assert read_idx(write(path, zipped(data[:5]) + zipped(data[5:]))).tolist() == [1, 2, 3]


@plain_and_zipped
def test_reading_keeps_one_copy_of_the_data(path, pack, peak_bytes):
    size = 16 << 20
    write(path, pack(header([size // 4], 0x0C) + bytes(size)))
    tracemalloc.reset_peak()
    assert read_idx(path).nbytes == size
    assert peak_bytes() < 1.3 * size


@pytest.mark.parametrize(("before", "after"), [(bytes, bytes), (zipped, bytes), (bytes, zipped)])
def test_every_truncation_is_called_one(path, before, after):
    data = before(encode(np.arange(12, dtype=np.int16).reshape(3, 4)))
    for length in range(len(data)):
        assert "truncated" in refusal(path, after(data[:length]))


def test_no_flipped_bit_in_a_gzipped_file_gives_other_values(path):
    expected = np.arange(12, dtype=np.int16).reshape(3, 4)
    for bit in range(8 * len(zipped(encode(expected)))):
        data = bytearray(zipped(encode(expected)))
        data[bit // 8] ^= 1 << bit % 8
        try:
            array = read_idx(write(path, data))
        except FormatError:
            continue
        np.testing.assert_array_equal(array, expected, strict=True)


@plain_and_zipped
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (PAGE, "HTML page"),
        (b'\xef\xbb\xbf<?xml version="1.0"?><html>', "HTML page"),
        (b"PK\3\4" + bytes(20), "wrong magic number 50 4b 03 04"),
        (header([1], 0x0A) + b"\0", "wrong magic number 00 00 0a 01"),
        (struct.pack("<II", 2049, 0), "wrong magic number 01 08 00 00"),
        (header([2, 3], 0x0D) + bytes(20), "claims 24 bytes for float32 of shape (2, 3), but the file holds 20"),
        (header([2]) + bytes(3), "trailing bytes"),
        (header([1] * 255) + b"\0", "NumPy cannot hold"),
        (header([0] + [2**32 - 1] * 3), "NumPy cannot hold"),
    ],
    ids=["html", "xhtml", "zip", "type", "little-endian", "short", "long", "rank", "overflow"],
)
def test_a_bad_file_is_refused_with_its_cause(path, pack, data, cause):
    assert cause in refusal(path, pack(data))


def test_damaged_gzip_is_called_that(path):
    data = zipped(header([3]) + b"abc")
    wrong_checksum, wrong_block = data[:-8] + bytes(4) + data[-4:], data[:10] + b"\xff" + data[11:]
    for damaged in (wrong_checksum, wrong_block, data + b"more"):
        assert "damaged gzip" in refusal(path, damaged)


@plain_and_zipped
@pytest.mark.parametrize("shape", [[2**30], [2**31, 2**31, 4], [2**32 - 1] * 255], ids=["large", "wraps", "largest"])
def test_an_absurd_claim_is_not_allocated(path, pack, shape, peak_bytes):
    assert "header claims" in refusal(path, pack(header(shape) + bytes(100)))
    assert peak_bytes() < 1 << 20


@pytest.mark.parametrize(
    ("shape", "cause"), [([10], "trailing bytes"), ([2048, 1 << 20], "limit for a gzipped file is 1,073,741,824")]
)
def test_a_gzip_bomb_is_not_expanded(path, shape, cause, peak_bytes):
    bomb = zipped(header(shape)) + gzip.compress(bytes(1 << 20)) * 2048
    tracemalloc.reset_peak()
    assert cause in refusal(path, bomb)
    assert peak_bytes() < len(bomb) + (1 << 20)


def test_the_size_limit_leaves_unzipped_files_alone(path, monkeypatch):
    monkeypatch.setattr(datasets, "_MAX_UNZIPPED_BYTES", 8)
    assert read_idx(write(path, zipped(header([8]) + bytes(8)))).size == 8
    assert "unzip it first" in refusal(path, zipped(header([9]) + bytes(9)))
    assert read_idx(write(path, header([9]) + bytes(9))).size == 9


# MNIST in a folder


@pytest.fixture
def tiny():
    """The four arrays of a data set shaped like MNIST, by file name."""
    random = np.random.default_rng(0)
    shapes = [(5, 28, 28), (5,), (3, 28, 28), (3,)]
    return {name: random.integers(0, 256, shape, np.uint8) for name, shape in zip(NAMES, shapes, strict=True)}


def write_all(folder, contents):
    for name, array in contents.items():
        write(folder / name, encode(array))
    return folder


def assert_holds(loaded, contents):
    for (x, y), images, labels in zip(loaded, NAMES[::2], NAMES[1::2], strict=True):
        np.testing.assert_array_equal(x, (contents[images].reshape(-1, 784) / 255).astype(np.float32), strict=True)
        np.testing.assert_array_equal(y, contents[labels].astype(np.int64), strict=True)


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", zipped)])
@pytest.mark.parametrize(
    "layout", ["{dash}", "{dot}", "{dash}/{dash}", "{dash}/{dot}", "{dot}/{dot}", "MNIST/raw/{dash}"]
)
def test_every_folder_layout_loads(tmp_path, tiny, layout, suffix, pack):
    for name, array in tiny.items():
        write(tmp_path / (layout.format(dash=name, dot=name.replace("-idx", ".idx")) + suffix), pack(encode(array)))
    assert_holds(datasets.mnist(str(tmp_path)), tiny)


def test_a_missing_file_lists_what_was_looked_for(tmp_path, tiny):
    del tiny["t10k-labels-idx1-ubyte"]
    with pytest.raises(FileNotFoundError) as caught:
        datasets.mnist(write_all(tmp_path, tiny))
    for part in (str(tmp_path), "t10k-labels-idx1-ubyte", "t10k-labels.idx1-ubyte.gz", "MNIST/raw"):
        assert part in str(caught.value)


def test_a_missing_folder_is_called_that(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent is not a folder"):
        datasets.mnist(tmp_path / "absent")


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "cause"),
    [
        (NAMES[1], 4, "uint8", "holds 5 images but .* holds 4 labels"),
        (NAMES[2], 3, "uint8", r"shape \(3,\), expected uint8 images"),
        (NAMES[0], (5, 28, 28), "float32", "holds float32 .* expected uint8 images"),
        (NAMES[3], (3, 28, 28), "uint8", "expected uint8 labels"),
    ],
)
def test_files_that_do_not_belong_are_refused(tmp_path, tiny, name, shape, dtype, cause):
    with pytest.raises(FormatError, match=cause) as caught:
        datasets.mnist(write_all(tmp_path, tiny | {name: np.zeros(shape, dtype)}))
    assert name in str(caught.value)


def test_reading_a_folder_does_not_import_the_downloader(tmp_path, tiny):
    code = "import sys, kestrel.datasets as d; d.mnist(sys.argv[1]); assert 'pooch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, write_all(tmp_path, tiny)], check=True)


# Downloads


class Mirror(http.server.BaseHTTPRequestHandler):
    """Serves server.files, in the way that server.fault names."""

    def do_GET(self):
        self.server.requests.append(self.path)
        fault = self.server.fault
        body = PAGE if fault == "portal" else self.server.files[self.path]
        self.send_response(404 if fault == "missing" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault in ("cut", "stall") else body)
        if fault == "stall":
            self.server.finished.wait()

    def log_message(self, *args):
        pass


@pytest.fixture
def mirror(tmp_path, tiny, monkeypatch):
    """A loopback mirror of the tiny data set, with its checksums in place of MNIST's and an empty cache."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files = {f"/mnist/{name}.gz": zipped(encode(array)) for name, array in tiny.items()}
        server.requests, server.fault, server.finished = [], None, threading.Event()
        server.url, server.cache = f"http://127.0.0.1:{server.server_port}/mnist", tmp_path / "cache"
        checksums = {name: "md5:" + hashlib.md5(server.files[f"/mnist/{name}.gz"]).hexdigest() for name in NAMES}
        monkeypatch.setattr(datasets, "_MNIST_FILES", checksums)
        monkeypatch.setattr(datasets, "_MNIST_URL", f"{server.url}/not-the-mirror-that-was-named")
        monkeypatch.setattr(datasets, "_TIMEOUT_SECONDS", 60)  # for a busy machine
        monkeypatch.setenv("KESTREL_MNIST_URL", server.url)
        monkeypatch.setenv("KESTREL_DATA", str(server.cache))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.mark.parametrize("slash", ["", "/"])
def test_files_are_downloaded_once(mirror, tiny, monkeypatch, slash):
    monkeypatch.setenv("KESTREL_MNIST_URL", mirror.url + slash)
    assert_holds(datasets.mnist(), tiny)
    assert_holds(datasets.mnist(), tiny)
    assert_holds(datasets.mnist(mirror.cache), tiny)
    assert mirror.requests == list(mirror.files)


def test_the_default_cache_is_the_users(mirror, tmp_path, tiny, monkeypatch):
    monkeypatch.delenv("KESTREL_DATA")
    monkeypatch.setattr(pooch, "os_cache", lambda project: tmp_path / project)
    datasets.mnist()
    assert_holds(datasets.mnist(tmp_path / "kestrel"), tiny)


def test_a_damaged_file_in_the_cache_is_downloaded_again(mirror, tiny):
    datasets.mnist()
    write(mirror.cache / f"{NAMES[2]}.gz", PAGE)
    assert_holds(datasets.mnist(), tiny)
    assert mirror.requests[4:] == [f"/mnist/{NAMES[2]}.gz"]


def test_a_silent_server_is_given_up_within_ten_seconds():
    assert sum(datasets._TIMEOUT_SECONDS) < 10


@pytest.mark.parametrize(
    ("fault", "cause"), [("portal", "MD5 hash"), ("missing", "404"), ("cut", ""), ("stall", "timed out")]
)
def test_a_failed_download_is_not_retried_says_what_to_do_and_leaves_nothing(mirror, tiny, monkeypatch, fault, cause):
    mirror.fault = fault
    with monkeypatch.context() as patch:
        if fault == "stall":
            patch.setattr(datasets, "_TIMEOUT_SECONDS", (60, 0.2))
        with pytest.raises(ConnectionError, match=f"(?s){mirror.url}.*{cause}.*KESTREL_MNIST_URL.*name a folder"):
            datasets.mnist()
    assert len(mirror.requests) <= 1
    assert not list(mirror.cache.iterdir())
    mirror.fault = None
    assert_holds(datasets.mnist(), tiny)


def test_an_unreachable_mirror_is_a_connection_error(mirror, monkeypatch):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("KESTREL_MNIST_URL", f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        with pytest.raises(ConnectionError, match="Check the connection"):
            datasets.mnist()
    assert not list(mirror.cache.iterdir())


def test_a_cache_that_cannot_be_written_names_the_remedy(mirror):
    mirror.cache.touch()
    with pytest.raises(OSError, match="KESTREL_DATA"):
        datasets.mnist()


# The real data


@pytest.mark.parametrize("name", NAMES)
def test_real_files_are_read_byte_for_byte(shared, name):
    array = read_idx(shared / "data" / "mnist" / f"{name}.gz")
    assert hashlib.md5(header(array.shape) + array.tobytes()).hexdigest() == CONTENT_MD5[name]


def test_real_mnist_has_its_known_shapes_and_values(mnist):
    (x, y), (x_test, y_test) = mnist
    assert (x.shape, y.shape, x_test.shape, y_test.shape) == ((60000, 784), (60000,), (10000, 784), (10000,))
    assert (x.min(), x.max()) == (0, 1)
    assert x.mean(dtype=np.float64) == pytest.approx(0.1307, abs=1e-4)
    assert (y[:5].tolist(), y_test[:5].tolist()) == ([5, 0, 4, 1, 9], [7, 2, 1, 0, 4])


def test_the_sample_is_small_and_holds_bytes():
    assert SAMPLE.stat().st_size <= 2_000_000
    with np.load(SAMPLE) as sample:
        shapes = {name: array.shape for name, array in sample.items() if array.dtype == np.uint8}
    assert shapes == {"x": (9000, 784), "y": (9000,), "x_test": (2000, 784), "y_test": (2000,)}


def test_the_sample_is_the_first_rows_of_the_real_data(mnist):
    (x, y), (x_test, y_test) = mnist
    with np.load(SAMPLE) as sample:
        np.testing.assert_array_equal(sample["x"] / np.float32(255), x[:9000])
        np.testing.assert_array_equal(sample["y"], y[:9000])
        np.testing.assert_array_equal(sample["x_test"] / np.float32(255), x_test[:2000])
        np.testing.assert_array_equal(sample["y_test"], y_test[:2000])
