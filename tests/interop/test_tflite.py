"""TFLite files give what LiteRT's reference kernels give."""

import copy

import numpy as np
import pytest

import kestrel as ks

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")

import flatbuffers  # noqa: E402
from ai_edge_litert.interpreter import Interpreter, OpResolverType  # noqa: E402

from kestrel.interop.tflite.rules import RULES  # noqa: E402

MLPERF = ["anomaly_int8", "keyword_int8", "resnet_int8"]
IMAGE = (1, 7, 6, 4)


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def interpreter(content, kernels=OpResolverType.BUILTIN_REF, **options):
    opened = Interpreter(model_content=content, experimental_op_resolver_type=kernels, **options)
    opened.allocate_tensors()
    return opened


def litert(opened, *inputs):
    """Each output for a batch, which goes through one row at a time."""
    results = []
    for row in zip(*inputs, strict=True):
        for port, x in zip(opened.get_input_details(), row, strict=True):
            opened.set_tensor(port["index"], x[None])
        opened.invoke()
        results.append([opened.get_tensor(port["index"]) for port in opened.get_output_details()])
    return [np.concatenate(rows) for rows in zip(*results, strict=True)]


@pytest.fixture
def load(tmp_path):
    def from_bytes(content, name="model"):
        (tmp_path / name).write_bytes(content)
        return ks.load(tmp_path / name)

    return from_bytes


class Writer:
    """Writes small models. `kind` is the type of the activations."""

    def __init__(self, kind="float32"):
        self.kind, self.rng = kind, np.random.default_rng(0)
        self.graph = schema.SubGraphT(tensors=[], operators=[], inputs=[], outputs=[])
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()])

    def tensor(self, shape, kind, data=None, scales=(), zero_point=0, axis=0):
        if data is not None:
            self.model.buffers.append(schema.BufferT(data=np.frombuffer(data.astype(kind).tobytes(), np.uint8)))
        levels = schema.QuantizationParametersT(scale=list(scales), zeroPoint=[zero_point] * len(scales))
        levels.quantizedDimension = axis
        self.graph.tensors.append(
            schema.TensorT(
                shape=list(shape),
                type=getattr(schema.TensorType, kind.upper()),
                buffer=0 if data is None else len(self.model.buffers) - 1,
                name=f"t{len(self.graph.tensors)}",
                quantization=levels if len(scales) else None,
            )
        )
        return len(self.graph.tensors) - 1

    def value(self, shape, scale=0.03, zero_point=-9, data=None):
        if self.kind == "float32":
            return self.tensor(shape, self.kind, data)
        zero_point += 128 * (self.kind == "uint8")
        levels = None if data is None else np.rint(data / scale) + zero_point
        return self.tensor(shape, self.kind, levels, [scale], zero_point)

    def input(self, shape=IMAGE, **scale):
        self.graph.inputs.append(self.value(shape, **scale))
        return self.graph.inputs[-1]

    def constant(self, *shape):
        return self.value(shape, data=self.rng.uniform(0.5, 2, shape))

    def ints(self, values):
        return self.tensor(np.shape(values), "int32", np.array(values))

    def layer(self, shape, axis=0):
        """Weights, and a bias."""
        levels, bias = self.rng.integers(-127, 128, shape), self.rng.integers(-3000, 3000, shape[axis])
        if self.kind == "float32":
            return self.tensor(shape, "float32", levels / 400), self.tensor(bias.shape, "float32", bias / 4000)
        scales = self.rng.uniform(1e-3, 3e-3, shape[axis] if self.kind == "int8" else 1)
        offset = 128 * (self.kind == "uint8")
        weights = self.tensor(shape, self.kind, levels + offset, scales, offset, axis)
        return weights, self.tensor(bias.shape, "int32", bias, scales * 0.03)

    def op(self, name, inputs, outputs, kind=None, **options):
        code = getattr(schema.BuiltinOperator, name)
        self.model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code))
        self.graph.outputs = outputs if isinstance(outputs, list) else [outputs]
        operator = schema.OperatorT(len(self.graph.operators), list(inputs), self.graph.outputs)
        if kind:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
            operator.builtinOptions = getattr(schema, f"{kind}OptionsT")(**options)
        self.graph.operators.append(operator)
        return outputs


