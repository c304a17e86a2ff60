"""A network of a hundred million parameters. Each limit on memory is a multiple of the size of its weights."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kestrel as ks

SIZES = [4096, 8192, 8192, 10]
PARAMETERS = sum((m + 1) * n for m, n in itertools.pairwise(SIZES))
BYTES = 4 * PARAMETERS
RATE = 1e-3


def activations(weights, x):
    """Of each layer, in float64."""
    values = [x.astype(np.float64)]
    for i in range(0, len(weights), 2):
        sums = values[-1] @ weights[i] + weights[i + 1]
        values.append(np.tanh(sums) if i + 2 < len(weights) else sums)
    return values


def assert_one_step_apart(before, after, x, y):
    """By plain gradient descent on the summed squared error."""
    *inputs, output = activations(before, x)
    error = 2 * (output - y)
    for layer, h in reversed(list(enumerate(inputs))):
        for i, gradient in ((2 * layer, h.T @ error), (2 * layer + 1, error.sum(0))):
            assert np.abs((before[i] - after[i]) / RATE - gradient).max() < 1e-3 * np.abs(gradient).max()
        error = error @ before[2 * layer].T * (1 - h * h)


def test_it_predicts_trains_saves_and_loads(peak_under, tmp_path):
    assert PARAMETERS > 100_000_000
    rng, path = np.random.default_rng(0), tmp_path / "net.safetensors"
    x, y = rng.standard_normal((32, SIZES[0]), np.float32), rng.standard_normal((32, SIZES[-1]), np.float32)
    with peak_under(3.2 * BYTES, f"build, with {BYTES / 1e6:.0f} MB of weights"):
        net = ks.Network(SIZES, "tanh", seed=0)
    assert net.arena_bytes < 1.01 * BYTES + ks.threads() * 2**23
    with peak_under(0.1 * BYTES, "predict"):
        row, batch = net.predict(x[0]), net.predict(x)
    with peak_under(2.2 * BYTES, "get_weights"):
        before = net.get_weights()
    expected = activations(before, x)[-1]
    assert_allclose(batch, expected, atol=1e-4)
    assert_allclose(row, expected[0], atol=1e-4)

    with peak_under(2.2 * BYTES, "evaluate"):
        assert net.evaluate(x, y, loss="sse").loss == pytest.approx(((expected - y) ** 2).sum(), rel=1e-5)
    with peak_under(0.2 * BYTES, "a step of SGD"):
        net.fit(x, y, loss="sse", optimizer=ks.SGD(RATE), epochs=1, progress=False)
    assert_one_step_apart(before, net.get_weights(), x, y)
    del before

    with peak_under(3.2 * BYTES, "save"):
        net.save(path)
    assert path.stat().st_size < 1.001 * BYTES
    with peak_under(3.2 * BYTES, "load"):
        loaded = ks.load(path)
    assert_array_equal(loaded.predict(x), net.predict(x))
    del loaded

    with peak_under(2.2 * BYTES, "a step of Adam"):
        net.fit(x, y, optimizer=ks.Adam(1e-6), epochs=1, progress=False)
    with peak_under(3.2 * 3 * BYTES, "save with Adam's moments"):
        net.save(path)
    with peak_under(3.2 * 3 * BYTES, "load with Adam's moments"):
        loaded = ks.load(path)
    path.unlink()
    for each in (net, loaded):
        each.fit(x, y, epochs=1, progress=False)
    assert_array_equal(loaded.predict(x), net.predict(x))
