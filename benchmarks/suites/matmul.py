"""`ks.matmul` against NumPy."""

from collections.abc import Mapping
from itertools import product

import numpy as np

import kestrel as ks

from ..contenders.numpy import multiply
from ..options import Options
from ..results import KESTREL, Row, Table
from ..timing import Call, race
from ..workloads import check

Shape = tuple[int, int, int]  # m, k, n

SQUARES = (2, 3, 4, 7, 8, 16, 17, 31, 32, 33, 64, 100, 127, 128, 256, 333, 512, 1000, 1024, 2048)
OBLONGS = [(5, 3, 9), (24, 32, 10), (1, 784, 128), (64, 784, 128), (1000, 10, 300), (300, 1000, 10), (513, 1025, 257)]
QUICK_SIDE = 256
NOTE = "Sizes are m, k and n, for (m, k) times (k, n). T marks a transposed operand. Both sides write into `out`."


def _name(shape: Shape, layout: str) -> str:
    return f"{'x'.join(map(str, shape))} {layout}"


def _measure(shape: Shape, layout: str, methods: Mapping[str, str], options: Options) -> Row:
    """`layout` has N or T for each operand, and `methods` the further arguments for each of Kestrel's columns."""
    m, k, n = shape
    rng = np.random.default_rng(options.seed)
    a, b = (rng.standard_normal(size, np.float32) for size in ((m, k), (k, n)))
    expected, y = a.astype(np.float64) @ b, np.empty((m, n), np.float32)
    names, views, flags = {"ks": ks, "y": y}, [], ""
    for operand, array, letter in zip("ab", (a, b), layout, strict=True):
        names[operand] = array.T.copy() if letter == "T" else array
        views.append(names[operand].T if letter == "T" else array)
        flags += f", transpose_{operand}=True" if letter == "T" else ""
    calls = {name: Call(f"ks.matmul(a, b, out=y{flags}{method})", names) for name, method in methods.items()}
    calls["NumPy"] = multiply(*views, y)
    for name, call in calls.items():
        y.fill(np.nan)
        check(f"{name} on {_name(shape, layout)}", call.result(), expected)
    return Row(_name(shape, layout), race(calls, options.quick), 2 * m * k * n, max(shape))


def _rows(shapes: list[Shape], layouts: list[str], methods: Mapping[str, str], options: Options) -> list[Row]:
    return [
        _measure(shape, layout, methods, options)
        for shape, layout in product(shapes, layouts)
        if options.wants(_name(shape, layout)) and not (options.quick and max(shape) > QUICK_SIDE)
    ]


def transposes(options: Options) -> Table:
    shapes = [(n, n, n) for n in SQUARES] + OBLONGS
    rows = _rows(shapes, ["NN", "NT", "TN", "TT"], {KESTREL: ""}, options)
    return Table("Matrix products, one thread", rows, NOTE, dense=True)


def methods(options: Options) -> Table:
    columns = {name: f", method={name!r}" for name in ("naive", "blocked", "simd")}
    rows = _rows([(n, n, n) for n in (16, 64, 256, 512)], ["NN"], columns, options)
    for row in rows:
        row.remarks["simd over naive"] = f"{row.seconds['naive'] / row.seconds['simd']:.1f}x"
        row.remarks["simd GFLOP/s"] = f"{row.flops / row.seconds['simd'] / 1e9:.0f}"
    return Table("The three methods of `ks.matmul`, one thread", rows, ratios=False, dense=True)


def large_product(options: Options) -> Table:
    """Gives the estimate of the FMA limit something to go on, whichever suites run."""
    return Table("A large product", [_measure((1024, 1024, 1024), "NN", {KESTREL: ""}, options)], dense=True)
