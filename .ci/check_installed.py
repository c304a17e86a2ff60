"""Uses an installed Kestrel that has no extras. `check-installs` runs this, with the model of examples/mnist.py.

python check_installed.py MODEL SAMPLE
"""

import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import kestrel as ks


def kestrel(*arguments):
    return subprocess.run(["kestrel", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def check_inference(model, sample):
    with np.load(sample) as data:
        x, y = data["x_test"] / np.float32(255), data["y_test"]
    net = ks.load(model)
    w0, b0, w1, b1 = (array.astype(np.float64) for array in net.get_weights())
    powers = np.exp(np.maximum(x @ w0 + b0, 0) @ w1 + b1)
    expected = powers / powers.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(net.predict(x), expected, atol=1e-5)
    np.testing.assert_allclose(net.predict(x[0]), expected[0], atol=1e-5)

    np.save("rows.npy", x)
    assert ks.isa() in json.loads(kestrel("info", model, "--json")).values()
    kestrel("predict", model, "rows.npy", "-o", "float.npy")
    np.testing.assert_allclose(np.load("float.npy"), expected, atol=1e-5)
    kestrel("quantize", model, "rows.npy", "-o", "small.safetensors")
    kestrel("predict", "small.safetensors", "rows.npy", "-o", "small.npy")
    kestrel("bench", "small.safetensors", "--seconds", "0.05")
    kestrel("convert", "small.safetensors", "-o", "small.h")
    assert "MODEL_ARENA_BYTES" in Path("small.h").read_text(encoding="utf-8")
    for name in ("float.npy", "small.npy"):
        accuracy = np.mean(np.load(name).argmax(axis=1) == y)
        assert accuracy > 0.9, f"{name} has an accuracy of {accuracy}"


def packages_in(extra):
    requirements = importlib.metadata.requires("kestrel-nn")
    return {re.match(r"[\w-]+", line)[0] for line in requirements if line.endswith(f'extra == "{extra}"')}


def check_missing_extras():
    """Kestrel is not on PyPI, so a command that works names the extra's own packages."""
    net = ks.Network([2, 1], seed=0)
    Path("model.onnx").write_bytes(b"\x08\x0a" + b"\x12\x06onnx..")
    Path("model.tflite").write_bytes(b"\x08\0\0\0TFL3\0")
    uses = [
        ("onnx", lambda: ks.load("model.onnx")),
        ("onnx", lambda: ks.export_onnx(net, "out.onnx")),
        ("tflite", lambda: ks.load("model.tflite")),
        ("torch", lambda: ks.from_torch(None, None)),
        ("sklearn", lambda: ks.from_sklearn(None)),
        ("sklearn", lambda: ks.MLPClassifier),
        ("plot", lambda: net.fit([[0, 0]], [0], epochs=1, progress=False).plot()),
        ("cuda", lambda: net.to("cuda")),
    ]
    for extra, use in uses:
        with np.testing.assert_raises(RuntimeError if extra == "cuda" else ImportError) as raised:
            use()
        message = str(raised.exception)
        command = re.search(r"pip install ([\w -]+)", message)
        assert f"{extra!r} extra" in message and command, message
        assert set(command[1].split()) == packages_in(extra), message


if __name__ == "__main__":
    assert Path(ks.__file__).is_relative_to(sys.prefix), f"{ks.__file__} is not the installed copy"
    check_inference(*sys.argv[1:])
    check_missing_extras()
