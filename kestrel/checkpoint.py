"""A model, with or without the state of its training, to and from the contents of a file."""

from typing import Any

import numpy as np

from kestrel import checks
from kestrel.graph import file
from kestrel.graph.back_end import BackEnd
from kestrel.graph.node import Array
from kestrel.model import COUNTERS, Model, Run


def _moments(run: Run, state: Array) -> list[Array]:
    """The moments lie at the end of the state, one after another."""
    return list(state[run.size - run.moment_count * run.weight_bytes :].reshape(run.moment_count, run.weight_bytes))


def _one_moment(model: Model) -> tuple[Array, Run | None, Array]:
    """The weights, the run and its state. They are read again if another thread starts a run meanwhile."""
    while True:
        run = model.run
        held, state = (run.bytes, run.state) if run else (np.empty(0, np.uint8), None)
        weights, *copies = model.weights.read(*[state.piece] if state else [])
        if model.run is run and (run is None or run.state is state):
            return weights, run, copies[0] if state else held


def capture(model: Model, with_optimizer: bool) -> file.Contents:
    """The weights and the optimizer's state come from one moment, even while another thread trains."""
    from kestrel import losses

    weights, run, held = _one_moment(model) if with_optimizer else (model.weights.read()[0], None, np.empty(0))
    training: dict[str, Any] = {
        "frozen": sorted(model.frozen),
        "losses": {name: losses.describe(loss) for name, loss in model.losses.items()},
        "run": None,
    }
    tensors: dict[str, Array] = {}
    if run:
        counters = dict(zip(COUNTERS, held.view(np.uint64)[: len(COUNTERS)].tolist(), strict=True))
        training["run"] = {
            "optimizer": run.optimizer.describe(),
            "batch_size": run.batch_size,
            "shuffle": run.shuffle,
            **counters,
        }
        for i, moment in enumerate(_moments(run, held), 1):
            arrays = zip(model.graph.parameters, model.layout.unpack(moment), strict=True)
            tensors |= {f"moment{i}/{name}": array for name, array in arrays}
    return file.encode(model.graph, model.layout.unpack(weights), training, tensors)


def restore(contents: file.Contents, back_end: BackEnd | None = None) -> Model:
    graph, weights, training = file.decode(contents)
    with file.inconsistency("the model"):
        model = Model(graph, weights, back_end)
    with file.inconsistency("its training state"):
        model.frozen = {name for name in training["frozen"] if checks.choice(name, "a frozen name", graph.parameters)}
        for name, loss in training["losses"].items():
            from kestrel import losses  # like optimizers, only for a file that has some, to keep the start short

            model.losses[name] = losses.restore(loss)
        if saved := training["run"]:
            from kestrel import optimizers

            run = Run(optimizers.restore(saved["optimizer"]), model.layout.size)
            run.batch_size, run.shuffle = checks.whole(saved["batch_size"], "batch_size"), bool(saved["shuffle"])
            for i, name in enumerate(COUNTERS):
                if checks.whole(saved[name], name, 0) >= (2**64 if name == "seed" else 2**62):
                    raise ValueError(f"{name} is too large")
                run.counters[i] = saved[name]
            for i, moment in enumerate(_moments(run, run.bytes), 1):
                moment[:] = model.packed([contents.tensors[f"moment{i}/{name}"] for name in graph.parameters])
                if i == 2 and (moment.view(np.float32) < 0).any():
                    raise ValueError("a second moment is negative")
            model.run = run
    return model
