import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kestrel as ks

METHODS = ["naive", "blocked", "simd"]
TRANSPOSES = list(itertools.product([False, True], repeat=2))
GUARD = np.float32(-12345)

# (m, k, n): empty, odd, and on each side of a vector, a tile, a panel and a cache block.
SIZES = [
    *[(0, 3, 4), (3, 0, 4), (3, 4, 0), (0, 0, 0), (1, 0, 1), (1, 1, 1), (1, 37, 1), (41, 19, 1), (41, 1, 19)],
    *[(m, 13, n) for m in (1, 2, 3, 5, 6, 7, 8, 9, 14, 15) for n in (3, 8, 16, 17, 33, 49, 64)],
    *[(1, 70, 200), (2, 100, 5), (7, 200, 21), (31, 400, 7), (32, 63, 129), (33, 64, 130), (65, 65, 65)],
    *[(95, 9, 255), (96, 9, 256), (97, 9, 257), (9, 20, 530), (3, 511, 18), (40, 512, 18), (40, 513, 18)],
    *[(1, 1030, 70), (100, 1025, 3), (193, 400, 9), (1, 700, 1), (32, 16, 2), (70, 40, 6), (4099, 17, 3)],
    # Long and thin, where b is read in place or dealt out to dot products; then blocks that are wide, not deep.
    *[(m, k, n) for m, k in [(1, 301), (3, 67), (11, 530)] for n in (2, 3, 4, 5, 15, 17, 79)],
    *[(8, 70, 300), (2, 600, 531), (130, 515, 514)],
]

VIEWS = {
    "plain": lambda x: x,
    "fortran": np.asfortranarray,
    "padded": lambda x: np.pad(x, 3, constant_values=np.nan)[3:-3, 3:-3],
    "stepped": lambda x: x.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "rows reversed": lambda x: x[::-1],
    "columns reversed": lambda x: x[:, ::-1],
    "one row": lambda x: np.broadcast_to(x[:1], x.shape),
    "one column": lambda x: np.broadcast_to(x[:, :1], x.shape),
}


def operands(rng, size, transposes):
    m, k, n = size
    shapes = (k, m) if transposes[0] else (m, k), (n, k) if transposes[1] else (k, n)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def check(a, b, out, transposes, method):
    assert ks.matmul(a, b, out, *transposes, method) is out
    a, b = ((x.T if flipped else x).astype(np.float64) for x, flipped in zip((a, b), transposes, strict=True))
    assert (np.abs(out - a @ b) <= 1e-6 * (np.abs(a) @ np.abs(b))).all(), (a.shape, b.shape, a.strides, b.strides)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("transposes", TRANSPOSES)
def test_every_size_matches_float64_and_writes_only_out(isa, rng, method, transposes):
    for m, k, n in SIZES:
        frame = np.full((m + 2, n + 34), GUARD)
        check(*operands(rng, (m, k, n), transposes), frame[1:-1, 17:-17], transposes, method)
        frame[1:-1, 17:-17] = GUARD
        assert (frame == GUARD).all(), (m, k, n)


@pytest.mark.parametrize("transposes", TRANSPOSES)
def test_nothing_beyond_the_arrays_is_touched(isa, rng, fenced, transposes):
    for m, k, n in SIZES:
        check(*map(fenced, (*operands(rng, (m, k, n), transposes), np.full((m, n), GUARD))), transposes, "simd")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("transposes", TRANSPOSES)
def test_views_with_any_strides_match_float64(isa, rng, method, transposes):
    outs = itertools.cycle(list(VIEWS.values())[:5])
    for m, k, n in [(1, 30, 19), (19, 30, 1), (3, 50, 18), (9, 50, 3), (37, 20, 35)]:
        a, b = operands(rng, (m, k, n), transposes)
        for left, right in itertools.product(VIEWS.values(), repeat=2):
            check(left(a), right(b), next(outs)(np.full((m, n), GUARD)), transposes, method)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_flipped_column_has_a_workspace_of_its_own(isa, rng, count):
    """It becomes a product of one row, whose transposed result lies just after the workspace."""
    a, b = operands(rng, (count, 1000, 1), (True, False))
    check(a, b, np.zeros((count, 2), np.float32)[:, :1], (True, False), "simd")


@pytest.mark.parametrize("method", METHODS)
def test_zero_times_infinity_is_nan_in_its_own_column(isa, method):
    b = np.ones((70, 130), np.float32)
    b[69, 129] = np.inf
    assert_array_equal(ks.matmul(np.zeros((9, 70)), b, method=method), np.tile([0] * 129 + [np.nan], (9, 1)))


def test_a_matrix_gives_a_matrix_and_other_types_are_converted():
    a = ks.Matrix(np.array([[1, 2], [3, 4]], np.float32))
    product, out = ks.matmul(a, [[1], [True]]), ks.Arena(64).matrix(2, 2)
    assert isinstance(product, ks.Matrix)
    assert_array_equal(product, [[3], [7]])
    assert ks.matmul(np.eye(2, dtype=">f2"), a, out) is out
    assert_array_equal(out, a)


def test_out_may_be_other_columns_of_the_operands_buffer():
    table = np.arange(12, dtype=np.float32).reshape(4, 3)
    ks.matmul(table[:, :2], [[1], [1]], table[:, 2:])
    assert table[:, 2].tolist() == [1, 7, 13, 19]


def test_bad_arguments_are_named():
    a = np.ones((2, 2), np.float32)
    for arguments, error, message in [
        ({"b": np.ones((3, 2))}, ValueError, r"\(2, 2\) by \(3, 2\)"),
        ({"b": np.ones(2)}, ValueError, "b must be 2-D"),
        ({"b": a * 1j}, TypeError, "real numbers"),
        ({"method": "fast"}, ValueError, "'fast'"),
        ({"out": a}, ValueError, "overlaps"),
        ({"out": np.ones((2, 2))}, TypeError, "float64"),
        ({"out": np.ones((2, 3), np.float32)}, ValueError, r"\(2, 3\)"),
    ]:
        with pytest.raises(error, match=message):
            ks.matmul(**{"a": a, "b": a.copy(), **arguments})


def test_a_result_too_large_to_address_is_refused():
    long = np.broadcast_to(np.float32(1), (2**40, 1))
    with pytest.raises((ValueError, MemoryError)):
        ks.matmul(long, long, transpose_b=True)
