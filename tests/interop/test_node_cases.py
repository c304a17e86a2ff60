"""Each of the onnx package's test cases gives its answer, or is a listed refusal."""

import re

import numpy as np
import pytest

import kestrel as ks

onnx = pytest.importorskip("onnx")


from kestrel.interop.onnx.importer import import_model  # noqa: E402
from kestrel.interop.onnx.reader import Source  # noqa: E402
from kestrel.interop.onnx.table import RULES  # noqa: E402

from .node_cases import CASES, as_array, bound, is_float32  # noqa: E402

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
