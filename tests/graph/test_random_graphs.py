"""Seeded random graphs, built twice over: from Kestrel's nodes, and from PyTorch's float64 tensors."""

import math

import numpy as np
import pytest

import kestrel as ks
from kestrel.graph.node import Parameter
from kestrel.graph.shapes import BATCH, at
from kestrel.layers import connect

torch = pytest.importorskip("torch")

WIDTHS = (1, 2, 3, 4, 5, 6, 17, 20)
MOST_ELEMENTS = 1500  # in one row of a value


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
        moves = [self.activate, self.combine, self.combine, self.dense, self.dense, self.product, self.transpose]
        moves += [self.reshape, self.slice, self.concatenate, self.reduce, self.softmax, self.broadcast]
        while len(self.values) < 16:
            self.pick(moves)(self.pick(self.values[-4:] if self.rng.random() < 0.7 else self.values))
        x = self.inputs["x0"]
        self.add(lambda x, w: x * w, x, self.parameter(()))
        used = {source for _, sources in self.recipes.values() for source in sources}
        ends = [node for node in self.values if node not in used] + [self.pick(self.values)]
        self.outputs = {f"y{i}": node for i, node in enumerate(ends)}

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
        self.add(getattr(ks, name), x, theirs=getattr(torch.nn.functional, name))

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
            before, chosen = (slice(None),) * axis, torch.tensor(np.arange(x.shape[axis])[part].copy())
            self.add(lambda x: x[(*before, part)], x, theirs=lambda x: x[(*before, chosen)])

    def concatenate(self, x):
        if (axis := self.fixed_axis(x)) is not None:
            rest = x.shape[:axis], x.shape[axis + 1 :], len(x.shape)
            fitting = [y for y in self.values if (y.shape[:axis], y.shape[axis + 1 :], len(y.shape)) == rest]
            parts = [x, self.pick([y for y in fitting if y.shape[axis] != BATCH])]
            self.add(lambda *parts: ks.concatenate(parts, axis), *parts, theirs=lambda *parts: torch.cat(parts, axis))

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

    def in_torch(self, x, y):
        """The outputs, and the gradients of the sum of their mean squared errors."""
        leaves = {**self.weights, **{node: x[name] for name, node in self.inputs.items()}}
        known = {node: torch.tensor(array, dtype=torch.float64, requires_grad=True) for node, array in leaves.items()}
        for node, (function, sources) in self.recipes.items():
            known[node] = function(*[known[source] for source in sources])
        outputs = {name: known[node] for name, node in self.outputs.items()}
        cost = sum(((outputs[name] - torch.tensor(y[name])) ** 2).mean() for name in y)
        parameters = [known[node] for node in connect(self.inputs, self.outputs).parameters.values()]
        gradients = torch.autograd.grad(cost, parameters, allow_unused=True, materialize_grads=True)
        return {name: value.detach().numpy() for name, value in outputs.items()}, [g.numpy() for g in gradients]


def squared_error(output, target):
    """As "mse", which would take a softmax's targets to be probabilities."""
    return (output - target) ** 2


def assert_close(ours, theirs, scale):
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4 * max(scale, 1))


@pytest.mark.parametrize("seed", range(60))
def test_outputs_gradients_and_a_short_training_step_match_pytorch(isa, seed):
    recipe = Recipe([seed, *isa.encode()])
    net = ks.Network.from_graph(recipe.inputs, recipe.outputs)
    rows = recipe.pick((1, 2, 7, 33, 97, 101))
    x, y = recipe.draw(recipe.inputs, rows), recipe.draw(recipe.outputs, rows)
    outputs, gradients = recipe.in_torch(x, y)
    for name, ours in net.run(x).items():
        assert_close(ours, outputs[name], np.abs(outputs[name]).max())

    largest = max(np.abs(gradient).max() for gradient in gradients)
    for ours, theirs in zip(net.gradients(x, y, loss=squared_error), gradients, strict=True):
        assert_close(ours, theirs, largest)

    before = net.get_weights()
    net.trainer(loss=squared_error, optimizer=ks.SGD(1.0), batch_size=rows + recipe.pick((0, 3)))(x, y)
    for old, new, theirs in zip(before, net.get_weights(), gradients, strict=True):
        assert_close(old - new, theirs, largest)
