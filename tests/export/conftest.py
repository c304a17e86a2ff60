"""Fixtures for the tests that compile exported headers."""

import functools
import runpy
from pathlib import Path

import numpy as np
import pytest

import kestrel as ks

from .programs import Program, run_tool


def pytest_configure(config):
    config.addinivalue_line("markers", "toolchains: compiles C for minutes, so it runs only under `-m toolchains`")


def pytest_collection_modifyitems(config, items):
    if "toolchains" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("toolchains")])
        items[:] = [item for item in items if not item.get_closest_marker("toolchains")]


@pytest.fixture(scope="session")
def script():
    """The names that a file of the repository defines."""
    return functools.cache(lambda path: runpy.run_path(str(Path(__file__).parents[2] / path)))


@pytest.fixture
def tool():
    return run_tool


@pytest.fixture
def build(tmp_path):
    return lambda net, *arguments, **options: Program(net, tmp_path, *arguments, **options)


@pytest.fixture
def shaken():
    """Moves every weight off its initial value, so that a dropped bias or statistic shows."""

    def shake(net):
        generator = np.random.default_rng(0)
        net.set_weights([w + generator.uniform(-0.2, 0.2, w.shape) for w in net.get_weights()])
        return net

    return shake


@pytest.fixture
def integer_cnn(shaken):
    """Every integer op, at sizes that fill no tile."""
    x = ks.Input((9, 7, 3))
    h = ks.relu(ks.Conv2D(6, 3, padding="same")(x))
    h = ks.relu(h + ks.Conv2D(6, 3, padding="same", groups=6)(h))
    h = ks.MaxPool2D(2, padding=1)(ks.concatenate([h, ks.tanh(ks.Conv2D(5, 1)(h))], -1))
    h = ks.relu(ks.BatchNorm()(ks.Conv2D(13, 2, stride=(1, 2), dilation=(2, 1))(h)))
    outputs = {"classes": ks.softmax(ks.Dense(7)(ks.GlobalAveragePool()(h))), "map": ks.Dense(3)(h)}
    net = shaken(ks.Network.from_graph(x, outputs, seed=0))
    return ks.quantize(net, np.random.default_rng(0).normal(size=(50, 9, 7, 3)))
