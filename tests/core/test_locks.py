"""Many callers on one network, and forks among them."""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kestrel as ks

WIDTH = 256
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@contextlib.contextmanager
def repeating(*jobs):
    """Runs each job over and over in a thread of its own, and raises what any of them raised."""
    stop = threading.Event()

    def repeat(job):
        while not stop.is_set():
            job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = [pool.submit(repeat, job) for job in jobs]
        try:
            yield
        finally:
            stop.set()
    for future in futures:
        future.result()


def in_child(check):
    """The exit code of a forked child that runs `check`. An alarm ends one that hangs."""
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            check()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


class Twins:
    """Two layers whose weights are all equal, and stay so under training: outputs differ only if a step is torn."""

    def __init__(self):
        x = ks.Input(WIDTH)
        self.net = ks.Network.from_graph(x, ks.concatenate([ks.Dense(WIDTH, bias=False)(x) for _ in range(2)]))
        self.x = np.eye(WIDTH, dtype=np.float32)[:8]
        self.value = 0
        self.overwrite()

    def overwrite(self):
        self.value += 1
        self.net.set_weights(np.full((2, WIDTH, WIDTH), self.value, np.float32))

    def fit(self, net=None, epochs=50):
        """The outputs lie far below the targets, so each step adds exactly 1 to every weight."""
        x, y = np.ones((1, WIDTH)), np.full((1, 2 * WIDTH), 1e12)
        (net or self.net).fit(x, y, loss="mae", optimizer=ks.SGD(2 * WIDTH), epochs=epochs, progress=False)

    def whole_value(self, net):
        assert len(np.unique(net.get_weights())) == 1
        (value,) = np.unique(net.predict(self.x))
        return value


@pytest.mark.parametrize("own_context", [False, True])
def test_eight_threads_get_their_own_answers(rng, set_threads, own_context):
    set_threads(3)
    net = ks.Network([40, 200, 100, 5], "tanh", seed=0)
    batches = [rng.standard_normal((rows, 40), np.float32) for rows in (1, 1, 2, 30, 96, 200, 400, 500)]
    expected, start = [net.predict(x) for x in batches], threading.Barrier(8)

    def work(x, y):
        mine = net.context() if own_context else net
        start.wait()
        for _ in range(30):
            assert_array_equal(mine.predict(x), y)
            assert_array_equal(mine.run({"input": x})["output"], y)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, batches, expected))


def test_threads_that_multiply_at_once_do_not_share_a_workspace(rng, set_threads):
    set_threads(3)
    matrices = [rng.standard_normal((n, n), np.float32) for n in (20, 70, 140, 170, 200, 230)]
    expected = [ks.matmul(a, a, transpose_b=True) for a in matrices]
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda a, c: (ks.matmul(a, a, transpose_b=True) == c).all(), matrices * 10, expected * 10))


@pytest.mark.parametrize("writer", ["fit", "overwrite"])
def test_readers_never_see_part_of_a_write(writer):
    twins, seen = Twins(), set()
    contexts = [twins.net.context() for _ in range(2)]
    with repeating(getattr(twins, writer), *[lambda net=net: twins.whole_value(net) for net in contexts]):
        deadline = time.monotonic() + 120
        while len(seen) < 20 and time.monotonic() < deadline:
            seen.add(twins.whole_value(twins.net))
    assert len(seen) == 20


@pytest.mark.native
def test_fit_lets_predict_in_between_its_steps():
    twins, seen = Twins(), set()
    with repeating(lambda: seen.add(twins.whole_value(twins.net))):
        for _ in range(100):
            twins.fit(epochs=1000)
            if any(value % 1000 != 1 for value in seen.copy()):
                return
    pytest.fail("predict ran only between fits")


@pytest.mark.parametrize("call", ["predict", "run", "matmul", "evaluate", "fit", "sum", "argmax", "scale"])
def test_a_long_call_lets_other_threads_run(set_threads, call):
    set_threads(1)
    net, x = ks.Network([300, 300], seed=0), np.ones((300, 300), np.float32)
    matrix = ks.Matrix(np.ones((600, 600), np.float32))
    job = {
        "predict": lambda: net.predict(x, out),
        "run": lambda: net.run({"input": x}, {"output": out}),
        "matmul": lambda: ks.matmul(x, x, out),
        "evaluate": lambda: net.evaluate(x, x),
        "fit": lambda: net.fit(x, x, epochs=1, progress=False),
        "sum": matrix.sum,
        "argmax": matrix.argmax,
        "scale": lambda: matrix.scale(1),
    }[call]
    out, go, interval = x.copy(), threading.Lock(), sys.getswitchinterval()
    go.acquire()
    ran = []
    other = threading.Thread(target=lambda: ran.append(go.acquire()))
    other.start()
    sys.setswitchinterval(1000)  # so the other thread gets the GIL only if it is given up
    try:
        go.release()
        deadline = time.monotonic() + 60
        while not ran and time.monotonic() < deadline:
            job()
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@forks
@pytest.mark.native
def test_a_child_computes_the_same_bits_after_the_workers_have_run(rng, set_threads):
    set_threads(3)
    net, x = ks.Network([200, 200], seed=0), rng.standard_normal((500, 200), np.float32)
    expected = net.predict(x), ks.matmul(x, x[:200])

    def check():
        assert_array_equal(net.predict(x), expected[0])
        assert_array_equal(ks.matmul(x, x[:200]), expected[1])

    assert in_child(lambda: (check(), os._exit(in_child(check)))) == 0
    check()


@forks
@pytest.mark.parametrize("writer", ["fit", "overwrite"])
@pytest.mark.native
def test_a_child_forked_among_busy_threads_has_whole_weights_and_free_locks(set_threads, writer):
    set_threads(2)
    twins, batch = Twins(), np.ones((100, WIDTH), np.float32)
    context = twins.net.context()

    def check():
        before = twins.whole_value(twins.net)
        twins.fit(epochs=2)
        assert twins.whole_value(context) == before + 2

    with repeating(getattr(twins, writer), lambda: twins.net.predict(batch), lambda: context.predict(batch)):
        assert [in_child(check) for _ in range(10)] == [0] * 10
