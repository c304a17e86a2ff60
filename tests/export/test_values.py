"""Headers give the values that their networks give in Python."""

import numpy as np
import pytest

import kestrel as ks
from kestrel.export.kernels import PRIMITIVES
from kestrel.graph import integer
from kestrel.graph.node import OPS, apply
from kestrel.kernels import table

pytestmark = pytest.mark.native


def test_every_elementwise_op_is_a_primitive_or_has_a_formula():
    assert [op for op, rules in OPS.items() if rules.elementwise and not rules.formula and op not in PRIMITIVES] == []


@pytest.mark.parametrize("op", [op for op, rules in OPS.items() if not rules.internal and op not in integer.NAMES])
def test_each_op_of_the_table(op, script, build):
    inputs, outputs, arrays, generator = [], [], [], np.random.default_rng(0)
    for _, shapes, prepare, attributes in script("tests/graph/test_ops.py")["CASES"][op]:
        nodes = [ks.Node("input", (), {}, shape, OPS[op].takes or "float32") for shape in shapes]
        inputs += nodes
        outputs.append(apply(op, *nodes, **attributes))
        arrays += [np.asarray(prepare(generator.normal(size=(2, *node.shape))), node.dtype) for node in nodes]
    build(ks.Network.from_graph(inputs, outputs), flags=["-O0"]).check(*arrays)


@pytest.mark.parametrize("width", [1, 4, 7, 16, 23, 52])
def test_products_of_any_width(width, build, shaken):
    build(shaken(ks.Network([5, width, 3], "elu", "softmax", seed=0, dropout=0.5)), flags=["-O2"]).check()


def test_convolutions_pooling_and_normalisation(build, shaken):
    x = ks.Input((11, 9, 4))
    h = ks.relu(ks.BatchNorm()(ks.Conv2D(18, (3, 2), stride=(2, 1), padding="same")(ks.Pad(1, "reflect")(x))))
    h = ks.PReLU()(ks.Conv2D(36, 2, dilation=2, groups=18)(h))
    h = ks.AveragePool2D(2, padding=1)(ks.MaxPool2D(2, ceil_mode=True)(ks.Conv2D(6, 1, groups=2)(h)))
    build(shaken(ks.Network.from_graph(x, [ks.LayerNorm()(ks.Flatten()(h)), ks.GlobalMaxPool()(h)], seed=0))).check()


def test_the_steps_of_a_sequence_share_their_code(build, shaken):
    def program(steps):
        x = ks.Input((steps, 3))
        h = ks.LSTM(5, sequences=True, bidirectional=True)(x)
        return build(shaken(ks.Network.from_graph(x, ks.GRU(4)(h), seed=0)))

    short, long = program(4), program(12)
    long.check()
    assert long.text.count("MODEL_STEP void") == short.text.count("MODEL_STEP void")


def test_long_sums_keep_their_accuracy(build):
    x = ks.Input(200_000)
    program = build(ks.Network.from_graph(x, [x.mean(-1), x @ np.full((200_000, 2), 0.3), ks.log_softmax(x)[:, :3]]))
    rows = np.full((1, 200_000), 0.1)
    rows[0, 0] = 1
    expected = rows.mean(), 0.3 * rows.sum(), rows[0, :3] - np.log(np.exp(rows).sum())
    for got, wanted in zip(program.predict(rows), expected, strict=True):
        np.testing.assert_allclose(got[0], wanted, rtol=1e-6)


def test_tanh_is_within_a_few_rounding_steps_and_never_past_one(build):
    x = ks.Input(2000)
    half = np.float32([0, np.inf, *np.geomspace(1e-30, 1e30, 198), *np.linspace(0, 10, 800)])
    row = np.concatenate([half, -half])
    ((got,),) = build(ks.Network.from_graph(x, ks.tanh(x))).predict([row])
    np.testing.assert_allclose(got, np.tanh(np.float64(row)), rtol=6e-7)
    assert np.abs(got).max() == 1


