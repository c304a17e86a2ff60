"""gradcheck passes right gradients and catches slightly wrong ones."""

import numpy as np
import pytest

import kestrel as ks
from kestrel.functions import ACTIVATIONS
from kestrel.graph.node import OPS

LOSSES = [
    ("linear", "mse"),
    ("linear", "sse"),
    ("linear", "mae"),
    ("linear", "huber"),
    ("softmax", "cross_entropy"),
    ("sigmoid", "binary_cross_entropy"),
]


def problem(seed, activation="relu", output="linear", rows=6):
    generator = np.random.default_rng(seed)
    net = ks.Network([3, 5, 4, 3], activation, output, seed=seed)
    return net, generator.normal(size=(rows, 3)), np.eye(3)[generator.integers(0, 3, rows)]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("output", "loss"), LOSSES)
def test_right_gradients_pass(activation, output, loss):
    for seed in range(2):
        report = ks.gradcheck(*problem(seed, activation, output), loss=loss, entries=8, seed=seed)
        assert report.ok, report


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "elu"])
def test_kinks_at_exactly_zero_pass(activation):
    for seed in range(15):
        net, x, y = problem(seed, activation)
        x[:3], y[0] = 0, 0  # biases start at zero, so these rows sit on every kink, and the first on the loss's too
        report = ks.gradcheck(net, x, y, loss="mae", entries=8)
        assert report.ok, report


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(("output", "loss"), LOSSES)
def test_a_network_trained_to_convergence_passes(activation, output, loss):
    for seed in range(4):
        net, x, y = problem(seed, activation, output)
        net.fit(x, y, loss=loss, optimizer=ks.Adam(0.03, schedule=ks.CosineDecay(3000)), epochs=3000, progress=False)
        report = ks.gradcheck(net, x, y, entries=8)
        assert report.ok, report


def test_a_parameter_whose_true_gradient_is_zero_passes():
    for seed in range(60):
        generator, x = np.random.default_rng(seed), ks.Input(3)
        net = ks.Network.from_graph(x, ks.softmax(x + ks.Dense(1)(x)), seed=seed)  # softmax ignores a shift
        report = ks.gradcheck(net, 4 * generator.normal(size=(1, 3)), [seed % 3], loss="sse")
        assert report.ok, report


@pytest.mark.parametrize("op", ["relu", "tanh", "gelu", "matmul", "cross_entropy"])
def test_a_gradient_that_is_one_percent_wrong_is_caught(op, monkeypatch):
    right = OPS[op].gradient
    monkeypatch.setitem(OPS, op, OPS[op]._replace(gradient=lambda *arguments: right(*arguments) * 1.01))
    for seed in range(4):
        report = ks.gradcheck(*problem(seed, op if op in ACTIVATIONS else "relu", "softmax"), entries=8)
        assert not report
        assert 0.009 < report.max_error < 0.04
        assert 1.009 < report.backprop / report.finite_difference < 1.04


def test_the_report_names_the_wrong_parameter_and_nothing_changes(monkeypatch):
    right = OPS["tanh"].gradient
    monkeypatch.setitem(OPS, "tanh", OPS["tanh"]._replace(gradient=lambda *arguments: right(*arguments) * 1.01))
    x = ks.Input(3)
    net = ks.Network.from_graph(x, ks.Dense(3)(x) + ks.tanh(ks.Dense(3, bias=False, name="bent")(x)), seed=0)
    before = net.get_weights()
    assert ks.gradcheck(net, *problem(0)[1:]).parameter == "bent.weight"
    np.testing.assert_equal(net.get_weights(), before)


def test_a_residual_network_with_dropout_and_labels_passes(isa):
    x, shared = ks.Input(3), ks.Dense(3)
    net = ks.Network.from_graph(x, ks.softmax(shared(x + ks.dropout(ks.relu(shared(x)), 0.5))), seed=0)
    _, rows, y = problem(0, rows=200)
    assert ks.gradcheck(net, rows, y.argmax(1)).ok
