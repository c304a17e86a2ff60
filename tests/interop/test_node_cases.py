"""The onnx package's own test cases, for every op in the importer's table. They are made in memory, by its code."""

import importlib
import pkgutil
import re
import warnings

import numpy as np
import pytest

import kestrel as ks

onnx = pytest.importorskip("onnx")

from onnx.backend.test.case import node as node_cases  # noqa: E402

from kestrel.interop.onnx.importer import import_model  # noqa: E402
from kestrel.interop.onnx.reader import Source  # noqa: E402
from kestrel.interop.onnx.table import RULES  # noqa: E402

# The float32 cases that are refused, as docs/importing.md lists them: a pattern for the name, and one for the error.
REFUSED = {
    r"training_dropout(?!_zero_ratio)|batchnorm.*training_mode": "training.mode",
    r"logsoftmax.*expanded_ver29": "got int32|computes with int64",
    r"(mish|softplus).*expanded_ver29|log_sum_exp_empty_set_expanded": "to float64 at run time",
    r"maxpool_with_argmax": "2 outputs, and 1 are supported",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "overhangs",
    r"lstm_with_peepholes": "peepholes",
}
EMPTY = "must have from 1 to|is empty|multiplies along"  # for a case that takes or gives an empty tensor
WITHOUT_CASES = {"Scaler", "SequenceAt", "ZipMap"}
CONSTANT_ONLY = {op for op, rule in RULES.items() if rule.note == "constants only"}


def collect():
    """Importing a module makes its cases. Only those of our ops are imported, since some others take seconds."""
    wanted = {op.lower() for op in RULES} | {"rangeop"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.walk_packages(node_cases.__path__, f"{node_cases.__name__}."):
            if module.name.rpartition(".")[2].replace("_", "") in wanted:
                importlib.import_module(module.name)
    return [case for case in node_cases._NodeTestCases if all(n.op_type in RULES for n in case.model.graph.node)]


CASES = collect()


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def is_float32(case):
    """Whether it takes float32, with perhaps integers and booleans beside, and gives no other kind of real number."""
    types = [value.type.tensor_type.elem_type for value in (*case.model.graph.input, *case.model.graph.output)]
    plain = {getattr(onnx.TensorProto, name) for name in ("FLOAT", "INT32", "INT64", "UINT32", "UINT64", "BOOL")}
    return onnx.TensorProto.FLOAT in types and plain.issuperset(types)


def bound(case, weights):
    """The model with its shapes, and its weights too if asked, as constants; and the inputs that remain."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    ops = {node.op_type for node in model.graph.node}
    weights = weights or not ops.isdisjoint({"BatchNormalization", "Dropout", "Pad"}) or "pow_types_int" in case.name
    inputs = {}
    for i, (info, value) in enumerate(zip(model.graph.input, map(as_array, case.data_sets[0][0]), strict=True)):
        if value.dtype == np.float32 and not (i and weights) and not ops <= CONSTANT_ONLY:
            inputs[info.name] = value
        else:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, info.name))
    if not inputs:  # a network needs one
        model.graph.input.append(onnx.helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, [2, 2]))
        inputs["unused"] = np.zeros((2, 2), np.float32)
    return model, inputs


def check(case, weights):
    model, inputs = bound(case, weights)
    results = import_model(Source(model)).run(inputs)
    for got, expected in zip(results.values(), map(as_array, case.data_sets[0][1]), strict=True):
        assert got.shape == expected.shape
        assert (got.dtype.kind == "f") == (expected.dtype.kind == "f")
        np.testing.assert_allclose(got, expected, rtol=case.rtol, atol=max(case.atol, 1e-6))


def test_every_op_has_cases():
    assert set(RULES) - {node.op_type for case in CASES for node in case.model.graph.node} == WITHOUT_CASES


@pytest.mark.parametrize("case", list(filter(is_float32, CASES)), ids=lambda case: case.name)
def test_float32_case_passes_or_is_a_listed_refusal(case):
    error = next((error for name, error in REFUSED.items() if re.search(name, case.name)), None)
    for weights in (False, True)[: 1 + (len(case.model.graph.input) > 1)]:
        ends = [*bound(case, weights)[1].values(), *map(as_array, case.data_sets[0][1])]
        if not all(array.size for array in ends):
            with pytest.raises(ks.FormatError, match=f"{EMPTY}|{error or EMPTY}"):
                check(case, weights)
        elif error:
            with pytest.raises(ks.FormatError, match=error):
                check(case, weights)
        else:
            check(case, weights)


def test_no_case_of_another_type_gives_a_wrong_answer():
    passed = 0
    for case in CASES:
        if not is_float32(case) and all(value.type.HasField("tensor_type") for value in case.model.graph.input):
            try:
                check(case, weights=True)
                passed += 1
            except ks.FormatError:
                pass
            except AssertionError as error:
                pytest.fail(f"{case.name}: {error}")
    assert passed > 50
