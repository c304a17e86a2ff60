"""`kestrel predict`, and how data files meet a model's inputs."""

import csv
import gzip
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kestrel as ks
from kestrel.cli import predict, printing
from kestrel.graph.model import Graph
from kestrel.model import Model

CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def reference(net, x):
    w0, b0, w1, b1 = net.get_weights()
    return np.maximum(np.float64(x) @ w0 + b0, 0) @ w1 + b1


@pytest.fixture(params=[1, 20, None], ids=["by ones", "in chunks", "whole"])
def chunks(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(predict, "CHUNK_ELEMENTS", 3 * request.param)
        monkeypatch.setattr(printing, "BLOCK_ELEMENTS", request.param)


def test_every_form_of_output_holds_the_same_exact_values(kestrel, net, rows, chunks):
    assert kestrel.json("predict m.safetensors x.npy -o y.npy")["shapes"] == {"output": [9, 3]}
    y = np.load("y.npy")
    assert_allclose(y, reference(net, rows), **CLOSE)
    assert kestrel("predict m.safetensors x.npy -o y.npz").startswith("Wrote y.npz")
    kestrel("predict m.safetensors x.npy -o y.csv")
    text = kestrel("predict m.safetensors x.npy")
    assert text == Path("y.csv").read_text() and text.startswith("output[0],output[1],output[2]\n")
    with np.load("y.npz") as archive:
        assert_array_equal(archive["output"], y, strict=True)
    assert_array_equal(np.loadtxt("y.csv", np.float32, delimiter=",", skiprows=1), y)
    assert_array_equal(np.float32(kestrel.json("predict m.safetensors x.npy")["outputs"]["output"]), y)


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "f2", ">f8", np.longdouble])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_real_type_and_order_is_read_whatever_the_files_name(kestrel, net, rows, dtype, save):
    x = np.asfortranarray(abs(rows * 5).astype(dtype))
    with open("data", "wb") as file:
        save(file, x)
    assert_allclose(kestrel.json("predict m.safetensors data")["outputs"]["output"], reference(net, x), **CLOSE)


def test_one_row_gives_one_result_with_no_batch_axis(kestrel, net, rows):
    np.save("row.npy", rows[0])
    kestrel("predict m.safetensors row.npy -o y.npy")
    assert_allclose(np.load("y.npy"), reference(net, rows[0]), **CLOSE, strict=False)
    assert np.load("y.npy").shape == (3,)
    assert kestrel.json("predict m.safetensors row.npy --argmax")["outputs"] == {"output": np.load("y.npy").argmax()}


def test_a_nan_is_null_in_json_and_has_no_argmax(kestrel, net, rows):
    rows[2, 0] = np.nan
    np.save("x.npy", rows)
    assert kestrel.json("predict m.safetensors x.npy")["outputs"]["output"][2] == [None] * 3
    expected = reference(net, rows).argmax(1).tolist()
    expected[2] = -1
    assert kestrel("predict m.safetensors x.npy --argmax").split() == ["output", *map(str, expected)]


def test_images_are_reshaped_and_rescaled_only_when_asked(kestrel, net):
    images = np.arange(0, 240, 8, np.uint8).reshape(5, 2, 3)
    Path("images.gz").write_bytes(gzip.compress(struct.pack(">4B3I", 0, 0, 8, 3, 5, 2, 3) + images.tobytes()))
    line = kestrel.fails("predict m.safetensors images.gz")
    assert all(part in line for part in ("images.gz: ", "(5, 2, 3)", "(n, 6)", "--reshape", "--divide 255"))
    x = np.float64(images).reshape(5, 6)
    for options, expected in (("", x), ("--divide 255", x / 255), ("--divide input=50 --subtract 99", (x - 99) / 50)):
        got = kestrel.json(f"predict m.safetensors images.gz --reshape {options}")["outputs"]["output"]
        assert_allclose(got, reference(net, expected), rtol=1e-4, atol=1e-5)
    np.save("image.npy", images[0])
    assert np.shape(kestrel.json("predict m.safetensors image.npy --reshape")["outputs"]["output"]) == (3,)


def test_channels_in_the_wrong_place_are_not_reshaped(kestrel):
    x = ks.Input((3, 4, 4))
    ks.Network.from_graph(x, x * 2).save("m.safetensors")
    np.save("x.npy", np.zeros((2, 4, 4, 3)))
    assert "transposed" in kestrel.fails("predict m.safetensors x.npy --reshape")


