"""What goes in and out of a network on the GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

import kestrel as ks
from kestrel.graph.model import Graph
from kestrel.model import Model


@pytest.fixture
def net():
    return ks.Network([4, 6, 3], "tanh", seed=0)


@pytest.fixture
def small_tiles(torch, monkeypatch):
    monkeypatch.setattr("kestrel.cuda.back_end.TILE_ROWS", 4)


@pytest.fixture
def stateful():
    x, h, scale = ks.Input(2, "x"), ks.Input(3, "h"), ks.Input(3, "scale", batch=False)
    new = ks.tanh(ks.Dense(3)(ks.concatenate([x, h]))) * scale
    return ks.Network.from_graph([x, h, scale], {"y": ks.Dense(1)(new), "new": new, "twice": scale * 2}, seed=0)


def test_host_data_of_any_kind_gives_numpy(net, small_tiles, close, rng):
    gpu, x = net.to("cuda"), rng.integers(-9, 9, (6, 4))
    frozen = x.astype(">f8")
    frozen.flags.writeable = False
    for given in (x.tolist(), frozen, np.asfortranarray(x), x[::-1], x[0], x[:0]):
        result = gpu.predict(given)
        assert (type(result), result.dtype) == (np.ndarray, np.float32)
        close(result, net.predict(given))
    out = np.zeros((3, 6), np.float32).T
    assert gpu.predict(x, out) is out
    close(out, net.predict(x))


def test_tensors_go_in_and_out_with_no_copy_and_replay(net, small_tiles, torch, place, close, monkeypatch):
    gpu, x, out = net.to("cuda"), torch.randn(9, 4, device=place), torch.empty(9, 3, device=place)
    executor = gpu._executor
    monkeypatch.setattr(executor, "staging", None)
    for call in range(3):
        if call == 2:
            monkeypatch.setattr(executor, "_run", None)
        assert gpu.predict(x.normal_(), out) is out
        close(out, net.predict(x.cpu()))


def test_an_array_too_long_for_32_bit_positions_takes_several_launches(
    net, small_tiles, torch, place, close, monkeypatch
):
    monkeypatch.setattr("kestrel.cuda.forward.LONG", 20)
    x = torch.randn(12, 4, device=place)
    close(net.to("cuda").predict(x), net.predict(x.cpu()))


def test_each_result_is_the_callers_own(net, torch, place, close):
    gpu, x = net.to("cuda"), torch.empty(2, 4, device=place)
    results = [(gpu.predict(x.normal_()), net.predict(x.cpu())) for _ in range(3)]
    close(*map(list, zip(*results, strict=True)))


def test_a_replay_sees_new_weights(net, torch, place, close):
    gpu, x, out = net.to("cuda", "float16"), torch.randn(2, 4, device=place), torch.empty(2, 3, device=place)
    for scale in (1, 1, 1, -2):
        if scale != 1:
            for each in (net, gpu):
                each.set_weights([w * scale for w in each.get_weights()])
        close(gpu.predict(x, out), net.predict(x.cpu()), 5e-3)


def test_tensors_of_any_type_and_stride_give_tensors(small_tiles, torch, place, close):
    net = ks.Network([4, 260, 3], seed=0)
    gpu, x = net.to("cuda"), torch.randint(0, 9, (6, 8), device=place)
    floats = x.float()
    for given in (
        x[:, ::2],
        floats[:, 1:5].bfloat16(),
        floats[0, :4].requires_grad_(),
        floats.view(-1)[1:25].view(6, 4),
    ):
        result = gpu.predict(given)
        assert (result.device.type, result.dtype) == (place, torch.float32)
        close(result, net.predict(given.cpu()))
    both = torch.zeros(6, 5, device=place)
    gpu.predict(x[:, :4], both[:, 1:4])
    close(both, np.pad(net.predict(x[:, :4].cpu()), [(0, 0), (1, 1)]))


def test_float16_tensors_give_float16_only_at_that_precision(net, torch, place, close):
    x = torch.randn(5, 4, device=place).half()
    for precision, tolerance in (("float32", 1e-5), ("float16", 5e-3)):
        result = net.to("cuda", precision).predict(x)
        assert result.dtype == getattr(torch, precision)
        close(result, net.predict(x.cpu()), tolerance)


def test_another_librarys_array_comes_back_as_its_own_kind(net, torch, place, close):
    class Foreign:
        """As little as the array API standard asks for."""

        def __init__(self, tensor):
            self.tensor = tensor
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

        def __array_namespace__(self):
            return Foreign

        @staticmethod
        def from_dlpack(array):
            return Foreign(torch.from_dlpack(array))

    gpu, x, out = net.to("cuda"), torch.randn(5, 4, device=place), Foreign(torch.zeros(5, 3, device=place))
    close(gpu.predict(Foreign(x)).tensor, net.predict(x.cpu()))
    assert gpu.predict(Foreign(x), out) is out
    close(out.tensor, net.predict(x.cpu()))


def test_state_is_written_over_its_input(stateful, small_tiles, torch, place, close, rng):
    inputs = {
        name: rng.standard_normal([dim or 6 for dim in shape], np.float32) for name, shape in stateful.inputs.items()
    }
    gpu, expected = stateful.to("cuda"), stateful.run(inputs)
    for convert in (np.copy, lambda array: torch.tensor(array, device=place)):
        given = {name: convert(array) for name, array in inputs.items()}
        results = gpu.run(given, {"new": given["h"], "twice": given["scale"]})
        assert results["new"] is given["h"]
        close(results, expected)
    empty = {**inputs, "x": np.zeros((0, 2)), "h": np.zeros((0, 3))}
    close(gpu.run(empty), stateful.run(empty))


def test_a_stream_carries_its_state(stateful, close):
    streams = [each.stream({"new": "h"}) for each in (stateful.to("cuda"), stateful)]
    for frame in ([1, 2], [3, -1]):
        close(*[stream.step({"x": frame, "scale": [1, 2, 3]}) for stream in streams])


def test_class_labels_come_back_on_the_host(torch, place, rng):
    x, rows = ks.Input(3), rng.standard_normal((5, 3), np.float32)
    graph = Graph({"x": x}, {"label": x.apply("argmax").reshape(-1), "scores": ks.softmax(x)}, {}, "abc", ["label"])
    labels, scores = ks.Network._of(Model(graph, [])).to("cuda").predict(torch.tensor(rows, device=place))
    assert labels.tolist() == ["abc"[i] for i in rows.argmax(1)] == ["abc"[i] for i in scores.argmax(1)]


def test_bad_arguments_name_their_cause(net, stateful, torch, place):
    gpu, x = net.to("cuda"), torch.zeros(2, 4, device=place)
    for arguments, kind, message in [
        ((x[:, :3],), ValueError, r"x has shape \(2, 3\), but the network expects \(n, 4\)"),
        (("text",), TypeError, "real numbers"),
        ((x.cfloat(),), TypeError, "real numbers"),
        (({"wrong": x},), ValueError, "no input named 'wrong'"),
        ((x, [[0] * 3] * 2), TypeError, "must be a NumPy array"),
        ((x, x[:1, :3]), ValueError, r"result has \(2, 3\)"),
        ((x, x[:, :3].half()), TypeError, "must be float32"),
        ((x, x[:1, :3].expand(2, 3)), ValueError, "cannot be written"),
        ((x, x.as_strided((2, 3), (2, 1))), ValueError, "cannot be written"),
        ((SimpleNamespace(__dlpack_device__=lambda: (13, 0)),), TypeError, "managed memory"),
        ((x, x[:, :3].clone().requires_grad_()), ValueError, "cannot be written"),
        ((x, np.broadcast_to(np.float32(0), (2, 3))), ValueError, "cannot be written"),
    ]:
        with pytest.raises(kind, match=message):
            gpu.predict(*arguments)
    with pytest.raises(TypeError, match=r"call run\(\)"):
        stateful.to("cuda").predict(x)


def test_outputs_may_be_columns_of_one_matrix_but_share_no_element(torch, place, close):
    x = ks.Input(2, "x")
    gpu = ks.Network.from_graph(x, {"same": x, "twice": 2 * x}).to("cuda")
    ones, block = {"x": torch.ones(3, 2, device=place)}, torch.zeros(3, 4, device=place)
    gpu.run(ones, {"same": block[:, :2], "twice": block[:, 2:]})
    close(block, np.tile([1, 1, 2, 2], (3, 1)))
    for other in (block[:, 1:3], block.view(6, 2)[2:5]):
        with pytest.raises(ValueError, match="overlaps"):
            gpu.run(ones, {"same": block[:, :2], "twice": other})
    assert gpu.run({"x": ones["x"][:0]})["twice"].shape == (0, 2)


def test_running_out_of_memory_names_what_did_not_fit(net, torch, monkeypatch):
    def full(*args, **options):
        raise torch.OutOfMemoryError("CUDA out of memory")

    gpu = net.to("cuda")
    monkeypatch.setattr(torch, "aminmax", full)
    with pytest.raises(MemoryError, match="no room for a temporary array"):
        gpu.fit(np.zeros((2, 4)), np.zeros((2, 3)))
    monkeypatch.setattr(torch, "empty", full)
    with pytest.raises(MemoryError, match=r"cuda:0 has no room for a network's arena, which takes [\d,]+ bytes"):
        net.to("cuda")
    with pytest.raises(MemoryError, match="no room for x, which takes 32 bytes"):
        gpu.fit(np.zeros((2, 4)), np.zeros((2, 3)))


def test_the_arena_holds_everything_and_the_exporters_take_the_weights(net, close, rng, tmp_path):
    gpu, x = net.to("cuda"), rng.normal(size=(20, 4))
    assert gpu.arena.used == gpu.arena_bytes
    assert gpu.device in gpu.summary()
    assert gpu.device in repr(gpu)
    for each, name in ((gpu, "gpu.h"), (net, "cpu.h")):
        ks.export_c(each, tmp_path / name, name="model", trainable=True)
    assert (tmp_path / "gpu.h").read_text() == (tmp_path / "cpu.h").read_text()
    close(ks.quantize(gpu, x).predict(x), ks.quantize(net, x).predict(x))
    with pytest.raises(ValueError, match="is float"):
        gpu.predict_int8(np.zeros(4, np.int8))
