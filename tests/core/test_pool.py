"""The worker threads, and the ways to choose how many there are and which kernels they run."""

import os
import sys
import time

import numpy as np
import pytest

import kestrel as ks
from kestrel.kernels import table

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def same_bits_for_any_count(set_threads, compute):
    results = set()
    for count in (1, 2, 3, 7):
        set_threads(count)
        results.add(b"".join(np.asarray(array).tobytes() for array in compute()))
    return len(results) == 1


@pytest.mark.parametrize("size", [(170, 170, 170), (1, 900, 1001), (5, 1100, 790), (2100, 700, 3), (50, 600, 259)])
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_matmul_gives_the_same_bits_on_any_number_of_threads(isa, rng, set_threads, size, transposed):
    a = np.asarray(rng.standard_normal(size[:2], np.float32), order="F" if "a" in transposed else "C")
    b = np.asarray(rng.standard_normal(size[1:], np.float32), order="F" if "b" in transposed else "C")
    assert same_bits_for_any_count(set_threads, lambda: [ks.matmul(a, b)])


@pytest.mark.parametrize("density", [0.1, 1])
@pytest.mark.parametrize(("sizes", "rows"), [([700, 1030, 3], 1), ([600, 259, 130, 3], 130), ([30, 150, 3], 3000)])
def test_predict_and_fit_give_the_same_bits_on_any_number_of_threads(isa, rng, set_threads, sizes, rows, density):
    x, y = rng.normal(size=(rows, sizes[0])) * (rng.random((rows, sizes[0])) < density), rng.integers(3, size=rows)

    def compute():
        net = ks.Network(sizes, output="softmax", dropout=0.1, seed=0)
        history = net.fit(x, y, epochs=1, batch_size=rows * 3 // 4 + 1, seed=1, progress=False)
        return [net.predict(x), history.loss, net.evaluate(x, y).loss, *net.get_weights()]

    assert same_bits_for_any_count(set_threads, compute)


@linux
@pytest.mark.native
def test_only_large_calls_start_workers_and_a_child_starts_its_own(python):
    source = """
        import os, numpy as np, kestrel as ks
        def started():
            return len(os.listdir("/proc/self/task")) - before
        before = 0
        before, net, x = started(), ks.Network([48, 64, 64, 12]), np.ones((5000, 48))
        net.predict(x[:32]), net.fit(x, x[:, :12], epochs=1, progress=False), ks.matmul(x[:48], x[:48])
        print(started(), end=" ")
        net.predict(x)
        print(started(), end=" ", flush=True)
        if os.fork():
            os.wait()
        else:
            before += started()
            net.predict(x)
            print(started())
    """
    assert python(source, KESTREL_THREADS="3") == "0 2 2"


@pytest.mark.native
def test_idle_workers_sleep(set_threads):
    set_threads(4)
    ks.matmul(np.ones((300, 300)), np.ones((300, 600)))
    for _ in range(50):  # other libraries' threads may spin for a while
        before = time.process_time()
        time.sleep(0.1)
        if time.process_time() - before < 0.002:
            return
    pytest.fail("the process never went idle")


def test_set_threads_takes_a_whole_number_from_one_and_caps_it(set_threads):
    set_threads(10**30)
    assert ks.threads() == 64
    for count, error in ((0, ValueError), (-1, ValueError), (2.0, TypeError), (None, TypeError)):
        with pytest.raises(error):
            set_threads(count)
    assert ks.threads() == 64


def test_a_network_made_for_fewer_threads_keeps_to_its_scratch(rng, set_threads):
    set_threads(1)
    net, x = ks.Network([100, 300, 10], seed=0), rng.normal(size=(3000, 100))
    expected = net.predict(x)
    set_threads(64)
    np.testing.assert_array_equal(net.predict(x), expected)


@linux
@pytest.mark.native
def test_the_default_is_the_affinity_mask(python):
    source = "import os; os.sched_setaffinity(0, {}); import kestrel; print(kestrel.threads())"
    cores = sorted(os.sched_getaffinity(0))
    assert python(source.format(cores[:1])) == "1"
    assert python(source.format(cores[:2])) == str(len(cores[:2]))


@pytest.mark.parametrize("name", table.available())
@pytest.mark.native
def test_the_environment_chooses_threads_and_kernels(python, name):
    source = "import kestrel as ks; print(ks.threads(), ks.isa())"
    assert python(source, KESTREL_THREADS="5", KESTREL_ISA=name) == f"5 {name}"


@pytest.mark.parametrize("setting", [{"KESTREL_THREADS": "0"}, {"KESTREL_THREADS": "two"}, {"KESTREL_ISA": "sse"}])
@pytest.mark.native
def test_a_bad_setting_is_named(python, setting):
    ((name, value),) = setting.items()
    message = python("import kestrel", fails=True, **setting).splitlines()[-1]
    assert name in message
    assert repr(value) in message
