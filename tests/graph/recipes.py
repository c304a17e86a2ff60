"""Seeded random graphs."""

import importlib
import math
import re

import numpy as np

import kestrel as ks
from kestrel.graph.node import Parameter
from kestrel.graph.shapes import BATCH, at
from kestrel.graph.structural import PAD_MODES

WIDTHS = (1, 2, 3, 4, 5, 6, 17, 20)
MOST_ELEMENTS = 1500  # in one row of a value


def torch():
    return importlib.import_module("torch")


class Recipe:
    """Each move draws its settings and adds a node, with the function that makes the same value in PyTorch."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.recipes, self.values, self.weights, self.inputs = {}, [], {}, {}
        for i in range(self.rng.integers(1, 4)):
            shape = [self.pick(WIDTHS) for _ in range(self.pick((0, 1, 1, 2, 2, 3)))]
            shape = shape if math.prod(shape) < 200 else shape[:1]
            if i == 0 or self.rng.random() < 0.8:
                shape.insert(min(self.pick((0, 0, 1)), len(shape)), BATCH)
            self.inputs[f"x{i}"] = ks.Node("input", (), {}, tuple(shape))
        self.values += self.inputs.values()
        while len(self.values) < 16:
            self.pick(self.moves())(self.pick(self.values[-4:] if self.rng.random() < 0.7 else self.values))
        x = self.inputs["x0"]
        self.add(lambda x, w: x * w, x, self.parameter(()))
        used = {source for _, sources in self.recipes.values() for source in sources}
        ends = [node for node in self.values if node not in used] + [self.pick(self.values)]
        self.outputs = {f"y{i}": node for i, node in enumerate(ends)}

    def moves(self):
        moves = [self.activate, self.combine, self.combine, self.dense, self.dense, self.product, self.transpose]
        return [*moves, self.reshape, self.slice, self.concatenate, self.reduce, self.softmax, self.broadcast]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def add(self, ours, *sources, theirs=None):
        node = ours(*sources)
        if node not in sources and math.prod(at(node.shape)) <= MOST_ELEMENTS:
            self.recipes[node] = theirs or ours, sources
            self.values.append(node)

    def parameter(self, shape):
        """Often one that is already in use."""
        tied = [node for node in self.weights if node.shape == shape]
        if tied and self.rng.random() < 0.6:
            return self.pick(tied)
        values = (self.rng.normal(size=shape) / math.sqrt(max(shape, default=1))).astype(np.float32)
        node = Parameter(shape, ks.Dense(1), "weight", lambda *_: values, True)
        self.weights[node] = values
        return node

    def fixed_axis(self, x):
        axes = [axis for axis, dim in enumerate(x.shape) if dim != BATCH]
        return self.pick(axes) if axes else None

    def activate(self, x):
        name = self.pick(("relu", "tanh", "sigmoid", "elu", "silu", "gelu", "softplus", "leaky_relu"))
        self.add(getattr(ks, name), x, theirs=lambda x: getattr(torch().nn.functional, name)(x))

    def combine(self, x):
        def fits(y):
            pairs = list(zip(x.shape[::-1], y.shape[::-1], strict=False))
            aligned = BATCH not in x.shape or BATCH not in y.shape or (BATCH, BATCH) in pairs
            return aligned and all(a == b or 1 in (a, b) for a, b in pairs)

        shape = tuple(1 if dim == BATCH or self.rng.random() < 0.3 else dim for dim in x.shape)
        y = self.parameter(shape[self.rng.integers(len(shape) + 1) :])
        y = y if self.rng.random() < 0.4 else self.pick([y, *filter(fits, self.values), *filter(fits, self.weights)])
        rules = (lambda a, b: a + b, lambda a, b: a - 0.5 * b, lambda a, b: a * b, lambda a, b: a / (b * b + 1))
        self.add(self.pick(rules), *self.pick(((x, y), (y, x))))

    def dense(self, x):
        if x.shape and x.shape[-1] != BATCH:
            k, n = x.shape[-1], self.pick((*WIDTHS, x.shape[-1], 70))
            if self.rng.random() < 0.3:
                self.add(lambda x, w: x @ w.T, x, self.parameter((n, k)))
            else:
                self.add(lambda x, w, b: x @ w + b, x, self.parameter((k, n)), self.parameter((n,)))

    def product(self, x):
        if len(x.shape) < 2:
            return
        if x.shape[-2] != BATCH and self.rng.random() < 0.4:
            self.add(lambda w, x: w @ x, self.parameter((self.pick(WIDTHS), x.shape[-2])), x)
        elif BATCH not in x.shape[-2:] and self.rng.random() < 0.6:
            y = self.pick([y for y in self.values if y.shape == x.shape])
            self.add(lambda a, b: a @ b.moveaxis(-1, -2) / x.shape[-1], x, y)
        elif x.shape[-1] != BATCH:
            outer = tuple(1 if dim == BATCH else dim for dim in x.shape[:-2])
            self.add(lambda x, w: x @ w, x, self.parameter((*outer, x.shape[-1], self.pick(WIDTHS))))

    def transpose(self, x):
        order = self.rng.permutation(len(x.shape)).tolist()
        self.add(lambda x: x.transpose(order), x, theirs=lambda x: x.permute(order))

    def reshape(self, x):
        axis, shape = self.fixed_axis(x), [-1 if dim == BATCH else dim for dim in x.shape]
        if axis is None:
            shape.insert(self.pick((0, len(shape))), 1)
        elif shape[axis + 1 : axis + 2] not in ([], [-1]):
            shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        elif len(shape) < 5:
            factor = self.pick([f for f in range(1, shape[axis] + 1) if shape[axis] % f == 0])
            shape[axis : axis + 1] = factor, shape[axis] // factor
        self.add(lambda x: x.reshape(shape), x)

    def slice(self, x):
        if (axis := self.fixed_axis(x)) is not None:
            start = int(self.rng.integers(x.shape[axis]))
            part = self.pick((start, slice(start, None, self.pick((1, 1, 2, -1, -3))), slice(start + 1)))
            before, chosen = (slice(None),) * axis, np.arange(x.shape[axis])[part].tolist()
            self.add(lambda x: x[(*before, part)], x, theirs=lambda x: x[(*before, chosen)])

    def concatenate(self, x):
        if (axis := self.fixed_axis(x)) is not None:
            rest = x.shape[:axis], x.shape[axis + 1 :], len(x.shape)
            fitting = [y for y in self.values if (y.shape[:axis], y.shape[axis + 1 :], len(y.shape)) == rest]
            parts = [x, self.pick([y for y in fitting if y.shape[axis] != BATCH])]
            self.add(lambda *parts: ks.concatenate(parts, axis), *parts, theirs=lambda *parts: torch().cat(parts, axis))

    def reduce(self, x):
        if (axis := self.fixed_axis(x)) is not None:
            ours, theirs = self.pick((("sum", "sum"), ("mean", "mean"), ("max", "amax"), ("min", "amin")))
            keep = self.pick((False, True))
            self.add(lambda x: getattr(x, ours)(axis, keep), x, theirs=lambda x: getattr(x, theirs)(axis, keep))

    def softmax(self, x):
        if (axis := self.fixed_axis(x)) is not None:
            name = self.pick(("softmax", "log_softmax"))
            self.add(lambda x: getattr(ks, name)(x, axis), x, theirs=lambda x: getattr(x, name)(axis))

    def broadcast(self, x):
        if len(x.shape) < 5:
            shape = (*self.pick(((), (2,))), *(3 if dim == 1 else dim for dim in x.shape))
            sizes = [-1 if dim == BATCH else dim for dim in shape]
            self.add(lambda x: x.broadcast_to(shape), x, theirs=lambda x: x.expand(sizes))

    def draw(self, nodes, rows):
        return {name: self.rng.normal(size=at(node.shape, rows)).astype(np.float32) for name, node in nodes.items()}


class LayeredRecipe(Recipe):
    """With windows, recurrence and normalisation as well. These moves have no form in PyTorch."""

    def moves(self):
        windows = [self.convolve, self.convolve, self.convolve, self.pool, self.pool, self.pad]
        return [*super().moves(), *windows, self.recur, self.normalise, self.clip, self.clip]

    def image(self, x):
        """x with the batch first, one or two axes of space, and channels."""
        x = x.reshape(1, *x.shape) if x.batch_axis is None else x.moveaxis(x.batch_axis, 0)
        size, lengths = math.prod(x.shape[1:]), []
        if len(x.shape) in (3, 4):
            return x
        for _ in range(self.pick((1, 2))):
            lengths.append(self.pick([n for n in range(1, 21) if size % n == 0][-3:]))
            size //= lengths[-1]
        return x.reshape(x.shape[0], *lengths, size)

    def sizes(self, x, choices):
        return [self.pick(choices) for _ in x.shape[1:-1]]

    def margins(self, x):
        return list(zip(self.sizes(x, (0, 1, 2)), self.sizes(x, (0, 1, 3)), strict=True))

    def window(self, x, names, *arguments, **options):
        padding = self.pick(("valid", "same", "same", self.margins(x)))
        window = self.sizes(x, (1, 2, 3, 3, 5)), self.sizes(x, (1, 1, 2, 3)), padding
        layer = getattr(ks, f"{self.pick(names)}{len(x.shape) - 2}D")
        try:
            self.add(layer(*arguments, *window, dilation=self.sizes(x, (1, 1, 1, 2)), **options), x)
        except ValueError as error:
            assert re.search("does not fit in|would hold no data", str(error))

    def convolve(self, x):
        x = self.image(x)
        groups = self.pick((1, 1, x.shape[-1], 2 - x.shape[-1] % 2))
        filters = groups * self.pick(WIDTHS if groups == 1 else (1, 1, 2, 3))
        self.window(x, ["Conv"], filters, groups=groups, bias=self.pick((True, True, False)))

    def pool(self, x):
        flags = {name: self.pick((False, True)) for name in ("ceil_mode", "count_padding")}
        self.window(self.image(x), ["MaxPool", "AveragePool"], **flags)

    def pad(self, x):
        x = self.image(x)
        self.add(ks.Pad(self.margins(x), self.pick(PAD_MODES), self.pick((0, 0, -1.5))), x)

    def recur(self, x):
        x = self.image(x)
        flags = {name: self.pick((False, True)) for name in ("sequences", "bidirectional")}
        self.add(self.pick((ks.LSTM, ks.GRU))(self.pick(WIDTHS), **flags), x.reshape(*x.shape[:2], -1)[:, :4])

    def normalise(self, x):
        self.add(self.pick((ks.BatchNorm(), ks.BatchNorm(), ks.LayerNorm(epsilon=0.1), ks.PReLU())), self.image(x))

    def clip(self, x):
        bounded = (lambda x: ks.maximum(x, -0.5), lambda x: ks.minimum(x, 0.25), abs, ks.hard_sigmoid, ks.hard_swish)
        self.add(self.pick((ks.relu, ks.relu, ks.relu6, *bounded)), x)

    def network(self):
        """Every weight is off its initial value, so that a dropped bias or statistic shows."""
        net = ks.Network.from_graph(self.inputs, self.outputs, seed=0)
        net.set_weights([w + self.rng.normal(0, 0.3 / (3 + w.size**0.5), w.shape) for w in net.get_weights()])
        return net

    def quantized(self):
        """None if it has no layer that can take int8 weights."""
        try:
            return ks.quantize(self.network(), self.draw(self.inputs, 20))
        except ValueError as error:
            assert "nothing to quantize" in str(error)
            return None


class ChainRecipe(LayeredRecipe):
    """One input, one output, and only moves that have an integer form."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.recipes, self.weights = {}, {}
        self.values = [ks.Input([*(self.pick((3, 5, 8)) for _ in range(self.pick((0, 1, 2, 2)))), self.pick(WIDTHS)])]
        moves = [self.convolve, self.convolve, self.pool, self.pad, self.clip, self.activate, self.residual]
        for _ in range(self.rng.integers(7)):
            self.pick([*moves, self.concatenate, self.slice_channels])(self.values[-1])
        head = self.pick((ks.Flatten(), ks.GlobalAveragePool(), ks.GlobalMaxPool()))(self.image(self.values[-1]))
        output = self.pick((ks.softmax, ks.sigmoid, ks.Dropout(0.5)))(ks.Dense(self.pick(WIDTHS))(head))
        self.inputs, self.outputs = {"x": self.values[0]}, {"y": output}

    def residual(self, x):
        self.add(lambda x: x + ks.relu(ks.BatchNorm()(ks.Dense(x.shape[-1])(x))), x)

    def slice_channels(self, x):
        self.add(lambda x: x[..., :: self.pick((2, -1))], x)
