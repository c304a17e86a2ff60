"""Ten steps of training, with PyTorch in float64 as the oracle for the losses and the weights."""

import math

import numpy as np
import pytest

import kestrel as ks

torch = pytest.importorskip("torch")
F = torch.nn.functional

ROWS = 21
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, 7)).astype(np.float32)
REAL = RANDOM.normal(size=(ROWS, 3)).astype(np.float32) * 2
LABELS = RANDOM.integers(0, 3, ROWS)
SOFT = RANDOM.dirichlet(np.ones(3), ROWS).astype(np.float32)
BITS = RANDOM.integers(0, 2, (ROWS, 3)).astype(np.float32)
WEIGHTS = RANDOM.uniform(0, 2, ROWS).astype(np.float32)


def tensor(array):
    return torch.tensor(array, dtype=torch.int64 if array.dtype.kind == "i" else torch.float64)


def leaves(net):
    return [tensor(w).requires_grad_() for w in net.get_weights()]


def perceptron(p, activation=torch.tanh):
    return activation(tensor(X) @ p[0] + p[1]) @ p[2] + p[3]


def descend(p, cost, optimizer=None, before_step=lambda step: None):
    optimizer = optimizer or torch.optim.SGD(p, 0.05)
    costs = []
    for step in range(10):
        optimizer.zero_grad()
        value = cost(step)
        value.backward()
        before_step(step)
        optimizer.step()
        costs.append(value.item())
    return costs


def assert_same(net, p, got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-4)
    for ours, theirs in zip(net.get_weights(), p, strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=3e-5, rtol=1e-4)


def ten_steps(net, x, y, optimizer=None, **options):
    return net.fit(
        x, y, optimizer=optimizer or ks.SGD(0.05), epochs=10, batch_size=ROWS, progress=False, **options
    ).loss


def spared(p):
    return [{"params": p[::2]}, {"params": p[1::2], "weight_decay": 0}]


SGD, Adam, AdamW = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW
OPTIMIZERS = [
    (ks.SGD(0.1), lambda p: SGD(p, 0.1)),
    (ks.SGD(0.1, 0.9), lambda p: SGD(p, 0.1, 0.9)),
    (ks.SGD(0.1, 0.9, nesterov=True), lambda p: SGD(p, 0.1, 0.9, nesterov=True)),
    (ks.SGD(0.1, 0.5, weight_decay=0.1), lambda p: SGD(p, 0.1, 0.5, weight_decay=0.1)),
    (ks.SGD(0.1, weight_decay=0.1, decay_biases=False), lambda p: SGD(spared(p), 0.1, weight_decay=0.1)),
    (ks.SGD(0.1, clip_norm=0.3), lambda p: SGD(p, 0.1)),
    (ks.SGD(0.1, clip_norm=1e3), lambda p: SGD(p, 0.1)),
    (ks.Adam(0.01), lambda p: Adam(p, 0.01)),
    (ks.Adam(0.01, beta1=0.5, beta2=0.9, epsilon=0.01), lambda p: Adam(p, 0.01, (0.5, 0.9), 0.01)),
    (ks.Adam(0.01, weight_decay=0.1, clip_norm=0.3), lambda p: Adam(p, 0.01, weight_decay=0.1)),
    (ks.AdamW(0.01), lambda p: AdamW(p, 0.01)),
    (ks.AdamW(0.01, weight_decay=0.5, decay_biases=False), lambda p: AdamW(spared(p), 0.01, weight_decay=0.5)),
]


