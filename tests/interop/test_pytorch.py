"""PyTorch modules, directly and through both of its ONNX exporters."""

import numpy as np
import pytest

import kestrel as ks

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn, functional = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Policy(nn.Module):
    """Much of what a hand-written `forward` holds."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("mean", torch.randn(6))
        self.body = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.GELU(), nn.Dropout(0.5), nn.LayerNorm(12))
        self.token, self.head = nn.Linear(4, 4), nn.Linear(12, 4)
        self.log_std = nn.Parameter(torch.randn(1, 2))
        nn.init.zeros_(self.head.bias)
        self.body(torch.randn(16, 6) * 3 + 1)  # gives the batch normalisation statistics

    def forward(self, x):
        h = self.body((x - self.mean).clamp(-2, 2) / 1.5)
        tokens = functional.silu(self.token(h.view(h.size(0), 3, -1)))
        tokens = (tokens @ tokens.transpose(1, 2)).softmax(-1) @ tokens
        mean, gate = self.head(h + tokens.flatten(1)).chunk(2, dim=-1)
        first, second = gate.unbind(1)
        mean = torch.where(mean > 0, mean, functional.elu(mean)) * self.log_std.exp().expand_as(mean)
        extra = torch.stack([first.abs().sqrt(), functional.gelu(second, approximate="tanh") ** 2], 1)
        picked = functional.normalize(h[:, [5, 0, 1]]) + functional.softplus(h[:, 1:7:2]).mean(1, keepdim=True)
        return torch.cat([mean, extra, picked], 1), functional.log_softmax(h, 1)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def rows(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def assert_same(net, module, *inputs):
    with torch.no_grad():
        expected = module.eval()(*inputs)
    results = net.run(dict(zip(net.inputs, inputs, strict=True)))
    for got, wanted in zip(results.values(), expected if isinstance(expected, tuple) else [expected], strict=True):
        np.testing.assert_allclose(got, wanted.numpy(), atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("dynamo", "opset", "free"),
    [(False, 11, True), (False, 17, False), (False, 20, True), (True, None, True), (True, 18, False)],
)
def test_exported_file_matches_onnx_runtime_and_the_module(dynamo, opset, free, agrees, tmp_path):
    module, path, count = Policy().eval(), tmp_path / "policy.onnx", 5 if free else 1
    batch = {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    options = {"input_names": ["x"], "dynamo": dynamo, "opset_version": opset} | (batch if free else {})
    torch.onnx.export(module, (rows(count, 6),), path, verbose=False, **options)
    net = ks.load(path)
    agrees(net, path, (count, 6))
    assert_same(net, module, rows(9, 6))


@pytest.mark.parametrize("count", [1, 4])
def test_module_is_imported_as_it_evaluates_and_is_not_changed(count):
    module = Policy().train()
    module.head.eval()
    state = {name: value.clone() for name, value in module.state_dict().items()}
    net = ks.from_torch(module, rows(count, 6))
    assert module.training and module.body[1].training and not module.head.training
    assert all(torch.equal(value, state[name]) for name, value in module.state_dict().items())
    assert [w.shape for w in net.get_weights()] == [(6, 12), (12,), (4, 4), (4,), (12, 4), (4,)]
    assert_same(net, module, rows(9, 6))


def test_fine_tuning_follows_pytorchs_gradients_from_a_vector_example():
    torch.manual_seed(0)
    module, x, y = nn.Sequential(nn.Linear(3, 5), nn.SiLU(), nn.Linear(5, 2)), rows(8, 3), rows(8, 2)
    gradients = ks.from_torch(module, [0, 1, 2]).gradients(x, y, loss="mse")
    functional.mse_loss(module(x), y).backward()
    for got, parameter in zip(gradients, module.parameters(), strict=True):
        np.testing.assert_allclose(got, parameter.grad.numpy().T, atol=1e-6)


def test_several_inputs():
    module = Function(lambda a, b: (a * b.sum(1, keepdim=True), b))
    assert_same(ks.from_torch(module, (rows(2, 3), rows(2, 4))), module, rows(5, 3), rows(5, 4))


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: x - x.mean(0), 4),
        (lambda x: x * len(x), 1),
        (lambda x: x * 2 if x.shape[0] < 100 else x, 4),
        (lambda x: x * 2 if x.shape[0] < 100 else x, 1),
    ],
)
def test_module_that_depends_on_the_batch_keeps_the_examples_shape(function, count):
    net = ks.from_torch(Function(function), rows(count, 3))
    assert list(net.inputs.values()) == [(count, 3)]
    assert_same(net, Function(function), rows(count, 3) + 1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, "PyTorch cannot export"),
        (torch.sin, "Sin"),
        (lambda x: x + 1 if torch.compiler.is_exporting() else x, "differs"),
    ],
)
def test_module_that_cannot_be_followed_is_refused(function, cause):
    with pytest.raises(ks.FormatError, match=cause):
        ks.from_torch(Function(function), rows(2, 3))


def small_cnn():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect", bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU6(),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8),
        nn.Hardswish(),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.Conv2d(8, 6, 1, groups=2),
        nn.PReLU(6),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.SELU(),
        nn.Linear(6, 2),
        nn.Hardsigmoid(),
    )
    module(rows(8, 3, 12, 12) * 3 + 1)  # gives the batch normalisation statistics
    return module.eval()


class Recurrent(nn.Module):
    """Time-major, with an initial state."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gru, self.lstm = nn.GRU(3, 4, num_layers=2), nn.LSTM(4, 5, bidirectional=True, batch_first=True)

    def forward(self, x, h):
        y, h = self.gru(x, h)
        y, (_, c) = self.lstm(y.transpose(0, 1))
        return y[:, -1], h, c