@pytest.mark.parametrize(
    "data", ["a=x.npy b=b.npy", "b=b.npy a=other.npz --key a=rows", "both.npz", "other.npz --key a=rows --key b=deep"]
)
def test_several_inputs_and_outputs_keep_their_batch_axes(kestrel, pair, rows, chunks, data):
    b = np.load("b.npy")
    np.savez("both.npz", a=rows, b=b, labels=np.array([None]))
    np.savez("other.npz", rows=rows, deep=b)
    w, bias = pair.get_weights()
    kestrel(f"predict pair.safetensors {data} -o y.npz")
    with np.load("y.npz") as y:
        assert_allclose(y["file"], rows @ w + bias + b[0], **CLOSE)
        assert_array_equal(y["twice"], 2 * b)
    assert kestrel.json(f"predict pair.safetensors {data} --select twice")["outputs"] == {"twice": (2 * b).tolist()}
    heading, _, second, *_ = csv.reader(kestrel(f"predict pair.safetensors {data}").splitlines())
    assert (heading[-1], np.float64(second[4:]).tolist()) == ("twice[1][3]", (2 * b[:, 1]).ravel().tolist())


def test_inputs_and_outputs_with_no_batch_axis_are_common_to_the_rows(kestrel, rows, chunks):
    x, gain = ks.Input(6, "x"), ks.Input((), "gain", batch=False)
    ks.Network.from_graph([x, gain], {"y": x * gain, "next": gain + 1}).save("m.safetensors")
    np.save("gain.npy", 3)
    results = kestrel.json("predict m.safetensors x=x.npy gain=gain.npy")["outputs"]
    assert_allclose(results["y"], rows * 3, **CLOSE)
    assert results["next"] == 4
    assert kestrel("predict m.safetensors x=x.npy gain=gain.npy --select next").split() == ["next", *["4.0"] * 9]


def test_a_model_with_no_batch_axis_takes_one_input_or_a_stack(kestrel, rows):
    x = ks.Input((3, 6), batch=False)
    ks.Network.from_graph(x, x.sum(0)).save("m.safetensors")
    for given in rows[:3], rows.reshape(3, 3, 6):
        np.save("x.npy", given)
        assert_allclose(kestrel.json("predict m.safetensors x.npy")["outputs"]["output"], given.sum(-2), **CLOSE)
    assert [r["batch"] for r in kestrel.json("bench m.safetensors x.npy --seconds 0.001")["results"]] == [1]
    assert "no batch axis" in kestrel.fails("bench m.safetensors --batch 2")


def test_state_is_carried_from_row_to_row(kestrel, recurrent, rows):
    h, expected = np.zeros(16), []
    for frame in rows:
        y, h = recurrent.run({"frame": frame, "h": h}).values()
        expected.append(y)
    results = kestrel.json("predict gru.safetensors x.npy --state new=h")["outputs"]
    assert list(results) == ["y"]
    assert_allclose(results["y"], expected, **CLOSE)
    assert "--state OUTPUT=INPUT" in kestrel.fails("predict gru.safetensors x.npy")
    assert "OUTPUT in --state" in kestrel.fails("predict gru.safetensors x.npy --state h=new")


def test_labels_are_exact_in_files_and_escaped_on_the_terminal(kestrel, rows):
    labels = ['a,"b"', "\x1b[2J\n", "é", "d", "e", "f"]
    x = ks.Input(6)
    index = x.apply("argmax").reshape(-1)
    ks.Network._of(Model(Graph({"x": x}, {"label": index}, {}, labels, ["label"]), [])).save("m.safetensors")
    np.save("x.npy", np.eye(6))
    assert kestrel.json("predict m.safetensors x.npy")["outputs"]["label"] == labels
    assert kestrel("predict m.safetensors x.npy").splitlines()[1:4] == ['"a,""b"""', r"\x1b[2J\n", "é"]
    kestrel("predict m.safetensors x.npy -o y.csv")
    with open("y.csv", encoding="utf-8", newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["label", *labels]
    assert "Classes: " + r'a,"b", \x1b[2J\n, é' in kestrel("info m.safetensors")
    assert kestrel.json("bench m.safetensors --seconds 0.001")["results"][0]["calls"] > 0


@pytest.mark.parametrize("line", ["predict --argmax -o y.npy", "quantize --rows 100 -o q.safetensors"])
def test_a_large_file_is_never_converted_whole(kestrel, line):
    ks.Network([1024, 4], seed=0).save("m.safetensors")
    images = np.tile(np.arange(256, dtype=np.uint8), 2**16).reshape(-1, 32, 32)
    np.save("x.npy", images)
    command, options = line.split(maxsplit=1)
    tracemalloc.start()
    try:
        kestrel(f"{command} m.safetensors x.npy --reshape --divide 255 {options}")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < images.nbytes  # which as float32 would be four times as large
