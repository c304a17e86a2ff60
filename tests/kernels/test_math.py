"""The error bounds of docs/numerics.md. KESTREL_SWEEP_STEP=1 holds every float to them."""

import math
import os

import numpy as np
import pytest

import kestrel as ks

STEP = int(os.environ.get("KESTREL_SWEEP_STEP", 20_011))  # between the bit patterns that are tried
CHUNK = 2**18
SMALLEST, LARGEST = np.finfo(np.float32).tiny, np.finfo(np.float32).max
UNDERFLOW = 3e-37  # the absolute error allowed to any result, since steps on the way flush to zero

erf, erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))

FUNCTIONS = {  # the function in float64, and the bound in units in the last place
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2),
    "log": (np.log, 2.5),
    "log1p": (np.log1p, 3),
    "tanh": (np.tanh, 7),
    "erf": (erf, 8),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "elu": (lambda x: np.where(x > 0, x, np.expm1(x)), 10),
    "silu": (lambda x: x / (1 + np.exp(-x)), 4),
    "gelu": (lambda x: x * erfc(-x / math.sqrt(2)) / 2, 5),  # of x, not of the result
    "softplus": (lambda x: np.logaddexp(0, x), 4),
}


def compute(name, x):
    value = ks.Value(x)
    return (ks.elu(value) if name == "elu" else value.apply(name)).data


def check(name, x):
    function, bound = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        x = np.where(np.abs(x) < SMALLEST, np.float32(0), x)
        ours, exact = compute(name, x), function(x.astype(np.float64))
        rounded = exact.astype(np.float32)
        scale = np.abs(x if name == "gelu" else rounded)
        allowed = bound * np.ldexp(1.0, np.frexp(scale)[1] - 24) * (scale > 0) + UNDERFLOW
        right = np.where(np.isfinite(rounded), np.abs(ours - exact) <= allowed, ours == rounded)
    wrong = ~(right | (np.isnan(ours) & np.isnan(exact)))
    assert not wrong.any(), f"{name}({x[wrong][:3]}) gave {ours[wrong][:3]}, not {exact[wrong][:3]}"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_bound_holds_over_the_whole_range(isa, name):
    for start in range(0, 2**32, STEP * CHUNK):
        check(name, np.arange(start, min(start + STEP * CHUNK, 2**32), STEP).astype(np.uint32).view(np.float32))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_bound_holds_where_networks_work_and_at_the_edges(isa, name):
    edges = np.array([0, SMALLEST, 1, 0.5**0.5, 2**0.5, 87.33654, 88.72284, 104, LARGEST, np.inf, np.nan], np.float32)
    near = (edges.view(np.int32)[:, None] + np.arange(-40, 41, dtype=np.int32)).ravel().view(np.float32)
    check(name, np.concatenate([np.linspace(-20, 20, 40_001, dtype=np.float32), near, -near]))


@pytest.mark.parametrize(
    ("name", "start", "below", "above"), [("tanh", 9.5, -1, 1), ("erf", 4.2, -1, 1), ("sigmoid", 89, 0, 1)]
)
def test_saturation_is_exact_and_never_overshoots(isa, name, start, below, above):
    far = np.append(np.geomspace(start, 3e38, 1000), np.inf)
    assert (compute(name, far) == above).all()
    assert (compute(name, -far) == below).all()
    near = compute(name, np.linspace(-start, start, 100_001))
    assert below <= near.min()
    assert near.max() <= above


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_value_does_not_depend_on_its_lane(isa, name):
    x = np.linspace(0.1, 3, 37)
    np.testing.assert_array_equal(compute(name, x), [compute(name, each) for each in x])


def test_softmax_is_finite_for_any_finite_logits(isa):
    logits = ks.Value([[LARGEST, -LARGEST, LARGEST], [-LARGEST] * 3, [0, -np.inf, 0]])
    np.testing.assert_allclose(ks.softmax(logits).data, [[0.5, 0, 0.5], [1 / 3] * 3, [0.5, 0, 0.5]], rtol=1e-6)
    assert np.isfinite(ks.log_softmax(logits).data[:2]).all()


@pytest.mark.parametrize(("shape", "axis"), [((10**6,), 0), ((10**5, 3), 0)])
def test_a_long_sum_does_not_drift(isa, shape, axis):
    np.testing.assert_allclose(ks.Value(np.full(shape, 0.1)).sum(axis).data, shape[axis] / 10, rtol=3e-6)