CNN_LAYERS, RECURRENT_LAYERS = ["conv2d_0", "conv2d_1", "conv2d_2", "dense0"], ["gru0", "gru1", "lstm0"]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    ("make", "shapes", "layers"),
    [
        (small_cnn, lambda n: [(n, 3, 12, 12)], CNN_LAYERS),
        (Recurrent, lambda n: [(6, n, 3), (2, n, 4)], RECURRENT_LAYERS),
    ],
)
def test_exported_layers_for_one_row_take_any_number(make, shapes, layers, dynamo, agrees, tmp_path):
    module, path = make().eval(), tmp_path / "model.onnx"
    torch.onnx.export(module, tuple(rows(*shape) for shape in shapes(1)), path, verbose=False, dynamo=dynamo)
    net = ks.load(path)
    assert net.layers == layers
    agrees(net, path, *shapes(1))
    assert_same(net, module, *[rows(*shape) for shape in shapes(5)])


def test_convolutional_module():
    net = ks.from_torch(small_cnn(), rows(1, 3, 12, 12))
    assert net.layers == CNN_LAYERS
    assert_same(net, small_cnn(), rows(7, 3, 12, 12))


def test_recurrent_module_has_its_batch_on_the_second_axis():
    net = ks.from_torch(Recurrent(), (rows(6, 1, 3), rows(2, 1, 4)))
    assert (net.inputs, net.layers) == ({"x": (6, None, 3), "h": (2, None, 4)}, RECURRENT_LAYERS)
    assert_same(net, Recurrent(), rows(6, 7, 3), rows(2, 7, 4))


def test_attention_takes_any_number_of_rows():
    torch.manual_seed(0)
    module = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    assert_same(ks.from_torch(module, rows(2, 3, 4)), module, rows(7, 3, 4))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_an_lstm_with_a_projection_is_refused_by_name(tmp_path):
    torch.onnx.export(nn.LSTM(3, 4, proj_size=2).eval(), (rows(2, 1, 3),), tmp_path / "model.onnx", verbose=False)
    with pytest.raises(ks.FormatError, match=r"LSTM.*proj_size"):
        ks.load(tmp_path / "model.onnx")
    with pytest.raises(ks.FormatError, match="proj_size"):
        ks.from_torch(nn.Sequential(nn.LSTM(3, 4, proj_size=2)), rows(5, 1, 3))


def test_weights_that_hooks_compute_are_imported():
    torch.manual_seed(0)
    module = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 3)), nn.utils.spectral_norm(nn.Linear(3, 2)))
    module(rows(2, 4))
    assert_same(ks.from_torch(module, rows(1, 4)), module, rows(5, 4))
