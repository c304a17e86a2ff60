"""Runs the command in this process, in a folder that holds a small model and some rows."""

import json
from pathlib import Path

import numpy as np
import pytest

import kestrel as ks
from kestrel.cli import main


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def _contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


class Command:
    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, line, *more):
        status = main([*line.split(), *map(str, more)])
        out, err = self.capsys.readouterr()
        assert (status, err) == (0, "")
        return out

    def json(self, line, *more):
        return json.loads(self(line, *more, "--json"), parse_constant=_refuse)

    def fails(self, line, *more, status=1):
        """The one line that it prints. No file may change."""
        before = _contents()
        got = main([*line.split(), *map(str, more)])
        out, err = self.capsys.readouterr()
        assert (got, out) == (status, ""), err
        assert err.startswith("kestrel: ") and err.endswith("\n") and err[:-1].isprintable()
        assert _contents() == before
        return err[len("kestrel: ") : -1]


@pytest.fixture
def kestrel(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)


@pytest.fixture
def rows(kestrel):
    """Also in x.npy."""
    x = np.random.default_rng(0).normal(size=(9, 6))
    np.save("x.npy", x)
    return x


@pytest.fixture
def net(rows):
    """Also in m.safetensors."""
    made = ks.Network([6, 8, 3], seed=0)
    made.save("m.safetensors")
    return made


@pytest.fixture
def pair(rows):
    """Two inputs and two outputs, in pair.safetensors. One of each has its batch on the second axis."""
    a, b = ks.Input(6, "a"), ks.Node("input", (), {}, ks.Input((2, 4)).moveaxis(0, 1).shape, name="b")
    made = ks.Network.from_graph([a, b], {"file": ks.Dense(4)(a) + b[0], "twice": b * 2}, seed=0)
    made.save("pair.safetensors")
    np.save("b.npy", np.arange(72.0).reshape(2, 9, 4))
    return made


@pytest.fixture
def recurrent(rows):
    """In gru.safetensors."""
    x, h = ks.Input(6, "frame"), ks.Input(16, "h")
    y, new = ks.GRU(16).with_state(x, h)
    made = ks.Network.from_graph([x, h], {"y": ks.Dense(2)(y), "new": new}, seed=0)
    made.save("gru.safetensors")
    return made
