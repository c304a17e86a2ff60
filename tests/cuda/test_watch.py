"""The watch over the other tests' launches sees the faults that it is there for."""

import pytest

import kestrel as ks
from kestrel.cuda import schedule, source


@pytest.fixture(autouse=True)
def interpreted(place):
    if place == "cuda":
        pytest.skip("only the interpreter is watched")


def test_a_load_with_no_mask_is_out_of_bounds(torch, monkeypatch):
    monkeypatch.setattr(source, "_masks", lambda *_: None)
    x = ks.Input(3)
    with pytest.raises(AssertionError, match="out of bounds"):
        ks.Network.from_graph(x, x + 1).to("cuda").predict(torch.zeros(64, 3)[:1], torch.zeros(64, 3)[:1])


def test_two_levels_in_one_launch_are_a_race(monkeypatch):
    monkeypatch.setattr(schedule.Schedule, "launches", lambda self: [self.groups] if self.groups else [])
    with pytest.raises(AssertionError, match="loads what another stores"):
        ks.Network([2, 300, 2], seed=0).to("cuda").predict([1, 2])
