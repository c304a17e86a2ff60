"""Every set of integer kernels gives the bits of exact integer arithmetic in NumPy."""

import numpy as np
import pytest

import kestrel as ks
from kestrel.graph import reference
from kestrel.graph.integer import MAX_SHIFT, largest_power
from kestrel.graph.node import Node, topological_order
from kestrel.graph.structural import pad

UNIT = {"scale": 1.0, "zero_point": 0}


def check(levels, build):
    x = ks.Input(levels.shape[1:])
    y = build(x.apply("quantize", **UNIT)).apply("dequantize", **UNIT)
    values = {x: levels.astype(np.float64)}
    reference.evaluate(topological_order([y]), values, len(levels), {})
    np.testing.assert_array_equal(ks.Network.from_graph(x, y).predict(levels), values[y])
    return values[y]


def draw_levels(rng, shape, extreme):
    return rng.choice([0, 255, 255], shape) if extreme else rng.integers(0, 256, shape)


def layer(rng, op, shape, extreme, **window):
    weights = rng.choice([-128, -128, 127], shape) if extreme else rng.integers(-128, 128, shape)
    if extreme:
        weights[..., 0], weights[..., -1] = -128, 127
    terms = weights.reshape(-1, shape[-1])
    bias = rng.integers(-999, 999, shape[-1]) - (170 if extreme else 128) * terms.sum(0)
    shift = np.clip(np.log2(100 * np.sqrt(len(terms))).astype(int) + rng.integers(-2, 1, shape[-1]), 1, MAX_SHIFT)
    tables = (weights, "int8"), (bias, "int32"), (rng.integers(2**30, 2**31, shape[-1]), "int32"), (shift, "int8")
    bounds = {
        "zero_point": int(rng.integers(60, 200)),
        "low": int(rng.integers(0, 9)),
        "high": int(rng.integers(250, 256)),
    }
    return lambda x: x.apply(f"integer_{op}", *(Node.constant(*table) for table in tables), **bounds, **window)


@pytest.mark.parametrize("extreme", [False, True])
@pytest.mark.parametrize(
    ("rows", "k", "n"), [(1, 1, 1), (3, 7, 5), (9, 64, 16), (13, 130, 47), (7, 33, 64), (100, 19, 149), (2, 3001, 33)]
)
def test_dense(integer_isa, rows, k, n, extreme):
    rng = np.random.default_rng(k)
    found = check(draw_levels(rng, (rows, k), extreme), layer(rng, "matmul", (k, n), extreme))
    assert found.size < 20 or len(np.unique(found)) > 10  # the comparison is not of saturated values alone


@pytest.mark.parametrize("k", [253, 256, 257, 784, 1030])
def test_one_row_that_is_mostly_zeros(integer_isa, k):
    rng = np.random.default_rng(k)
    levels = rng.integers(0, 256, (1, k)) * (rng.random(k) < 0.1)
    levels[0, -1] = 255
    weights = rng.integers(-128, 128, (k, 85))
    tables = (weights, "int8"), ([0] * 85, "int32"), ([2**30] * 85, "int32"), ([9] * 85, "int8")
    found = check(
        levels,
        lambda x: x.apply(
            "integer_matmul", *(Node.constant(*table) for table in tables), zero_point=128, low=0, high=255
        ),
    )
    assert len(np.unique(found)) > 30


@pytest.mark.parametrize("extreme", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_convolution_depthwise_and_pooling(integer_isa, seed, extreme):
    rng = np.random.default_rng(seed)
    channels, filters = [1, 3, 8, 21][seed % 4], int(rng.integers(1, 70))
    kernel, stride, dilation = (tuple(rng.integers(1, top, 2).tolist()) for top in (4, 3, 3))
    window, levels = {"stride": stride, "dilation": dilation}, draw_levels(rng, (3, 9, 8, channels), extreme)
    for op in (
        layer(rng, "conv", (*kernel, channels, filters), extreme, **window),
        layer(rng, "depthwise", (*kernel, channels), extreme, **window),
        lambda x: x.apply("max_pool", kernel=kernel, **window),
    ):
        check(levels, lambda x, op=op: op(pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)], value=77)))
        check(np.moveaxis(levels, -1, 1), lambda x, op=op: op(x.moveaxis(1, -1)))


@pytest.mark.parametrize("width", [1, 10, 64, 300])
def test_tables_sums_softmax_and_moves(integer_isa, width):
    rng = np.random.default_rng(width)
    levels, table = rng.integers(0, 256, (5, 2, width)), Node.constant(rng.permutation(256), "uint8")
    powers = Node.constant(np.rint(largest_power(width) * np.exp(-0.05 * np.arange(256))), "int32")
    sum_of = {"multipliers": (700_001, -350_003), "offset": 40_000_000, "shift": 20, "low": 3, "high": 250}
    check(levels, lambda x: x.apply("lookup", table))
    check(levels, lambda x: x.apply("integer_add", x[:, :1, ::-1], **sum_of))
    check(levels, lambda x: x.apply("integer_add", x[..., :1], **sum_of))
    check(levels, lambda x: x.apply("integer_softmax", powers, one=256))
    check(levels, lambda x: ks.concatenate([x[:, ::-1], x]).transpose(0, 2, 1))


def test_halves_round_up_in_quantizing_and_in_requantizing(integer_isa):
    x = ks.Input(8)
    levels = x.apply("quantize", scale=0.5, zero_point=10)
    net = ks.Network.from_graph(x, levels.apply("dequantize", **UNIT))
    assert net.predict([-0.75, -0.25, 0.25, 0.75, -np.inf, np.inf, 1e30, np.nan]).tolist() == [
        9,
        10,
        11,
        12,
        0,
        255,
        255,
        0,
    ]

    eighth = (np.eye(8), "int8"), ([-20] * 8, "int32"), ([2**30] * 8, "int32"), ([1] * 8, "int8")
    bounds = {"zero_point": 100, "low": 0, "high": 255}
    found = check(
        np.array([[8, 15, 16, 17, 23, 24, 25, 32]]),
        lambda x: x.apply("integer_matmul", *(Node.constant(*table) for table in eighth), **bounds),
    )
    assert (found - 100).tolist() == [[-1, -1, 0, 0, 0, 1, 1, 2]]


@pytest.mark.parametrize(("rows", "k", "n"), [(1, 4000, 1100), (90, 4000, 60), (1000, 300, 70)])
def test_threads_change_no_bit(integer_isa, rows, k, n):
    rng, before = np.random.default_rng(0), ks.threads()
    ks.set_threads(3)
    try:
        check(draw_levels(rng, (rows, k), False), layer(rng, "matmul", (k, n), False))
    finally:
        ks.set_threads(before)
