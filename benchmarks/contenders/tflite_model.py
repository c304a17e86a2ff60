"""Writes a model as a TFLite flatbuffer with a fixed batch, from the schema that LiteRT ships."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..workloads import Array, Model

CODES = {
    "dense": schema.BuiltinOperator.FULLY_CONNECTED,
    "tanh": schema.BuiltinOperator.TANH,
    "elu": schema.BuiltinOperator.ELU,
}


def serialize(model: Model, batch: int) -> bytes:
    graph = schema.SubGraphT(tensors=[], operators=[])
    buffers = [schema.BufferT()]  # buffer 0 stands for no data

    def tensor(shape: tuple[int, ...], data: Array | None = None) -> int:
        if data is not None:
            buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        buffer = 0 if data is None else len(buffers) - 1
        graph.tensors.append(schema.TensorT(shape=list(shape), type=schema.TensorType.FLOAT32, buffer=buffer))
        return len(graph.tensors) - 1

    def operator(kind: str, inputs: list[int], width: int, **options: object) -> int:
        output = tensor((batch, width))
        index = list(CODES).index(kind)
        graph.operators.append(schema.OperatorT(opcodeIndex=index, inputs=inputs, outputs=[output], **options))
        return output

    value = tensor((batch, model.sizes[0]))
    graph.inputs = [value]
    for i, (weight, bias) in enumerate(model.layers, start=1):
        activation = model.activation if i < len(model.layers) else None
        fused = schema.ActivationFunctionType.RELU if activation == "relu" else schema.ActivationFunctionType.NONE
        value = operator(
            "dense",
            [value, tensor(weight.T.shape, weight.T), tensor(bias.shape, bias)],
            len(bias),
            builtinOptionsType=schema.BuiltinOptions.FullyConnectedOptions,
            builtinOptions=schema.FullyConnectedOptionsT(fusedActivationFunction=fused),
        )
        if activation in CODES:
            value = operator(activation, [value], len(bias))
    graph.outputs = [value]

    codes = [schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code) for code in CODES.values()]
    builder = flatbuffers.Builder()
    root = schema.ModelT(version=3, operatorCodes=codes, subgraphs=[graph], buffers=buffers)
    builder.Finish(root.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
