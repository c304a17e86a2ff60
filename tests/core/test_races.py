"""Short calls from many threads. The GIL keeps most of them apart, so these bite on a free-threaded Python."""

import contextlib
import pickle
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kestrel as ks

THREADS = 4


def together(job):
    """The results of job(0), job(1) and so on, each in its own thread, all let go at once."""
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda i: (start.wait(), job(i))[1], range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.native
def test_first_use_from_many_threads_works_and_leaves_the_gil_as_it_was(python, tmp_path):
    source = f"""
        import os, sys, threading, numpy as np, kestrel as ks
        from concurrent.futures import ThreadPoolExecutor
        os.chdir({str(tmp_path)!r})
        x, start = np.eye(4), threading.Barrier(7)
        jobs = [
            lambda: ks.Network([4, 4]).fit(x, x, epochs=1),
            lambda: ks.Network.from_graph(a := ks.Input(4), ks.relu(ks.Dense(2)(a))).summary(),
            lambda: ks.quantize(ks.Network([4, 2]), x).predict_int8([1, 2, 3, 4]),
            lambda: (ks.Network([4, 2]).save("net.safetensors"), ks.load("net.safetensors")),
            lambda: ks.tanh(ks.Value(2.0)).backward(),
            lambda: ks.export_c(ks.Network([4, 2]), "net.h"),
            lambda: (ks.Arena(1 << 20), ks.GRU(3), ks.datasets, __import__("threadpoolctl")),
        ]
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(7) as pool:
            list(pool.map(lambda job: (start.wait(), job()), jobs))
        print(getattr(sys, "_is_gil_enabled", lambda: True)())
    """
    assert python(source) == str(not sysconfig.get_config_var("Py_GIL_DISABLED"))


@pytest.mark.native
def test_an_arena_hands_each_byte_to_one_thread_and_counts_every_piece():
    each = 20_000
    arena = ks.Arena(THREADS * each * 64)
    pieces = together(lambda _: [arena.allocate(64) for _ in range(each)])
    assert arena.used == arena.capacity
    assert len({np.frombuffer(piece, np.uint8).ctypes.data for own in pieces for piece in own}) == THREADS * each
    last = pieces[0].pop()
    together(lambda i: pieces[i].clear())
    with pytest.raises(BufferError, match=": 1 of its"):
        arena.reset()
    del last
    arena.reset()


def test_a_reset_never_takes_a_matrix_from_another_thread():
    arena = ks.Arena(1 << 16)

    def job(i):
        for _ in range(3000):
            with contextlib.suppress(MemoryError):
                m = arena.matrix(1, 64)
                assert m.sum() == 0
                m.add_bias(np.full(64, i + 1))
                assert m.sum() == 64 * (i + 1)
                del m
            with contextlib.suppress(BufferError):
                arena.reset()

    together(job)


@pytest.mark.native
def test_small_products_never_share_a_workspace(rng):
    matrices = [rng.standard_normal((40, 20 + 9 * i), np.float32) for i in range(THREADS)]
    expected = [ks.matmul(a, a, transpose_b=True).tobytes() for a in matrices]
    found = together(lambda i: {ks.matmul(matrices[i], matrices[i], transpose_b=True).tobytes() for _ in range(20_000)})
    assert found == [{c} for c in expected]


def test_the_number_of_threads_may_change_during_calls(rng, set_threads):
    set_threads(5)
    net, x = ks.Network([200, 200], seed=0), rng.standard_normal((300, 200), np.float32)
    expected = net.predict(x), ks.matmul(x, x[:200])

    def job(i):
        context = net.context()
        for count in range(20):
            set_threads(1 + (count + i) % 7)
            assert_array_equal(context.predict(x), expected[0])
            assert_array_equal(ks.matmul(x, x[:200]), expected[1])

    together(job)


def test_run_keeps_arrays_that_another_thread_takes_from_its_dicts():
    net = ks.Network([50, 50], seed=0)
    inputs, out, expected = {}, {}, net.predict(np.ones(50))

    def job(i):
        for _ in range(2000):
            inputs["input"], out["output"] = np.ones(50, np.float32), expected.copy()
            result = net.run(inputs, out)["output"] if i else expected
            assert result.tobytes() == expected.tobytes()

    together(job)


def test_threads_that_share_a_trainer_lose_no_step():
    net = ks.Network([1, 1])
    net.set_weights([[[0]], [0]])
    step = net.trainer(loss="mae", optimizer=ks.SGD(1.0), batch_size=1)
    together(lambda _: [step([[1]], [1e9]) for _ in range(500)])
    assert [w.item() for w in net.get_weights()] == [THREADS * 500] * 2


def test_every_kind_of_call_may_meet_on_one_network(rng):
    x, y = rng.standard_normal((16, 6), np.float32), rng.integers(3, size=16)
    net, alone = (ks.Network([6, 8, 3], output="softmax", seed=0) for _ in range(2))

    def job(i):
        for rows in range(1, 17):
            net.fit(x, y, epochs=1, progress=False)
            assert np.isfinite(net.evaluate(x[:rows], y[:rows]).loss)
            assert len(net.gradients(x[:rows], y[:rows])) == 4
            assert pickle.loads(pickle.dumps(net)).context().predict(x).sum() == pytest.approx(16)

    together(job)
    alone.fit(x, y, epochs=THREADS * 16, progress=False)
    assert_array_equal(net.predict(x), alone.predict(x))


def test_values_differentiate_in_many_threads_through_the_same_cached_programs():
    def job(i):
        for _ in range(200):
            a = ks.Value(i + 1.0)
            (a * a * a).backward()
            assert a.grad == 3 * (i + 1) ** 2

    together(job)


@pytest.mark.parametrize("optimizer", [None, ks.Adam(0.1)], ids=["continued", "new"])
def test_a_checkpoint_is_whole_when_a_fit_begins_during_it(optimizer):
    x, first = np.eye(3), ks.Network([3, 3], seed=0)
    first.fit(x, x, epochs=1, progress=False)
    net, expected = pickle.loads(pickle.dumps(first)), pickle.loads(pickle.dumps(first))
    weights = net._model.weights

    class Overtaken:
        """As if another thread ran just before the weights were read."""

        def read(self, *pieces):
            net._model.weights = weights
            net.fit(x, x, optimizer=optimizer, epochs=3, progress=False)
            return weights.read(*pieces)

    net._model.weights = Overtaken()
    saved = pickle.loads(pickle.dumps(net))
    expected.fit(x, x, optimizer=optimizer, epochs=3, progress=False)
    for each in (saved, expected):
        each.fit(x, x, epochs=2, progress=False)
    assert_array_equal(saved.predict(x), expected.predict(x))
