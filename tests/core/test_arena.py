import gc

import numpy as np
import pytest

import kestrel as ks
from kestrel.core.forward import Executor


def address(buffer):
    return np.asarray(buffer).ctypes.data


def test_matrices_follow_one_another_at_aligned_addresses():
    arena = ks.Arena(1024)
    first, second, third = arena.matrix(4, 3), arena.matrix(1, 17), arena.matrix(1, 1)
    assert address(first) % 64 == 0
    assert [address(m) - address(first) for m in (second, third)] == [64, 192]
    assert (arena.capacity, arena.used) == (1024, 196)
    assert (first.rows, first.cols, first.stride) == (4, 3, 3)


@pytest.mark.parametrize("capacity", [4, 100, 2**19, 2**21 + 4])
def test_every_byte_is_usable_and_is_zero_again_after_a_reset(capacity):
    arena, addresses = ks.Arena(capacity), set()
    for _ in range(2):
        whole = np.asarray(arena.matrix(1, capacity // 4))
        assert not whole.any()
        whole[:] = 1
        addresses.add(address(whole))
        del whole
        arena.reset()
        assert arena.used == 0
    assert len(addresses) == 1


def test_a_full_arena_gives_the_sizes_and_stays_usable():
    arena = ks.Arena(100)
    kept = arena.matrix(1, 3)
    with pytest.raises(MemoryError, match=r"40 bytes .* 12 of its 100 .* 36 are free"):
        arena.matrix(2, 5)
    assert address(arena.matrix(3, 3)) == address(kept) + 64
    assert arena.matrix(0, 5).shape == (0, 5)


@pytest.mark.parametrize(
    "view",
    [lambda m: m, lambda m: m[1:, :2].row(0), np.asarray, memoryview, lambda m: ks.Matrix(np.asarray(m)[::2])],
)
def test_reset_raises_while_any_view_lives(view):
    arena = ks.Arena(256)
    alive = view(arena.matrix(4, 3))
    with pytest.raises(BufferError, match="still in use"):
        arena.reset()
    assert arena.used == 48
    del alive
    arena.reset()


def test_a_view_keeps_its_arena_alive():
    view = np.asarray(ks.Arena(4096).matrix(8, 8)[2:, 1:])
    view[:] = 7
    gc.collect()
    for other in [ks.Arena(4096).matrix(8, 8) for _ in range(20)]:
        other[:] = -1
    assert (view == 7).all()


@pytest.mark.parametrize(
    ("size", "error"), [(-1, ValueError), (2**60, MemoryError), (2**64 + 8, MemoryError), (8.0, TypeError)]
)
def test_a_bad_size_is_refused(size, error):
    with pytest.raises(error):
        ks.Arena(size)
    with pytest.raises(error):
        ks.Arena(64).matrix(size, 1)


@pytest.mark.parametrize("shape", [(2**31, 2**31), (2**32, 2**32), (np.int64(2**33), np.int64(2**31))])
def test_a_size_that_wraps_around_is_refused(shape):
    with pytest.raises(MemoryError):
        ks.Arena(64).matrix(*shape)


def test_a_network_lies_in_one_full_arena_that_no_batch_grows():
    net = ks.Network([20, 30, 4], seed=0)
    arena, size = net.arena, net.arena_bytes
    assert isinstance(arena, ks.Arena)
    assert arena.used == arena.capacity == size > sum(w.nbytes for w in net.get_weights())
    net.predict(np.zeros((20_000, 20), np.float32))
    assert net.arena is arena
    assert arena.used == net.arena_bytes == size
    with pytest.raises(BufferError):
        arena.reset()


def test_a_context_of_a_quantized_network_holds_no_weights_and_outlives_it():
    x = np.random.default_rng(0).normal(size=(8, 200))
    net = ks.quantize(ks.Network([200, 200, 2], seed=0), x)
    context, expected = net.context().context(), net.predict(x)
    assert net.arena_bytes - context.arena_bytes >= 200 * 200
    del net
    gc.collect()
    np.testing.assert_array_equal(context.predict(x), expected)


def test_a_context_holds_no_weights_and_outlives_its_network():
    net = ks.Network([200, 300, 4], seed=0)
    context, expected = net.context(), net.predict(np.ones(200))
    assert net.arena_bytes - context.arena_bytes >= sum(w.nbytes for w in net.get_weights())
    del net
    gc.collect()
    np.testing.assert_array_equal(context.predict(np.ones(200)), expected)


def test_other_code_borrows_constants_only_if_they_are_the_same():
    x = ks.Input(3)
    lender, same, other = (ks.Network.from_graph(x, y) for y in (x * [1, 2, 3], x - [1, 2, 3], x * [4, 5, 6]))

    def borrower(model, lender):
        return Executor(model.code, model.weights, ks.Arena(model.code.program_bytes(1, True)), 1, lender)

    assert borrower(same._model, lender).predict([1, 1, 1]).tolist() == [0, -1, -2]
    for unfit in (lender, Executor.__new__(Executor)):
        with pytest.raises(ValueError, match="the same ones"):
            borrower(other._model, unfit)
