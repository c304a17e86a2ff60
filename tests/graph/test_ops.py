"""Every op in the table against PyTorch. A new op needs one line in CASES."""

import numpy as np
import pytest

import kestrel as ks
from kestrel.graph import integer, passes, reference
from kestrel.graph.node import OPS, apply, topological_order

torch = pytest.importorskip("torch")
F = torch.nn.functional

X, ROW, COLUMN = (3, 5, 19), (19,), (5, 1)


def positive(x):
    return np.abs(x) + 0.1


def case(theirs, *shapes, prepare=lambda x: x, **attributes):
    """The op in PyTorch, each input's shape, a change to their normal random values, and the op's attributes."""
    return theirs, shapes, prepare, attributes


def unary(theirs, **options):
    return [case(theirs, shape, **options) for shape in (X, ())]


def binary(theirs, **options):
    return [case(theirs, *shapes, **options) for shapes in ((X, X), (X, ROW), (COLUMN, X), (ROW, COLUMN), (X, ()))]


def along(theirs, **options):
    return [case(lambda x, axis=axis: theirs(x, axis, True), X, axis=axis, **options) for axis in range(len(X))]


def depthwise(x, w):
    return F.conv1d(x.mT, w.T[:, None], stride=2, groups=19).mT


def max_pool(x):
    return F.max_pool1d(x.mT, 2).mT


def pulled(function, at, gradient):
    return torch.autograd.functional.vjp(function, at, gradient)[1].detach()


STRIDE = {"stride": (2,), "dilation": (1,)}
CASES = {
    "add": binary(torch.add),
    "subtract": binary(torch.sub),
    "multiply": binary(torch.mul),
    "divide": binary(torch.div, prepare=positive),
    "power": binary(torch.pow, prepare=positive),
    "greater": binary(torch.gt, prepare=np.round),
    "equal": binary(torch.eq, prepare=np.round),
    "keep": binary(lambda x, c: torch.where(c > 0, x, 0), prepare=np.round),
    "drop": binary(lambda x, c: torch.where(c > 0, 0, x), prepare=np.round),
    "maximum": binary(torch.maximum),
    "minimum": binary(torch.minimum),
    "sqrt": unary(torch.sqrt, prepare=positive),
    "exp": unary(torch.exp),
    "expm1": unary(torch.expm1),
    "log": unary(torch.log, prepare=positive),
    "log1p": unary(torch.log1p, prepare=positive),
    "tanh": unary(torch.tanh),
    "erf": unary(torch.erf),
    "to_float": unary(lambda x: x.detach(), prepare=lambda x: np.round(x * 99)),
    "abs": unary(torch.abs, prepare=np.round),
    "relu": unary(F.relu, prepare=np.round),
    "sigmoid": unary(torch.sigmoid),
    "leaky_relu": [case(lambda x, slope: F.prelu(x, slope), (5, 19), ROW)],
    "elu": binary(lambda x, alpha: F.relu(x) + alpha * F.elu(x.clamp(max=0))),
    "silu": unary(F.silu),
    "gelu": unary(F.gelu),
    "softplus": unary(F.softplus),
    "tanh_gradient": [case(lambda g, y: torch.ops.aten.tanh_backward(g, y).detach(), X, X)],
    "sigmoid_gradient": [case(lambda g, y: torch.ops.aten.sigmoid_backward(g, y).detach(), X, X)],
    "matmul": [case(torch.matmul, *s) for s in ((COLUMN, (1, 7)), (X, (19, 4)), ((2, 5), X), ((2, 1, 4, 5), X))],
    "sum": along(torch.sum),
    "max": along(torch.amax, prepare=np.round),
    "argmax": [case(lambda x: x.argmax(-1, True), X, prepare=np.round)],
    "softmax": [case(lambda x: x.softmax(-1), X)],
    "log_softmax": [case(lambda x: x.log_softmax(-1), X)],
    "cross_entropy": [
        case(
            lambda x, y: F.cross_entropy(x, y, reduction="none")[:, None],
            *[(5, 19)] * 2,
            prepare=lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
        )
    ],
    "reshape": [case(lambda x: x.reshape(19, 15), X, shape=(19, 15))],
    "transpose": [case(lambda x: x.permute(2, 0, 1), X, axes=(2, 0, 1))],
    "broadcast": [case(lambda x: x.expand(X), COLUMN, shape=X)],
    "slice": [case(lambda x: x[..., [17, 12, 7]], X, axis=2, start=17, count=3, step=-5)],
    "pad": [case(lambda x: F.pad(x, (2, 1), value=3), X, shape=(3, 5, 22), starts=(0, 0, 2), steps=(1, 1, 1), value=3)],
    "relu6": unary(F.relu6, prepare=lambda x: np.round(4 * x)),
    "hard_sigmoid": unary(F.hardsigmoid, prepare=lambda x: 3 * x),
    "hard_swish": unary(F.hardswish, prepare=lambda x: 3 * x),
    "conv": [case(lambda x, w: F.conv1d(x.mT, w.permute(2, 1, 0), stride=2).mT, X, (2, 19, 4), **STRIDE)],
    "depthwise": [case(depthwise, X, (2, 19), **STRIDE)],
    "max_pool": [case(max_pool, X, prepare=np.round, kernel=(2,), **STRIDE)],
    "patches": [case(lambda x: x.unfold(1, 2, 2).mT.flatten(2).detach(), X, kernel=(2,), **STRIDE)],
    "depthwise_gradient": [
        case(lambda x, g: pulled(lambda w: depthwise(x, w), x[0, :2], g), X, (3, 2, 19), kernel=(2,), **STRIDE)
    ],
    "max_pool_gradient": [case(lambda x, g: pulled(max_pool, x, g), X, (3, 2, 19), kernel=(2,), **STRIDE)],
    "batch_norm": [
        case(
            lambda x, a, b, m, v: (x - m) / (v + 0.1).sqrt() * a + b,
            X,
            *[ROW] * 4,
            prepare=positive,
            epsilon=0.1,
            momentum=0.1,
        )
    ],
    "concatenate": [case(lambda *parts: torch.cat(parts, 1), X, (3, 1, 19), X, axis=1)],
    "dropout": [case(lambda x: F.dropout(x, 0.5, training=False), X, rate=0.5)],
}
SUPPLIED = {"row_count", "noise"}  # by the executor, from no inputs; the last two tests cover them

