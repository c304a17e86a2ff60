"""Seeded random graphs, built twice over: from Kestrel's nodes, and from PyTorch's float64 tensors."""

import numpy as np
import pytest

import kestrel as ks
from kestrel.layers import connect

from .recipes import Recipe

torch = pytest.importorskip("torch")


def in_torch(recipe, x, y):
    """The outputs, and the gradients of the sum of their mean squared errors."""
    leaves = {**recipe.weights, **{node: x[name] for name, node in recipe.inputs.items()}}
    known = {node: torch.tensor(array, dtype=torch.float64, requires_grad=True) for node, array in leaves.items()}
    for node, (function, sources) in recipe.recipes.items():
        known[node] = function(*[known[source] for source in sources])
    outputs = {name: known[node] for name, node in recipe.outputs.items()}
    cost = sum(((outputs[name] - torch.tensor(y[name])) ** 2).mean() for name in y)
    parameters = [known[node] for node in connect(recipe.inputs, recipe.outputs).parameters.values()]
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
    outputs, gradients = in_torch(recipe, x, y)
    for name, ours in net.run(x).items():
        assert_close(ours, outputs[name], np.abs(outputs[name]).max())

    largest = max(np.abs(gradient).max() for gradient in gradients)
    for ours, theirs in zip(net.gradients(x, y, loss=squared_error), gradients, strict=True):
        assert_close(ours, theirs, largest)

    before = net.get_weights()
    net.trainer(loss=squared_error, optimizer=ks.SGD(1.0), batch_size=rows + recipe.pick((0, 3)))(x, y)
    for old, new, theirs in zip(before, net.get_weights(), gradients, strict=True):
        assert_close(old - new, theirs, largest)
