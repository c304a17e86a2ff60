"""What only a GPU can show: streams, CUDA graphs, other libraries, and sizes that the interpreter is too slow for."""

import os
import signal
import threading

import numpy as np
import pytest

import kestrel as ks

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(os.environ["TRITON_INTERPRET"] == "1", reason="needs a GPU")]


@pytest.fixture
def net():
    return ks.Network([48, 512, 256, 128, 12], "elu", seed=0)


@pytest.mark.parametrize("rows", [300, 5000, 150_001])
@pytest.mark.parametrize("sizes", [[64] * 5, [48, 512, 256, 128, 12], [1000, 1023, 333, 200, 7]], ids=str)
def test_large_batches_keep_float32s_accuracy(close, rng, sizes, rows):
    net, x = ks.Network(sizes, "tanh", seed=0), rng.standard_normal((rows, sizes[0]), np.float32)
    close(net.to("cuda").predict(x), net.predict(x))
    close(net.to("cuda", "float16").predict(x), net.predict(x), 1e-2)


def test_large_steps_follow_the_cpu_and_repeat_bit_for_bit(close, rng):
    x, y = rng.standard_normal((70_000, 64), np.float32), rng.integers(0, 10, 70_000)
    net = ks.Network([64, 64, 64, 64, 10], "tanh", "softmax", seed=0)
    first, second = net.to("cuda"), net.to("cuda")
    for each in (net, first, second):
        each.fit(x, y, optimizer=ks.SGD(0.1, 0.9), batch_size=16384, epochs=3, progress=False)
    close(first.get_weights(), net.get_weights(), 5e-5, 0.1)
    close(first.get_weights(), second.get_weights(), 0)


def test_work_is_ordered_with_each_callers_stream(net, torch, close):
    gpu, source = net.to("cuda"), torch.randn(4096, 48, device="cuda")
    expected, results = net.predict(source.cpu()), []
    gpu.predict(source)
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
        with torch.cuda.stream(stream):
            x = torch.zeros_like(source)
            torch.cuda._sleep(20_000_000)
            results.append(gpu.predict(x.copy_(source)).clone())
    torch.cuda.synchronize()
    close(results, [expected] * 6)


def test_a_call_can_be_part_of_the_callers_own_graph(net, torch, close):
    gpu, x, out = net.to("cuda"), torch.zeros(64, 48, device="cuda"), torch.empty(64, 12, device="cuda")
    for _ in range(3):
        gpu.predict(x, out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gpu.predict(x, out)
    x.normal_()
    graph.replay()
    close(out, net.predict(x.cpu()))


def test_cupy_arrays_on_a_stream_of_their_own(net, close):
    cupy = pytest.importorskip("cupy")
    gpu = net.to("cuda")
    with cupy.cuda.Stream(non_blocking=True):
        x, out = cupy.tanh(cupy.random.standard_normal((50_000, 48), cupy.float32)), cupy.empty((50_000, 12), "f")
        results = [gpu.predict(x), gpu.predict(x[::-1])[::-1], gpu.predict(x, out)]
        assert all(isinstance(result, cupy.ndarray) for result in results)
        close([result.get() for result in results], [net.predict(x.get())] * 3)


def test_jax_arrays_are_read_and_never_written(net, close):
    jax = pytest.importorskip("jax")
    gpu, x = net.to("cuda"), jax.random.normal(jax.random.key(0), (50_000, 48))
    result = gpu.predict(x)
    assert isinstance(result, jax.Array)
    close(np.asarray(result), net.predict(np.asarray(x)))
    with pytest.raises(ValueError, match="cannot be written"):
        gpu.predict(x, result)


def test_a_batch_too_large_for_the_gpu_is_a_memory_error(net):
    with pytest.raises(MemoryError, match="no room"):
        net.to("cuda").trainer(batch_size=2**30)


def test_ctrl_c_leaves_a_usable_network(net, rng):
    gpu, x, y = net.to("cuda"), rng.normal(size=(4096, 48)), rng.normal(size=(4096, 12))
    before = gpu.fit(x, y, epochs=1, progress=False).loss[0]
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        gpu.fit(x, y, epochs=10**6, progress=False)
    assert gpu.evaluate(x, y).loss < before
