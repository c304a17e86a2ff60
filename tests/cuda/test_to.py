"""Moving a network, and what is refused."""

import os
import subprocess
import sys

import numpy as np
import pytest

import kestrel as ks


def last_line(script, **variables):
    source = f"import sys, kestrel as ks\n{script}\nks.Network([2, 1]).to('cuda')"
    run = subprocess.run([sys.executable, "-c", source], env=os.environ | variables, capture_output=True, text=True)
    return run.stderr.splitlines()[-1]


def test_without_the_extra_the_error_names_it():
    line = last_line("sys.modules['torch'] = sys.modules['triton'] = None")
    assert line == "RuntimeError: the GPU needs Kestrel's 'cuda' extra; install it with `pip install torch triton`"


def test_without_a_gpu_the_error_says_so(torch):
    assert last_line("", TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="").startswith("RuntimeError: no GPU was found")


def test_convolution_recurrence_and_int8_are_refused_by_name():
    image, sequence = ks.Input((6, 6, 1)), ks.Input((3, 2))
    for net, named in [
        (ks.Network.from_graph(image, ks.MaxPool2D(2)(ks.Conv2D(2, 3)(image))), "conv, max_pool"),
        (ks.Network.from_graph(sequence, ks.LSTM(2)(sequence)), r"recurrent \(lstm0\)"),
        (ks.quantize(ks.Network([2, 2], seed=0), np.eye(2)), "integer_matmul, quantize"),
    ]:
        with pytest.raises(ValueError, match=named):
            net.to("cuda")


@pytest.mark.parametrize("name", ["dtln_1.onnx", "silero_vad.onnx", "mnist_cntk.onnx"])
def test_imported_convolution_and_recurrence_are_refused(shared, name):
    pytest.importorskip("onnx")
    with pytest.raises(ValueError, match=r"this one has: .*(conv|recurrent)"):
        ks.load(shared / "models" / name).to("cuda")


@pytest.mark.parametrize("arguments", [("gpu",), ("cuda:-1",), (0,), ("cpu", "float16"), ("cuda", "half")])
def test_an_unknown_device_or_precision_is_refused(arguments):
    with pytest.raises(ValueError, match="must be"):
        ks.Network([2, 1]).to(*arguments)


def test_a_move_is_a_copy_that_keeps_a_custom_loss():
    net = ks.Network([1, 1], seed=0)
    net.fit([[1]], [2], loss=lambda y, target: abs(y - target) ** 3, epochs=1, progress=False)
    copy, before = net.to("cpu"), net.predict([1])
    history = copy.fit([[1]], [2], epochs=2, progress=False)
    assert net.predict([1]) == before
    assert net.fit([[1]], [2], epochs=2, progress=False).loss == history.loss
