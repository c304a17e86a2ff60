"""What predict and run take, what they refuse, and what they leave alone."""

import ctypes
import platform

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal

import kestrel as ks
from kestrel import functions
from kestrel.graph.shapes import BATCH


def unaligned(x):
    result = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    result[...] = x
    return result


LAYOUTS = {
    "plain": lambda x: x,
    "fortran": np.asfortranarray,
    "stepped": lambda x: x.repeat(2, -1)[..., ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "unaligned": unaligned,
}
FORMS = {
    **LAYOUTS,
    "list": np.ndarray.tolist,
    "objects": lambda x: x.astype(object),
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
}


@pytest.fixture
def net():
    return ks.Network([5, 9, 3], seed=0)


@pytest.mark.parametrize("dtype", "?bBhHiIqQefdg")
def test_any_type_and_layout_gives_the_bits_of_float32(isa, rng, dtype):
    x = ks.Input((2, 3, 5))
    net = ks.Network.from_graph(x, ks.Dense(3)(x), seed=0)
    batch = rng.uniform(0 if dtype in "BHIQ" else -120, 120, (100, 2, 3, 5)).astype(dtype)
    for values in (batch, batch[0], batch[:1]):
        expected = net.predict(values.astype(np.float32))
        for name, form in FORMS.items():
            assert_array_equal(net.predict(form(values)), expected, name, strict=True)


def test_every_half_precision_number_is_read_exactly():
    x, halves = ks.Input(256), np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    halves[np.isnan(halves)] = np.nan
    assert_array_equal(ks.Network.from_graph(x, x).predict(halves), halves.astype(np.float32))


def test_memory_maps_and_broadcast_rows_are_read_as_their_values(net, rng, tmp_path):
    x = rng.normal(size=5)
    np.save(tmp_path / "x.npy", np.tile(x, (200, 1)))
    assert_array_equal(net.predict(np.load(tmp_path / "x.npy", "r")), net.predict(np.broadcast_to(x, (200, 5))))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [0, 1, 96, 197])
def test_out_may_have_any_layout_with_the_batch_on_any_axis(rng, layout, rows):
    x = ks.Node("input", (), {}, (2, BATCH, 3))
    net = ks.Network.from_graph(x, (x * 2).transpose(2, 0, 1))
    values, out = rng.standard_normal((2, rows, 3), np.float32), LAYOUTS[layout](np.zeros((3, 2, rows), np.float32))
    assert net.predict(LAYOUTS[layout](values), out) is out
    assert_array_equal(out, (values * 2).transpose(2, 0, 1))


@pytest.mark.parametrize("sizes", [[1, 1], [5, 3], [17, 33, 7], [100, 130, 18]])
@pytest.mark.parametrize("output", ["linear", "tanh", "softmax"])
def test_nothing_beyond_the_callers_arrays_is_touched(isa, rng, fenced, sizes, output):
    net = ks.Network(sizes, output=output, seed=0)
    for rows in (1, 7, 97):
        for dtype in (np.float32, np.uint8):
            x = ((rng.random((rows, sizes[0])) < 0.2) * 3).astype(dtype)
            expected = net.predict(x)
            assert_array_equal(net.predict(fenced(x), fenced(np.zeros_like(expected))), expected)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.ones((2, 4)), ValueError, r"x has shape \(2, 4\), but the network expects \(n, 5\), or \(5,\)"),
        (np.ones((5, 1)), ValueError, r"\(5, 1\)"),
        (np.ones(10), ValueError, r"\(10,\)"),
        (np.ones((1,) * 20 + (5,)), ValueError, "expects"),
        (1.0, ValueError, r"shape \(\)"),
        ([[1] * 5, [1]], ValueError, "rectangular"),
        (list("12345"), TypeError, "real numbers"),
        ([1, 2, None, 4, 5], TypeError, "NoneType"),
        (np.ones(5, complex), TypeError, "complex"),
        (np.array([np.complex64(1j), 1, 1, 1, 1], object), TypeError, "complex64"),
        (np.ma.masked_equal(np.arange(5), 2), ValueError, "masked"),
    ],
)
def test_a_bad_input_is_named(net, x, error, message):
    with pytest.raises(error, match=message):
        net.predict(x)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: [[0] * 3] * 2, TypeError, "NumPy array, got list"),
        (lambda x: np.zeros((3, 3), np.float32), ValueError, r"\(3, 3\), but the result has shape \(2, 3\)"),
        (lambda x: np.zeros(6, np.float32), ValueError, r"\(6,\)"),
        (lambda x: np.zeros((2, 3)), TypeError, "float64"),
        (lambda x: FORMS["swapped"](np.zeros((2, 3), np.float32)), TypeError, "f4"),
        (lambda x: FORMS["read-only"](np.zeros((2, 3), np.float32)), ValueError, "read-only"),
        (lambda x: as_strided(np.zeros(6, np.float32), (2, 3), (4, 4)), ValueError, "overlap one another"),
        (lambda x: x[::-1, 2:], ValueError, "overlaps"),
    ],
)
def test_a_bad_out_is_refused(net, make, error, message):
    x = np.ones((2, 5), np.float32)
    with pytest.raises(error, match=message):
        net.predict(x, out=make(x))
    with pytest.raises(error, match=message):
        net.run({"input": x}, out={"output": make(x)})
    assert (x == 1).all()


