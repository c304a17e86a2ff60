import hashlib
import io
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import kestrel as ks

SHAPES = [(0, 3), (3, 0), (1, 1), (5, 1), (3, 7), (2, 16), (4, 33), (600, 17), (2, 5000)]


def counting(rows, cols):
    return np.arange(rows * cols, dtype=np.float32).reshape(rows, cols)


def test_one_buffer_serves_as_inputs_and_targets():
    table = ks.Arena(64).matrix(4, 3)
    inputs, targets = table[:, :2], table[:, 2:]
    table[:] = [[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]
    assert (inputs.shape, targets.shape, inputs.stride, targets.stride) == ((4, 2), (4, 1), 3, 3)
    nets = [ks.Network([2, 3, 1], seed=0) for _ in range(2)]
    nets[0].fit(inputs, targets, progress=False)
    nets[1].fit([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0], progress=False)
    assert_array_equal(nets[0].predict(inputs), nets[1].predict(inputs))


def test_wrapping_rows_and_columns_copy_nothing():
    array = counting(3, 4)
    matrix = ks.Matrix(array)
    matrix.row(-1)[:] = -1
    np.asarray(matrix.col(1))[:] = -2
    matrix.copy()[:] = 99
    assert array.tolist() == [[0, -2, 2, 3], [4, -2, 6, 7], [-1, -2, -1, -1]]
    assert (matrix[1, 2], matrix[-3, -1], len(matrix)) == (6, 3, 3)


bounds = st.none() | st.integers(-9, 9) | st.sampled_from([-(2**70), 2**70])
steps = st.sampled_from([None, 2, -1, -3, 2**62])


@given(st.lists(st.tuples(st.builds(slice, bounds, bounds, steps), st.builds(slice, bounds, bounds)), max_size=3))
def test_slices_of_slices_are_those_of_numpy(keys):
    array = counting(7, 6)
    matrix = ks.Matrix(array)
    for key in keys:
        array, matrix = array[key], matrix[key]
    assert_array_equal(np.asarray(matrix), array, strict=True)
    assert array.size == 0 or np.asarray(matrix).ctypes.data == array.ctypes.data


@pytest.mark.parametrize(
    ("key", "error"),
    [(3, IndexError), ((0, -5), IndexError), ((0, 0, 0), IndexError), (np.s_[:, ::2], ValueError), (0.5, TypeError)],
)
def test_a_bad_index_is_refused(key, error):
    with pytest.raises(error):
        ks.Matrix(counting(3, 4))[key]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ([[1.0]], "list"),
        (np.ones((2, 2)), "float64"),
        (counting(2, 2).astype(np.dtype("f4").newbyteorder()), "f4"),
        (np.ones(3, np.float32), r"\(3,\)"),
        (counting(2, 3).T, "strides"),
        (np.zeros(17, np.uint8)[1:].view(np.float32).reshape(2, 2), "aligned"),
    ],
)
def test_an_array_that_would_need_a_copy_is_refused(array, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ks.Matrix(array)


def test_a_wrapped_array_cannot_be_resized_from_under_it():
    array = np.ones((4, 4), np.float32)
    matrix = ks.Matrix(array)
    with pytest.raises(ValueError, match="resize"):
        array.resize(1000, 1000)
    assert matrix.sum() == 16


def test_the_buffer_tells_its_layout_and_refuses_readers_that_ignore_strides():
    array = counting(4, 3)
    whole, part = ks.Matrix(array), ks.Matrix(array)[::-1, :2]
    view = memoryview(part)
    assert (view.format, view.shape, view.strides, view.readonly) == ("f", (4, 2), (-12, 4), False)
    assert hashlib.sha256(whole).digest() == hashlib.sha256(array.tobytes()).digest()
    with pytest.raises(BufferError, match="contiguous"):
        hashlib.sha256(part)


def test_a_read_only_array_stays_read_only():
    matrix = ks.Matrix(np.frombuffer(bytes(16), np.float32).reshape(2, 2))[:1]
    for write in (
        lambda: matrix.scale(2),
        lambda: matrix.__setitem__(0, 1),
        lambda: ks.matmul([[1]], [[1, 1]], matrix),
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()
    with pytest.raises(TypeError, match="read-write"):
        io.BytesIO(b"1234").readinto(matrix)


@pytest.mark.parametrize("shape", SHAPES)
def test_arithmetic_changes_the_view_and_nothing_around_it(isa, rng, shape):
    whole = rng.normal(size=(shape[0] + 2, shape[1] + 2)).astype(np.float32)
    a, b = rng.normal(size=(2, *shape)).astype(np.float32)
    bias, expected = rng.normal(size=shape[1]).astype(np.float32), whole.copy()
    expected[1:-1, 1:-1] = (whole[1:-1, 1:-1] + a - b) * 3 + bias
    ks.Matrix(whole)[1:-1, 1:-1].add(ks.Matrix(a)).subtract(b).scale(3).add_bias(bias)
    assert_array_equal(whole, expected)


def test_operators_copy_unless_they_assign():
    array = counting(2, 3)
    matrix = ks.Matrix(array)
    assert_array_equal(2 * (matrix + matrix) - matrix * 3, counting(2, 3))
    matrix += matrix
    matrix *= 2
    matrix -= counting(2, 3)
    assert_array_equal(array, 3 * counting(2, 3))


def test_an_operand_that_overlaps_is_read_before_it_is_written():
    matrix, expected = ks.Matrix(counting(5, 40)), counting(5, 40)
    matrix[1:].add(matrix[:-1]).add_bias(matrix.row(1))
    expected[1:] += expected[:-1]
    expected[1:] += expected[1]
    assert_array_equal(matrix, expected)


@pytest.mark.parametrize("method", ["add", "subtract", "scale", "add_bias"])
def test_an_operand_of_another_shape_is_refused(method):
    with pytest.raises(ValueError, match=r"shape \(2, 1\), but the matrix needs"):
        getattr(ks.Matrix(counting(2, 3)), method)(np.ones((2, 1)))


@pytest.mark.parametrize("shape", SHAPES)
def test_sums_and_argmax_match_numpy(isa, rng, fenced, shape):
    array = fenced(rng.integers(-9, 0, shape).astype(np.float32))[::-1]
    for axis in (None, 0, 1, -1):
        assert_array_equal(ks.Matrix(array).sum(axis), array.sum(axis))
        if array.size:
            assert_array_equal(ks.Matrix(array).argmax(axis), array.argmax(axis))


def test_the_whole_sum_is_kept_in_double(isa):
    assert_allclose(ks.Matrix(np.array([[1e8, *[1] * 99, -1e8]], np.float32)).sum(), 99)


@pytest.mark.parametrize("cols", [37, 140_000])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_argmax_finds_the_first_nan_or_else_the_first_largest(isa, cols, axis):
    array = np.full((4, cols), -np.inf, np.float32)
    for row, places, values in [
        (0, [], []),
        (2, [cols - 1], -1e38),
        (1, [2, cols // 2], np.inf),
        (3, [2, cols // 2 + 1, cols - 1], np.nan),
        (1, [cols // 2 + 1, cols - 2], np.nan),
    ]:
        array[row, places] = values
        assert_array_equal(ks.Matrix(array).argmax(axis), array.argmax(axis))


def test_argmax_needs_something_to_choose_among():
    empty = ks.Matrix(counting(3, 4))[:, :0]
    assert empty.argmax(0).shape == (0,)
    for matrix, axis in [(empty, 1), (empty, None), (empty[:0], 0), (ks.Matrix(counting(3, 4))[:0], None)]:
        with pytest.raises(ValueError, match="no elements"):
            matrix.argmax(axis)


def test_a_view_pickles_as_its_values():
    assert_array_equal(pickle.loads(pickle.dumps(ks.Matrix(counting(3, 4))[::-1, 1:3])), counting(3, 4)[::-1, 1:3])
