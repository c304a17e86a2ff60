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