def unary(name, kind=None, scale=0.02, zero_point=5, **options):
    return lambda w: w.op(name, [w.input()], w.value(IMAGE, scale, zero_point), kind, **options)


def binary(name, kind=None, second=lambda w: w.input(scale=0.02, zero_point=20), **options):
    return lambda w: w.op(name, [w.input(), second(w)], w.value(IMAGE, 0.04, 3), kind, **options)


def with_ints(name, lists, shape, kind=None, **options):
    return lambda w: w.op(name, [w.input(), *map(w.ints, lists)], w.value(shape), kind, **options)


def layer(name, kind, weights, shape, axis=0, **options):
    return lambda w: w.op(name, [w.input(), *w.layer(weights, axis)], w.value(shape, 0.05), kind, **options)


def pooling(name, shape, padding):
    window = {"strideH": 2, "strideW": 1, "filterHeight": 3, "filterWidth": 2}
    return with_ints(name, [], shape, "Pool2D", padding=padding, **window)


SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
STRIDES = {"strideH": 2, "strideW": 1}
MARGINS = [[0, 0], [1, 2], [0, 1], [0, 0]]
INTEGER = {
    "dense": layer("FULLY_CONNECTED", "FullyConnected", (5, 168), (1, 5), fusedActivationFunction=1),
    "dense on the last axis": layer("FULLY_CONNECTED", "FullyConnected", (5, 4), (1, 7, 6, 5), keepNumDims=True),
    "conv": layer("CONV_2D", "Conv2D", (5, 3, 2, 4), (1, 4, 6, 5), fusedActivationFunction=3, **STRIDES),
    "dilated conv": layer("CONV_2D", "Conv2D", (5, 2, 2, 4), (1, 3, 3, 5), padding=VALID, dilationWFactor=3, **STRIDES),
    "grouped conv": layer("CONV_2D", "Conv2D", (6, 3, 3, 2), (1, 4, 6, 6), fusedActivationFunction=2, **STRIDES),
    "depthwise": layer(
        "DEPTHWISE_CONV_2D", "DepthwiseConv2D", (1, 3, 2, 8), (1, 4, 6, 8), 3, depthMultiplier=2, **STRIDES
    ),
    "average pool": pooling("AVERAGE_POOL_2D", (1, 3, 5, 4), VALID),
    "padded average pool": pooling("AVERAGE_POOL_2D", (1, 4, 6, 4), SAME),
    "max pool": pooling("MAX_POOL_2D", (1, 4, 6, 4), SAME),
    "add": binary("ADD", "Add", fusedActivationFunction=1),
    "subtract": binary("SUB", "Sub"),
    "add a constant": binary("ADD", "Add", lambda w: w.constant(4)),
    "multiply by a constant": binary("MUL", "Mul", lambda w: w.constant(4)),
    "mean": with_ints("MEAN", [[1, 2]], (1, 4), "Reducer"),
    "sum": with_ints("SUM", [[-1]], (1, 7, 6, 1), "Reducer", keepDims=True),
    "largest": with_ints("REDUCE_MAX", [[1, 2]], (1, 4), "Reducer"),
    "softmax": unary("SOFTMAX", "Softmax", 1 / 256, -128, beta=1.0),
    "sharper softmax": unary("SOFTMAX", "Softmax", 1 / 256, -128, beta=2.0),
    "logistic": unary("LOGISTIC", None, 1 / 256, -128),
    "tanh": unary("TANH", None, 1 / 128, 0),
    "leaky relu": unary("LEAKY_RELU", "LeakyRelu", alpha=0.2),
    "gelu": unary("GELU", "Gelu"),
    "approximate gelu": unary("GELU", "Gelu", approximate=True),
    **{name: unary(name) for name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "ELU", "HARD_SWISH", "ABS")},
    "reshape": with_ints("RESHAPE", [[-1, 42, 4]], (1, 42, 4)),
    "expand": with_ints("EXPAND_DIMS", [1], (1, 1, 7, 6, 4)),
    "transpose": with_ints("TRANSPOSE", [[0, 3, 1, 2]], (1, 4, 7, 6)),
    "pad": with_ints("PAD", [MARGINS], (1, 10, 7, 4)),
    "mirror": with_ints("MIRROR_PAD", [MARGINS], (1, 10, 7, 4), "MirrorPad"),
    "slice": with_ints("SLICE", [[0, 1, 2, 0], [1, 3, -1, 4]], (1, 3, 4, 4)),
    "strided slice": with_ints(
        "STRIDED_SLICE",
        [[0, -2, 5, 1], [1, 0, 0, 4], [1, 1, -2, 2]],
        (1, 3, 2),
        "StridedSlice",
        shrinkAxisMask=2,
        endMask=4,
    ),
    "concatenate": lambda w: w.op(
        "CONCATENATION", [w.input(), w.input()], w.value((1, 7, 6, 8)), "Concatenation", axis=-1
    ),
    "split": lambda w: w.op(
        "SPLIT", [w.ints(2), w.input()], [w.value((1, 7, 3, 4)), w.value((1, 7, 3, 4))], "Split", numSplits=2
    ),
}
FLOAT = {
    **{name: unary(name) for name in ("EXP", "LOG", "SQRT", "RSQRT", "NEG", "SQUARE", "LOG_SOFTMAX")},
    **{name: binary(name) for name in ("MAXIMUM", "MINIMUM", "POW", "SQUARED_DIFFERENCE")},
    "multiply": binary("MUL", "Mul"),
    "divide": binary("DIV", "Div"),
    "prelu": binary("PRELU", None, lambda w: w.constant(1, 1, 4)),
    "normalise": unary("L2_NORMALIZATION", "L2Norm"),
    "smallest": with_ints("REDUCE_MIN", [[1]], (1, 6, 4), "Reducer"),
    "arg max": lambda w: w.op("ARG_MAX", [w.input(), w.ints(2)], w.tensor((1, 7, 4), "int32"), "ArgMax", outputType=2),
    "squeeze": lambda w: w.op("SQUEEZE", [w.input((1, 1, 5))], w.value((1, 5)), "Squeeze", squeezeDims=[1]),
    "pad with a value": lambda w: w.op("PADV2", [w.input(), w.ints(MARGINS), w.constant(1)], w.value((1, 10, 7, 4))),
    "products of inputs": lambda w: w.op(
        "BATCH_MATMUL", [w.input(), w.input()], w.value((1, 7, 6, 6)), "BatchMatMul", adjY=True
    ),
    "product with weights": lambda w: w.op(
        "BATCH_MATMUL", [w.input(), w.constant(6, 3)], w.value((1, 7, 4, 3)), "BatchMatMul", adjX=True
    ),
}


