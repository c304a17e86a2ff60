"""Small TFLite models: one for each operator, in float32, int8 or uint8."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

IMAGE = (1, 7, 6, 4)


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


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
