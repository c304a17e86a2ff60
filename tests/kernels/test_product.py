"""Every path of the product kernels, reached through networks, against a forward and backward pass in float64."""

import numpy as np
import pytest

import kestrel as ks

ACTIVATIONS = {  # the function, and its slope from its value
    "relu": (lambda z: np.maximum(z, 0), lambda h: h > 0),
    "tanh": (np.tanh, lambda h: 1 - h * h),
}

CASES = {  # sizes, rows
    "one row, cached weights": ([13, 50, 37, 3], 1),
    "one row, every strip width": ([130, 255, 97, 193], 1),
    "one row, too large for one pass": ([1100, 650, 2], 1),
    "dots with transposed weights": ([20, 70, 130, 66], 2),
    "dots with several rows": ([9, 21, 64], 5),
    "every tile height": ([19, 64, 48, 32, 16], 15),
    "odd columns": ([200, 17, 130, 67, 1], 47),
    "odd columns past a block of depth": ([600, 18, 520, 2], 50),
    "several blocks of columns": ([70, 530, 260], 33),
    "several blocks of rows and a short tile": ([100, 140, 65], 197),
    "a transposed input that is packed": ([700, 130, 5], 100),
    "the longest fused update": ([33, 129, 4], 512),
    "a batch too long to fuse the update": ([140, 129, 4], 513),
    "one input and one output": ([1, 1, 1], 9),
}


def in_float64(weights, x, y, activation):
    """The output, and the gradients of its mean squared error."""
    function, slope = ACTIVATIONS[activation]
    values = [x.astype(np.float64)]
    for w, b in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        values.append(function(values[-1] @ w + b))
    output = values[-1] @ weights[-2] + weights[-1]
    delta, gradients = 2 * (output - y) / y.size, []
    for value, w in zip(values[::-1], weights[-2::-2], strict=True):
        gradients = [value.T @ delta, delta.sum(0), *gradients]
        delta = delta @ w.T * slope(value)
    return output, gradients


def assert_close(ours, theirs, slack=0):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=3e-5 * np.abs(theirs).max() + slack)


def problem(case, activation, density):
    """Weights and inputs lie on a grid, so the first layer is exact and rounding cannot flip one of its kinks."""
    (sizes, rows), rng = CASES[case], np.random.default_rng(0)
    net = ks.Network(sizes, activation, seed=0)
    net.set_weights([np.round((w + rng.normal(0, 0.02, w.shape)) * 256) / 256 for w in net.get_weights()])
    x = (rng.integers(-8, 9, (rows, sizes[0])) / 4 * (rng.random((rows, sizes[0])) < density)).astype(np.float32)
    return net, x, rng.standard_normal((rows, sizes[-1]), np.float32)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("activation", "density"), [("relu", 0), ("relu", 0.05), ("relu", 0.5), ("tanh", 0.25), ("tanh", 1)]
)
def test_outputs_gradients_and_updates_match_float64(isa, case, activation, density):
    net, x, y = problem(case, activation, density)
    before = net.get_weights()
    output, gradients = in_float64(before, x, y, activation)
    assert_close(net.predict(x), output)
    for ours, theirs in zip(net.gradients(x, y, loss="mse"), gradients, strict=True):
        assert_close(ours, theirs)
    net.trainer(loss="mse", optimizer=ks.SGD(8), batch_size=len(x))(x, y)
    for old, new, theirs in zip(before, net.get_weights(), gradients, strict=True):
        assert_close(old - new, 8 * theirs, slack=2e-7)


@pytest.mark.parametrize("case", ["odd columns", "several blocks of columns", "a batch too long to fuse the update"])
def test_momentum_stays_with_its_weight_through_short_batches(isa, case):
    net, x, y = problem(case, "tanh", 0.2)
    weights = [w.astype(np.float64) for w in net.get_weights()]
    velocities = [0] * len(weights)
    step = net.trainer(loss="mse", optimizer=ks.SGD(0.01, momentum=0.9), batch_size=len(x))
    for rows in (len(x), 1, 2, len(x) - 1):
        step(x[:rows], y[:rows])
        gradients = in_float64(weights, x[:rows], y[:rows], "tanh")[1]
        velocities = [0.9 * v + g for v, g in zip(velocities, gradients, strict=True)]
        weights = [w - 0.01 * v for w, v in zip(weights, velocities, strict=True)]
    for ours, theirs in zip(net.get_weights(), weights, strict=True):
        assert_close(ours, theirs)


def test_a_batch_whose_sampled_rows_alone_are_sparse_is_still_right(isa):
    net, x, y = problem("several blocks of rows and a short tile", "relu", 1)
    x[::16] = 0
    assert_close(net.predict(x), in_float64(net.get_weights(), x, y, "relu")[0])


def test_skipping_zeros_hides_no_infinity_in_a_constant_or_an_input(isa):
    matrix, zeros = np.full((100, 130), np.inf, np.float32), np.zeros((9, 100))
    x, right = ks.Input(100, "x"), ks.Input((100, 130), "right", batch=False)
    net = ks.Network.from_graph([x, right], [x @ matrix, x @ right])
    assert all(np.isnan(result).all() for result in net.run({"x": zeros, "right": matrix}).values())