def test_out_is_refused_exactly_when_it_shares_a_byte_with_x(rng):
    net, memory = ks.Network([2, 3], seed=0), np.zeros(200, np.float32)
    for _ in range(2000):
        row = rng.choice([-13, 6, 7, 8, 12])
        x = as_strided(memory[rng.integers(90, 110) :], (3, 2), (4 * row, 4 * rng.integers(-3, 4)))
        strides = 4 * row * rng.choice([1, -1, 2]), 4 * rng.choice([1, -1, 2])
        out = as_strided(memory[rng.integers(90, 110) :], (3, 3), strides)
        if np.shares_memory(x, out):
            with pytest.raises(ValueError, match="overlaps x"):
                net.predict(x, out)
        else:
            assert net.predict(x, out) is out


def test_a_result_belongs_to_the_caller(net):
    results = [net.predict(np.ones(5)), net.run({"input": np.ones(5)})["output"], *net.get_weights()]
    copies = [result.copy() for result in results]
    net.fit(np.eye(5), np.ones((5, 3)), progress=False)
    net.predict(np.zeros(5))
    for result, copy in zip(results, copies, strict=True):
        assert_array_equal(result, copy)


def test_a_network_that_was_never_set_up_raises_and_one_that_was_stays(net):
    blank = ks.Network.__new__(ks.Network)
    for call in (lambda: blank.predict([1]), lambda: blank.run({}), lambda: net.__init__([500, 500])):
        with pytest.raises(RuntimeError):
            call()
    assert net.predict(np.ones(5)).shape == (3,)


def test_run_names_what_is_missing_unknown_or_out_of_step():
    a, b = ks.Input(2, "a"), ks.Input(2, "b")
    net, x, y = ks.Network.from_graph([a, b], {"p": a + b, "q": a * b}), np.ones((3, 2)), np.ones((4, 2), np.float32)
    for inputs, out, message in [
        ({"a": x}, None, r"missing inputs: \['b'\]"),
        ({"a": x, "b": x, "c": x}, None, "no input named 'c'"),
        ({"a": x, "b": x}, {"r": y}, "no output named 'r'"),
        ({"a": x, "b": y}, None, "3 rows"),
        ({"a": x[0], "b": x}, None, "no batch axis"),
        ({"a": x, "b": x}, {"p": y[:3], "q": y[:3]}, "overlaps"),
        ({"a": y[1:], "b": x}, {"p": y[:3]}, "exactly over"),
    ]:
        with pytest.raises(ValueError, match=message):
            net.run(inputs, out)