each_case = pytest.mark.parametrize(("op", "number"), [(op, i) for op in CASES for i in range(len(CASES[op]))])


def drawn(op, number):
    """The op's inputs as Values, its result, and the same two in PyTorch."""
    theirs, shapes, prepare, attributes = CASES[op][number]
    rng, dtype = np.random.default_rng(number), OPS[op].takes or "float32"
    arrays = [np.asarray(prepare(rng.normal(size=shape)), dtype) for shape in shapes]
    values = [ks.Value(array) if dtype == "float32" else ks.Value.constant(array, dtype) for array in arrays]
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    return values, apply(op, *values, **attributes), tensors, theirs(*tensors)


def assert_close(ours, theirs):
    assert np.shape(ours) == theirs.shape
    np.testing.assert_allclose(ours, theirs.detach().double().numpy(), rtol=2e-5, atol=2e-5)


def as_inputs(values):
    return [ks.Node("input", (), {}, value.shape, value.dtype) for value in values]


def test_every_op_has_a_case():
    assert set(CASES) | SUPPLIED | integer.NAMES == set(OPS)  # tests/kernels/test_integer.py has those


@each_case
def test_value_and_gradient_match_pytorch(isa, op, number):
    values, result, tensors, expected = drawn(op, number)
    assert_close(result.data, expected)
    seed = np.random.default_rng(99).standard_normal(result.shape, np.float32)
    result.backward(seed)
    if expected.requires_grad:
        expected.backward(torch.tensor(seed, dtype=torch.float64))
    for value, tensor in zip(values, tensors, strict=True):
        assert_close(value.grad, torch.zeros_like(tensor) if tensor.grad is None else tensor.grad)


@each_case
def test_formula_or_reference_matches_pytorch_and_so_the_kernel(op, number):
    values, result, _, expected = drawn(op, number)
    inputs = as_inputs(values)
    (root,) = passes.expand([apply(op, *inputs, **result.attributes)])
    known = {node: value.array.astype(np.float64) for node, value in zip(inputs, values, strict=True)}
    reference.evaluate(topological_order([root]), known, 1, {})
    assert_close(known[root], expected)


@pytest.mark.parametrize("op", [op for op, rules in OPS.items() if rules.elementwise and rules.formula])
def test_kernel_and_formula_agree_on_zeros_extremes_and_nan(isa, op):
    special = np.array([0, 1, -1, 50, -50, 1e18, -1e18, np.nan], np.float32)
    values = [ks.Value(special), ks.Value(special[:-1, None])][: len(CASES[op][0][1])]
    np.testing.assert_allclose(apply(op, *values).data, OPS[op].formula(*values).data, rtol=1e-5, atol=1e-30)


def test_the_row_count_is_that_of_the_batch_in_hand(isa):
    net = ks.Network([1, 1], seed=0)
    net.set_weights([[[1]], [0]])
    step = net.trainer(loss=lambda output, target: (output - target).mean(), optimizer=ks.SGD(0), batch_size=8)
    assert step([[1], [2], [6]], [0, 0, 0]) == 3


def test_noise_drops_its_share_afresh_at_each_step(isa):
    x = ks.Input(1000)
    net = ks.Network.from_graph(x, ks.dropout(x, 0.25) + 0 * ks.Dense(1)(x))
    step = net.trainer(loss="mse", optimizer=ks.SGD(0), batch_size=100)
    kept = [step(np.ones((100, 1000)), np.zeros((100, 1000))) * 0.75**2 for _ in range(3)]
    assert len(set(kept)) == 3
    np.testing.assert_allclose(kept, 0.75, atol=0.01)