def test_tanh_has_the_bits_of_the_executors_scalar_kernel(build):
    """Each has the coefficients written out, and this keeps them the same."""
    x, row, before = ks.Input(4001), np.linspace(-10, 10, 4001), (table.isa(), table.integer_isa())
    table.use("scalar")
    try:
        net = ks.Network.from_graph(x, ks.tanh(x))
    finally:
        table.use(*before)
    ((got,),) = build(net, flags=["-O1", "-ffp-contract=off"]).predict([row])
    np.testing.assert_array_equal(got, net.predict(row))


def test_a_sum_of_two_integer_layers_stores_no_int32(build, shaken):
    x = ks.Input((500, 1))
    net = shaken(ks.Network.from_graph(x, ks.Dense(8)(x) + ks.Dense(8)(x), seed=0))
    program = build(ks.quantize(net, np.random.default_rng(0).normal(size=(20, 500, 1))))
    program.check()
    assert program.constants["ARENA_BYTES"] < 2 * 500 * 8


def test_nans_and_infinities_go_where_they_do_in_python(build):
    x = ks.Input(3)
    pooled = ks.MaxPool1D(3)(x.reshape(-1, 3, 1))
    outputs = [
        ks.relu(x),
        ks.tanh(x),
        x.max(-1),
        x.apply("argmax"),
        ks.softmax(x),
        pooled,
        x + np.array([np.inf, -np.inf, np.nan]),
    ]
    rows = [[1, np.nan, 2], [np.nan, 5, np.nan], [-np.inf, 0, -np.inf], [2, np.inf, 1], [3, 3, -1]]
    build(ks.Network.from_graph(x, outputs)).check(np.float32(rows))


def test_outputs_that_take_no_arithmetic_and_an_unread_input(build):
    x, unread = ks.Input(4), ks.Input(2)
    y = x * 2
    build(ks.Network.from_graph([x, unread], {"a": x, "b": y, "c": y, "d": y[:, ::-1]})).check()


def test_every_integer_op_is_bit_identical(build, integer_cnn):
    ops = {node.op for node in integer_cnn._model.graph.nodes}
    assert integer.NAMES - ops == {"to_signed", "to_unsigned"}  # which predict_int8 adds
    program = build(integer_cnn, flags=["-O2"])
    assert "predict_int8" in program.entries
    (rows,) = program.rows(40)
    rows[1, 2, 3, 0], rows[2], rows[3, 0] = np.nan, 1e30, -np.inf
    program.check(rows)


@pytest.mark.parametrize("sizes", [[16, 8, 4], [5, 9, 1]])
def test_quantizing_never_fuses_its_two_steps(sizes, build, shaken):
    small = ks.quantize(shaken(ks.Network(sizes, seed=0)), np.random.default_rng(0).normal(size=(50, sizes[0])))
    scale, zero_point = small.input_scales["input"]
    edges = np.float32((np.arange(-128, 127) - zero_point + 0.5) * scale)
    near = (edges.view(np.int32)[:, None] + np.arange(-4, 5, dtype=np.int32)).view(np.float32)
    program = build(small, flags=["-O2", "-ffp-contract=fast", *["-mfma"] * ks.isa().startswith("avx")])
    program.check(np.repeat(near.reshape(-1, 1), sizes[0], 1))


def test_a_partly_quantized_network_takes_real_values_only(build, shaken):
    rows = np.random.default_rng(0).normal(size=(50, 6))
    program = build(ks.quantize(shaken(ks.Network([6, 9, 3], seed=0)), rows, keep_float=["dense1"]))
    assert list(program.entries) == ["predict"]
    program.check()


def test_state_is_carried_as_a_stream_carries_it(build, shaken):
    x, h, c, late = ks.Input(3, "x"), ks.Input(5, "h"), ks.Input(5, "c"), ks.Input(5, "late")
    y, new_h, new_c = ks.LSTM(5).with_state(x, h, c)
    outputs = {"new_h": new_h, "y": ks.Dense(2)(y + late), "new_c": new_c, "new_late": h}
    net = shaken(ks.Network.from_graph([h, x, c, late], outputs, seed=0))
    state = {"new_c": "c", "new_h": "h", "new_late": "late"}
    frames, stream = np.random.default_rng(0).normal(size=(20, 3)), net.stream(state)
    (got,) = build(net, state=state).predict(frames)
    np.testing.assert_allclose(got, [stream.step(frame) for frame in frames], rtol=0, atol=1e-6)
