"""TFLite files give what LiteRT's reference kernels give."""

import copy
import itertools
import re

import numpy as np
import pytest

import kestrel as ks

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")

from ai_edge_litert.interpreter import Interpreter, OpResolverType  # noqa: E402

from kestrel.interop.tflite.rules import RULES  # noqa: E402

from .tflite_files import FLOAT, IMAGE, INTEGER, Writer, packed, pooling, unary, with_ints, written  # noqa: E402

MLPERF = ["anomaly_int8", "keyword_int8", "resnet_int8"]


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


@pytest.mark.parametrize("case", INTEGER)
def test_with_any_tensor_rescaled_a_file_is_refused_or_means_what_it_does_to_litert(case, load):
    for index, field in itertools.product(range(len(written(INTEGER[case]).graph.tensors)), ("scale", "zeroPoint")):
        w = written(INTEGER[case], "int8")
        if not (levels := w.graph.tensors[index].quantization):
            continue
        setattr(levels, field, [each * 1.5 if field == "scale" else each + 9 for each in getattr(levels, field)])
        try:
            opened = interpreter(packed(w.model))
            net = load(packed(w.model))
            inputs = draw(net, "int8")
            expected = litert(opened, *inputs.values())
        except ks.FormatError as error:
            assert re.search("must span|must have a zero point of 0|the input's times the weights'", str(error))
        except RuntimeError:  # LiteRT gives the file no meaning
            pass
        else:
            for got, wanted in zip(net.predict_int8(inputs).values(), expected, strict=True):
                assert steps_apart(got, wanted).max() <= 2


def test_int8_negation_needs_the_opposite_zero_point(load):
    with pytest.raises(ks.FormatError, match=r"NEG 't1': its levels span -3.57 to 4.08, but must span -4.11 to 3.54"):
        load(packed(written(unary("NEG", None, 0.03, -9), "int8").model))
    content, x = packed(written(unary("NEG", None, 0.03, 9), "int8").model), np.arange(-84, 84, dtype=np.int8)
    x = x.reshape(IMAGE)
    assert not steps_apart(load(content).predict_int8(x), *litert(interpreter(content), x)).any()


def test_a_dense_layer_with_one_scale_may_have_a_zero_point(load):
    w = Writer("int8")
    x, weights = w.input(), w.tensor((5, 168), "int8", w.rng.integers(-100, 100, (5, 168)), [2e-3], 9)
    bias = w.tensor((5,), "int32", w.rng.integers(-3000, 3000, 5), [6e-5])
    w.op("FULLY_CONNECTED", [x, weights, bias], w.value((1, 5), 0.1), "FullyConnected")
    net = load(packed(w.model))
    (x,) = draw(net, "int8").values()
    assert steps_apart(net.predict_int8(x), *litert(interpreter(packed(w.model)), x)).max() <= 1


def test_scales_that_differ_by_rounding_pass(load):
    w = written(INTEGER["max pool"], "int8")
    w.graph.tensors[-1].quantization.scale[0] *= 1 + 1e-5
    net = load(packed(w.model))
    (x,) = draw(net, "int8").values()
    assert not steps_apart(net.predict_int8(x), *litert(interpreter(packed(w.model)), x)).any()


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


def test_a_free_length_of_a_reshape_may_be_many_times_the_batch(load):
    w = Writer()
    x = w.input()
    flat = w.op("RESHAPE", [x, w.op("SHAPE", [x], w.tensor((2,), "int32"))], w.value((1, 4)))
    w.graph.tensors[flat].shapeSignature = [-1, 4]
    w.op("RESHAPE", [flat, w.ints([-1, 168])], w.value((1, 168)))
    x = np.arange(2 * 168).reshape(2, *IMAGE[1:])
    np.testing.assert_array_equal(load(packed(w.model)).predict(x), x.reshape(2, 168))


@pytest.mark.parametrize("case", ["reshape", "expand", "squeeze"])
def test_a_stale_shape_of_a_result_is_ignored_as_in_litert(case, load):
    w = written((INTEGER | FLOAT)[case])
    result = w.graph.tensors[w.graph.outputs[0]]
    result.shape = [*result.shape, 1]
    net = load(packed(w.model))
    (x,) = draw(net, "float32").values()
    np.testing.assert_array_equal(net.predict(x), *litert(interpreter(packed(w.model)), x), strict=True)


def test_a_spelled_out_softplus_does_not_overflow(load):
    w = Writer()
    power = w.op("EXP", [w.input((1, 3))], w.value((1, 3)))
    w.op("LOG", [w.op("ADD", [power, w.value((), data=np.ones(()))], w.value((1, 3)), "Add")], w.value((1, 3)))
    np.testing.assert_allclose(load(packed(w.model)).predict([-30, 0, 200]), np.logaddexp(0, [-30, 0, 200]), 1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w: w.op("RELU", [-1], w.value(IMAGE)), "its input is missing"),
        (lambda w: w.op("SOFTMAX", [w.input()], w.value(IMAGE), "Add"), "another operator's options, AddOptions"),
        (lambda w: w.op("CONV_2D", [w.input()], w.value(IMAGE)), "inputs or attributes are not those of its op"),
        (pooling("MAX_POOL_2D", IMAGE, 9), "padding is of an unknown kind"),
    ],
)
def test_a_malformed_operator_is_refused_with_its_cause(build, message, load):
    with pytest.raises(ks.FormatError, match=message):
        load(packed(written(build).model))


def test_weights_are_not_copied_without_limit(load):
    w = Writer()
    x, weights = w.input((1, 1000)), w.tensor((1000, 1000), "int8", np.ones((1000, 1000)), [0.5])
    for _ in range(1000):
        x = w.op("FULLY_CONNECTED", [x, weights], w.value((1, 1000)), "FullyConnected")
    with pytest.raises(ks.FormatError, match="used so often") as caught:
        load(packed(w.model))
    assert len(str(caught.value).splitlines()) == 2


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
