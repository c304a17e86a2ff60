"""Counts real calls to the allocator. PYTHONMALLOC=malloc sends even Python's smallest objects there."""

import platform
import shutil
import subprocess
import sysconfig
import textwrap
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(
        platform.libc_ver()[0] != "glibc" or not shutil.which("cc"), reason="needs glibc and a C compiler"
    ),
    pytest.mark.skipif(
        bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="a free-threaded Python keeps objects out of malloc"
    ),
]

PRELUDE = """
import ctypes, gc, itertools, numpy as np, kestrel as ks
gc.disable()
counter = ctypes.c_long.in_dll(ctypes.CDLL(None), "allocations")
reading = np.frombuffer(counter, np.int64)
def count(call, times):
    "The allocations in `times` calls, after those that start workers and let Python specialise its code."
    marks = np.zeros((2, 1), np.int64)
    start, end = marks
    for repeats in (min(times, 50), times):
        loop = itertools.repeat(None, repeats)
        start[...] = reading
        for _ in loop:
            call()
        end[...] = reading
    return int(end[0] - start[0])
net = ks.Network([48, 64, 64, 12], "tanh", "softmax", dropout=0.1, seed=0)
x, y = np.ones((2000, 48), np.float32), np.ones((2000, 12), np.float32)
labels = np.arange(2000) % 12
"""


@pytest.fixture(scope="module")
def counts(python, tmp_path_factory):
    """The numbers that some source prints, with the counter loaded."""
    library = tmp_path_factory.mktemp("counter") / "counter.so"
    source = Path(__file__).with_name("count_allocations.c")
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
    variables = {"LD_PRELOAD": str(library), "PYTHONMALLOC": "malloc", "KESTREL_THREADS": "2"}
    return lambda body: [int(word) for word in python(PRELUDE + textwrap.dedent(body), **variables).split()]


def test_the_counter_sees_each_kind_of_allocation(counts):
    nothing, objects, arenas, results, maps = counts("""
        import mmap
        for call in (lambda: None, object, lambda: ks.Arena(64), lambda: net.predict(x), lambda: mmap.mmap(-1, 9)):
            print(count(call, 100))
    """)
    assert (nothing, objects) == (0, 100)
    assert min(arenas, results, maps) >= 200  # an object and its memory


def test_predict_with_out_allocates_nothing(counts):
    found = counts("""
        table = np.ones((5, 60), np.float32)
        for model in (net, net.context()):
            for rows, out, times in [(x[0], y[0], 10_000), (x[:3], y[:3], 10_000), (x, y, 20),
                                     (table[:, :48], table[:, 48:], 100),
                                     (x[::9].astype(float), y[::9], 20), (x[:9].astype(np.uint8), y[:9], 100)]:
                print(count(lambda: model.predict(rows, out=out), times))
    """)
    assert found == [0] * 12


def test_run_with_out_allocates_nothing(counts):
    found = counts("""
        a, b = ks.Input(48, "x"), ks.Input(12, "state")
        new = ks.tanh(ks.Dense(12)(a) + b)
        net = ks.Network.from_graph([a, b], {"y": new * 2, "next": new})
        state = np.zeros(12, np.float32)
        for after in (state.copy(), state):
            inputs, out = {"x": x[0], "state": state}, {"y": y[0], "next": after}
            print(count(lambda: net.run(inputs, out=out), 10_000))
    """)
    assert found == [0, 0]


def test_fit_allocates_no_more_for_more_steps(counts):
    few, many, epochs = counts("""
        for rows, epochs in ((1000, 1), (2000, 1), (2000, 10)):
            data = x[:rows], labels[:rows]
            fit = lambda: net.fit(*data, epochs=epochs, batch_size=2, progress=False)
            print(min(count(fit, 1) for _ in range(2)))
    """)
    assert many <= few
    assert epochs <= few + 10 * 3  # a history holds a few numbers for each epoch, here of 1,000 steps


def test_trainer_steps_allocate_nothing(counts):
    found = counts("""
        step = net.trainer(batch_size=8)
        for rows, targets in ((x[:8], labels[:8]), (x[:3].astype(float), y[:3] / 12)):
            print(count(lambda: step(rows, targets), 1000))
    """)
    assert found == [0, 0]
