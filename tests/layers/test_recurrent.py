"""GRU and LSTM against PyTorch, over seeded random sizes."""

import numpy as np
import pytest

import kestrel as ks

torch = pytest.importorskip("torch")

# Where each of PyTorch's gates lies among Kestrel's.
GATE_ORDER = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2]}


def their_parameters(kind, weights, bidirectional):
    def reordered(w):
        gates = w.chunk(len(GATE_ORDER[kind]), -1)
        return torch.cat([gates[i] for i in GATE_ORDER[kind]], -1).t()

    each = len(weights) // (1 + bidirectional)
    parameters = {}
    for first, suffix in zip(range(0, len(weights), each), ["_l0", "_l0_reverse"], strict=False):
        ours = [*weights[first : first + each], torch.zeros_like(weights[first + 2])]
        parameters |= {
            n + suffix: reordered(w)
            for n, w in zip(["weight_ih", "weight_hh", "bias_ih", "bias_hh"], ours, strict=False)
        }
    return parameters


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("seed", range(8))
def test_values_and_gradients_match_pytorch(isa, seed, kind):
    rng = np.random.default_rng(seed)
    sequences, bidirectional = bool(seed & 1), bool(seed & 2)
    rows, steps, features, units = rng.integers(1, [9, 7, 20, 40]).tolist()
    x = ks.Input((steps, features))
    layer = getattr(ks, kind)(units, sequences=sequences, bidirectional=bidirectional)
    net = ks.Network.from_graph(x, layer(ks.Dense(features)(x)), seed=0)
    net.set_weights([rng.normal(0, 0.3, w.shape) for w in net.get_weights()])
    weights = [torch.tensor(w, dtype=torch.float64, requires_grad=True) for w in net.get_weights()]
    data = torch.tensor(rng.normal(size=(rows, steps, features)))

    module = getattr(torch.nn, kind)(features, units, batch_first=True, bidirectional=bidirectional).double()
    parameters = their_parameters(kind, weights[2:], bidirectional)
    every, last = torch.func.functional_call(module, parameters, (data @ weights[0] + weights[1],))
    expected = every if sequences else torch.cat(list(last[0] if kind == "LSTM" else last), -1)
    np.testing.assert_allclose(net.predict(data), expected.detach(), atol=1e-5)

    target = torch.tensor(rng.normal(size=expected.shape))
    wanted = torch.autograd.grad(((expected - target) ** 2).mean(), weights)
    for found, gradient in zip(net.gradients(data, target), wanted, strict=True):
        np.testing.assert_allclose(found, gradient, atol=1e-4 * float(gradient.abs().max()) + 1e-7)
