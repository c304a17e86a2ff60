"""Sets up the native loops: scoring, gradients, single steps and whole runs of epochs."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kestrel import checks
from kestrel.core.arena import Arena, Piece
from kestrel.core.backprop import Stepper, Trainer
from kestrel.core.epochs import Epochs
from kestrel.core.feed import Domain
from kestrel.core.program import Weights
from kestrel.core.score import Scorer
from kestrel.graph import shapes
from kestrel.graph.node import Array
from kestrel.history import Evaluation, History
from kestrel.model import COUNTERS, Model, Run
from kestrel.objective import Objective, Planned, Task, arrange
from kestrel.optimizers import Adam, CosineDecay, Optimizer

Callback = Callable[[int, History], object]
GRADIENTS = {"backprop": False, "finite_difference": True}
EPOCHS_AT_ONCE = 2**16  # whose figures the native loop records before it returns


def as_arrays(
    model: Model, objective: Objective, x: Any, y: Any, sample_weight: Any, prefix: str = ""
) -> tuple[tuple[Array, ...], int]:
    """The data in the plan's order, and the rows in it. The feed checks that the arrays agree on that."""
    given = arrange(model.graph, objective, x, y, sample_weight, prefix)
    names = ["x"] * len(model.graph.inputs) + ["y"] * len(objective.losses) + ["sample_weight"]
    arrays = tuple(model.back_end.as_numbers(array, prefix + name) for array, name in zip(given, names, strict=False))
    for node, array in zip(model.graph.inputs.values(), arrays, strict=False):
        if node.batch_axis is not None and array.ndim == len(node.shape):
            return arrays, max(array.shape[node.batch_axis], 1)
    return arrays, 1


def _scoring(model: Model, objective: Objective, rows: int) -> Planned:
    planned = model.planned(Task(objective, model.code.rows, "score"))
    return planned if planned.adds_up else model.planned(Task(objective, rows, "score"))


def _apart(model: Model, planned: Planned) -> tuple[Weights, Arena]:
    """A copy of the weights and room for a program, so that a long call sees one moment and holds no thread up."""
    arena = model.back_end.Arena(model.layout.size + planned.code.program_bytes(model.slots))
    weights = model.back_end.Weights(arena.allocate(model.layout.size))
    weights.write(model.weights.read()[0])
    return weights, arena


def evaluate(model: Model, objective: Objective, arrays: tuple[Array, ...], rows: int) -> Evaluation:
    planned = _scoring(model, objective, rows)
    feed = planned.feed(arrays)
    scorer = model.back_end.loops().Scorer(planned.code, *_apart(model, planned), model.slots, planned.terms)
    scorer.check(feed)
    return Evaluation(*scorer.evaluate(feed))


def gradients(model: Model, objective: Objective, arrays: tuple[Array, ...], rows: int, gradient: str) -> list[Array]:
    parameters = model.graph.parameters
    planned = model.planned(
        Task(objective, rows, "gradients", tuple(parameters), checks.choice(gradient, "gradient", GRADIENTS))
    )
    feed = planned.feed(arrays)
    stepper = model.back_end.loops().Stepper(
        planned.code, *_apart(model, planned), model.slots, planned.terms, planned.nudged, None
    )
    stepper.check(feed)
    scratch = stepper.differentiate(feed)
    return [
        np.ndarray(shapes.at(parameter.shape), np.float32, scratch, buffer.offset).copy()
        for parameter, buffer in zip(parameters.values(), planned.plan.gradients, strict=True)
    ]


def _run_for(model: Model, optimizer: Optimizer | None) -> Run:
    """The run to continue, or a new one that goes on with its shuffle. The model does not hold it yet."""
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be one such as ks.Adam(1e-3) or ks.SGD(0.01), got {optimizer!r}")
    last = model.run
    if last is not None and (optimizer is None or optimizer is last.optimizer):
        schedule = last.optimizer.schedule
        if (
            isinstance(schedule, CosineDecay)
            and not schedule.final
            and last.counters[COUNTERS.index("epochs")] >= schedule.epochs
        ):
            raise ValueError(f"{schedule} has run out, so the learning rate is 0; pass a new optimizer to train on")
        return last
    run = Run(optimizer or Adam(), model.layout.size)
    if last is not None:
        first = COUNTERS.index("seed")
        run.counters[first:], run.batch_size, run.shuffle = last.counters[first:], last.batch_size, last.shuffle
    return run


