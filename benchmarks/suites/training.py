"""An epoch of training."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..contenders import Entrant, lineup
from ..options import Options
from ..results import KESTREL, Row, Table
from ..timing import Call, race
from ..workloads import CNN_SETUP, SETUPS, Array, Examples, Setup

PEERS = ("JAX", "PyTorch", "scikit-learn")
WARMUP_STEPS = 16
PROGRESS_TOLERANCE = 0.1  # of the fall in loss; contenders shuffle differently, which moves it by a few percent
NOTE = "Everyone starts from the same weights. Accuracy is on held-out rows after the first epoch."
CNN_NOTE = (
    "The `cnn` network of examples/mnist.py on 12,000 rows, from the same weights. PyTorch takes the faster of its two "
    "memory formats, and JAX of `lax.scan` and a jitted step. Accuracy is on 1,000 held-out rows after the first pass."
)


def _score(logits: Array, labels: Array) -> tuple[float, float]:
    """Returns the cross-entropy and the accuracy."""
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
    return float(losses.mean()), float((logits.argmax(axis=1) == labels).mean())


def check_first_epoch(setup: Setup, calls: Mapping[str, Call], test: Examples) -> dict[str, str]:
    """Checks that everyone learns about as much, and returns their accuracies as table columns."""
    start, _ = _score(setup.model.reference(test.x), test.labels)
    scores = {name: _score(setup.model.reference(test.x, call.result()), test.labels) for name, call in calls.items()}
    typical = statistics.median(loss for loss, _ in scores.values())
    for name, (loss, _) in scores.items():
        if not abs(loss - typical) < PROGRESS_TOLERANCE * (start - typical):
            raise AssertionError(f"{name} on {setup}: the loss went from {start:.3f} to {loss:.3f}, not {typical:.3f}")
    others = [accuracy for name, (_, accuracy) in scores.items() if name != KESTREL]
    return {"Accuracy": f"{scores[KESTREL][1]:.1%}", "Others' accuracy": f"{min(others):.1%} to {max(others):.1%}"}


def measure(entrants: Mapping[str, Entrant], options: Options, setups: Sequence[Setup] = SETUPS) -> list[Row]:
    rows = []
    for setup in (setup for setup in setups if options.wants(str(setup))):
        train, test = setup.examples(options)
        calls = {name: adapter.train(setup, train, threads) for name, (adapter, threads) in entrants.items()}
        accuracies = check_first_epoch(setup, calls, test)
        for name, call in calls.items():
            calls[name] = replace(call, warmup=[[array[: WARMUP_STEPS * setup.batch] for array in call.inputs[0]]])
        seconds = race(calls, options.quick, max(entrant.threads for entrant in entrants.values()))
        rows.append(Row(str(setup), seconds, len(train.x) * setup.model.training_flops, setup.batch, accuracies))
    return rows


def one_thread(options: Options) -> Table:
    return Table("A training epoch, one thread", measure(lineup(*PEERS), options), NOTE)


def two_threads(options: Options) -> Table:
    return Table("A training epoch, two threads each", measure(lineup(*PEERS, threads=2), options), NOTE, threads=2)


def cnn_one_thread(options: Options) -> Table:
    rows = measure(lineup(*PEERS[:2]), options, [CNN_SETUP])
    return Table("A fifth of an epoch of the CNN, one thread", rows, CNN_NOTE)


def cnn_two_threads(options: Options) -> Table:
    rows = measure(lineup(*PEERS[:2], threads=2), options, [CNN_SETUP])
    return Table("A fifth of an epoch of the CNN, two threads each", rows, CNN_NOTE, threads=2)


def avx2(options: Options) -> Table:
    note = "JAX is left out: `--xla_cpu_max_isa` limits the code that XLA generates, but not its matrix products."
    return Table("A training epoch limited to AVX2, one thread", measure(lineup(*PEERS[1:]), options), note)
