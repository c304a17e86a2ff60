"""The speeds that Kestrel aims for."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal, NamedTuple

from .results import KESTREL, Row, Table
from .suites.int8 import OWN_FLOAT, RUNTIME_INT8, over_float_peers
from .suites.startup import BASELINE
from .suites.strain import STRAINED, USUAL
from .workloads import LARGEST_SETUP, NETWORKS


@dataclass(frozen=True)
class Target:
    work: str
    tables: str  # job keys, separated by spaces
    bounds: Mapping[Literal["mean", "least", "most"], float]  # on the rows' figures; the mean is geometric
    where: Callable[[Row], bool] = lambda row: True
    figure: Callable[[Row], float] = Row.speedup
    unit: str = "x"


def _named(prefix: str, batch: int) -> Callable[[Row], bool]:
    return lambda row: row.name.startswith(f"{prefix},") and row.size == batch


def _large_batch(row: Row) -> bool:
    """At 0.1 GFLOP a call takes about 0.4 ms, beside which waking a sleeping worker is small."""
    return row.size == 4096 and row.flops >= 1e8


def _largest_setup(row: Row) -> bool:
    return row.name == str(LARGEST_SETUP)


TARGETS = [
    Target("Batch 1, tiny", "inference", {"least": 5}, _named("tiny", 1)),
    Target("Batch 1, policy", "inference", {"least": 4}, _named("policy", 1)),
    Target(
        "Batch 1, policy, against ONNX Runtime",
        "inference",
        {"least": 5},
        _named("policy", 1),
        lambda row: row.speedup("ONNX Runtime"),
    ),
    Target("Batch 1, the six networks", "inference", {"mean": 3, "least": 1}, lambda row: row.size == 1),
    Target("Batches of 32 and 4,096", "inference", {"mean": 1.2, "least": 1}, lambda row: row.size > 1),
    Target("Random shapes", "random", {"mean": 1.5, "least": 0.9}),
    Target("A training epoch", "training", {"mean": 2, "least": 1.3}),
    Target("A training epoch, two threads each", "training-2", {"mean": 2, "least": 1.3}),
    Target(
        "An epoch of 784-128-10, against scikit-learn",
        "training",
        {"least": 3},
        _named(str(NETWORKS["digits"]), 64),
        lambda row: row.speedup("scikit-learn"),
    ),
    Target("Imported policies, against ONNX Runtime", "models", {"mean": 3}),
    Target("Imported vision and audio models, against ONNX Runtime", "vision-audio", {"mean": 2.5, "least": 1.5}),
    Target("Random convolutional and recurrent networks, against ONNX Runtime", "layers", {"least": 1}),
    Target("Training the CNN", "cnn", {"least": 2}),
    Target("Training the CNN, two threads each", "cnn-2", {"least": 2}),
    Target("An imported perceptron as fast as one built by hand (5% allowed for noise)", "imported", {"least": 0.95}),
    Target("The MLPerf Tiny models, against LiteRT", "mlperf", {"mean": 1.5, "least": 1}),
    Target("int8, against ONNX Runtime's int8", "int8", {"mean": 2}, figure=lambda row: row.speedup(RUNTIME_INT8)),
    Target("int8, against the fastest float32 peer", "int8", {"mean": 2.5}, figure=over_float_peers),
    Target("int8, against Kestrel's float32", "int8", {"least": 1}, figure=lambda row: row.speedup(OWN_FLOAT)),
    Target("Exported C on the host, against emlearn's", "c_export", {"least": 2}),
    Target("Fitting an estimator, against scikit-learn", "estimators", {"least": 4}),
    Target("Products up to 32x32", "matmul", {"least": 2}, lambda row: row.size <= 32),
    Target("Larger products", "matmul", {"least": 0.95}, lambda row: row.size > 32),
    Target("Two threads, batches of 4,096 above 0.1 GFLOP", "threads", {"least": 1.8}, _large_batch),
    Target("Two threads, the largest training set-up", "threads", {"least": 1.6}, _largest_setup),
    Target(
        "Two threads, smaller work never slower (5% allowed for noise)",
        "threads",
        {"least": 0.95},
        lambda row: not (_large_batch(row) or _largest_setup(row)),
    ),
    Target(
        "Slowdown under strain", "strain", {"most": 1.25}, figure=lambda row: row.seconds[STRAINED] / row.seconds[USUAL]
    ),
    Target("AVX2, against the peers that can be limited", "avx2-inference avx2-training", {"least": 1}),
    Target(
        "Jitter, 99th percentile over median",
        "jitter",
        {"most": 2},
        lambda row: row.name.endswith(KESTREL),
        lambda row: row.seconds["99th"] / row.seconds["Median"],
    ),
    Target(
        "Start-up, beyond importing NumPy",
        "startup",
        {"most": 25},
        figure=lambda row: 1e3 * (row.seconds[KESTREL] - row.seconds[BASELINE]),
        unit=" ms",
    ),
    Target("Ctrl-C in training", "interrupt", {"most": 100}, figure=lambda row: 1e3 * row.seconds[KESTREL], unit=" ms"),
    Target("GPU, 64x4 on 2^20 rows, float32", "gpu", {"least": 2.5}, lambda row: row.name.endswith("1048576, float32")),
    Target("GPU, 64x4 on 2^20 rows, float16", "gpu", {"least": 5}, lambda row: row.name.endswith("1048576, float16")),
    Target("GPU, 64x4 and locomotion on 4,096 rows", "gpu", {"least": 2}, lambda row: row.size == 4096),
    Target("GPU, an Adam step at batch 64", "gpu-training", {"least": 1.5}, lambda row: row.size == 64),
    Target("GPU, an Adam step at batch 16,384", "gpu-training", {"least": 2}, lambda row: row.size == 16384),
    Target("GPU, random widths", "gpu-random", {"least": 0.9}),
]


class Verdict(NamedTuple):
    work: str
    target: str
    measured: str
    met: bool


def judge(tables: Mapping[str, Table]) -> Iterator[Verdict]:
    """Yields a verdict for each bound whose rows were measured."""
    for target in TARGETS:
        rows = [row for key in target.tables.split() if key in tables for row in tables[key].rows if target.where(row)]
        figures = [(target.figure(row), row.name) for row in rows]
        for kind, bound in target.bounds.items() if figures else ():
            if kind == "mean":
                wording, value, source = "geometric mean", geometric_mean(f for f, _ in figures), f"{len(rows)} rows"
            else:
                wording, (value, source) = f"at {kind}", (max if kind == "most" else min)(figures)
            measured = f"{value:.2f}{target.unit}" + (f" ({source})" if len(rows) > 1 else "")
            met = value <= bound if kind == "most" else value >= bound
            yield Verdict(target.work, f"{wording} {bound:g}{target.unit}", measured, met)
