"""Convolution, pooling and normalisation against PyTorch, over seeded random shapes and attributes."""

import numpy as np
import pytest

import kestrel as ks

torch = pytest.importorskip("torch")
F = torch.nn.functional
SEEDS = range(12)


def channels_first(x):
    return x.movedim(-1, 1)


def compare(rng, shape, build, oracle):
    """A layer between two dense ones, so that the gradient of its input is checked too."""
    x = ks.Input(shape)
    net = ks.Network.from_graph(x, build(x + ks.Dense(shape[-1])(x)), seed=0)
    net.set_weights([rng.normal(0, 0.4, w.shape) for w in net.get_weights()])
    weights = [torch.tensor(w, dtype=torch.float64, requires_grad=True) for w in net.get_weights()]
    data = torch.tensor(rng.normal(size=(rng.choice([1, 2, 5]), *shape)))
    expected = oracle(data + data @ weights[0] + weights[1], *weights[2:])
    np.testing.assert_allclose(net.predict(data), expected.detach(), rtol=1e-4, atol=1e-4)
    target = torch.tensor(rng.normal(size=expected.shape))
    wanted = torch.autograd.grad(F.mse_loss(expected, target), weights)
    for found, gradient in zip(net.gradients(data, target), wanted, strict=True):
        np.testing.assert_allclose(found, gradient, atol=1e-4 * float(gradient.abs().max()) + 1e-6)
    return net


def draw(rng, rank, low, high):
    return rng.integers(low, high + 1, rank).tolist()


def zero_padded(x, margins):
    return F.pad(x, [margin for pair in reversed(margins) for margin in pair])


