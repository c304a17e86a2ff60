import tracemalloc

import numpy as np
import pytest

import kestrel as ks

STATE = {"new_h": "h", "new_c": "c"}


@pytest.fixture
def nets():
    """One LSTM over a whole sequence, and the same one for a single step."""
    lstm, head = ks.LSTM(9, sequences=True), ks.Dense(2)
    x = ks.Input((12, 3))
    whole = ks.Network.from_graph(x, head(lstm(x)), seed=0)
    frame, h, c = ks.Input(3, "frame"), ks.Input(9, "h"), ks.Input(9, "c")
    y, new_h, new_c = lstm.with_state(frame, h, c)
    stepwise = ks.Network.from_graph([frame, h, c], {"y": head(y), "new_h": new_h, "new_c": new_c})
    stepwise.set_weights(whole.get_weights())
    return whole, stepwise


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(4, 12, 3)).astype(np.float32)


def test_interleaved_streams_each_follow_their_own_sequence(nets, x):
    whole, stepwise = nets
    streams = [stepwise.stream(STATE) for _ in x]
    found = [[stream.step(row[t]) for stream, row in zip(streams, x, strict=True)] for t in range(12)]
    np.testing.assert_allclose(np.swapaxes(found, 0, 1), whole.predict(x), atol=1e-6)


def test_reset_starts_again_and_may_change_the_batch(nets, x):
    whole, stepwise = nets
    stream, out = stepwise.stream(STATE), np.empty((4, 2), np.float32)
    for _ in range(2):
        stream.step(x[0, 5])
        stream.reset()
        np.testing.assert_allclose(stream.step(x[0, 0]), whole.predict(x)[0, 0], atol=1e-6)
    stream.reset()
    for t in range(12):
        assert stream.step(x[:, t], out) is out
    np.testing.assert_allclose(out, whole.predict(x)[:, -1], atol=1e-6)
    assert stream.step(x[:, 0]) is not out


def test_a_refused_frame_leaves_the_state(nets, x):
    stream = nets[1].stream(STATE)
    stream.step(x[0, 0])
    before = stream.state["c"].copy()
    with pytest.raises(ValueError, match=r"input 'frame' has shape \(2,\)"):
        stream.step([1, 2])
    assert before.any()
    np.testing.assert_array_equal(stream.state["c"], before)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"h": "new_h"}, "each key of state"),
        ({"y": "h"}, "cannot feed"),
        ({"new_h": "h", "new_c": "h"}, "at most once"),
    ],
)
def test_wrong_links_are_refused(nets, state, message):
    with pytest.raises(ValueError, match=message):
        nets[1].stream(state)


@pytest.fixture
def two_ports():
    """Adds its frames to its state, and gives the sum and its double."""
    a, b, total = ks.Input(2, "a"), ks.Input(2, "b"), ks.Input(2, "total")
    new = total + a + b
    return ks.Network.from_graph([a, b, total], {"sum": new, "twice": new * 2, "new": new}).stream({"new": "total"})


def test_several_frames_and_results_go_by_name(two_ports):
    frame, out = {"a": [1, 2], "b": [10, 20]}, {name: np.zeros(2, np.float32) for name in ("sum", "twice")}
    first = two_ports.step(frame)
    assert two_ports.step(frame, out) is out
    assert {name: array.tolist() for name, array in first.items()} == {"sum": [11, 22], "twice": [22, 44]}
    assert out["twice"].tolist() == [44, 88]
    for wrong in ({"a": [1, 2]}, frame | {"total": [0, 0]}, [1, 2]):
        with pytest.raises(TypeError, match=r"a frame must be a dict of arrays with the keys \['a', 'b'\]"):
            two_ports.step(wrong)
    with pytest.raises(TypeError, match=r"out must be .* got \['sum', 'twcie'\]"):
        two_ports.step(frame, {"sum": out["sum"], "twcie": out["twice"]})
    assert two_ports.step(frame)["sum"].tolist() == [33, 66]


def peak_bytes(step, frame, out):
    """The most that Python and NumPy hold during a call. The core's tests count the executor's own allocations."""
    for _ in range(50):
        step(frame, out)
    tracemalloc.start()
    try:
        step(frame, out)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_step_with_out_allocates_nothing(nets, two_ports, x):
    step, (a, b, c, d) = nets[1].stream(STATE).step, np.zeros((4, 2), np.float32)
    assert peak_bytes(step, x[0, 0], None) > 0
    assert peak_bytes(step, x[0, 0], a) == 0
    assert peak_bytes(two_ports.step, {"a": a, "b": b}, {"sum": c, "twice": d}) == 0
