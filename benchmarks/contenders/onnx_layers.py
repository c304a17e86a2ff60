"""Random small CNNs and recurrent networks as ONNX, in the fused ops and layouts that ONNX Runtime is fastest on."""

import math
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from .onnx_model import model_bytes

CLASSES = 10


class Chain:
    """Nodes that each read the one before. `shape` is the input's, with None for the batch."""

    def __init__(self, rng: np.random.Generator, *shape: int | None) -> None:
        self.rng, self.shape, self.value = rng, shape, "x"
        self.label = "x".join(str(size) for size in shape if size)
        self.flops = 0  # of one row
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def add(self, op: str, *operands: Any, **attributes: Any) -> None:
        """An operand is a constant array, or the name of an earlier value."""
        names, stem = [self.value], f"v{len(self._nodes)}"
        for operand in operands:
            names.append(operand if isinstance(operand, str) else f"{stem}_{len(names)}")
            if not isinstance(operand, str):
                self._constants.append(numpy_helper.from_array(np.asarray(operand), names[-1]))
        self._nodes.append(helper.make_node(op, names, [stem], **attributes))
        self.value = stem

    def weights(self, *shape: int, fan_in: int) -> Any:
        return np.float32(self.rng.normal(0, fan_in**-0.5, shape))

    def conv(self, channels: int, filters: int, kernel: int, stride: int, side: int, group: int = 1) -> None:
        """With a ReLU, to an image of this `side`."""
        fan_in = channels // group * kernel**2
        weight = self.weights(filters, channels // group, kernel, kernel, fan_in=fan_in)
        window = {"pads": [kernel // 2] * 4, "strides": [stride] * 2}
        self.add("Conv", weight, self.weights(filters, fan_in=100), group=group, **window)
        self.add("Relu")
        self.flops += 2 * weight.size * side**2

    def classify(self, features: int) -> None:
        self.add("Gemm", self.weights(features, CLASSES, fan_in=features), self.weights(CLASSES, fan_in=100))
        self.flops += 2 * features * CLASSES

    def input_shape(self, batch: int) -> list[int]:
        return [size or batch for size in self.shape]

    def serialize(self, batch: int) -> bytes:
        return model_bytes(self._nodes, self._constants, self.input_shape(batch), [batch, CLASSES])


def random_cnn(rng: np.random.Generator) -> Chain:
    side, channels = int(rng.choice([16, 28, 32, 48])), int(rng.choice([1, 3]))
    chain = Chain(rng, None, channels, side, side)
    for i in range(rng.integers(2, 5)):
        kind = str(rng.choice(["pooled", "strided", "separable", "residual"][: 4 if i else 2]))
        filters = channels if kind == "residual" else int(rng.choice([8, 12, 16, 24, 32, 48, 64][i : i + 4]))
        kernel, skipped = int(rng.choice([3, 3, 5])), chain.value
        if kind == "separable":
            chain.conv(channels, channels, kernel, 1, side, group=channels)
            chain.conv(channels, filters, 1, 1, side)
        elif kind == "strided":
            side = math.ceil(side / 2)
            chain.conv(channels, filters, kernel, 2, side)
        else:
            chain.conv(channels, filters, kernel, 1, side)
        if kind == "pooled":
            side //= 2
            chain.add("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
        elif kind == "residual":
            chain.add("Add", skipped)
        chain.label += f", {kind} {kernel}x{kernel}x{filters}"
        channels = filters
    if rng.random() < 0.5:
        chain.add("GlobalAveragePool")
        side = 1
    chain.add("Flatten")
    chain.classify(channels * side**2)
    return chain


def random_recurrent(rng: np.random.Generator) -> Chain:
    steps, features = int(rng.choice([1, 8, 20, 50])), int(rng.integers(3, 65))
    chain, op = Chain(rng, steps, None, features), str(rng.choice(["LSTM", "GRU"]))
    gates, options = (4, {}) if op == "LSTM" else (3, {"linear_before_reset": 1})
    for _ in range(rng.integers(1, 3)):
        units = int(rng.choice([16, 24, 32, 64, 96, 128]))
        weights = [chain.weights(1, gates * units, depth, fan_in=depth) for depth in (features, units)]
        chain.add(op, *weights, chain.weights(1, 2 * gates * units, fan_in=100), hidden_size=units, **options)
        chain.add("Squeeze", [1])
        chain.flops += 2 * steps * sum(weight.size for weight in weights)
        chain.label += f", {op} {units}"
        features = units
    chain.add("Gather", steps - 1)
    chain.classify(features)
    return chain