def _adopt(model: Model, run: Run, objective: Objective, seed: int | None) -> None:
    """Make a run the model's own, once nothing more can be refused. The seed that a run has is no new seed."""
    first = COUNTERS.index("seed")
    if seed is not None and (run is not model.run or run.counters[first] != seed):
        run.counters[first:] = [seed, 0, 0]
    model.run = run
    model.losses = model.losses | dict(objective.losses)  # a new dict, since another thread may be saving the old


def _checked_seed(seed: int | None) -> int | None:
    return None if seed is None else checks.whole(seed, "seed", 0) % 2**64


def _training(model: Model, run: Run, objective: Objective, rows: int, gradient: str) -> Planned:
    if model.graph.quantized:
        raise ValueError("a quantized network cannot be trained; train the float one, and quantize it again")
    fixed = model.frozen | model.graph.statistics
    trained = tuple(name for name in model.graph.parameters if name not in fixed)
    if not trained:
        raise ValueError("there is nothing to train: the network has no layers, or all of them are frozen")
    finite_difference = checks.choice(gradient, "gradient", GRADIENTS)
    return model.planned(Task(objective, rows, "train", trained, finite_difference, run.optimizer.clip_norm))


def _programs(
    model: Model, run: Run, steps: Planned, scores: Planned | None, keep_best: bool
) -> tuple[Stepper, Scorer | None, Piece | None]:
    """Everything that a run of steps writes to, in one arena."""
    size = sum(planned.code.program_bytes(model.slots) for planned in (steps, scores) if planned)
    arena, state = run.arena_with_state(model.back_end, size + keep_best * model.layout.size)
    loops = model.back_end.loops()
    return (
        loops.Stepper(steps.code, model.weights, arena, model.slots, steps.terms, steps.nudged, state),
        loops.Scorer(scores.code, model.weights, arena, model.slots, scores.terms) if scores else None,
        arena.allocate(model.layout.size) if keep_best else None,
    )


@contextlib.contextmanager
def _sole_fit(model: Model) -> Iterator[None]:
    with model.fitting:
        if model.in_fit:
            raise RuntimeError("this network is in the middle of fit, so a callback cannot start training it again")
        try:
            model.in_fit = True
            yield
        finally:
            model.in_fit = False


def trainer(
    model: Model, objective: Objective, optimizer: Optimizer | None, batch_size: int, gradient: str, seed: int | None
) -> Trainer:
    seed = _checked_seed(seed)
    with _sole_fit(model):
        run = _run_for(model, optimizer)
        planned = _training(model, run, objective, checks.whole(batch_size, "batch_size"), gradient)
        stepper, _, _ = _programs(model, run, planned, None, False)
        _adopt(model, run, objective, seed)
    # A step's weights may be negative, as advantages are in policy gradients.
    domains = tuple(Domain.REAL if domain == Domain.NOT_NEGATIVE else domain for domain in planned.domains)
    feed, graph = model.back_end.Feed(planned.code, planned.names, domains), model.graph
    keys = tuple(graph.inputs), tuple(name for name, _ in objective.losses), ("sample_weight",) * objective.weighted
    arranged = functools.partial(arrange, graph, objective)
    step: Trainer = model.back_end.loops().Trainer(stepper, feed, arranged, None if graph.classes else keys)
    return step