@pytest.mark.parametrize("kind", ["plain", "grouped", "depthwise"])
@pytest.mark.parametrize("seed", SEEDS)
def test_convolution_matches_pytorch(isa, seed, kind):
    rng = np.random.default_rng([seed, len(kind)])
    rank = 1 + seed % 2
    kernel, stride, dilation = draw(rng, rank, 1, 3), draw(rng, rank, 1, 2 + seed // 9), draw(rng, rank, 1, 2)
    margins = [tuple(draw(rng, 2, 0, 2)) for _ in range(rank)]
    groups = {"plain": 1, "grouped": int(rng.integers(2, 4)), "depthwise": int(rng.choice([2, 7, 16, 35]))}[kind]
    channels, filters = (
        (1, int(rng.integers(1, 3))) if kind == "depthwise" else rng.choice([1, 3, 8, 17, 70], 2).tolist()
    )
    layer = (ks.Conv1D, ks.Conv2D)[rank - 1](
        filters * groups, kernel, stride, margins, dilation=dilation, groups=groups
    )

    def oracle(x, weight, bias):
        weight = weight.permute(-1, -2, *range(rank)).clone(memory_format=torch.contiguous_format)
        y = (F.conv1d, F.conv2d)[rank - 1](
            zero_padded(channels_first(x), margins), weight, bias, stride, 0, dilation, groups
        )
        return y.movedim(1, -1).relu()

    compare(rng, (*draw(rng, rank, 5, 11), channels * groups), lambda x: ks.relu(layer(x)), oracle)


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_pooling_matches_pytorch(isa, seed, average):
    rng = np.random.default_rng(seed)
    rank, ceil_mode, count_padding = 1 + seed % 2, bool(seed & 2), bool(seed & 4)
    kernel, stride = draw(rng, rank, 1, 4), draw(rng, rank, 1, 3)
    padding = [int(rng.integers(0, size // 2 + 1)) for size in kernel]
    dilation = [1] * rank if average else draw(rng, rank, 1, 2)
    kinds = [(ks.MaxPool1D, ks.MaxPool2D), (ks.AveragePool1D, ks.AveragePool2D)]
    layer = kinds[average][rank - 1](
        kernel, stride, padding, dilation=dilation, ceil_mode=ceil_mode, count_padding=count_padding
    )

    def oracle(x):
        if average:
            y = (F.avg_pool1d, F.avg_pool2d)[rank - 1](
                channels_first(x), kernel, stride, padding, ceil_mode, count_padding
            )
        else:
            y = (F.max_pool1d, F.max_pool2d)[rank - 1](
                channels_first(x), kernel, stride, padding, dilation, ceil_mode=ceil_mode
            )
        return y.movedim(1, -1)

    compare(rng, (*draw(rng, rank, 7, 12), int(rng.choice([1, 5, 16, 37]))), layer, oracle)


@pytest.mark.parametrize(
    ("mode", "theirs"), [("constant",) * 2, ("reflect",) * 2, ("edge", "replicate"), ("wrap", "circular")]
)
def test_padding_modes_match_pytorch(isa, mode, theirs):
    value = 1.5 * (mode == "constant")
    compare(
        np.random.default_rng(0),
        (5, 4, 3),
        ks.Pad([(2, 0), (1, 3)], mode, value),
        lambda x: F.pad(channels_first(x), [1, 3, 2, 0], theirs, value).movedim(1, -1),
    )


@pytest.mark.parametrize(
    ("layer", "oracle"),
    [
        (ks.GlobalAveragePool, lambda x: x.mean((1, 2))),
        (ks.GlobalMaxPool, lambda x: x.amax((1, 2))),
        (ks.Flatten, lambda x: x.flatten(1)),
        (ks.LayerNorm, lambda x, scale, shift: F.layer_norm(x, [19], scale, shift)),
        (ks.PReLU, lambda x, slope: F.prelu(channels_first(x), slope).movedim(1, -1)),
        (lambda: ks.selu, F.selu),
    ],
)
def test_other_layers_match_pytorch(isa, layer, oracle):
    compare(np.random.default_rng(0), (4, 3, 19), layer(), oracle)


def test_bias_residual_and_activation_fuse_into_a_convolution_that_builds_no_patches(isa):
    layer = ks.Conv2D(8, 5, padding="same")

    def oracle(x, weight, bias):
        return (F.conv2d(channels_first(x), weight.permute(3, 2, 0, 1), bias, padding=2).movedim(1, -1) + x).tanh()

    plan = compare(np.random.default_rng(0), (12, 12, 8), lambda x: ks.tanh(layer(x) + x), oracle)._model.plan
    assert {step.op for step in plan.steps} == {"product", "copy"}
    assert max(buffer.size for buffer in plan.lifetimes) == plan.rows * 16 * 16 * 8 * 4


def normalised(trainable=True):
    x = ks.Input((6, 6, 3))
    h = ks.relu(ks.BatchNorm(trainable=trainable)(ks.Conv2D(5, 3)(x)))
    return ks.Network.from_graph(x, ks.BatchNorm()(ks.Dense(4)(ks.Flatten()(h))), seed=0)


def test_batch_norm_trains_and_predicts_as_in_pytorch(isa):
    rng = np.random.default_rng(0)
    net, x, y = normalised(), rng.normal(1, 2, (11, 6, 6, 3)), rng.normal(size=(11, 4))
    context = net.context()
    context.predict(x)
    weights = [torch.tensor(w, dtype=torch.float64, requires_grad=i % 6 < 4) for i, w in enumerate(net.get_weights())]

    def oracle(rows, training):
        h = F.conv2d(channels_first(torch.tensor(rows)), weights[0].permute(3, 2, 0, 1), weights[1])
        h = F.batch_norm(h, *weights[4:6], *weights[2:4], training).relu().movedim(1, -1).flatten(1)
        return F.batch_norm(h @ weights[6] + weights[7], *weights[10:12], *weights[8:10], training)

    optimizer = torch.optim.SGD([w for w in weights if w.requires_grad], 0.05, weight_decay=0.1)
    for part in [slice(0, 7), slice(7, 11)] * 3:
        optimizer.zero_grad()
        F.mse_loss(oracle(x[part], True), torch.tensor(y[part])).backward()
        optimizer.step()
    net.fit(x, y, optimizer=ks.SGD(0.05, weight_decay=0.1), epochs=3, batch_size=7, shuffle=False, progress=False)
    for found, expected in zip(net.get_weights(), weights, strict=True):
        np.testing.assert_allclose(found, expected.detach(), atol=2e-5)
    for each in (net, context):
        np.testing.assert_allclose(each.predict(x), oracle(x, False).detach(), atol=1e-4)
    assert ks.gradcheck(net, x, y).ok


def test_a_shared_batch_norm_moves_its_statistics_at_each_call():
    x, layer, data = ks.Input(3), ks.BatchNorm(), np.random.default_rng(0).normal(3, 2, (8, 3))
    net, oracle = ks.Network.from_graph(x, layer(layer(x) * 2 + 1)), torch.nn.BatchNorm1d(3).double()
    net.trainer(batch_size=8)(data, data)
    oracle(oracle(torch.tensor(data)) * 2 + 1)
    np.testing.assert_allclose(net.get_weights()[2:], [oracle.running_mean.numpy(), oracle.running_var.numpy()], 1e-5)


def test_batch_norm_takes_no_statistics_from_one_vector():
    x, data = ks.Input(3), np.random.default_rng(0).normal(3, 2, (5, 3))
    net = ks.Network.from_graph(x, ks.Dense(3)(ks.BatchNorm(momentum=1)(x)), seed=0)
    with pytest.raises(ValueError, match="batches of one row"):
        net.fit(data, data, batch_size=1, progress=False)
    net.fit(data, data, batch_size=4, epochs=1, shuffle=False, progress=False)
    np.testing.assert_allclose(net.get_weights()[2:4], [data[:4].mean(0), data[:4].var(0, ddof=1)], 1e-5)
    net.freeze(0)
    assert np.isfinite(net.fit(data, data, batch_size=1, epochs=1, progress=False).loss).all()


def test_the_padding_of_a_max_pool_loses_to_minus_infinity(isa):
    x = ks.Input((3, 1))
    found = ks.Network.from_graph(x, ks.MaxPool1D(2, 1, 1)(x)).predict([[-np.inf], [-np.inf], [2]])
    assert found.ravel().tolist() == [-np.inf, -np.inf, 2, 2]


@pytest.mark.parametrize(("layer", "wanted"), [(ks.MaxPool1D, [2, 3]), (ks.AveragePool1D, [1.5, 3])])
def test_ceil_mode_drops_a_last_window_that_lies_in_the_padding(layer, wanted):
    x = ks.Input((3, 1))
    net = ks.Network.from_graph(x, layer(2, 2, [(0, 3)], ceil_mode=True)(x))
    assert net.predict([[1], [2], [3]]).ravel().tolist() == wanted


def test_a_max_pool_refuses_a_window_of_padding_even_if_padding_counts():
    with pytest.raises(ValueError, match="would hold no data"):
        ks.MaxPool1D(2, padding=2, count_padding=True)(ks.Input((4, 1)))


def test_batch_norm_is_folded_into_the_weights_for_inference():
    plan = normalised()._model.plan
    forward = plan.steps[plan.prepare_end :]
    assert [(step.op, step.attributes["stages"]) for step in forward] == [
        ("product", (("relu", False),)),
        ("product", ()),
    ]


def test_a_frozen_batch_norm_keeps_its_statistics():
    net, rng = normalised(trainable=False), np.random.default_rng(0)
    before = net.get_weights()
    net.fit(rng.normal(size=(8, 6, 6, 3)), rng.normal(size=(8, 4)), epochs=2, progress=False)
    changed = [not np.array_equal(a, b) for a, b in zip(before, net.get_weights(), strict=True)]
    assert changed[2:6] == [False] * 4
    assert all(changed[8:])


def test_transposes_between_convolutions_cancel():
    def conv(x):
        return ks.Conv2D(4, 3)(x.moveaxis(1, -1)).moveaxis(-1, 1)

    x = ks.Input((2, 9, 9))
    net = ks.Network.from_graph(x, conv(ks.relu(conv(x) * np.arange(4).reshape(4, 1, 1))), seed=0)
    assert [step.op for step in net._model.plan.steps] == ["product", "product", "copy"]
    w = [torch.tensor(w) for w in net.get_weights()]
    data = torch.randn(3, 2, 9, 9, generator=torch.Generator().manual_seed(0))
    h = (F.conv2d(data, w[0].permute(3, 2, 0, 1), w[1]) * torch.arange(4).reshape(4, 1, 1)).relu()
    np.testing.assert_allclose(net.predict(data), F.conv2d(h, w[2].permute(3, 2, 0, 1), w[3]), atol=1e-5)


def test_a_negative_variance_is_refused():
    net = normalised()
    weights = net.get_weights()
    weights[5][2] = -1
    with pytest.raises(ValueError, match=r"batchnorm0\.variance holds -1\.0"):
        net.set_weights(weights)
