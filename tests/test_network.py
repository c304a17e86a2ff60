"""Building networks from sizes and layers, and reading and writing their weights."""

import collections

import numpy as np
import pytest

import kestrel as ks


@pytest.mark.parametrize(("init", "bound"), [("xavier", (6 / 500) ** 0.5), ("he", (6 / 300) ** 0.5)])
def test_weights_start_uniform_and_biases_at_zero(init, bound):
    weight, bias = ks.Network([300, 200], init=init, seed=0).get_weights()
    assert np.abs(weight).max() <= bound * 1.000001
    np.testing.assert_allclose(np.quantile(weight, [0, 0.25, 0.5, 0.75, 1]) / bound, [-1, -0.5, 0, 0.5, 1], atol=0.02)
    assert not bias.any()


def test_the_seed_decides_the_weights():
    a, b, c, d, e = (ks.Network([5, 5], seed=seed).get_weights()[0].tobytes() for seed in (0, 0, 1, None, None))
    assert a == b
    assert len({a, c, d, e}) == 4


def test_sizes_and_layers_make_the_same_network():
    x, rows = ks.Input(4), np.random.default_rng(0).normal(size=(5, 4))
    built = ks.Network.from_graph(x, ks.softmax(ks.Dense(3)(ks.relu(ks.Dense(8)(x)))), seed=0)
    net = ks.Network([4, 8, 3], output="softmax", seed=0)
    np.testing.assert_array_equal(built.predict(rows), net.predict(rows))
    w0, b0, w1, b1 = net.get_weights()
    e = np.exp(np.maximum(rows @ w0 + b0, 0) @ w1 + b1)
    np.testing.assert_allclose(net.predict(rows), e / e.sum(1, keepdims=True), rtol=1e-5)
    assert (net.inputs, net.outputs) == ({"input": (None, 4)}, {"output": (None, 3)})


def test_weights_go_in_and_out_as_copies(isa):
    net = ks.Network([3, 131, 2])
    given = [np.random.default_rng(0).normal(size=w.shape).astype(np.float32) for w in net.get_weights()]
    wanted = [w.copy() for w in given]
    net.set_weights(given)
    for array in given + net.get_weights():
        array[...] = 0
    np.testing.assert_equal(net.get_weights(), wanted)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([np.ones((2, 3))], "got 1 arrays.*has 2"),
        ([np.ones((3, 2)), np.ones(3)], r"weights\[0\] has shape \(3, 2\).*transpose"),
        ([np.ones((2, 3)), [0, np.nan, 0]], r"dense0.bias\[1\] is nan"),
        ([np.ones((2, 3)), [0, 0, 1e39]], r"dense0.bias\[2\] is 1e\+39"),
    ],
)
def test_bad_weights_are_refused_whole(weights, message):
    net = ks.Network([2, 3])
    before = net.get_weights()
    with pytest.raises(ValueError, match=message):
        net.set_weights(weights)
    np.testing.assert_equal(net.get_weights(), before)


def test_the_summary_counts_shared_and_frozen_layers_once():
    x, shared = ks.Input(4), ks.Dense(4, name="twice")
    net = ks.Network.from_graph(x, ks.Dense(2, bias=False, trainable=False)(shared(ks.relu(shared(x)))))
    assert net.layers == ["twice", "dense0"]
    assert all(part in net.summary() for part in ("shared", "frozen 8", "Parameters: 28", f"{net.arena_bytes:,} bytes"))


def test_a_layer_applies_to_the_last_axis_of_any_shape():
    x, rows = ks.Input((5, 4)), np.random.default_rng(0).normal(size=(3, 5, 4))
    net = ks.Network.from_graph(x, ks.softmax(ks.Dense(3)(x)), seed=0)
    labels = rows[..., :3].argmax(-1)
    net.fit(rows, labels, optimizer=ks.Adam(0.1), epochs=200, progress=False)
    assert net.evaluate(rows, labels).accuracy == np.mean(net.predict(rows).argmax(-1) == labels) == 1


X = ks.Input(4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ks.Network([4]), "sizes must list"),
        (lambda: ks.Network(4), "sizes must list"),
        (lambda: ks.Network([4, 0]), "at least 1, got 0"),
        (lambda: ks.Network([4, 2.5]), "whole number, got 2.5"),
        (lambda: ks.Network([4, 2], "rely"), "'relu'.*got 'rely'"),
        (lambda: ks.Network([4, 2], init="zeros"), "'he'; got 'zeros'"),
        (lambda: ks.Network([4, 2], dropout=1), "below 1, got 1"),
        (lambda: ks.Network([10**6, 10**6]), "elements"),
        (lambda: ks.Network([4, 2]).freeze("first"), r"no layer 'first'.*\['dense0'\]"),
        (lambda: ks.Network([4, 2]).freeze(["dense0"]), "no layer"),
        (lambda: ks.Dense(2)(np.ones(3)), "takes an Input"),
        (
            lambda: [layer(x) for layer in [ks.Dense(2)] for x in (X, ks.Input(5))],
            r"weight is \(4, 2\), and now must be \(5, 2\)",
        ),
        (lambda: ks.Network.from_graph(X, X + ks.Input(4)), "not among the network's inputs"),
        (lambda: ks.Network.from_graph(X, X - X.mean(0)), "mixes the rows"),
        (lambda: ks.Network.from_graph(X, ks.Dense(2, name="a")(ks.Dense(2, name="a")(X))), "2 layers are named 'a'"),
        (lambda: X + ks.Input(5), "do not broadcast"),
        (lambda: X * ks.Value(2.0), "Value cannot be combined"),
        (lambda: ks.SGD(-1), "learning_rate must be at least 0"),
        (lambda: ks.SGD(np.nan), "learning_rate.*got nan"),
        (lambda: ks.SGD(0.1, 1), "momentum.*below 1"),
        (lambda: ks.Adam(epsilon=0), "epsilon must be above 0"),
        (lambda: ks.Adam(clip_norm=0), "clip_norm must be above 0"),
        (lambda: ks.Adam(schedule="cosine"), "schedule must be.*got 'cosine'"),
        (lambda: ks.Huber(0), "delta must be above 0"),
        (lambda: ks.StepDecay(0), "every must be at least 1"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_an_optimizer_cannot_be_changed_with_no_effect():
    with pytest.raises(AttributeError, match="pass a new one"):
        ks.SGD().learning_rate = 1


@pytest.mark.parametrize("mapping", [dict, collections.OrderedDict, collections.UserDict])
def test_predict_takes_any_mapping_as_run_does(mapping):
    net = ks.Network([2, 1])
    net.set_weights([[[1], [2]], [3]])
    assert net.predict(mapping(input=[1, 1]))["output"].tolist() == [6]


def test_an_int32_input_keeps_its_values():
    x = ks.Node("input", (), {}, (3,), "int32")
    net = ks.Network.from_graph(x, x.apply("to_float"))
    for dtype in ("int16", "int32", ">i4", "int64"):
        assert net.predict(np.array([-1, 2, 1000], dtype)).tolist() == [-1, 2, 1000]
    for wrong in ([0.5, 1, 2], [2**31, 1, 2]):
        with pytest.raises(ValueError, match="fit in int32"):
            net.predict(wrong)
