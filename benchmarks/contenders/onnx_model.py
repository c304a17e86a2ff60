"""Writes a model as ONNX, with a fixed batch so that runtimes can specialise for it."""

from typing import Any

from onnx import TensorProto, helper, numpy_helper

from ..workloads import Model


def serialize(model: Model, batch: int) -> bytes:
    nodes, constants, value = [], [], "x"
    for i, (weight, bias) in enumerate(model.layers):
        if i:
            nodes.append(helper.make_node(model.activation.capitalize(), [value], [value := f"h{i}"]))
        constants += [numpy_helper.from_array(weight, f"w{i}"), numpy_helper.from_array(bias, f"b{i}")]
        nodes.append(helper.make_node("Gemm", [value, f"w{i}", f"b{i}"], [value := f"z{i}"]))
    return model_bytes(nodes, constants, [batch, model.sizes[0]], [batch, model.sizes[-1]])


def model_bytes(nodes: list[Any], constants: list[Any], input_shape: list[int], output_shape: list[int]) -> bytes:
    """The input is named x, and the output is the last node's."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)
    y = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, output_shape)
    graph = helper.make_graph(nodes, "model", [x], [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
