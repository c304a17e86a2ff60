"""Prediction and training on a GPU."""

from collections.abc import Iterable

import numpy as np

from ..options import Options
from ..results import Row, Table
from ..timing import race
from ..workloads import ACTIVATIONS, NETWORKS, Model, Setup, check, labelled_by_a_rule
from .training import check_first_epoch

FOUR_LAYERS = Model((64,) * 5)
SETUPS = [Setup(Model((784, 128, 10)), 64, "Adam"), Setup(Model((64, 64, 64, 64, 10)), 16384, "Adam")]
TOLERANCES = {"float32": 1e-5, "float16": 1e-2}
CHECKED_ROWS = 2048  # at each end of a batch
RANDOM_SHAPES = 6  # each compiles for three contenders, in two precisions
NOTE = (
    "Kestrel and PyTorch are each replayed from a CUDA graph, PyTorch as the faster of compiled and eager. "
    "The direct call to Kestrel also pays for Python."
)


def _measure(cases: Iterable[tuple[str, Model, int]], options: Options) -> list[Row]:
    from ..contenders import gpu  # needs PyTorch and JAX

    rows = []
    for label, model, batch in cases:
        for precision, tolerance in TOLERANCES.items():
            if options.wants(name := f"{label}, batch {batch}, {precision}"):
                x = np.random.default_rng(options.seed).standard_normal((batch, model.sizes[0]), np.float32)
                ends = np.r_[:CHECKED_ROWS, -CHECKED_ROWS:0] % batch
                calls, expected = gpu.predictions(model, x, precision), model.reference(x[ends])
                for who, call in calls.items():
                    check(f"{who} on {name}", np.asarray(call.result())[ends], expected, tolerance)
                rows.append(Row(name, race(calls, options.quick), batch * model.flops, batch))
    return rows


def inference(options: Options) -> Table:
    cases = [("64x4", FOUR_LAYERS, 2**20), ("64x4", FOUR_LAYERS, 4096), ("locomotion", NETWORKS["locomotion"], 4096)]
    return Table("Inference on a GPU", _measure(cases, options), NOTE, on_gpu=True)


def random_shapes(options: Options) -> Table:
    rng, cases = np.random.default_rng(options.seed), []
    for _ in range(2 if options.quick else RANDOM_SHAPES):
        sizes = np.exp(rng.uniform(np.log(3), np.log(1025), rng.integers(3, 7))).astype(int).tolist()
        model = Model(tuple(sizes), str(rng.choice(list(ACTIVATIONS))))
        cases.append((f"{model}, {model.activation}", model, int(2 ** rng.uniform(8, 17))))
    note = f"Seed {options.seed}: widths from 3 to 1,024 and batches from 256 to 131,072, both log-uniform."
    return Table("Random shapes on a GPU", _measure(cases, options), note, on_gpu=True)


def training(options: Options) -> Table:
    from ..contenders import gpu

    rows = []
    for setup in (setup for setup in SETUPS if options.wants(str(setup))):
        steps = min(1024, 2**21 // setup.batch)
        train, test = labelled_by_a_rule(setup.model, options.seed, steps * setup.batch)
        calls = gpu.epochs(setup, train)
        accuracies = check_first_epoch(setup, calls, test)
        seconds = {who: total / steps for who, total in race(calls, options.quick).items()}
        rows.append(Row(str(setup), seconds, setup.batch * setup.model.training_flops, setup.batch, accuracies))
    return Table("A training step on a GPU", rows, "An epoch's time over its steps, in float32.", on_gpu=True)