@pytest.mark.parametrize(("ours", "theirs"), OPTIMIZERS)
def test_each_optimizer(ours, theirs, isa):
    net = ks.Network([7, 70, 3], "tanh", seed=0)
    p = leaves(net)

    def clip(step):
        torch.nn.utils.clip_grad_norm_(p, ours.clip_norm or math.inf)

    wanted = descend(p, lambda _: F.mse_loss(perceptron(p), tensor(REAL)), theirs(p), clip)
    assert_same(net, p, ten_steps(net, X, REAL, ours), wanted)


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        (ks.StepDecay(3, 0.5), lambda o: torch.optim.lr_scheduler.StepLR(o, 3, 0.5)),
        (ks.CosineDecay(10), lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 10)),
        (ks.CosineDecay(10, final=0.1), lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 10, 0.002)),
    ],
)
def test_each_schedule(schedule, scheduler):
    net = ks.Network([7, 9, 3], "tanh", seed=0)
    p = leaves(net)
    optimizer = AdamW(p, 0.02)
    rates = scheduler(optimizer)
    wanted = descend(p, lambda _: F.mse_loss(perceptron(p), tensor(REAL)), optimizer, lambda i: i and rates.step())
    assert_same(net, p, ten_steps(net, X, REAL, ks.AdamW(0.02, schedule=schedule)), wanted)


def weighted(costs, weights):
    return (costs * tensor(weights).reshape(-1, *[1] * (costs.ndim - 1))).mean()


def bce(z, t, **options):
    return F.binary_cross_entropy_with_logits(z, t, **options)


CLASS_WEIGHTS = np.float32([1, 3, 0.5])
LOSSES = [
    ("linear", REAL, {}, F.mse_loss),
    ("linear", REAL / 20, {"loss": "sse", "optimizer": ks.SGD(0.005)}, lambda z, t: ((z - t) ** 2).sum()),
    ("linear", REAL, {"loss": "mae"}, F.l1_loss),
    ("linear", REAL, {"loss": "huber"}, F.huber_loss),
    ("linear", REAL, {"loss": ks.Huber(0.3)}, lambda z, t: F.huber_loss(z, t, delta=0.3)),
    ("softmax", LABELS, {}, F.cross_entropy),
    ("softmax", SOFT, {}, F.cross_entropy),
    ("softmax", SOFT, {"loss": "mse"}, lambda z, t: F.mse_loss(z.softmax(1), t)),
    ("log_softmax", LABELS, {}, F.cross_entropy),
    ("linear", LABELS, {"loss": "cross_entropy"}, F.cross_entropy),
    ("sigmoid", BITS, {}, bce),
    ("linear", SOFT, {"loss": "binary_cross_entropy"}, bce),
    ("sigmoid", BITS, {"loss": "mse"}, lambda z, t: F.mse_loss(z.sigmoid(), t)),
    ("linear", REAL, {"sample_weight": WEIGHTS}, lambda z, t: weighted((z - t) ** 2, WEIGHTS)),
    (
        "softmax",
        LABELS,
        {"sample_weight": WEIGHTS, "class_weight": {1: 3, 2: 0.5}},
        lambda z, t: weighted(F.cross_entropy(z, t, tensor(CLASS_WEIGHTS), reduction="none"), WEIGHTS),
    ),
    ("sigmoid", BITS, {"class_weight": [1, 4]}, lambda z, t: bce(z, t, pos_weight=torch.tensor(4.0))),
    ("linear", REAL, {"loss": lambda z, t: ks.log(1 + (z - t) ** 2)}, lambda z, t: (1 + (z - t) ** 2).log().mean()),
    ("linear", REAL, {"loss": lambda z, t: ks.sqrt(((z - t) ** 2).mean())}, lambda z, t: F.mse_loss(z, t).sqrt()),
    ("linear", REAL, {"loss": lambda z, t: abs(z - t).sum() * 0.01}, lambda z, t: (z - t).abs().sum() * 0.01),
]


@pytest.mark.parametrize(("output", "y", "options", "theirs"), LOSSES)
def test_each_loss(output, y, options, theirs):
    net = ks.Network([7, 9, 3], "tanh", output, seed=0)
    p = leaves(net)
    rate = options.get("optimizer", ks.SGD(0.05)).learning_rate
    wanted = descend(p, lambda _: theirs(perceptron(p), tensor(y)), SGD(p, rate))
    assert_same(net, p, ten_steps(net, X, y, **options), wanted)


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "elu", "sigmoid", "tanh", "silu", "gelu", "softplus"])
def test_each_activation(name):
    net = ks.Network([7, 9, 3], name, seed=0)
    p = leaves(net)
    wanted = descend(p, lambda _: F.mse_loss(perceptron(p, getattr(F, name)), tensor(REAL)))
    assert_same(net, p, ten_steps(net, X, REAL), wanted)