def written(build, kind="float32"):
    w = Writer(kind)
    build(w)
    return w


def draw(net, kind, rows=3):
    rng = np.random.default_rng(1)
    sizes = {name: (rows, *shape[1:]) for name, shape in net.inputs.items()}
    if kind == "float32":
        return {name: 2 * rng.standard_normal(size, np.float32) for name, size in sizes.items()}
    return {name: rng.integers(-128, 128, size, np.int8) for name, size in sizes.items()}


def steps_apart(got, expected):
    assert got.shape == expected.shape
    return np.abs(got.astype(int) - expected)


@pytest.mark.parametrize("case", INTEGER | FLOAT)
def test_float_op_gives_litert_s_answers_for_any_batch(case, load):
    content = packed(written((INTEGER | FLOAT)[case]).model)
    net = load(content)
    inputs = draw(net, "float32")
    if case in ("LOG", "SQRT", "RSQRT", "POW"):
        inputs = {name: abs(x) for name, x in inputs.items()}
    for got, expected in zip(net.run(inputs).values(), litert(interpreter(content), *inputs.values()), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("case", INTEGER)
def test_int8_op_is_integer_and_within_a_step(case, load):
    content = packed(written(INTEGER[case], "int8").model)
    net = load(content)
    inputs = draw(net, "int8")
    expected = litert(interpreter(content), *inputs.values())
    for got, levels in zip(net.predict_int8(inputs).values(), expected, strict=True):
        assert steps_apart(got, levels).max() <= 1
        assert len(np.unique(levels)) > 3


@pytest.mark.parametrize("case", ["dense", "conv", "depthwise", "add", "max pool"])
def test_uint8_levels_are_128_above_those_of_predict_int8(case, load):
    content = packed(written(INTEGER[case], "uint8").model)
    net = load(content)
    inputs = draw(net, "int8")
    (expected,) = litert(interpreter(content), *(x.view(np.uint8) ^ 128 for x in inputs.values()))
    assert steps_apart(*net.predict_int8(inputs).values(), expected.astype(int) - 128).max() <= 1


def test_every_op_is_tested_and_documented(request):
    codes = {code.builtinCode for build in (INTEGER | FLOAT).values() for code in written(build).model.operatorCodes}
    assert {op for op in RULES if getattr(schema.BuiltinOperator, op) not in codes} == {"QUANTIZE", "DEQUANTIZE"}
    page = (request.config.rootpath / "docs" / "int8.md").read_text().replace(",", " ").split()
    assert set(RULES) <= set(page)


def test_float_ends_and_an_op_with_no_integer_form(load):
    w = Writer("int8")
    w.graph.inputs = [w.tensor(IMAGE, "float32")]
    x = w.op("QUANTIZE", w.graph.inputs, w.value(IMAGE))
    y = w.op("MUL", [x, w.op("TANH", [x], w.value(IMAGE, 1 / 128, 0))], w.value(IMAGE), "Mul")
    y = w.op("MUL", [x, y], w.value(IMAGE, 0.1), "Mul")
    w.op("DEQUANTIZE", [y], w.tensor(IMAGE, "float32"))
    net = load(packed(w.model))
    (x,) = draw(net, "float32").values()
    np.testing.assert_allclose(net.predict(x), *litert(interpreter(packed(w.model)), x), atol=0.2001)
    assert "multiply (float)" in net.summary()


@pytest.mark.parametrize("stored", ["int8", "float16"])
def test_hybrid_weights_become_float_parameters(stored, load):
    w, levels = Writer(), np.arange(-6, 6).reshape(3, 4)
    if stored == "int8":
        weights = w.tensor((3, 4), "int8", levels, [0.5, 0.25, 2])
    else:
        weights = w.op("DEQUANTIZE", [w.tensor((3, 4), "float16", levels * [[0.5], [0.25], [2]])], w.value((3, 4)))
    w.op("FULLY_CONNECTED", [w.input((1, 4)), weights, -1], w.value((1, 3)), "FullyConnected")
    np.testing.assert_array_equal(*load(packed(w.model)).get_weights(), levels.T * [0.5, 0.25, 2])


def test_float_model_trains_and_quantizes(load):
    w = written(INTEGER["conv"])
    w.op("FULLY_CONNECTED", [*w.graph.outputs, *w.layer((2, 120))], w.value((1, 2)), "FullyConnected")
    net = load(packed(w.model))
    (x,) = draw(net, "float32", 64).values()
    history = net.fit(x, x[:, 0, 0, :2], epochs=5, progress=False)
    assert history.loss[-1] < history.loss[0]
    assert [layer.name for layer in ks.quantize(net, x).report.layers] == net.layers == ["conv0", "dense0"]


def test_shape_arithmetic_before_a_reshape_is_not_needed(load):
    w = Writer()
    x = w.input()
    w.graph.tensors[x].shapeSignature = [-1, *IMAGE[1:]]
    sizes = w.op("SHAPE", [x], w.tensor((4,), "int32"))
    w.op("RESHAPE", [x, w.op("PACK", [sizes], w.tensor((2,), "int32"))], w.value((1, 168)))
    assert load(packed(w.model)).outputs == {"t3": (None, 168)}


def test_a_model_that_mixes_rows_keeps_its_shape(load):
    net = load(packed(written(with_ints("MEAN", [[0, 1]], (6, 4), "Reducer")).model))
    x = np.random.default_rng(0).normal(size=IMAGE)
    assert net.inputs == {"t0": IMAGE}
    np.testing.assert_allclose(net.predict(x), x.mean((0, 1)), atol=1e-6)


def test_one_error_names_everything_that_is_unsupported(load):
    w = Writer()
    x = w.op("FLOOR", [w.op("SIN", [w.input()], w.value(IMAGE))], w.value(IMAGE))
    y = w.op("CUSTOM", [x], w.value(IMAGE))
    w.model.operatorCodes[-1].customCode = "Mine"
    w.graph.outputs = [y, w.op("QUANTIZE", [w.input()], w.tensor(IMAGE, "int16", None, [0.1]))]
    with pytest.raises(ks.FormatError, match=r"(?s)SIN.*FLOOR.*CUSTOM Mine.*QUANTIZE.*int16"):
        load(packed(w.model))


@pytest.mark.parametrize(
    ("index", "field", "value", "message"),
    [
        (0, "shapeSignature", [-1, -1, 6, 4], "free axes"),
        (0, "shape", [1, 2**20, 2**20, 4], "limit"),
        (1, "type", schema.TensorType.INT4, "int4"),
        (1, "sparsity", schema.SparsityParametersT(), "sparse"),
        (1, "isVariable", True, "variable"),
        (1, "buffer", 99, "no entry 99"),
        (3, "quantization", None, "one scale"),
    ],
)
def test_tensor_is_refused_by_name(index, field, value, message, load):
    w = written(INTEGER["conv"], "int8")
    setattr(w.graph.tensors[index], field, value)
    with pytest.raises(ks.FormatError, match=message):
        load(packed(w.model))


def test_truncated_file_is_refused_or_whole(load):
    content = packed(written(INTEGER["conv"], "int8").model)
    (q,) = draw(load(content), "int8").values()
    expected = load(content).predict_int8(q)
    for length in range(0, len(content), 7):
        try:
            net = load(content[:length], "model.tflite")
        except ks.FormatError:
            continue
        np.testing.assert_array_equal(net.predict_int8(q), expected)


@pytest.mark.parametrize("case", ["conv", "depthwise", "padded average pool", "add", "strided slice", "softmax"])
def test_damaged_file_loads_or_raises_format_error(case, load):
    content, rng, refused = packed(written(INTEGER[case], "int8").model), np.random.default_rng(0), 0
    for _ in range(60):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(len(content), size=2)] = rng.choice([0, 1, 127, 128, 255], 2)
        try:
            load(damaged.tobytes())
        except ks.FormatError:
            refused += 1
    assert refused > 10


