"""Statically quantized ONNX files become integer networks that agree with ONNX Runtime."""

from types import SimpleNamespace

import numpy as np
import pytest

import kestrel as ks

onnx = pytest.importorskip("onnx")
quantization = pytest.importorskip("onnxruntime.quantization")
INT8, UINT8 = quantization.QuantType.QInt8, quantization.QuantType.QUInt8

MODELS = {
    "gemm": (
        "(float[n, 12] x) => (float[n, 5] y) { a = Gemm<transB=1>(x, w, b) h = Relu(a) y = Gemm(h, v) }",
        {"w": (20, 12), "b": (20,), "v": (20, 5)},
    ),
    "matmul": (
        "(float[n, 12] x) => (float[n, 5] y) { a = MatMul(x, w) c = Add(a, b) h = Sigmoid(c) y = MatMul(h, v) }",
        {"w": (12, 20), "b": (20,), "v": (20, 5)},
    ),
    "conv": (  # its means are of odd counts, since ONNX rounds halves to even and Kestrel rounds them up
        """(float[n, 3, 10, 10] x) => (float[n, 5] y) {
            a = Conv<pads=[1, 1, 1, 1]>(x, w, b) h = Relu(a) d = Conv<pads=[1, 1, 1, 1], group=6>(h, u) s = Add(h, d)
            m = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(s) p = AveragePool<kernel_shape=[3, 3]>(m)
            g = GlobalAveragePool(p) f = Reshape(g, rows) z = Gemm(f, v) y = Softmax(z)
        }""",
        {"w": (6, 3, 3, 3), "b": (6,), "u": (6, 1, 3, 3), "v": (6, 5), "rows": [-1, 6]},
    ),
}


@pytest.fixture
def quantized(written, tmp_path):
    """quantized(name, **options) is the path of what ONNX Runtime makes of a model, and rows for it."""

    def make(name, **options):
        text, sizes = MODELS[name]
        rng = np.random.default_rng(0)
        path = written(text, **{key: rng.normal(0, 0.3, s) if type(s) is tuple else s for key, s in sizes.items()})
        x = rng.standard_normal((64, *ks.load(path).inputs["x"][1:]), np.float32)
        reader = SimpleNamespace(get_next=iter([{"x": x}, None]).__next__)
        quantization.quantize_static(path, tmp_path / "int8.onnx", reader, **options)
        return tmp_path / "int8.onnx", x

    return make


def as_written(path, x):
    """ONNX Runtime's answer without its fused int8 kernels, which saturate on some processors."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(path, options).run(None, {"x": x})[0]


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", [INT8, UINT8])
@pytest.mark.parametrize("name", MODELS)
def test_model_is_fully_integer_and_agrees(name, activations, per_channel, quantized):
    path, x = quantized(name, activation_type=activations, per_channel=per_channel)
    net = ks.load(path)
    steps = np.abs(net.predict(x) - as_written(path, x)) / net.output_scales["y"][0]
    assert steps.max() < 2.01
    assert steps.mean() < 0.1
    assert net.get_weights() == []


@pytest.mark.parametrize("options", [{"weight_type": UINT8}, {"extra_options": {"AddQDQPairToWeight": True}}])
def test_other_ways_to_store_weights(options, quantized):
    path, x = quantized("gemm", activation_type=UINT8, per_channel=True, **options)
    expected = as_written(path, x)
    np.testing.assert_allclose(ks.load(path).predict(x), expected, atol=np.ptp(expected) / 120)


def test_signed_levels_with_no_zero_point(written):
    text = "(float[n, 3] x) => (float[n, 3] y) { q = QuantizeLinear<output_dtype=3>(x, s) y = DequantizeLinear(q, s) }"
    path = written(text, 21, s=0.01)
    net = ks.load(path)
    assert net.input_scales == {"x": (np.float32(0.01), 0)}
    np.testing.assert_allclose(net.predict([-2, -0.504, 2]), [-1.28, -0.5, 1.27], rtol=1e-6)


def test_weights_alone_in_int8_give_a_float_network(written):
    text = "(float[n, 2] x) => (float[n, 2] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }"
    net = ks.load(written(text, q=np.int8([[1, 2], [-3, 4]]), s=[0.5, 2.0]))
    np.testing.assert_array_equal(*net.get_weights(), [[0.5, 4], [-1.5, 8]])


def test_other_forms_are_refused_by_name(quantized, tmp_path):
    path, _ = quantized("conv", quant_format=quantization.QuantFormat.QOperator, activation_type=UINT8)
    with pytest.raises(ks.FormatError, match=r"QLinearConv.*QDQ"):
        ks.load(path)
    quantization.quantize_dynamic(tmp_path / "model.onnx", path)
    with pytest.raises(ks.FormatError, match=r"DynamicQuantizeLinear.*QDQ"):
        ks.load(path)


@pytest.mark.parametrize(
    ("body", "scale", "zero_point", "message"),
    [
        ("y = DequantizeLinear(q, s, z)", 0.1, np.int16(0), "int16"),
        ("y = DequantizeLinear(q, s, z)", [0.1, 0.2], np.int8([0, 0]), "each channel"),
        ("y = DequantizeLinear(q, s, z)", 0.0, np.int8(0), "scale must"),
        ("y = DequantizeLinear<block_size=2>(q, s, z)", 0.1, np.int8(0), "block_size"),
        ("y = Cast<to=1>(q)", 0.1, np.int8(0), "Cast.*QDQ"),
        ("y = DequantizeLinear(x, s, z) ", 0.1, np.int8(0), "no QuantizeLinear"),
    ],
)
def test_unsupported_pair_is_refused(body, scale, zero_point, message, written):
    path = written(
        f"(float[n, 2] x) => (float[n, 2] y) {{ q = QuantizeLinear(x, s, z) {body} }}", 21, s=scale, z=zero_point
    )
    with pytest.raises(ks.FormatError, match=message):
        ks.load(path)


def test_quantized_network_is_not_exported(tmp_path):
    with pytest.raises(ValueError, match="quantized network cannot be exported"):
        ks.export_onnx(ks.quantize(ks.Network([2, 3], seed=0), [[0, 1]]), tmp_path / "model.onnx")
