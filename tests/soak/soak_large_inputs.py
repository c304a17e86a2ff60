"""Arrays of more than 2^31 elements. All but a few marked rows are zeros, whose pages take no memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kestrel as ks

WIDTH = 64
MARK = 2**31 // WIDTH  # the first row past 2^31 elements
ROWS = MARK + 1001
MARKED = [0, MARK // 4, MARK // 2, MARK - 1, MARK, MARK + 500, ROWS - 1]  # float32 passes 2^31 and 2^32 bytes as well
VALUES = np.random.default_rng(0).integers(1, 10, (len(MARKED), WIDTH))
LITTLE = 50e6  # bytes

layouts = pytest.mark.parametrize(
    ("dtype", "order"), [("float32", "C"), ("float32", "F"), ("float64", "C"), ("uint8", "C")]
)


def marked(values, dtype="float32", order="C", rows=ROWS, at=MARKED):
    array = np.zeros((rows, values.shape[1]), dtype, order)
    array[at] = values
    return array


def linear(weights):
    x = ks.Input(len(weights))
    net = ks.Network.from_graph(x, ks.Dense(weights.shape[1], bias=False)(x))
    net.set_weights([weights])
    return net


def assert_only_marked(found, expected):
    assert_array_equal(found[MARKED], expected)
    assert np.count_nonzero(found) == np.count_nonzero(expected)


@layouts
def test_predict_and_evaluate(peak_under, dtype, order):
    x, weights = marked(VALUES, dtype, order), VALUES[:2].T
    net, y = linear(weights), marked(VALUES[:, :2], dtype, order)
    with peak_under(ROWS * 2 * 4 + LITTLE, f"predict on {dtype} in {order} order"):
        found = net.predict(x)
    assert_only_marked(found, VALUES @ weights)
    with peak_under(LITTLE, "evaluate"):
        loss = net.evaluate(x, y, loss="sse").loss
    assert loss == pytest.approx(((VALUES @ weights - VALUES[:, :2]) ** 2).sum(), rel=1e-6)


@pytest.mark.parametrize(
    ("dtype", "shuffle"), [("float32", False), ("float32", True), ("float64", False), ("uint8", True)]
)
def test_fit_meets_each_row_once(peak_under, dtype, shuffle):
    """Each marked row has an input of its own, so in any order it moves only that input's weights."""
    x, y = marked(np.eye(len(MARKED), WIDTH), dtype), marked(VALUES[:, :2], dtype)
    net = linear(np.zeros((WIDTH, 2)))
    with peak_under(LITTLE, f"fit on {dtype}, shuffle={shuffle}"):
        net.fit(x, y, loss="sse", optimizer=ks.SGD(0.25), epochs=1, batch_size=512, shuffle=shuffle, progress=False)
    assert_array_equal(net.get_weights()[0], marked(VALUES[:, :2] / 2, rows=WIDTH, at=range(len(MARKED))))


def test_a_bad_value_is_found_and_named():
    x = marked(VALUES)
    x[MARK + 7, 5] = np.inf
    with pytest.raises(ValueError, match=rf"x\[{MARK + 7}, 5\] is inf"):
        linear(VALUES[:1].T).fit(x, x[:, 0], progress=False)


def test_a_result_that_large(peak_under):
    x, net = marked(VALUES[:, :2]), linear(VALUES[:2])
    with peak_under(ROWS * WIDTH * 4 + LITTLE, "predict with a result of over 2^31 elements"):
        assert_only_marked(net.predict(x), VALUES[:, :2] @ VALUES[:2])


def test_more_than_two_to_the_31_rows(peak_under):
    rows = 2**31 + 1001
    x = marked(np.array([[1], [2], [3]]), rows=rows, at=[0, 2**31, rows - 1])
    net = linear(np.zeros((1, 1)))
    with peak_under(LITTLE, "evaluate and fit on over 2^31 rows"):
        assert net.evaluate(x, x, loss="mse").loss == pytest.approx(14 / rows, rel=1e-6, abs=0)
        net.fit(x, x, loss="sse", optimizer=ks.SGD(1 / 32), epochs=1, batch_size=500, shuffle=False, progress=False)
    assert_allclose(net.get_weights()[0], 1 - (1 - 1 / 16) * (1 - 4 / 16) * (1 - 9 / 16), rtol=1e-6)
    assert ks.matmul(x, x, transpose_a=True) == 14
    wide = ks.Matrix(x.reshape(1, rows))
    assert (wide.argmax(), *wide.argmax(1), *ks.Matrix(x).argmax(0)) == (rows - 1,) * 3
    assert (wide.sum(), *wide.sum(1), wide[0, 2**31]) == (6, 6, 2)


@pytest.mark.parametrize("method", ["simd", "blocked", "naive"])
def test_matmul(peak_under, method):
    a, b = marked(VALUES), marked(VALUES[:, :2])
    with peak_under(ROWS * 2 * 4 + LITTLE, f"{method} matmul"):
        assert_only_marked(ks.matmul(a, VALUES[:2], transpose_b=True, method=method), VALUES @ VALUES[:2].T)
    if method != "naive":  # which would walk all of a's pages once for each element of the result
        assert_array_equal(ks.matmul(b, a, transpose_a=True, method=method), VALUES[:, :2].T @ VALUES)
    if method == "simd":
        assert_array_equal(ks.matmul(a, b, transpose_a=True), VALUES.T @ VALUES[:, :2])
        assert_only_marked(ks.matmul(VALUES[:2], a, transpose_b=True).T, VALUES @ VALUES[:2].T)


def test_matmul_converts_an_operand_once(peak_under):
    a = marked(VALUES, "uint8")
    with peak_under(ROWS * (WIDTH + 2) * 4 + LITTLE, "matmul on uint8"):
        assert_only_marked(ks.matmul(a, VALUES[:2].T), VALUES @ VALUES[:2].T)


@pytest.mark.parametrize("home", ["array", "arena"])
def test_matrix_views(peak_under, home):
    m = ks.Matrix(marked(VALUES * 0)) if home == "array" else ks.Arena(ROWS * WIDTH * 4).matrix(ROWS, WIDTH)
    m[MARKED] = VALUES
    m[MARK + 500, 3] = 20
    values = np.asarray(m)[MARKED]
    with peak_under(LITTLE, f"views of a matrix in an {home}"):
        assert m[-1, -1] == m[ROWS - 1, WIDTH - 1] == VALUES[-1, -1]
        assert_array_equal(m.row(MARK), values[[4]])
        assert_array_equal(m[MARK::500, 2:9], values[4:, 2:9])
        assert_array_equal(m[MARK::-MARK].copy(), values[[4, 0]])
        assert m.sum() == values.sum()
        assert_array_equal(m[:, 1:17].sum(0), values[:, 1:17].sum(0))
        assert m.argmax() == (MARK + 500) * WIDTH + 3
        assert_array_equal(m.argmax(0), np.take(MARKED, values.argmax(0)))
        m[::MARK].scale(2).add_bias(VALUES[1])
        assert_array_equal(m[::MARK], 2 * values[[0, 4]] + VALUES[1])
    assert_array_equal(m.sum(1)[MARKED], np.asarray(m)[MARKED].sum(1))
    assert_array_equal(m.argmax(1)[MARKED], np.asarray(m)[MARKED].argmax(1))
