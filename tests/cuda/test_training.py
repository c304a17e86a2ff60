"""Training on the GPU takes the same steps as on the CPU: the same shuffle, dropout and schedule."""

import copy
import gc
import pickle
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import kestrel as ks


@pytest.fixture
def data(rng):
    return rng.normal(size=(21, 5)), rng.integers(0, 3, 21)


@pytest.fixture
def both(close):
    """Fits a network and its copy on the GPU alike, and compares them."""

    def fit(net, x, y, gpu=None, **options):
        gpu, options = gpu or net.to("cuda"), {"epochs": 1, "batch_size": 12, "progress": False, **options}
        ours, theirs = gpu.fit(x, y, **options), net.fit(x, y, **options)
        for name in ("loss", "val_loss", "val_accuracy"):
            close(np.array(getattr(ours, name)), np.array(getattr(theirs, name)))
        assert (ours.best_epoch, ours.stopped_early) == (theirs.best_epoch, theirs.stopped_early)
        close(gpu.get_weights(), net.get_weights(), 5e-5, 0.1)
        return gpu

    return fit


@pytest.mark.parametrize(
    "optimizer",
    [
        ks.SGD(0.1, weight_decay=0.1, decay_biases=False, schedule=ks.StepDecay(1, 0.5)),
        ks.SGD(0.1, 0.9, clip_norm=0.2),
        ks.SGD(0.1, 0.9, nesterov=True),
        ks.Adam(0.01, weight_decay=0.1, schedule=ks.CosineDecay(3)),
        ks.AdamW(0.01, weight_decay=0.5),
    ],
    ids=["descent", "clipped momentum", "nesterov", "adam", "adamw"],
)
def test_each_optimizer_takes_the_cpus_steps(both, data, optimizer):
    both(ks.Network([5, 3], output="softmax", seed=0), *data, optimizer=optimizer, epochs=2)


@pytest.mark.parametrize(
    "loss",
    ["mse", "sse", "mae", ks.Huber(0.3), "binary_cross_entropy", "cross_entropy", lambda y, t: ((y - t) ** 2).mean()],
    ids=["mse", "sse", "mae", "huber", "binary_cross_entropy", "cross_entropy", "custom"],
)
def test_each_loss_trains_and_evaluates_as_on_the_cpu(both, close, data, rng, loss):
    net, x, y = ks.Network([5, 3], seed=0), data[0], rng.dirichlet([1, 1, 1], 21)
    ours, theirs = (each.evaluate(x, y) for each in (both(net, x, y, loss=loss, optimizer=ks.SGD(0.01)), net))
    close(ours.loss, theirs.loss)
    assert ours.accuracy == theirs.accuracy


def test_dropout_normalisation_weights_and_validation_follow_the_cpu(both, data, rng):
    x = ks.Input(5)
    h = ks.dropout(ks.relu(ks.BatchNorm()(ks.Dense(6)(ks.dropout(x, 0.2)))), 0.4)
    net = ks.Network.from_graph(x, ks.softmax(ks.Dense(3)(h)), seed=0)
    weights = {"sample_weight": rng.random(21), "class_weight": [1, 2, 3]}
    both(net, *data, optimizer=ks.SGD(0.1), validation=data, seed=2**63 + 5, **weights)


def test_patience_stops_and_restores_the_best_weights(both, data):
    x, y = data[0][:8], data[1][:8] * 1.0
    net = ks.Network([5, 1], seed=0)
    both(net, x, y, optimizer=ks.SGD(0.9), epochs=9, patience=2, restore_best=True)
    np.testing.assert_array_equal(net.get_weights()[0], ks.Network([5, 1], seed=0).get_weights()[0])


def test_an_epoch_of_several_replays_follows_the_cpu(both, data, monkeypatch):
    monkeypatch.setattr("kestrel.cuda.code.MOST_STEPS", 2)
    gpu = both(ks.Network([5, 3], output="softmax", seed=0), *data, batch_size=4)
    stepper = gpu._model.run.programs[1][0]
    assert stepper.replays.find(8)
    assert len(stepper.code.main) == 2


def test_frozen_layers_stay(both, data):
    net = ks.Network([5, 4, 3], output="softmax", seed=0)
    net.freeze(0)
    before = net.get_weights()[0]
    np.testing.assert_array_equal(both(net, *data).get_weights()[0], before)


def test_a_run_goes_on_across_devices_and_files(both, close, data, tmp_path):
    net, optimizer = ks.Network([5, 3], output="softmax", seed=0), ks.Adam(0.05)
    net.fit(*data, optimizer=optimizer, epochs=1, progress=False)
    gpu = both(net, *data, optimizer=optimizer)
    gpu.save(tmp_path / "gpu.safetensors")
    others = [gpu.to("cpu"), ks.load(tmp_path / "gpu.safetensors"), pickle.loads(pickle.dumps(gpu)), copy.copy(gpu)]
    assert [other.device for other in others] == ["cpu", "cpu", gpu.device, gpu.device]
    for each in (net, *others[:3]):
        each.fit(*data, epochs=1, progress=False)
        close(each.get_weights(), net.get_weights(), 5e-5)


