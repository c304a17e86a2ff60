"""What only a GPU can show: streams, CUDA graphs, other libraries, and sizes that the interpreter is too slow for."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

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


@pytest.mark.parametrize("seed", range(8))
def test_random_widths_match_the_cpu_in_the_blocks_of_large_batches(close, seed):
    """Small batches never reach Hopper's warp-group products, whose machine code differs with each shape."""
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.uniform(0, np.log(300), 5)).astype(int).tolist()
    net = ks.Network(sizes, "tanh", seed=0)
    gpu, (x, y) = net.to("cuda"), (rng.normal(size=(20_001, width)) for width in (sizes[0], sizes[-1]))
    close(gpu.predict(x), net.predict(x))
    close(net.to("cuda", "float16").predict(x), net.predict(x), 1e-2)
    expected = net.gradients(x, y)
    close(gpu.gradients(x, y), expected, 1e-4, max(np.abs(gradient).max() for gradient in expected))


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


def test_a_graph_that_is_captured_and_not_replayed_changes_nothing(net, torch, close):
    gpu, x = net.to("cuda", "float16"), torch.randn(64, 48, device="cuda")
    out = gpu.predict(x)
    for each in (net, gpu):
        each.set_weights([-w for w in each.get_weights()])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        gpu.predict(x, out)
    close(gpu.predict(x, out), net.predict(x.cpu()), 1e-2)


def test_networks_capture_their_graphs_from_several_threads(net, close, rng):
    x = rng.normal(size=(20, 48))

    def predictions(gpu):
        return [gpu.predict(x[:rows]) for rows in range(1, 21) for _ in range(3)][-1]

    with ThreadPoolExecutor() as pool:
        close(list(pool.map(predictions, [net.to("cuda") for _ in range(4)])), [net.predict(x)] * 4)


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
