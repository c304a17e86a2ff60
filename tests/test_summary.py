"""A summary names layers as the user did, though the graph holds only ops."""

import functools
import re

import numpy as np
import pytest

import kestrel as ks

IMAGE, SEQUENCE = (6, 6, 4), (5, 3)


def chain(shape, *layers):
    x = ks.Input(shape)
    return ks.Network.from_graph(x, functools.reduce(lambda h, layer: layer(h), layers, x), seed=0)


def described(net):
    """The op, shape and parameters of each row after the input's."""
    rows = net.summary().split("\n-")[1].splitlines()[2:]
    return [re.search(r" (\w+(?: \(\w+\))?) +(\(n.*\)) *(.*)", row).groups() for row in rows]


@pytest.mark.parametrize(
    ("op", "shape", "layer"),
    [
        ("dense", IMAGE, ks.Dense(3)),
        ("conv", IMAGE, ks.Conv2D(8, 3, padding="same")),
        ("conv", IMAGE, ks.Conv2D(8, 3, padding="same", groups=2)),
        ("conv", SEQUENCE, ks.Conv1D(8, 3, bias=False)),
        ("depthwise", IMAGE, ks.Conv2D(8, 3, padding="same", groups=4)),
        ("average_pool", IMAGE, ks.AveragePool2D(2)),
        ("average_pool", IMAGE, ks.AveragePool2D(3, 1, "same")),
        ("max_pool", IMAGE, ks.MaxPool2D(3, 1, "same")),
        ("global_average_pool", IMAGE, ks.GlobalAveragePool()),
        ("global_max_pool", IMAGE, ks.GlobalMaxPool()),
        ("mean", IMAGE, lambda x: x.mean(-1)),
        ("layer_norm", IMAGE, ks.LayerNorm()),
        ("batch_norm", IMAGE, ks.BatchNorm()),
        ("prelu", IMAGE, ks.PReLU()),
        ("selu", IMAGE, ks.selu),
        ("dropout", IMAGE, ks.Dropout(0.5)),
        ("flatten", IMAGE, ks.Flatten()),
        ("pad", IMAGE, ks.Pad(1)),
        ("pad", IMAGE, ks.Pad(2, "reflect")),
        ("pad", IMAGE, ks.Pad(2, "edge")),
        ("lstm", SEQUENCE, ks.LSTM(4)),
        ("lstm", SEQUENCE, ks.LSTM(4, sequences=True, bidirectional=True)),
        ("gru", SEQUENCE, ks.GRU(4, bidirectional=True)),
    ],
)
def test_a_layer_is_one_row_and_hides_none_of_its_neighbours(op, shape, layer):
    net = chain(shape, ks.sigmoid, layer, ks.tanh)
    count = sum(w.size for w in net.get_weights())
    before, after = (str(ends).replace("None", "n") for ends in (net.inputs["input"], net.outputs["output"]))
    assert described(net) == [("sigmoid", before, ""), (op, after, f"{count:,}" * bool(count)), ("tanh", after, "")]


def test_stacked_recurrent_layers_are_in_order():
    net = chain(SEQUENCE, ks.LSTM(4, sequences=True), ks.GRU(2), ks.Dense(1))
    assert described(net) == [("lstm", "(n, 5, 4)", "128"), ("gru", "(n, 2)", "48"), ("dense", "(n, 1)", "3")]


def test_a_quantized_pool_is_still_a_pool():
    net = chain(IMAGE, ks.Conv2D(8, 3, padding="same"), ks.relu, ks.AveragePool2D(2), ks.Flatten(), ks.Dense(2))
    small = ks.quantize(net, np.random.default_rng(0).random((20, *IMAGE)))
    ops = ["quantize", "conv", "average_pool", "flatten", "dense"]
    assert [row[0] for row in described(small)] == [*(f"{op} (int8)" for op in ops), "dequantize (float)"]
    for each in net, small:
        assert f"Operations: {6 * 6 * 8 * 3 * 3 * 4 + 3 * 3 * 8 * 2:,} multiply-adds a row" in each.summary()


def test_an_imported_layer_norm_is_one_row(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["": 17]>
        g (float[n, 2] x) => (float[n, 2] y) <float[2] scale = {2, 3}, float[2] shift = {1, 2}>
        { y = LayerNormalization(x, scale, shift) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    assert [row[0] for row in described(ks.load(tmp_path / "m.onnx"))] == ["layer_norm"]
