"""Losses as evaluate reports them, against float64 NumPy."""

import numpy as np
import pytest

import kestrel as ks


def identity(width, output="linear"):
    net = ks.Network([width, width], output=output)
    net.set_weights([np.eye(width), np.zeros(width)])
    return net


@pytest.mark.parametrize(
    ("loss", "wanted"),
    [
        ("mse", lambda e: np.mean(e**2)),
        ("sse", lambda e: np.sum(e**2)),
        (lambda z, t: 3 * abs(z - t).mean(), lambda e: 3 * np.abs(e).mean()),
        (lambda z, t: abs(z - t).sum() / 4, lambda e: np.abs(e).sum() / 4),
        (lambda z, t: abs(z - t).sum(1), lambda e: np.abs(e).sum(1).mean()),
        (lambda z, t: ks.sqrt(((z - t) ** 2).mean()), lambda e: np.sqrt(np.mean(e**2))),
        (lambda z, t: abs(z - t).max(), lambda e: np.abs(e).max()),
        (lambda z, t: abs(z - t).mean() ** 2, lambda e: np.abs(e).mean() ** 2),
        (lambda z, t: abs(z - t).sum() + 1, lambda e: np.abs(e).sum() + 1),
        (lambda z, t: (z - t - (z - t).mean(0)) ** 2, lambda e: e.var(0).mean()),
    ],
)
def test_a_loss_is_that_of_all_the_data_however_it_is_tiled(loss, wanted):
    x = np.random.default_rng(0).normal(1, 1, (500, 3)) * np.arange(500)[:, None] / 100
    net, y = identity(3), np.ones_like(x)
    assert net.evaluate(x, y, loss=loss).loss == pytest.approx(wanted(x - y), rel=1e-5)
    history = net.fit(x[:9], y[:9], loss=loss, optimizer=ks.SGD(0), epochs=1, validation=(x, y), progress=False)
    assert history.val_loss == pytest.approx([wanted(x - y)], rel=1e-5)


@pytest.mark.parametrize("size", [100, 1e10, 1e38, float(np.finfo(np.float32).max)])
@pytest.mark.parametrize("output", ["linear", "softmax"])
def test_cross_entropy_is_finite_for_any_finite_logits(output, size, isa):
    net, x = identity(3, output), [[size, -size, 0]] * 3
    assert net.evaluate(x, [0, 0, 0], loss="cross_entropy").loss == 0
    assert net.evaluate(x, [2, 2, 2], loss="cross_entropy").loss == pytest.approx(size)
    assert size <= net.evaluate(x, [1, 1, 1], loss="cross_entropy").loss <= 2.001 * size
    np.testing.assert_allclose(net.gradients(x, [1, 1, 1], loss="cross_entropy")[1], [1, -1, 0], atol=1e-6)


@pytest.mark.parametrize("size", [100, 3e38])
def test_binary_cross_entropy_is_finite_for_any_finite_logits(size):
    net, x = identity(1, "sigmoid"), [[size], [-size]]
    assert net.evaluate(x, [1, 0]) == (pytest.approx(0), 1)
    assert net.evaluate(x, [0, 1]) == (pytest.approx(size), 0)


def test_costs_are_summed_in_double():
    x = np.full((1_000_000, 1), 0.1, np.float32)
    assert identity(1).evaluate(x, x * 0, loss="mae").loss == pytest.approx(float(x[0, 0]), rel=1e-9)


def test_accuracy_is_for_classifiers_only():
    x = np.random.default_rng(0).normal(size=(200, 3))
    labels = np.arange(200) % 3
    for y in (labels, labels[:, None], np.eye(3)[labels]):
        assert identity(3, "softmax").evaluate(x, y).accuracy == np.mean(x.argmax(1) == labels)
    assert identity(3).evaluate(x, x).accuracy is None


def test_cross_entropy_needs_an_axis_of_classes():
    x = ks.Input(2)
    for output in (ks.Dense(1)(x), ks.Dense(3)(x).sum(1), ks.Dense(3)(x).T, ks.sigmoid(ks.Dense(3)(x))):
        with pytest.raises(ValueError, match="binary_cross_entropy"):
            ks.Network.from_graph(x, output).evaluate([[1, 2], [3, 4]], [0, 1], loss="cross_entropy")


def test_a_custom_loss_reads_its_variables_at_each_call():
    net, scale = identity(1), [1]

    def loss(z, t):
        return z * scale[0]

    assert net.evaluate([[2]], [0], loss=loss).loss == 2
    scale[0] = 5
    assert net.evaluate([[2]], [0], loss=loss).loss == 10
