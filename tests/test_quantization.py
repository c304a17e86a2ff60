"""Quantized networks stay close to the float ones, say where they do not, and give the same bits everywhere."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import kestrel as ks
from kestrel.checkpoint import capture
from kestrel.functions import ACTIVATIONS
from kestrel.graph import file, passes, reference
from kestrel.graph.node import topological_order
from kestrel.kernels import table

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
ROWS = np.random.default_rng(0).normal(size=(200, 16)).astype(np.float32)
IMAGES = np.random.default_rng(1).normal(size=(48, 8, 8, 4)).astype(np.float32)


def built(function, shape=(8, 8, 4), **options):
    """With every bias and statistic away from its starting value."""
    x, rng = ks.Input(shape, **options), np.random.default_rng(0)
    net = ks.Network.from_graph(x, function(x), seed=0)
    net.set_weights([w + rng.uniform(-0.3, 0.3, w.shape) * (w.ndim == 1) for w in net.get_weights()])
    return net


def changed(change, sizes=(16, 32, 32, 4)):
    net = ks.Network(sizes, seed=0)
    weights = net.get_weights()
    change(weights)
    net.set_weights(weights)
    return net


def error(small, net, x):
    expected = net.predict(x).astype(np.float64)
    return np.linalg.norm(small.predict(x) - expected) / max(np.linalg.norm(expected), 1e-30)


def float_ops(small):
    return [line.split(" (float)")[0].split()[-1] for line in small.summary().splitlines() if "(float)" in line]


def flat(x):
    return x.reshape(x.shape[0], -1)


def conv(x, **options):
    return ks.relu(ks.Conv2D(4, 3, padding="same", **options)(x))


def everything(x):
    h = ks.relu(x + ks.Conv2D(4, 3, padding="same")(conv(x, groups=4)))
    h = ks.concatenate([ks.MaxPool2D(3, 2, "same")(h), ks.AveragePool2D(3, 2, "same")(ks.tanh(h))])
    return ks.softmax(ks.Dense(7)(ks.gelu(ks.Dense(70)(flat(h))) + ks.Dense(70)(ks.GlobalAveragePool()(h))))


def cnn(x):
    h = ks.MaxPool2D()(ks.relu(ks.Conv2D(8, 3)(x.reshape(-1, 28, 28, 1))))
    h = ks.MaxPool2D()(ks.relu(ks.Conv2D(32, 3)(h)))
    return ks.softmax(ks.Dense(10)(ks.relu(ks.Dense(128)(flat(h)))))


def check_accuracy(net, data, rows, floor, allowed):
    (x, y), test = data
    net.fit(x[:rows], y[:rows], optimizer=ks.Adam(3e-3), epochs=1, batch_size=64, progress=False)
    small = ks.quantize(net, x[:500])
    accuracy = net.evaluate(*test).accuracy
    assert accuracy > floor
    assert small.evaluate(*test).accuracy >= accuracy - allowed
    assert float_ops(small) == ["dequantize"]
    assert small.report.bytes_before == 4 * sum(w.size for w in net.get_weights()) >= 400_000
    assert small.report.bytes_after <= 0.3 * small.report.bytes_before


@pytest.mark.native
def test_mnist_perceptron_keeps_its_accuracy(mnist):
    check_accuracy(ks.Network([784, 128, 10], output="softmax", seed=0), mnist, 60_000, 0.95, 0.002)


@pytest.mark.native
def test_mnist_cnn_keeps_its_accuracy(mnist):
    x = ks.Input(784)
    check_accuracy(ks.Network.from_graph(x, cnn(x), seed=0), mnist, 30_000, 0.96, 0.002)


@pytest.mark.native
@pytest.mark.skipif(not FASHION.is_dir(), reason=f"needs Fashion-MNIST in {FASHION}")
def test_fashion_mnist_cnn_keeps_its_accuracy():
    x = ks.Input(784)
    check_accuracy(ks.Network.from_graph(x, cnn(x), seed=0), ks.datasets.mnist(FASHION), 30_000, 0.8, 0.005)


INTEGER = {
    "convolution": conv,
    "depthwise": lambda x: conv(x, groups=4),
    "groups": lambda x: conv(x, groups=2),
    "max pool": lambda x: ks.MaxPool2D(3, 2, "same")(conv(x)),
    "average pool": lambda x: ks.AveragePool2D()(conv(x)),
    "padded average pool": lambda x: ks.AveragePool2D(3, 1, "same")(conv(x)),
    "global pools": lambda x: ks.GlobalAveragePool()(conv(x)) + ks.GlobalMaxPool()(conv(x)),
    "pool first": lambda x: conv(ks.AveragePool2D()(x)),
    "mean of channels": lambda x: conv(x).mean(-1),
    "residual from the input": lambda x: ks.relu(x + ks.Conv2D(4, 3, padding="same")(conv(x))),
    "batch norm before relu": lambda x: ks.relu(ks.BatchNorm()(ks.Conv2D(4, 3)(x))),
    "batch norm after relu": lambda x: ks.BatchNorm()(conv(x)),
    "factors before a reshape": lambda x: flat(conv(x) * np.array([1, -2, 0.5, 1])) + 1,
    "concatenation": lambda x: ks.concatenate([x, conv(x)]),
    "scaled input": lambda x: conv(x / 3 - 0.5),
    "reflection and dropout": lambda x: ks.dropout(conv(ks.Pad(1, "reflect")(x)), 0.5),
    "softmax on another axis": lambda x: ks.softmax(conv(x), 1),
}


@pytest.mark.parametrize("case", INTEGER)
def test_op_is_integer_and_close(case):
    net = built(lambda x: ks.Dense(5)(flat(INTEGER[case](x))))
    small = ks.quantize(net, IMAGES)
    assert float_ops(small) == ["dequantize"]
    assert small.predict_int8(np.zeros((8, 8, 4), np.int8)).shape == (5,)
    assert error(small, net, IMAGES) < 0.03
    assert [layer.name for layer in small.report.layers] == [name for name in net.layers if "norm" not in name]


@pytest.mark.parametrize("activation", sorted(ACTIVATIONS.keys() - {"log_softmax"}))
def test_activation_is_integer_and_close(activation):
    net = ks.Network([16, 32, 4], activation, activation, seed=0)
    small = ks.quantize(net, ROWS)
    assert float_ops(small) == ["dequantize"]
    assert small.report.error == pytest.approx(error(small, net, ROWS), rel=1e-3)
    assert small.report.error < 0.03


@pytest.fixture(scope="module", params=["ordinary", "extreme"])
def exact(request):
    """A fully integer network, rows for it, and their outputs by exact arithmetic in NumPy."""
    net, x = built(everything), IMAGES
    if request.param == "extreme":
        net.set_weights([np.sign(w) * np.abs(w).mean() for w in net.get_weights()])
        x = np.sign(x) * 9
    small = ks.quantize(net, x.clip(-4, 4))
    assert float_ops(small) == ["dequantize"]
    graph = small._model.graph
    values = {graph.inputs["input"]: x.astype(np.float64)}
    (output,) = passes.expand(list(graph.outputs.values()))
    reference.evaluate(topological_order([output]), values, len(x), {})
    expected = values[output]
    assert len(np.unique(expected)) > 20
    return pickle.dumps(small), x, expected


@pytest.mark.parametrize("integer", table.integer_available())
def test_bits_are_the_same_on_every_instruction_set(exact, isa, integer):
    pickled, x, expected = exact
    table.use(isa, integer)
    small = pickle.loads(pickled)
    assert f"{isa}, with {integer} for int8" in small.summary()
    np.testing.assert_array_equal(small.predict(x), expected)
    np.testing.assert_array_equal(small.predict(x[3]), expected[3])


@pytest.mark.native
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_bits_are_the_same_on_any_number_of_threads(exact, threads):
    pickled, x, expected = exact
    before = ks.threads()
    ks.set_threads(threads)
    try:
        np.testing.assert_array_equal(
            pickle.loads(pickled).predict(np.tile(x, (50, 1, 1, 1))), np.tile(expected, (50, 1))
        )
    finally:
        ks.set_threads(before)


def test_a_few_wild_rows_do_not_change_the_ranges():
    net, wild = ks.Network([16, 32, 4], seed=0), ROWS[:5].copy()
    wild[:, 3] = [1e4, -1e4, 100, 1e30, 300]
    small = ks.quantize(net, np.concatenate([wild, ROWS]))
    assert (small.report.samples, small.report.outliers) == (205, 5)
    assert small.report.outlier_error > 0.5 > 10 * small.report.error
    assert "on 5 outliers" in str(small.report)
    np.testing.assert_array_equal(small.predict(ROWS), ks.quantize(net, ROWS).predict(ROWS))


@pytest.mark.parametrize("count", [1, 10])
def test_rare_large_rows_are_kept_where_the_others_can_spare_the_room(count):
    net, large, glitch = ks.Network([16, 32, 4], seed=0), 5 * ROWS[:count], 1e4 * ROWS[:1]
    small = ks.quantize(net, np.concatenate([ROWS, large, glitch]))
    assert small.report.outliers == 1
    assert error(small, net, large) < 0.03
    assert error(small, net, ROWS) < 0.06


def test_samples_in_which_every_row_strays_at_some_input():
    inputs = [ks.Input(1, f"x{i}") for i in range(16)]
    net = ks.Network.from_graph(inputs, ks.Dense(4)(ks.concatenate(inputs)), seed=0)
    x = ROWS[:32] + 20 * np.tile(np.eye(16), (2, 1))
    samples = {name: x[:, [i]] for i, name in enumerate(net.inputs)}
    np.testing.assert_allclose(ks.quantize(net, samples).run(samples)["output"], net.run(samples)["output"], atol=0.3)


def test_features_with_scales_of_their_own_are_normalised_in_float_and_hide_no_outlier():
    scales = np.geomspace(1e-3, 1e3, 16)
    net, x = built(lambda x: ks.Dense(4)(ks.tanh(ks.Dense(32)(x / scales))), 16), ROWS * scales
    wild = x.copy()
    wild[:2, 0] = 5
    small = ks.quantize(net, wild)
    assert small.report.outliers == 2
    assert error(small, net, x) < 0.03


def test_parts_of_an_input_with_scales_of_their_own_are_rounded_apart():
    net = built(lambda x: ks.Dense(4)(x[:, :8] * 1000) + ks.Dense(4)(x[:, 8:]), 16)
    x = ROWS * np.repeat([1e-3, 1], 8)
    assert error(ks.quantize(net, x), net, x) < 0.03


def test_values_outside_the_samples_saturate():
    small = ks.quantize(changed(lambda w: w[0].fill(1), (1, 1)), [[-1], [3]])
    np.testing.assert_allclose(small.predict([[-np.inf], [-9], [1e30], [np.inf]]).ravel(), [-1, -1, 3, 3], atol=0.02)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w[0].fill(0),
        lambda w: w[1].fill(-100),
        lambda w: (w[1].fill(-100), w[3].fill(1e-3)),
        lambda w: w[1].fill(1e6),
        lambda w: w[3].put(0, 1e9),
        lambda w: np.multiply(w[0], 1e15, out=w[0]),
    ],
    ids=["zero weights", "dead", "dead before small biases", "huge biases", "one huge bias", "huge weights"],
)
def test_odd_layer_is_integer_and_close(change):
    net = changed(change)
    small = ks.quantize(net, ROWS)
    assert float_ops(small) == ["dequantize"]
    assert error(small, net, ROWS) < 0.03


def test_layer_whose_sums_are_too_coarse_for_its_result_stays_float():
    net = changed(lambda w: (np.multiply(w[0][:, 0], 1e4, out=w[0][:, 0]), w[1].put(0, -1e6)))
    small = ks.quantize(net, ROWS)
    assert small.report.float_layers == ["dense0"]
    assert error(small, net, ROWS) < 0.03


@pytest.mark.parametrize(
    "tail",
    [
        lambda z: ks.softmax(z + np.array([0, -1e4, 0, 0])),
        lambda z: ks.softmax((z + np.array([0, -1e9, 0, 0])).reshape(-1, 2, 2) / 2),
        lambda z: ks.log(ks.softmax(z * 4)[:, 1:]),
        lambda z: z * 1e35 + 1e35,
    ],
    ids=["mask", "reshaped mask", "log of softmax", "wider than any scale"],
)
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # the report squares 1e35
def test_values_that_levels_cannot_hold_stay_float(tail):
    net = built(lambda x: tail(ks.Dense(4)(x)), 16)
    small, expected = ks.quantize(net, ROWS), net.predict(ROWS)
    assert small.report.float_layers == []
    np.testing.assert_allclose(small.predict(ROWS), expected, rtol=0, atol=0.03 * np.abs(expected).max())


def test_padded_max_pool_straight_after_the_input_is_integer():
    net = built(lambda x: ks.Conv2D(3, 1)(ks.MaxPool2D(3, 2, "same")(x)), IMAGES.shape[1:])
    small = ks.quantize(net, IMAGES)
    assert list(small.input_scales) == list(net.inputs)
    assert error(small, net, IMAGES) < 0.03


def test_ops_that_only_feed_float_ones_are_not_rounded():
    net = built(lambda x: ks.Dense(3)(ks.LayerNorm()(ks.Dense(8)(x))), 16)
    assert ks.quantize(net, ROWS).summary().count("(int8)") == 4  # each layer, and the rounding of its input


def test_keeping_the_worst_layer_in_float_mends_the_error():
    def unbalance(w):  # the second layer's inputs get very different sizes
        w[0][:, 0] *= 200
        w[2][0] /= 200

    net = changed(unbalance)
    small = ks.quantize(net, ROWS)
    assert [layer.alone > 0.2 for layer in small.report.layers] == [True, True, False]
    assert f"Loses most: {small.report.worst}" in str(small.report)
    mended = ks.quantize(net, ROWS, keep_float=["dense0", "dense1"])
    assert error(mended, net, ROWS) < 0.02
    assert "Left in float: dense0, dense1" in str(mended.report)
    assert float_ops(mended).count("dense") == 2


@pytest.mark.parametrize("layer", range(3))
def test_report_finds_the_layer_whose_weights_round_badly(layer):
    def spoil(w):  # a huge weight on an input that is always zero
        w[2 * layer][0] = 30
        if layer:
            w[2 * layer - 1][0] = -100

    x = ROWS * (np.arange(16) > 0)
    net = changed(spoil)
    report = ks.quantize(net, x).report
    assert report.worst == f"dense{layer}"
    assert ks.quantize(net, x, keep_float=[report.worst]).report.error < report.error / 5


def test_report_does_not_count_what_an_activation_flattens_as_error():
    net = built(lambda x: ks.Dense(2)(ks.silu(ks.Dense(32)(x) - np.arange(32) * 3)), 16)
    assert ks.quantize(net, ROWS).report.layers[0].error < 0.03


def test_layer_before_a_batch_norm_can_be_kept():
    net = built(lambda x: ks.Dense(2)(ks.relu(ks.BatchNorm()(ks.Dense(8)(x)))), 16)
    assert ks.quantize(net, ROWS, keep_float=["dense0"]).report.float_layers == ["dense0"]


@pytest.mark.parametrize("kind", [ks.GRU, ks.LSTM])
def test_unrolled_recurrent_layer_stays_float(kind):
    net, x = built(lambda x: ks.Dense(2)(kind(8)(x)), (8, 4)), IMAGES[:, 0]
    small = ks.quantize(net, x)
    assert small.report.float_layers == net.layers[:1]
    assert error(small, net, x) < 0.03


def test_several_inputs_and_outputs():
    a, b = ks.Input(16, "a"), ks.Input(4, "b")
    h = ks.relu(ks.Dense(8)(ks.concatenate([a, b])))
    net = ks.Network.from_graph([a, b], {"p": ks.softmax(ks.Dense(3)(h)), "v": ks.Dense(1)(h)}, seed=0)
    x = {"a": ROWS, "b": ROWS[::-1, :4] * 2}
    small = ks.quantize(net, x)
    q = {name: np.floor(x[name] / scale + 0.5).astype(int) + zero for name, (scale, zero) in small.input_scales.items()}
    levels = small.predict_int8({name: each.clip(-128, 127) for name, each in q.items()})
    for name, (scale, zero) in small.output_scales.items():
        np.testing.assert_allclose(small.run(x)[name], net.run(x)[name], atol=0.1)
        np.testing.assert_allclose(small.run(x)[name], scale * (levels[name].astype(int) - zero), atol=1e-6)


def test_network_with_no_batch_axis():
    net = built(ks.Dense(3), 16, batch=False)
    small = ks.quantize(net, ROWS)
    assert float_ops(small) == ["dequantize"]
    np.testing.assert_allclose(small.predict(ROWS[0]), net.predict(ROWS[0]), atol=0.1)


@pytest.mark.parametrize("name", ["go1_policy", "tron1_policy", "godot_ppo", "mnist_cntk"])
def test_imported_model_shrinks_and_stays_close(name, shared):
    pytest.importorskip("onnx")
    net, rng = ks.load(shared / "models" / f"{name}.onnx"), np.random.default_rng(0)
    x = {name: rng.normal(0, 0.1, (100, *shape[1:])) for name, shape in net.inputs.items()}
    report = ks.quantize(net, x).report
    assert report.float_layers == []
    assert report.bytes_after < 0.3 * report.bytes_before
    assert report.error < 0.1


@pytest.fixture(scope="module")
def small():
    return ks.quantize(ks.Network([16, 32, 4], "tanh", "softmax", seed=0), ROWS * 3)


def test_nan_reaches_its_own_row_only(small):
    x = ROWS.copy()
    x[7, 2] = np.nan
    expected = small.predict(ROWS)
    expected[7] = np.nan
    np.testing.assert_array_equal(small.predict(x), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_predict_takes_integers_as_real_values(small, dtype):
    x = np.abs(ROWS * 2).astype(dtype)
    np.testing.assert_array_equal(small.predict(x), small.predict(x.astype(np.float32)), strict=True)


def test_predict_int8_lies_in_the_networks_block_and_shares_its_weights():
    small = ks.quantize(ks.Network([16, 512, 512, 4], "tanh", "softmax", seed=0), ROWS)
    q, worker, levels = (ROWS * 30).astype(np.int8), small.context(), small._model.levels
    assert (small.arena.used, worker.arena.used) == (small.arena_bytes, worker.arena_bytes)
    assert worker.arena_bytes == small.arena_bytes - small._model.plan.fixed_bytes
    assert levels.program_bytes(0) == 0 < levels.program_bytes(1)
    (scale, zero_point), (step, zero) = small.input_scales["input"], small.output_scales["output"]
    expected = np.rint(small.predict((q.astype(int) - zero_point) * scale) / step) + zero
    for each in (small, worker):
        np.testing.assert_array_equal(each.predict_int8(q), expected)


def test_predict_int8_writes_to_out(small):
    q, out = (ROWS * 30).astype(np.int8), np.empty((200, 4), np.int8)
    assert small.predict_int8(q, out) is out
    np.testing.assert_array_equal(out, small.predict_int8(q.tolist()))


@pytest.mark.parametrize(
    ("q", "out", "message"),
    [
        (ROWS, None, "signed integer levels, got float32"),
        (np.zeros(16, np.uint8), None, "got uint8"),
        (np.full(16, 128), None, "-128 to 127"),
        (np.zeros(15, np.int8), None, "shape"),
        (np.zeros(16, np.int8), np.zeros(4, np.float32), "int8"),
    ],
)
def test_predict_int8_checks_its_arguments(small, q, out, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small.predict_int8(q, out)


def test_predict_int8_needs_a_fully_integer_network():
    net = ks.Network([16, 8, 4], seed=0)
    with pytest.raises(ValueError, match=r"ks\.quantize"):
        net.predict_int8(np.zeros(16, np.int8))
    with pytest.raises(ValueError, match=r"in float: .*matmul"):
        ks.quantize(net, ROWS, keep_float=["dense1"]).predict_int8(np.zeros(16, np.int8))


@pytest.mark.parametrize(
    ("samples", "keep", "message"),
    [
        (ROWS[0], [], r"must have \(n, 16\)"),
        (ROWS[:0], [], "n from 1 up"),
        (np.where(np.arange(200)[:, None] == 9, np.nan, ROWS), [], "row 9 .* not finite"),
        ({"x": ROWS}, [], "keys"),
        (ROWS, ["dense7"], r"dense7.*dense0"),
        (ROWS, ["dense0"], "nothing to quantize"),
    ],
)
def test_quantize_checks_its_arguments(samples, keep, message):
    with pytest.raises(ValueError, match=message):
        ks.quantize(ks.Network([16, 4], seed=0), samples, keep_float=keep)


def test_quantized_network_is_not_trained_or_quantized_again(small):
    with pytest.raises(ValueError, match="cannot be trained"):
        small.fit(ROWS, np.zeros(200, int))
    with pytest.raises(ValueError, match="already"):
        ks.quantize(small, ROWS)


def test_saved_and_pickled_networks_give_the_same_bits(tmp_path):
    small = ks.quantize(built(everything), IMAGES)
    small.save(tmp_path / "small.safetensors")
    for again in (ks.load(tmp_path / "small.safetensors"), pickle.loads(pickle.dumps(small)), small.context()):
        np.testing.assert_array_equal(again.predict(IMAGES), small.predict(IMAGES))
        assert (again.input_scales, again.output_scales) == (small.input_scales, small.output_scales)
        assert again.summary().splitlines()[:-2] == small.summary().splitlines()[:-2]
    assert pickle.loads(pickle.dumps(small)).report == small.report


@pytest.mark.parametrize(
    ("op", "key", "value", "message"),
    [
        ("quantize", "scale", 0.0, "scale"),
        ("dequantize", "zero_point", 256, "0 to 255"),
        ("integer_matmul", "high", -1, "0 to 255"),
        ("integer_softmax", "one", 0, "0 to 255"),
        ("integer_matmul", 4, 0, "shifts"),
        ("integer_matmul", 4, 23, "shifts"),
        ("integer_matmul", 3, -1, "multipliers"),
        ("integer_softmax", 1, 0, "exponentials"),
        ("integer_softmax", 1, 2**30, "exponentials"),
    ],
)
def test_inconsistent_integer_graph_is_refused(small, op, key, value, message, tmp_path):
    metadata, tensors = capture(small._model, False)
    graph = json.loads(metadata["graph"])
    node = next(node for node in graph["nodes"] if node["op"] == op)
    if isinstance(key, str):
        node["attributes"][key] = value
    else:
        name = f"constant/{node['inputs'][key]}"
        tensors[name] = np.full_like(tensors[name], value)
    contents = file.Contents(metadata | {"graph": json.dumps(graph)}, tensors)
    contents.metadata["checksum"] = file._checksum(contents)
    file.write(contents, tmp_path / "bad.safetensors")
    with pytest.raises(ks.FormatError, match=message):
        ks.load(tmp_path / "bad.safetensors")


def test_the_worst_layer_of_a_deep_network_is_found_without_trying_them_all():
    net, rng = ks.Network([16] * 41, "linear", seed=0), np.random.default_rng(0)
    weights = [np.linalg.qr(rng.normal(size=w.shape))[0] if w.ndim == 2 else w for w in net.get_weights()]
    weights[60][:, 0] *= 50  # one unit of dense30 takes nearly all of the range
    weights[62][0] /= 50
    net.set_weights(weights)
    report = ks.quantize(net, rng.normal(size=(100, 16))).report
    assert report.worst in ("dense30", "dense31")
    assert sum(layer.alone is not None for layer in report.layers) == 24 < len(report.layers)
    assert "dense39" in str(report)
