"""The onnx package's own test cases, for every op in the importer's table. They are made in memory, by its code."""

import importlib
import pkgutil
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node as node_cases

from kestrel.interop.onnx.table import RULES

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
