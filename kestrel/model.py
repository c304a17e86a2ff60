"""What a network and its contexts share: the graph, its code and weights, and the state of training."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kestrel.core.arrays import as_numbers
from kestrel.core.optimizer import moment_count, state_bytes
from kestrel.graph.back_end import BackEnd
from kestrel.graph.model import Graph
from kestrel.graph.node import Array, Parameter
from kestrel.graph.plan import Roots

# A process that only loads a float network and predicts never imports these.
if TYPE_CHECKING:
    from kestrel.levels import Levels
    from kestrel.losses import Loss
    from kestrel.objective import Objective, Planned, Task
    from kestrel.optimizers import Optimizer

KEPT_PLANS = 8
COUNTERS = ("steps", "epochs", "seed", "shuffles", "draws")  # at the front of an OptimizerState's piece, as uint64


class Run:
    """One optimizer's work on a network, which each `fit` and trainer continues until another optimizer is given."""

    def __init__(self, optimizer: Optimizer, weight_bytes: int) -> None:
        self.optimizer, self.weight_bytes = optimizer, weight_bytes
        rule = int(optimizer.native()["rule"])
        self.moment_count, self.size = moment_count(rule), state_bytes(rule, weight_bytes)
        self.batch_size = 32
        self.shuffle = True
        self.state: Any = None
        self.bytes: Array = np.zeros(self.size, np.uint8)  # the state's, or its counters, once there is one
        self.programs: tuple[Any, Any] = (None, None)  # those of the last fit, and what they were planned for

    @property
    def counters(self) -> Array:
        return self.bytes[: 8 * len(COUNTERS)].view(np.uint64)

    def arena_with_state(self, back_end: BackEnd, other_bytes: int) -> tuple[Any, Any]:
        """A block for gradients. The first one also holds the optimizer's state."""
        arena = back_end.Arena(other_bytes + (self.size if self.state is None else 0))
        if self.state is None:
            state, placed = back_end.optimizer_state(self.optimizer.native(), self.weight_bytes, arena, self.bytes)
            self.bytes, self.state = placed, state  # only once it is filled: another thread may be saving
        return arena, self.state


class Model:
    def __init__(self, graph: Graph, arrays: Sequence[Any], back_end: BackEnd | None = None) -> None:
        self.graph = graph
        self.back_end = back_end = back_end or BackEnd()
        self.target, self.layout, self.slots = back_end.target, back_end.layout(graph), back_end.slots()
        packed = self.packed(arrays)
        roots, rows = Roots(list(graph.outputs.values())), back_end.tile_rows(graph)
        self.plan, self.code = back_end.compile(graph.inputs, list(graph.outputs), roots, self.layout, rows)
        self.levels: Levels | None = None
        if graph.quantized:
            from kestrel.levels import plan_levels

            self.levels = plan_levels(graph, self.plan)
        self.levels_bytes = self.levels.program_bytes(self.slots) if self.levels else 0
        self.arena = back_end.Arena(self.layout.size + self.code.program_bytes(self.slots) + self.levels_bytes)
        self.weights = back_end.Weights(self.arena.allocate(self.layout.size))
        self.weights.write(packed)
        self.frozen = {name for name, p in graph.parameters.items() if isinstance(p, Parameter) and not p.trainable}
        self.losses: dict[str, Loss] = {}  # that each output last trained with
        self.run: Run | None = None
        self.fitting = threading.RLock()  # one fit at a time; other calls go on between its steps
        self.in_fit = False
        self._planned: dict[Task, Planned] = {}
        _models.add(self)

    def packed(self, arrays: Sequence[Any]) -> Array:
        """Checked values for every parameter, laid out as the weights are."""
        parameters = self.graph.parameters
        if len(arrays) != len(parameters):
            raise ValueError(
                f"got {len(arrays)} arrays, but the network has {len(parameters)}: {', '.join(parameters)}"
            )
        checked = []
        variances = {node.inputs[4] for node in self.graph.nodes if node.op == "batch_norm"}
        for i, ((name, parameter), given) in enumerate(zip(parameters.items(), arrays, strict=True)):
            array = as_numbers(given, f"weights[{i}]")
            if array.shape != parameter.shape:
                hint = "; transpose it, since a matrix is (inputs, outputs)" * (array.shape[::-1] == parameter.shape)
                raise ValueError(f"weights[{i}] has shape {array.shape}, but {name} has shape {parameter.shape}{hint}")
            with np.errstate(over="ignore"):
                checked.append(array.astype(np.float32, copy=False))
            if not np.isfinite(checked[-1]).all():
                index = np.argwhere(~np.isfinite(checked[-1]))[0].tolist()
                raise ValueError(f"{name}{index} is {array[tuple(index)]}, but weights must be finite in float32")
            if parameter in variances and checked[-1].min() < 0:
                raise ValueError(f"{name} holds {array.min()}, but a variance cannot be negative")
        return self.layout.pack(checked)

    def retune(self, optimizer: Optimizer) -> None:
        """Give the run new settings. Unlike passing a new optimizer to `fit`, this keeps the moments."""
        last = self.run
        if last is None or last.optimizer.native() != optimizer.native():
            run = Run(optimizer, self.layout.size)
            if last is not None and last.size == run.size:
                run.bytes[:] = last.bytes
            self.run = run

    def planned(self, task: Task) -> Planned:
        planned = self._planned.get(task) if task.keeps else None
        if planned is None:
            from kestrel.objective import Planned

            planned = Planned(self.graph, self.layout, self.back_end, task)
            if task.keeps:
                self._planned = dict([*self._planned.items(), (task, planned)][-KEPT_PLANS:])
        return planned

    def objective(self, loss: Any, y: Any, weighted: bool = False, class_weight: Any = None) -> Objective:
        from kestrel.objective import choose

        return choose(self.graph, self.losses, loss, y, weighted, class_weight)


_models: weakref.WeakSet[Model] = weakref.WeakSet()


def _end_other_threads_fits() -> None:
    for model in _models:
        model.fitting, model.in_fit = threading.RLock(), False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_other_threads_fits)
