"""Trained models from other projects."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kestrel as ks

pytest.importorskip("onnx")

STEPS = {"go1_policy": 7, "tron1_policy": 4, "godot_ppo": 4, "godot_sac": 4}


@pytest.fixture(params=STEPS)
def path(request, shared):
    return shared / "models" / f"{request.param}.onnx"


def rows_for(net, count):
    generator = np.random.default_rng(0)
    return {name: generator.standard_normal((count, *shape[1:]), np.float32) for name, shape in net.inputs.items()}


def test_each_row_matches_onnx_runtime_alone_and_in_a_batch(path, runtime, isa):
    net, oracle = ks.load(path), runtime(path)
    inputs = rows_for(net, 130)
    batch = net.run(inputs)
    for i in (0, 1, 129):
        row = i if path.stem == "tron1_policy" else slice(i, i + 1)  # its file has no batch axis
        one = {name: array[row] for name, array in inputs.items()}
        alone = net.run(one)
        for name, expected in oracle(one).items():
            np.testing.assert_allclose(alone[name], expected, rtol=0, atol=1e-4, strict=True)
            np.testing.assert_allclose(batch[name][row], expected, rtol=0, atol=1e-4, strict=True)


def test_activations_and_biases_fuse_into_the_products(path):
    assert len(ks.load(path)._model.plan.steps) == STEPS[path.stem]


def test_export_gives_the_same_answers(path, agrees, tmp_path):
    net = ks.load(path)
    ks.export_onnx(net, tmp_path / "again.onnx")
    agrees(net, tmp_path / "again.onnx", *[array.shape for array in rows_for(net, 3).values()])


def test_fine_tuning_changes_layers_and_leaves_the_normaliser(shared):
    net = ks.load(shared / "models" / "go1_policy.onnx")
    before, constants = net.get_weights(), bytes(net._model.plan.constants)
    assert [w.shape for w in before[::2]] == [(48, 512), (512, 256), (256, 128), (128, 24)]
    assert [w.shape for w in before[1::2]] == [(512,), (256,), (128,), (24,)]
    x = rows_for(net, 32)["obs"]
    history = net.fit(x, net.predict(x) / 2, epochs=10, optimizer=ks.Adam(1e-4), progress=False)
    assert history.loss[-1] < history.loss[0] / 2
    assert not any(np.array_equal(old, new) for old, new in zip(before, net.get_weights(), strict=True))
    assert bytes(net._model.plan.constants) == constants


WITHOUT_ONNX = """
import sys
sys.modules["onnx"] = None
import kestrel as ks
print(ks.load(sys.argv[1]).predict([0.5] * 48).tolist())
try:
    ks.load(sys.argv[2])
except ModuleNotFoundError as error:
    print(error)
"""


def test_saved_import_loads_without_onnx_and_the_file_itself_names_the_extra(shared, tmp_path):
    original = shared / "models" / "go1_policy.onnx"
    net = ks.load(original)
    net.save(tmp_path / "policy.safetensors")
    command = [sys.executable, "-c", WITHOUT_ONNX, tmp_path / "policy.safetensors", original]
    answer, error = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert answer == str(net.predict([0.5] * 48).tolist())
    assert "pip install onnx" in error


def test_control_loop_runs_a_policy_with_several_inputs(shared):
    script = Path(__file__).parents[2] / "examples" / "control_loop.py"
    command = [sys.executable, script, shared / "models" / "godot_sac.onnx", "--steps", "50"]
    assert "median" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assert_close_for_its_scale(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4 * np.abs(expected).max(), strict=True)


def test_digit_reader_matches_onnx_runtime_and_fine_tunes(shared, mnist, runtime, isa):
    path, (x, labels) = shared / "models" / "mnist_cntk.onnx", mnist[1]
    net, oracle, images = ks.load(path), runtime(path), x[:50].reshape(-1, 1, 28, 28) * 255
    expected = np.concatenate([oracle({"Input3": image[None]})["Plus214_Output_0"] for image in images])
    assert_close_for_its_scale(net.predict(images), expected)
    assert_close_for_its_scale(net.predict(images[:1]), expected[:1])
    assert net.layers == ["conv2d_0", "conv2d_1", "dense0"]
    gradients = net.gradients(images / 255, labels[:50], loss="cross_entropy")
    assert [g.shape for g in gradients if g.any()] == [(5, 5, 1, 8), (8,), (5, 5, 8, 16), (16,), (256, 10), (10,)]


def audio_frames(name, count):
    """A gliding buzz that comes and goes over noise: samples for one model, and spectra for the other."""
    t = np.arange(count * 576) / 16000
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(5 * t)) / 16000
    buzz = sum(np.sin(k * phase) / k for k in range(1, 9)) * np.maximum(np.sin(9 * t), 0)
    frames = (0.2 * buzz + np.random.default_rng(0).normal(0, 0.01, len(t))).reshape(count, 1, 576)
    return np.float32(frames if name == "silero_vad" else np.abs(np.fft.rfft(frames[:, :, None, :512])))


@pytest.mark.parametrize("name", ["dtln_1", "silero_vad"])
def test_audio_model_follows_onnx_runtime_over_a_thousand_frames(name, shared, runtime, isa):
    path = shared / "models" / f"{name}.onnx"
    net, oracle = ks.load(path), runtime(path)
    (source, old), (result, new) = net.inputs, net.outputs
    state, y = (np.zeros([dim or 1 for dim in net.outputs[key]], np.float32) for key in (new, result))
    theirs, stream, outputs = {new: state.copy()}, net.stream({new: old}), []
    for frame in audio_frames(name, 1000):
        theirs = oracle({source: frame, old: theirs[new]})
        net.run({source: frame, old: state}, out={result: y, new: state})
        outputs.append((theirs[result], y.copy(), stream.step(frame)))
    expected, explicit, streamed = np.swapaxes(outputs, 0, 1)
    assert np.ptp(expected) > 0.1
    assert_close_for_its_scale(explicit, expected)
    assert_close_for_its_scale(state, theirs[new])
    np.testing.assert_array_equal(streamed, explicit)


@pytest.mark.parametrize("name", ["dtln_1", "silero_vad"])
def test_audio_model_streams_several_rows_at_once(name, shared):
    net, frames = ks.load(shared / "models" / f"{name}.onnx"), audio_frames(name, 15)
    links = {list(net.outputs)[1]: list(net.inputs)[1]}
    together, alone = net.stream(links), [net.stream(links) for _ in range(3)]
    for rows in frames.reshape(5, 3, *frames.shape[1:]):
        expected = np.concatenate([stream.step(row) for stream, row in zip(alone, rows, strict=True)])
        assert_close_for_its_scale(together.step(rows[:, 0]), expected)
