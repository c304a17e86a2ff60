"""Exported files pass the checker, run in ONNX Runtime and import again."""

import numpy as np
import pytest

import kestrel as ks
from kestrel.graph import integer
from kestrel.graph.node import OPS

onnx = pytest.importorskip("onnx")

from kestrel.interop.onnx.exporter import EXPORTS  # noqa: E402

UNARY = "sqrt exp expm1 log log1p tanh erf abs relu sigmoid silu gelu softplus softmax log_softmax argmax"
UNARY += " relu6 hard_sigmoid hard_swish"
BINARY = "add subtract multiply divide power greater equal keep drop maximum minimum elu leaky_relu"
POSITIVE = ("sqrt", "log", "log1p", "power")


def operand(op, x):
    return abs(x) + 0.5 if op in POSITIVE else x


EXPRESSIONS = {
    **{op: lambda x, op=op: operand(op, x).apply(op) for op in UNARY.split()},
    **{op: lambda x, op=op: operand(op, x).apply(op, ks.tanh(x[:, ::-1]) * 2) for op in BINARY.split()},
    "constant alpha": lambda x: x.apply("elu", 0.5) + x.apply("leaky_relu", 0.2),
    "dense": lambda x: ks.dropout(ks.Dense(5)(x), 0.5),
    "reductions": lambda x: x.sum(1) + x.max(1) + x.mean((1, 2), keepdims=True)[:, 0],
    "views": lambda x: ks.concatenate([x[:, :, 2::-2], x[:, :, 1:]], axis=2).transpose(1, 0, 2),
    "one element with a vast step": lambda x: x[:, 1 :: 2**70] + ks.Node.constant([1, 2])[:: -(2**70)],
    "merged batch": lambda x: ks.Dense(2)(x.reshape(-1, 3)).reshape(-1, 8),
    "broadcast": lambda x: x[:, :1].broadcast_to(x.shape) + ks.Node.constant(2).broadcast_to(x.shape),
    "index": lambda x: x.apply("argmax").apply("to_float"),
    "input itself": lambda x: x,
    "conv": lambda x: ks.Conv1D(5, 2, 2, [(2, 1)], dilation=2)(x),
    "depthwise": lambda x: ks.Conv1D(3, 3, padding="same", groups=3)(x),
    "max pool": lambda x: ks.MaxPool1D(2, 2, 1, dilation=2, ceil_mode=True)(x),
    "average pool": lambda x: ks.AveragePool1D(3, 1, "same")(x),
    "pad": lambda x: ks.Pad([(1, 2)], value=3)(ks.Pad(2, "reflect")(x)),
}


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_export_is_valid_and_gives_the_same_answers(expression, agrees, tmp_path):
    x, path = ks.Input((4, 3)), tmp_path / "model.onnx"
    net = ks.Network.from_graph(x, expression(x), seed=0)
    ks.export_onnx(net, path)
    onnx.checker.check_model(path, full_check=True)
    again = ks.load(path)
    assert (again.inputs, again.outputs, again.layers) == (net.inputs, net.outputs, net.layers)
    for rows in (1, 5):
        agrees(net, path, (rows, 4, 3))
        agrees(again, path, (rows, 4, 3))


def convolutional(x):
    h = ks.relu6(ks.BatchNorm()(ks.Conv2D(8, 3, padding="same")(x)))
    h = ks.MaxPool2D(2)(h + ks.Conv2D(8, (1, 3), padding="same", groups=2)(h))
    h = ks.AveragePool2D(2, 1, dilation=2)(ks.PReLU()(ks.Conv2D(16, 2, groups=8)(h)))
    return ks.Dense(3)(ks.concatenate([ks.Flatten()(h), ks.GlobalMaxPool()(h)]))


def recurrent(x):
    return ks.LSTM(4)(ks.LayerNorm()(ks.GRU(5, sequences=True, bidirectional=True)(x)))


@pytest.mark.parametrize(("build", "shape"), [(convolutional, (9, 10, 2)), (recurrent, (5, 2))])
def test_network_of_layers_is_valid_and_gives_the_same_answers(build, shape, agrees, tmp_path):
    x, path, rng = ks.Input(shape), tmp_path / "model.onnx", np.random.default_rng(0)
    net = ks.Network.from_graph(x, build(x), seed=0)
    net.set_weights([w + rng.uniform(0, 0.1, w.shape) for w in net.get_weights()])
    ks.export_onnx(net, path)
    onnx.checker.check_model(path, full_check=True)
    agrees(net, path, (3, *shape))
    agrees(ks.load(path), path, (3, *shape))


def test_every_op_that_a_float_network_may_hold_can_be_exported():
    missing = {op for op, rules in OPS.items() if not (rules.internal or rules.formula or op in EXPORTS)}
    assert missing <= integer.NAMES


def test_users_names_never_collide_with_generated_ones(agrees, tmp_path):
    a, b = ks.Input(2), ks.Input(2)
    net = ks.Network.from_graph({"add": a, "dense0.weight": b}, {"matmul": ks.Dense(2)(a) + b, "add_4": a}, seed=0)
    ks.export_onnx(net, tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    agrees(net, tmp_path / "model.onnx", (3, 2), (3, 2))


def test_failed_export_leaves_the_old_file(tmp_path):
    x, path = ks.Input(2), tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match="'state'"):
        ks.export_onnx(ks.Network.from_graph({"state": x}, {"state": x * 2}), path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
