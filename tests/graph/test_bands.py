"""Long instructions run in bands, so that Ctrl-C is heard between them."""

import itertools
from unittest.mock import Mock

import numpy as np
import pytest

import kestrel as ks
from kestrel import training
from kestrel.core.program import Dimension, Kind
from kestrel.graph import compiler, instruction
from kestrel.graph.encode import Encoded

from ..core.test_guards import convolutional, dense, network, recurrent
from .recipes import LayeredRecipe, Recipe


@pytest.fixture
def encoded(monkeypatch):
    """Every plan that is made from here on, as the executor takes it."""
    plans = []
    monkeypatch.setattr(compiler, "Encoded", lambda plan: plans.append(Encoded(plan)) or plans[-1])
    return plans


def cut_everything(monkeypatch):
    monkeypatch.setattr(instruction, "BAND_VALUES", 40)
    monkeypatch.setattr(instruction, "BAND_UNITS", {Dimension.M: 5, Dimension.N: 7, Dimension.K: 29})


def results(net, x, y):
    """Gradients, a score, and the weights after a shuffled epoch with a short last batch."""
    loss = {"loss": lambda output, target: (output - target) ** 2}
    found = [*net.gradients(x, y, **loss), net.evaluate(x, y, **loss).loss]
    net.fit(x, y, optimizer=ks.SGD(1e-3), epochs=1, batch_size=61, seed=0, progress=False, **loss)
    return np.concatenate([np.ravel(each) for each in found + net.get_weights()])


def layered(rng):
    for build, shape in [(dense, (23,)), (convolutional, (7, 5, 3)), (recurrent, (3, 5))]:
        x, y = np.maximum(rng.normal(size=(103, *shape)), 0), rng.normal(size=(103, 3))
        yield network(build, shape), x, y


def random_graphs(_):
    for seed in range(40):
        recipe = (Recipe, LayeredRecipe)[seed % 2](seed)
        net = ks.Network.from_graph(recipe.inputs, recipe.outputs, seed=0)
        yield net, recipe.draw(recipe.inputs, 103), recipe.draw(recipe.outputs, 103)


def compare(cases, monkeypatch, encoded):
    """Returns the kinds of cut that were made."""
    whole = [results(*case) for case in cases(np.random.default_rng(0))]
    assert not any(each.bands(plan.rows) for plan in encoded for each in plan.instructions)
    encoded.clear()
    cut_everything(monkeypatch)
    for case, wanted in zip(cases(np.random.default_rng(0)), whole, strict=True):
        np.testing.assert_allclose(results(*case), wanted, rtol=0, atol=2e-5 * np.abs(wanted).max())
    return {
        (each.kind.name, Dimension(min(cut.axis, Dimension.LOOPS)).name)
        for plan in encoded
        for each in plan.instructions
        for cut in each.bands(plan.rows)
    }


def test_layers_in_bands_give_the_results_of_whole_instructions(isa, monkeypatch, encoded):
    assert compare(layered, monkeypatch, encoded) >= {
        ("PRODUCT", "K"),
        ("WINDOW", "M"),
        ("WINDOW", "K"),
        ("NOISE", "N"),
    }


def test_random_graphs_in_bands_give_the_results_of_whole_instructions(monkeypatch, encoded):
    kinds = itertools.product(("MAP", "COPY", "REDUCE", "PRODUCT"), ("M", "N", "LOOPS"))
    assert compare(random_graphs, monkeypatch, encoded) >= set(kinds)


def test_threads_share_a_band_without_changing_a_bit(rng, set_threads, monkeypatch):
    monkeypatch.setattr(instruction, "BAND_VALUES", 2**18)
    x, y, found = rng.normal(size=(9500, 23)), rng.dirichlet(np.ones(3), 9500), []
    for threads in (1, 3):
        set_threads(threads)
        net = network(dense, (23,))
        net.fit(x, y, epochs=1, batch_size=9000, seed=0, progress=False)
        found.append(np.concatenate([w.ravel() for w in net.get_weights()]))
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (lambda: ks.Network([1500, 1500, 1], "tanh"), 160_000),
        (lambda: ks.Network([784, 128, 10], output="softmax", dropout=0.2), 600_000),
        (lambda: ks.Network([8, 32, 32, 1]), 5_000_000),
        (lambda: network(dense, (523,)), 200_000),
        (lambda: network(convolutional, (28, 28, 3)), 50_000),
        (lambda: network(recurrent, (10, 40)), 200_000),
    ],
)
def test_no_piece_of_a_huge_batch_is_long(make, rows, monkeypatch, encoded):
    """Only the plan is made. The bounds are in multiply-adds and in values."""
    net = make()
    monkeypatch.setattr(training, "_programs", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        net.trainer(batch_size=rows)
    plan = encoded[-1]
    assert plan.rows == rows
    for each in plan.instructions[: plan.part_ends[-1]]:
        lengths = {axis: count * (rows if by_row else 1) for axis, (count, by_row) in each.axes().items()}
        lengths |= dict(each.bands(rows))
        work = np.prod([*lengths.values()], dtype=float)
        assert work <= (1e9 if each.kind == Kind.PRODUCT else 2e7), each
        assert work / lengths.get(Dimension.K, 1) <= 2e7, each