class _Progress:
    """A bar over the epochs, drawn whenever the native loop pauses."""

    def __init__(self, epochs: int, history: History) -> None:
        from tqdm.auto import tqdm

        layout = "{percentage:3.0f}%|{bar}| epoch {n:.1f}/{total:.0f} [{elapsed}<{remaining}{postfix}]"
        self.bar, self.history = tqdm(total=epochs, bar_format=layout, miniters=0), history

    def show(self, done: float, running_cost: float) -> None:
        figures = {
            name: values[-1] for name, values in vars(self.history).items() if isinstance(values, list) and values
        }
        self.bar.set_postfix(figures if math.isnan(running_cost) else figures | {"loss": running_cost}, refresh=False)
        self.bar.n = done
        self.bar.update(0)


def fit(
    model: Model,
    objective: Objective,
    data: tuple[Any, Any, Any],
    *,
    optimizer: Optimizer | None,
    epochs: int,
    batch_size: int | None,
    shuffle: bool | None,
    seed: int | None,
    gradient: str,
    validation: tuple[Any, ...] | None,
    patience: int | None,
    restore_best: bool,
    callback: Callback | None,
    progress: bool,
) -> History:
    """Nothing about the model changes until every argument and all of the data have been checked."""
    epochs, seed = checks.whole(epochs, "epochs", 0), _checked_seed(seed)
    restore_best = bool(restore_best)
    patience = 0 if patience is None else min(checks.whole(patience, "patience"), 2**62)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the epoch and the history, got {callback!r}")
    if validation is not None and (not isinstance(validation, tuple | list) or len(validation) not in (2, 3)):
        raise TypeError(f"validation must be (x, y) or (x, y, sample_weight), got {validation!r:.40}")
    arrays, rows = as_arrays(model, objective, *data)
    scores = judged = None
    if validation is not None:
        x, y, sample_weight = (*validation, None)[:3]
        validated = Objective(objective.losses, sample_weight is not None)
        held_out, held_out_rows = as_arrays(model, validated, x, y, sample_weight, "validation ")
        scores = _scoring(model, validated, held_out_rows)
        judged = scores.feed(held_out, "validation ")
    elif restore_best or patience:
        scores = _scoring(model, objective, rows)
        judged = scores.feed(arrays)

    with _sole_fit(model):
        run = _run_for(model, optimizer)
        batch_size = run.batch_size if batch_size is None else checks.whole(batch_size, "batch_size")
        steps = _training(model, run, objective, min(batch_size, rows), gradient)
        feed = steps.feed(arrays)
        if run.programs[0] != (steps, scores, restore_best):
            run.programs = (steps, scores, restore_best), _programs(model, run, steps, scores, restore_best)
        stepper, scorer, best = run.programs[1]
        stepper.check(feed)
        if validation is not None:
            scorer.check(judged)
        _adopt(model, run, objective, seed)
        run.batch_size, run.shuffle = batch_size, run.shuffle if shuffle is None else bool(shuffle)

        history = History()
        bar = _Progress(epochs, history) if progress else None
        loop = model.back_end.loops().Epochs(
            stepper, feed, scorer, judged, best, run.shuffle, patience, bar.show if bar else None
        )
        try:
            _run_epochs(loop, epochs, history, callback, scorer if validation is not None else None, bar)
        finally:
            loop.restore_best()
            if bar:
                bar.bar.close()
        return history


def _run_epochs(
    loop: Epochs,
    epochs: int,
    history: History,
    callback: Callback | None,
    validator: Scorer | None,
    bar: _Progress | None,
) -> None:
    records = np.empty((1 if callback else min(epochs, EPOCHS_AT_ONCE), 3))
    stop = False
    while loop.done < epochs and not stop:
        # With no validation data, the weights that the run starts from compete to be the best.
        count = loop.run(records[: epochs - loop.done], loop.done == 0 and validator is None)
        history.loss += records[:count, 0].tolist()
        if validator is not None:
            history.val_loss += records[:count, 1].tolist()
            history.val_accuracy += records[: count * validator.counts_hits, 2].tolist()
        history.best_epoch = loop.best_epoch
        if bar:
            bar.show(loop.done, math.nan)
        asked = callback(loop.done, history) if callback else None
        stop = loop.out_of_patience or (isinstance(asked, bool | np.bool_) and bool(asked))
    history.stopped_early = loop.done < epochs