@pytest.mark.parametrize("rows", [0, 1, 5, 300, 20_000])
@pytest.mark.parametrize("batch", [True, False])
@pytest.mark.parametrize("layout", ["plain", "stepped"])
def test_a_state_may_be_written_over_its_input(rng, set_threads, rows, batch, layout):
    set_threads(3)
    x, state = ks.Input(20, "x"), ks.Input(20, "state", batch=batch)
    net = ks.Network.from_graph([x, state], {"next": state[..., ::-1] + 1, "y": x + state})
    values = rng.standard_normal((rows, 20), np.float32)
    before = rng.standard_normal((rows, 20) if batch else 20, np.float32)
    after = LAYOUTS[layout](before.copy())
    assert_array_equal(net.run({"x": values, "state": after})["next"], before[..., ::-1] + 1)
    assert_array_equal(net.run({"x": values, "state": after}, {"next": after})["y"], values + before)
    assert_array_equal(after, before[..., ::-1] + 1)


@pytest.mark.parametrize("activation", functions.ACTIVATIONS)
def test_a_nan_reaches_its_own_row_and_no_other(isa, rng, activation):
    net = ks.Network([100, 130, 5], activation, seed=0)
    for density in (0.1, 1):
        x = rng.normal(size=(100, 100)) * (rng.random((100, 100)) < density)
        clean = net.predict(x)
        x[[3, 99], [0, 99]] = np.nan
        result = net.predict(x)
        assert np.isnan(result[[3, 99]]).all()
        assert np.isnan(net.predict(x[99])).all()
        assert_allclose(np.delete(result, [3, 99], 0), np.delete(clean, [3, 99], 0), atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e39])
def test_weights_that_are_not_finite_in_float32_are_refused(net, bad):
    before, weights = net.predict(np.ones(5)), [w.astype(np.float64) + 1 for w in net.get_weights()]
    weights[2][4, 1] = bad
    with pytest.raises(ValueError, match=r"\[4, 1\].*finite"):
        net.set_weights(weights)
    assert_array_equal(net.predict(np.ones(5)), before)


def test_costs_are_summed_in_double(isa):
    net = ks.Network([1, 1], seed=0)
    assert net.evaluate(np.zeros((1001, 1)), [2**14] + [1] * 1000, loss="sse").loss == 2**28 + 1000


def test_earlier_calls_change_no_bit_and_a_row_agrees_with_its_batch(isa, rng):
    net, x = ks.Network([100, 130, 70, 5], seed=0), rng.normal(size=(101, 100))
    batch, row = net.predict(x), net.predict(x[50])
    for other in (np.full((200, 100), np.nan), np.zeros((7, 100)), np.full(100, np.inf)):
        net.predict(other)
        assert_array_equal(net.predict(x), batch)
        assert_array_equal(net.predict(x[50]), row)
    assert_allclose(row, batch[50], atol=1e-5)


@pytest.mark.skipif(platform.system() == "Windows", reason="needs the C library's fesetround")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_callers_rounding_and_denormals_are_neither_used_nor_changed(isa, rng):
    library, tiny = ctypes.CDLL(None), 5e-324
    towards_zero = 0xC00 if platform.machine() == "x86_64" else 0xC00000
    net, (x, y) = ks.Network([64, 200, 64], "tanh", seed=0), rng.standard_normal((2, 300, 64), np.float32)
    learner, seen = ks.Network([64, 64], seed=0), []

    def state(one=1.0):
        return tiny * one > 0, one / 10, -one / 10

    expected = net.predict(x), net.predict(x[0]), ks.matmul(x, y.T)
    assert library.fesetround(towards_zero) == 0
    try:
        before = state()
        results = net.predict(x), net.predict(x[0]), ks.matmul(x, y.T)
        learner.fit(x, y, epochs=1, progress=False, callback=lambda *_: seen.append(state()))
        learner.evaluate(x, y)
        learner.gradients(x, y)
        with pytest.raises(ks.DivergenceError):
            learner.fit(x, y, optimizer=ks.SGD(1e20), progress=False)
        seen.append(state())
    finally:
        library.fesetround(0)
    assert seen == [before] * 2
    assert before[0]
    assert before != state()
    for result, nearest in zip(results, expected, strict=True):
        assert_array_equal(result, nearest)
