"""Writes a model as ONNX, with a fixed batch so that runtimes can specialise for it."""

from onnx import TensorProto, helper, numpy_helper

from ..workloads import Model


def serialize(model: Model, batch: int) -> bytes:
    nodes, constants, value = [], [], "x"
    for i, (weight, bias) in enumerate(model.layers):
        if i:
            nodes.append(helper.make_node(model.activation.capitalize(), [value], [value := f"h{i}"]))
        constants += [numpy_helper.from_array(weight, f"w{i}"), numpy_helper.from_array(bias, f"b{i}")]
        nodes.append(helper.make_node("Gemm", [value, f"w{i}", f"b{i}"], [value := f"z{i}"]))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, model.sizes[0]])
    y = helper.make_tensor_value_info(value, TensorProto.FLOAT, [batch, model.sizes[-1]])
    graph = helper.make_graph(nodes, "model", [x], [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
