"""Planning takes work in proportion to the graph. Work is counted in calls, which a busy machine does not change."""

import cProfile
import pstats

import pytest

import kestrel as ks


def chain(size):
    x = y = ks.Input((4, 4))
    for _ in range(size):
        y = ks.softplus(ks.Conv1D(4, 3, padding="same")(y))
    return x, y


def fan(size):
    x = ks.Input(4)
    return x, ks.concatenate([ks.Dense(1 + i % 20)(x) for i in range(4 * size)])


def sequence(size):
    x = ks.Input((size, 2))
    return x, ks.LSTM(3, sequences=True)(x)


def calls(inputs, outputs):
    with cProfile.Profile() as profile:
        ks.Network.from_graph(inputs, outputs).trainer(loss="mse", batch_size=2)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("build", [chain, fan, sequence])
def test_four_times_the_graph_takes_about_four_times_the_calls(build):
    calls(*build(2))  # for the imports
    assert calls(*build(80)) < 4.5 * calls(*build(20))