@pytest.mark.parametrize("name", MLPERF)
def test_mlperf_model_is_as_close_to_the_reference_as_xnnpack(name, shared):
    path = shared / "models" / f"{name}.tflite"
    net, reference = ks.load(path), interpreter(path.read_bytes())
    ends = (net.input_scales, reference.get_input_details()), (net.output_scales, reference.get_output_details())
    for scales, ports in ends:
        assert scales == {port["name"]: port["quantization"] for port in ports}
    (q,) = draw(net, "int8", 24).values()
    (expected,) = litert(reference, q)
    ours = steps_apart(net.predict_int8(q), expected)
    theirs = steps_apart(*litert(interpreter(path.read_bytes(), OpResolverType.AUTO), q), expected)
    assert ours.mean() <= 1.5 * theirs.mean() + 0.1
    assert ours.max() <= 1.5 * theirs.max() + 1


@pytest.mark.parametrize("name", MLPERF)
def test_each_op_of_an_mlperf_model_is_within_a_step(name, shared, load):
    content = (shared / "models" / f"{name}.tflite").read_bytes()
    reference = interpreter(content, experimental_preserve_all_tensors=True)
    litert(reference, *draw(load(content), "int8", 1).values())
    model = schema.ModelT.InitFromPackedBuf(content)
    whole = model.subgraphs[0]
    for operator in whole.operators:
        part = model.subgraphs[0] = copy.copy(whole)
        part.operators, part.outputs = [operator], operator.outputs
        part.inputs = [i for i in operator.inputs if model.buffers[whole.tensors[i].buffer].data is None]
        net = load(packed(model))
        (got,) = net.predict_int8(dict(zip(net.inputs, map(reference.get_tensor, part.inputs), strict=True))).values()
        assert steps_apart(got, reference.get_tensor(part.outputs[0])).max() <= 1
