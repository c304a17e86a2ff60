"""Runs the examples as a user does."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import kestrel as ks

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments, env=None, status=0):
    command = [sys.executable, EXAMPLES / f"{name}.py", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), check=False)
    assert result.returncode == status, result.stderr
    return (result.stderr if status else result.stdout).splitlines()


def accuracy(lines):
    return float(re.match(r"test accuracy: ([\d.]+)%", lines[-1])[1])


@pytest.fixture
def data(shared):
    return "--data", shared / "data" / "mnist"


@pytest.mark.parametrize("gradient", ["backprop", "finite_difference"])
def test_xor_reaches_the_c_engines_cost(gradient):
    lines = run("xor", "--gradient", gradient)
    costs = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] <= 2.6e-5
    assert [round(float(line.split()[-1])) for line in lines[-4:]] == [0, 1, 1, 0]


def test_xor_gets_past_a_start_that_ends_in_a_local_minimum():
    def stuck(seed):
        net = ks.Network([2, 2, 1], "sigmoid", "sigmoid", seed=seed)
        x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
        return net.fit(x, y, loss="mse", optimizer=ks.SGD(1.0), epochs=20_000, progress=False).loss[-1] > 0.1

    lines = run("xor", "--seed", next(filter(stuck, range(100))))
    assert "local minimum" in lines[0]
    assert [round(float(line.split()[-1])) for line in lines[-4:]] == [0, 1, 1, 0]


def test_autodiff_fits_its_line():
    assert run("autodiff")[-1] == "slope 3.000, intercept -1.000"


@pytest.mark.parametrize(("model", "least"), [("mlp", 98.0), ("residual", 94.0), ("tanh", 95.12), ("cnn", 99.0)])
def test_each_recipe_reaches_its_accuracy_on_all_of_mnist(data, model, least):
    lines = run("mnist", *data, "--model", model)
    assert lines[0] == "MNIST: 60,000 training and 10,000 test images"
    assert lines[-2] == f"instruction set: {os.environ.get('KESTREL_ISA') or ks.isa()}"
    assert accuracy(lines) >= least


def test_summed_error_diverges_at_a_batch_of_100_with_one_clear_line(data):
    (line,) = run("mnist", *data, "--model", "tanh", "--batch-size", 100, status=1)
    assert re.match("error: training diverged in epoch 1, at batch .* lower learning rate", line)


@pytest.mark.parametrize(("batch_size", "least"), [(100, 95), (1000, 93)])
def test_mean_error_with_the_default_optimizer_trains_at_large_batches(data, batch_size, least):
    options = ("--model", "tanh", "--loss", "mse", "--optimizer", "adam", "--batch-size", batch_size)
    assert accuracy(run("mnist", *data, *options)) >= least


def test_the_sample_is_named_and_the_picture_and_model_are_written(tmp_path):
    lines = run("mnist", "--sample", "--plot", tmp_path / "plot.png", "--save", tmp_path / "model.safetensors")
    assert "sample" in lines[0]
    assert "sample" in lines[-1]
    assert accuracy(lines) > 92
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert ks.load(tmp_path / "model.safetensors").outputs == {"output": (None, 10)}


def test_a_failed_download_falls_back_to_the_sample(tmp_path):
    with socket.socket() as closed:  # bound but not listening, so it refuses
        closed.bind(("127.0.0.1", 0))
        mirror = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        env = {"KESTREL_MNIST_URL": mirror, "KESTREL_DATA": str(tmp_path), "no_proxy": "127.0.0.1"}
        lines = run("mnist", "--epochs", 1, env=env)
    assert "sample" in lines[0]
    assert "sample" in lines[-1]


def test_a_folder_without_the_data_is_an_error_and_not_the_sample(tmp_path):
    assert str(tmp_path) in run("mnist", "--data", tmp_path, status=1)[0]
