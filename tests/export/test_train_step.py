"""Training in C takes the steps that training in Python takes."""

import sys
from pathlib import Path

import numpy as np
import pytest

import kestrel as ks

from ..graph.recipes import Recipe

pytestmark = pytest.mark.native
ROOT = Path(__file__).parents[2]


def squared_error(output, target):
    """Unlike "mse", it takes any targets for a softmax."""
    return (output - target) ** 2


def flat(weights):
    return np.concatenate([w.ravel() for w in weights])


@pytest.mark.parametrize(
    ("activation", "output", "loss"),
    [
        ("relu", "softmax", None),
        ("tanh", "sigmoid", None),
        ("gelu", "linear", "mse"),
        ("sigmoid", "tanh", "sse"),
        ("elu", "linear", ks.Huber(0.3)),
        ("silu", "linear", lambda output, target: abs(output - target).mean()),
    ],
)
def test_ten_steps_match_python(activation, output, loss, build, shaken):
    net, generator = shaken(ks.Network([5, 19, 6, 3], activation, output, seed=0)), np.random.default_rng(0)
    x, y = generator.normal(size=(10, 5)), np.eye(3)[generator.integers(3, size=10)]
    program = build(net, trainable=True, loss=loss)
    program.check()
    step = net.trainer(loss=loss, optimizer=ks.SGD(0.05), batch_size=1)
    for row, target, cost, weights in zip(x, y, *program.train(x, y), strict=True):
        assert cost == pytest.approx(step(row[None], target[None]), rel=1e-4)
        np.testing.assert_allclose(weights, flat(net.get_weights()), rtol=0, atol=1e-5)


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.toolchains) for n in range(3, 20))])
def test_random_graphs_with_tied_weights_follow_their_gradients(seed, build):
    drawn = Recipe(seed)
    net = ks.Network.from_graph(drawn.inputs, drawn.outputs)
    x, y = drawn.draw(drawn.inputs, 1), drawn.draw(drawn.outputs, 1)
    _, (weights,) = build(net, trainable=True, loss=squared_error).train(*(array[None] for array in (x | y).values()))
    expected = flat(net.get_weights()) - 0.05 * flat(net.gradients(x, y, loss=squared_error))
    np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_frozen_layers_stay_in_flash_and_only_dense_ones_train(build, shaken, tmp_path):
    x = ks.Input((6, 2))
    net = shaken(ks.Network.from_graph(x, ks.Dense(2)(ks.Flatten()(ks.relu(ks.Conv1D(3, 3)(x)))), seed=0))
    with pytest.raises(ValueError, match="freeze"):
        ks.export_c(net, tmp_path / "model.h", trainable=True)
    net.freeze(0)
    x, y = np.random.default_rng(0).normal(size=(1, 6, 2)), np.ones((1, 2))
    _, (weights,) = build(net, trainable=True).train(x, y)
    net.trainer(optimizer=ks.SGD(0.05))(x, y)
    np.testing.assert_allclose(weights, flat(net.get_weights()[2:]), rtol=0, atol=1e-6)


def test_a_cost_that_is_not_finite_leaves_the_weights(build):
    net = ks.Network([2, 3, 1], seed=0)
    costs, weights = build(net, trainable=True).train([[np.nan, 1], [1, 1]], [[0], [3e38]])
    assert not np.isfinite(costs).any()
    np.testing.assert_array_equal(weights[-1], flat(net.get_weights()))


def test_the_example_learns_xor(tool, tmp_path):
    example = ROOT / "examples" / "c_xor"
    tool(sys.executable, example / "export.py", tmp_path / "xor.h")
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-O2", "-I", tmp_path]
    tool("gcc", *flags, example / "train.c", "-lm", "-o", tmp_path / "xor")
    answers = [float(line.split()[-1]) for line in tool(tmp_path / "xor").splitlines()[-4:]]
    np.testing.assert_allclose(answers, [0, 1, 1, 0], atol=0.01)


def test_an_infinite_input_that_an_activation_hides_leaves_the_weights(build):
    net = ks.Network([2, 3, 1], "tanh", seed=0)
    (cost,), (weights,) = build(net, trainable=True).train([[np.inf, 1]], [[0]])
    assert np.isnan(cost)
    np.testing.assert_array_equal(weights, flat(net.get_weights()))