def test_a_frozen_layer_takes_no_step_and_no_decay():
    net = ks.Network([7, 9, 3], "tanh", seed=0)
    p = leaves(net)
    net.freeze(-1)
    wanted = descend(p, lambda _: F.mse_loss(perceptron(p), tensor(REAL)), AdamW(p[:2], 0.01, weight_decay=0.5))
    assert_same(net, p, ten_steps(net, X, REAL, ks.AdamW(0.01, weight_decay=0.5)), wanted)


def test_shared_and_residual_layers_with_several_inputs_and_outputs(isa):
    a, b, shared = ks.Input(7), ks.Input(3), ks.Dense(5)
    h = ks.relu(ks.Dense(5)(ks.concatenate([a, b])))
    h = h + ks.tanh(shared(h * ks.tanh(shared(h))))
    net = ks.Network.from_graph({"a": a, "b": b}, {"class": ks.softmax(ks.Dense(3)(h)), "real": ks.Dense(3)(h)}, seed=0)
    p = leaves(net)

    def cost(_):
        h = (torch.cat([tensor(X), tensor(SOFT)], 1) @ p[0] + p[1]).relu()
        h = h + ((h * (h @ p[2] + p[3]).tanh()) @ p[2] + p[3]).tanh()
        return F.cross_entropy(h @ p[4] + p[5], tensor(LABELS)) + F.l1_loss(h @ p[6] + p[7], tensor(REAL))

    wanted = descend(p, cost)
    got = ten_steps(net, {"b": SOFT, "a": X}, {"real": REAL, "class": LABELS}, loss={"real": "mae"})
    assert_same(net, p, got, wanted)


@pytest.mark.parametrize("by", ["fit", "trainer"])
def test_the_last_short_batch_counts_and_cosine_decay_falls_at_each_step(by):
    net = ks.Network([7, 9, 3], "tanh", seed=0)
    p = leaves(net)
    optimizer, parts = SGD(p, 0.1, 0.9), [slice(0, 16), slice(16, ROWS)]

    def set_rate(i):
        done = (i // 2 + i % 2 * 16 / ROWS) / 5 if by == "fit" else i / 10
        optimizer.param_groups[0]["lr"] = 0.05 * (1 + math.cos(math.pi * done))

    wanted = descend(
        p, lambda i: F.mse_loss(perceptron(p)[parts[i % 2]], tensor(REAL[parts[i % 2]])), optimizer, set_rate
    )
    ours = ks.SGD(0.1, 0.9, schedule=ks.CosineDecay(5 if by == "fit" else 10))
    if by == "fit":
        got = net.fit(X, REAL, optimizer=ours, epochs=5, batch_size=16, shuffle=False, progress=False).loss
        wanted = np.reshape(wanted, (5, 2)) @ [16, ROWS - 16] / ROWS
    else:
        step = net.trainer(optimizer=ours, batch_size=16)
        got = [step(X[part], REAL[part]) for part in parts * 5]
    assert_same(net, p, got, wanted)


def test_products_long_enough_to_run_in_bands_give_the_same_gradients():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(2, 4099, 517)).astype(np.float32)
    first = ks.Input(517)
    h = ks.tanh(ks.Dense(517)(first))
    net = ks.Network.from_graph(first, ks.Dense(517)(h) + h, seed=0)
    p = [w.detach().float().requires_grad_() for w in leaves(net)]
    h = (torch.tensor(x) @ p[0] + p[1]).tanh()
    F.mse_loss(h @ p[2] + p[3] + h, torch.tensor(y)).backward()
    for ours, theirs in zip(net.gradients(x, y), p, strict=True):
        np.testing.assert_allclose(ours, theirs.grad.numpy(), atol=1e-4 * np.abs(ours).max())
