"""Prediction, on the six networks and on random shapes."""

from collections.abc import Iterable, Mapping

import numpy as np

from ..contenders import Entrant, lineup
from ..options import Options
from ..results import Row, Table
from ..timing import Call, race
from ..workloads import ACTIVATIONS, NETWORKS, Model, check

Case = tuple[str, Model, int]  # a label, the model and the batch size

PEERS = ("LiteRT", "ONNX Runtime", "OpenVINO", "NumPy", "PyTorch")
CASES = [(name, model, batch) for batch in (1, 32, 4096) for name, model in NETWORKS.items()]
RANDOM_SHAPES = 30


def checked_calls(model: Model, batch: int, entrants: Mapping[str, Entrant], options: Options) -> dict[str, Call]:
    inputs = model.inputs(batch, options)
    calls = {name: adapter.predict(model, inputs, threads) for name, (adapter, threads) in entrants.items()}
    for index in (0, -1):  # two inputs, to show that each contender really takes a new one
        expected = model.reference(inputs[index])
        for name, call in calls.items():
            check(f"{name} on {model}, batch {batch}", call.result(index), expected)
    return calls


def measure(cases: Iterable[Case], entrants: Mapping[str, Entrant], options: Options) -> list[Row]:
    threads = max(entrant.threads for entrant in entrants.values())
    rows = []
    for label, model, batch in cases:
        if options.wants(name := f"{label}, batch {batch}"):
            seconds = race(checked_calls(model, batch, entrants, options), options.quick, threads)
            rows.append(Row(name, seconds, batch * model.flops, batch))
    return rows


def networks(options: Options) -> Table:
    note = "; ".join(f"{name}: {model}, {model.activation}" for name, model in NETWORKS.items()) + "."
    return Table("Inference, one thread", measure(CASES, lineup(*PEERS), options), note)


def random_shapes(options: Options) -> Table:
    rng = np.random.default_rng(options.seed)

    def log_uniform(low: int, high: int) -> int:
        return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))

    cases = []
    for _ in range(RANDOM_SHAPES // 5 if options.quick else RANDOM_SHAPES):
        model = Model(tuple(log_uniform(3, 700) for _ in range(rng.integers(3, 7))), str(rng.choice(list(ACTIVATIONS))))
        cases.append((f"{model}, {model.activation}", model, log_uniform(1, 1000)))
    note = f"Seed {options.seed}: 2 to 5 layers; widths from 3 to 700 and batches from 1 to 1,000, both log-uniform."
    return Table("Random shapes, one thread", measure(cases, lineup(*PEERS), options), note)


def avx2(options: Options) -> Table:
    note = "LiteRT and ONNX Runtime are left out: neither has a run-time setting that limits its instruction set."
    rows = measure(CASES, lineup("OpenVINO", "NumPy", "PyTorch"), options)
    return Table("Inference limited to AVX2, one thread", rows, note)