def test_data_on_the_device_is_used_where_it_lies(torch, place, close, data):
    net = ks.Network([5, 3], output="softmax", seed=0)
    gpu, tensors = net.to("cuda"), [torch.tensor(data[0], device=place).float(), torch.tensor(data[1], device=place)]
    assert gpu._model.back_end.as_numbers(tensors[0], "x").data_ptr() == tensors[0].data_ptr()
    steps = [each.trainer(batch_size=32) for each in (gpu, net)]
    for rows in (21, 1):
        close(steps[0](*[tensor[:rows] for tensor in tensors]), steps[1](*[array[:rows] for array in data]))
    with pytest.raises(ValueError, match="planned for at most 32"):
        steps[0](np.zeros((33, 5)), np.zeros(33))


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        ([[1, np.nan], [0, 0]], [0, 1], {}),
        ([[1, 2], [0, -np.inf]], [0, 1], {}),
        ([[1, 2], [0, 0]], [0, 2], {}),
        ([[1, 2], [0, 0]], [0, 0.5], {}),
        ([[1, 2], [0, 0]], [[0.5, 0.25], [0, 1]], {}),
        ([[1, 2], [0, 0]], [0, 1, 1], {}),
        ([[1, 2, 3]], [0], {}),
        (np.zeros((0, 2)), [], {}),
        ([[1, 2], [0, 0]], [0, 1], {"sample_weight": [1, -1]}),
    ],
)
def test_bad_data_gets_the_cpus_message_and_changes_nothing(torch, x, y, options):
    net, messages = ks.Network([2, 2], output="softmax", seed=0), set()
    for each in (net, gpu := net.to("cuda")):
        with pytest.raises(ValueError) as error:
            each.fit(x, y, progress=False, **options)
        messages.add(str(error.value))
    assert len(messages) == 1
    np.testing.assert_array_equal(gpu.get_weights()[0], net.get_weights()[0])


@pytest.mark.parametrize(("third", "rate"), [(1e25, 0.01), (1e10, 1e20)], ids=["cost", "update"])
def test_divergence_stops_at_the_cpus_batch_with_the_cpus_weights(close, third, rate):
    net, messages = ks.Network([1, 1], seed=0), set()
    net.set_weights([[[1]], [0]])
    x, y = np.array([[1], [1], [third], [1], [1]]), [1, 1, 0, 5, 5]
    for each in (gpu := net.to("cuda"), net):
        with pytest.raises(ks.DivergenceError, match="batch 3") as error:
            each.fit(x, y, optimizer=ks.SGD(rate, 0.5), batch_size=1, shuffle=False, progress=False)
        messages.add(str(error.value))
    assert len(messages) == 1
    close(gpu.get_weights(), net.get_weights())
    assert gpu._model.run.counters.tolist() == net._model.run.counters.tolist()


def test_batches_after_a_divergence_leave_the_running_statistics_alone(close):
    x = ks.Input(1)
    net = ks.Network.from_graph(x, ks.Dense(1)(ks.BatchNorm()(x)), seed=0)
    for each in (gpu := net.to("cuda"), net):
        with pytest.raises(ks.DivergenceError, match="batch 2"):
            each.fit(np.arange(6.0)[:, None], [1, 1, 1e30, 1, 1, 1], batch_size=2, shuffle=False, progress=False)
    close(gpu.get_weights(), net.get_weights(), scale=1)


def test_arenas_are_freed_without_the_garbage_collector(torch):
    gpu, x = ks.Network([1, 1], seed=0).to("cuda"), np.ones((1, 1))
    arenas = gpu.arena.device.arenas
    gc.disable()
    try:
        for _ in range(2):
            gpu.fit(x, x, optimizer=ks.Adam(), epochs=2, progress=False)
            gpu.predict(x)
        gpu.evaluate(x, x)
        assert len(arenas) == 2  # the network's, and that of its last run
        del gpu
        assert not arenas
    finally:
        gc.enable()


def test_a_network_made_in_inference_mode_works_outside_it(torch, both, close, data):
    net, x, y = ks.Network([5, 3], output="softmax", seed=0), data[0][:4], data[1][:4]
    with torch.inference_mode():
        gpu = both(net, x, y, restore_best=True)
    close(both(net, x, y, gpu=gpu, restore_best=True).predict(x), net.predict(x))


def test_float16_rounds_predictions_and_scores_but_trains_in_float32(both, close, data):
    net = ks.Network([5, 300, 3], output="softmax", seed=0)
    gpu = net.to("cuda", "float16")
    gpu.predict(data[0])
    both(net, *data, gpu=gpu, batch_size=32, optimizer=ks.SGD(0.5))
    assert 1e-5 < np.abs(gpu.predict(data[0]) - net.predict(data[0])).max() < 5e-3
    close(gpu.evaluate(*data).loss, -np.log(gpu.predict(data[0])[np.arange(21), data[1]]).mean())


def test_gradcheck_checks_the_gpus_gradients_but_differences_stay_on_the_cpu(torch, data):
    gpu = ks.Network([5, 3], output="softmax", seed=0).to("cuda")
    assert ks.gradcheck(gpu, *data).ok
    with pytest.raises(ValueError, match="only on the CPU"):
        gpu.fit(*data, gradient="finite_difference")


def test_threads_predict_while_another_trains(both, data):
    net, results = ks.Network([5, 3], output="softmax", seed=0), []
    gpu = net.to("cuda")
    threads = [threading.Thread(target=lambda: results.append(gpu.context().predict(data[0]))) for _ in range(3)]
    for thread in threads:
        thread.start()
    both(net, *data, gpu=gpu)
    for thread in threads:
        thread.join()
    np.testing.assert_allclose(np.sum(results, axis=2), np.ones((3, 21)), 1e-5)


def test_fit_pauses_between_replays_only_for_a_thread_that_waits(torch, monkeypatch):
    gpu, pauses = ks.Network([1, 1], seed=0).to("cuda"), []
    monkeypatch.setattr("kestrel.cuda.device.time", SimpleNamespace(sleep=pauses.append))
    gpu.fit([[1]], [1], epochs=2, callback=lambda *_: gpu.arena.device._waiting.add(0), progress=False)
    assert len(pauses) == 1
