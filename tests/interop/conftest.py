"""ONNX Runtime as the oracle, and small ONNX files written as text."""

import os

import numpy as np
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def runtime():
    """runtime(path) is a function from named inputs to ONNX Runtime's named outputs."""
    ort = pytest.importorskip("onnxruntime")

    def opened(path):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))

    return opened


@pytest.fixture(scope="session")
def agrees(runtime):
    """agrees(net, path, *shapes) asserts that both give the same outputs for random inputs of these shapes."""

    def check(net, path, *shapes):
        generator = np.random.default_rng(0)
        inputs = {name: generator.standard_normal(s, np.float32) for name, s in zip(net.inputs, shapes, strict=True)}
        got, expected = net.run(inputs), runtime(path)(inputs)
        assert list(got) == list(expected)
        for name, value in expected.items():
            value = np.array([list(row.values()) for row in value]) if isinstance(value, list) else value
            assert got[name].shape == value.shape
            if value.dtype.kind == "f":
                np.testing.assert_allclose(got[name], value, rtol=0, atol=1e-4)
            else:
                assert got[name].tolist() == value.tolist()

    return check


@pytest.fixture
def written(tmp_path):
    """written(text, name=array) is the path of a graph in ONNX's text syntax, with those initializers."""
    onnx = pytest.importorskip("onnx")

    def write(text, opset=17, **tensors):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "ai.onnx.ml": 1]> g {text}')
        for name, value in tensors.items():
            array = np.asarray(value)
            array = array.astype(np.float32) if array.dtype.kind == "f" else array
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write
