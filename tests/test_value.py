"""Autodiff on scalars and arrays, and the functions that apply to them."""

import sys
import weakref

import numpy as np
import pytest

import kestrel as ks
from kestrel import Value

EXPRESSIONS = [
    lambda f, a, b: a * a + b / a - (1 - b) + 2 / b - (-a) + (+b),
    lambda f, a, b: a**4 + a**-1 + a**0.5 + 2**b + a**b + abs(b - 1),
    lambda f, a, b: a @ b,
    lambda f, a, b: a.T @ a @ b + b @ b,
    lambda f, a, b: a.sum(0) * b.mean() + a.mean(1).sum() * b.max() + a.min(),
    lambda f, a, b: a[1] * b + a[:, 1:].reshape(-1)[:3] + a[..., 0].sum(),
    lambda f, a, b: f.softmax(a * b, 0) + f.log_softmax(a * b, 1),
    lambda f, a, b: f.tanh(a) * f.sigmoid(b) + f.relu(a - 1) + f.exp(b) * f.log(a) + f.sqrt(b),
    lambda f, a, b: f.maximum(a, b) * f.minimum(a, b * 0.9) + f.concatenate([a, a * b], 0)[1:3],
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_values_and_gradients_match_pytorch(expression):
    torch = pytest.importorskip("torch")
    generator = np.random.default_rng(0)
    arrays = generator.uniform(0.5, 2, (2, 3)), generator.uniform(0.5, 2, 3)
    ours, theirs = [Value(a) for a in arrays], [torch.tensor(a, requires_grad=True) for a in arrays]
    got, wanted = expression(ks, *ours), expression(torch, *theirs)
    np.testing.assert_allclose(got.data, wanted.detach().numpy(), rtol=1e-5, atol=1e-6)
    seed = generator.normal(size=got.shape)
    got.backward(seed)
    wanted.backward(torch.tensor(seed))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.grad, b.grad.numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "elu", "sigmoid", "tanh", "silu", "gelu", "softplus"])
def test_each_activation_matches_pytorch_at_zero_and_far_from_it(name):
    torch = pytest.importorskip("torch")
    points = [-1e4, -90.0, -3.0, -0.1, 0.0, 0.1, 3.0, 90.0, 1e4]
    ours, theirs = Value(points), torch.tensor(points, dtype=torch.float64, requires_grad=True)
    got, wanted = getattr(ks, name)(ours), getattr(torch.nn.functional, name)(theirs)
    got.sum().backward()
    wanted.sum().backward()
    np.testing.assert_allclose(got.data, wanted.detach().numpy(), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(ours.grad, theirs.grad.numpy(), rtol=1e-5, atol=1e-6)


def test_scalars_behave_as_python_numbers_do():
    a, b = Value(-2), Value(3.0)
    total = sum([a * b, a**4, b**0, np.float32(2) * a])
    total.backward()
    assert (total.data, a.grad, b.grad) == pytest.approx((7, -27, -2))
    assert type(total.data) is type(a.grad) is float
    assert max([a, b], key=lambda value: value.data) is b
    assert float(ks.tanh(0.5)) == pytest.approx(np.tanh(0.5))


def test_an_array_on_the_left_gives_a_value():
    a = Value([1.0, 2.0])
    y = np.ones((3, 2)) @ (np.array([3, 4]) * a) - np.zeros(3)
    y.sum().backward()
    np.testing.assert_array_equal(a.grad, [9, 12])
    np.testing.assert_array_equal(np.asarray(y), [11, 11, 11])


def test_gradients_accumulate_until_cleared():
    a = Value(3.0)
    square = a * a
    y = square + a
    y.backward()
    y.backward()
    assert (a.grad, square.grad) == (14, 2)
    for clear in (lambda: setattr(a, "grad", 0), lambda: setattr(a, "grad", None), y.zero_grad):
        clear()
        assert a.grad == 0
        y.backward()
        assert a.grad == 7


def test_values_share_no_memory_with_their_sources_or_each_other():
    source = np.ones(2, np.float32)
    a, b = Value(source), Value(source)
    view = a.reshape(2, 1)
    (a + b).sum().backward()
    a.data *= 5
    a.grad *= 5
    assert source.tolist() == b.data.tolist() == b.grad.tolist() == view.data.ravel().tolist() == [1, 1]


def test_a_hand_written_descent_loop_converges():
    x = np.random.default_rng(0).normal(size=(20, 2))
    w, b = Value([0.0, 0.0]), Value(0.0)
    for _ in range(100):
        ((x @ w + b - (x @ [2, -3] + 1)) ** 2).mean().backward()
        for p in (w, b):
            p.data -= 0.2 * p.grad
            p.grad = 0
    np.testing.assert_allclose([*w.data, b.data], [2, -3, 1], atol=1e-3)


def chain(length):
    a = y = Value(1.0)
    for _ in range(length):
        y = y + a
    return a, y


def test_a_chain_of_100_000_differentiates_and_is_freed():
    a, y = chain(100_000)
    y.backward()
    assert y.data == a.grad == 100_001
    start = weakref.ref(a)
    del a, y
    assert start() is None


def test_backward_takes_steps_in_proportion_to_the_chain():
    def calls(length):
        y, events = chain(length)[1], []
        y.backward()
        sys.setprofile(lambda *event: events.append(None))
        try:
            y.backward()
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(1000) < 11 * calls(100)


def test_graphviz_has_each_node_and_edge_and_keeps_names_as_text():
    a = Value(2.0, name='a"]; x -> y [label="\\\n&lt;')
    y = ks.tanh(a * a)
    y.backward()
    lines = y.graphviz().splitlines()
    assert lines[3].startswith(r'  v0 [label="a\"]; x -> y [label=\"\\\n&amp;lt;\ndata 2\ngrad ')
    assert [line.strip() for line in lines[4:] if "->" in line] == ["v0 -> v1;", "v0 -> v1;", "v1 -> v2;"]
    assert r"tanh\ndata 0.9993\ngrad 1" in lines[-3]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda a: a.backward(), r"needs a scalar.*\(2,\)"),
        (lambda a: a.backward([1, 2, 3]), r"gradient has shape \(3,\)"),
        (lambda a: setattr(a, "data", [1]), r"data has shape \(1,\)"),
        (lambda a: setattr(a, "grad", [1, 2, 3]), r"grad has shape \(3,\)"),
        (lambda a: a + Value([1, 2, 3]), "do not broadcast"),
        (lambda a: a * "2", "real numbers"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises((ValueError, TypeError), match=message):
        misuse(Value([1.0, 2.0]))
