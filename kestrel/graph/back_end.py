"""What a model needs from the place where it runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kestrel.core import arena, arrays, feed, optimizer, program
from kestrel.core.score import Tally
from kestrel.graph import compiler
from kestrel.graph.model import Graph
from kestrel.graph.node import Array, Node
from kestrel.graph.plan import Plan, Roots
from kestrel.graph.storage import WeightLayout


class Loops(NamedTuple):
    Scorer: Any
    Stepper: Any
    Trainer: Any
    Epochs: Any


class BackEnd:
    """The CPU. kestrel.cuda has a subclass, whose parts take the same arguments as these."""

    device, precision = "cpu", "float32"
    Arena: Any = arena.Arena
    Weights: Any = program.Weights
    Feed: Any = feed.Feed
    as_numbers: Any = staticmethod(arrays.as_numbers)

    def __init__(self) -> None:
        self.target = compiler.cpu_target()
        self.description = self.target.name

    def layout(self, graph: Graph) -> WeightLayout:
        return WeightLayout(graph.parameters.values(), graph.nodes, self.target)

    def tile_rows(self, graph: Graph) -> int:
        return compiler.tile_rows(graph.nodes)

    def slots(self) -> int:
        return compiler.slot_count()

    def compile(
        self,
        inputs: Mapping[str, Node],
        output_names: Sequence[str],
        roots: Roots,
        layout: WeightLayout,
        rows: int,
        tallies: Sequence[Tally] = (),
    ) -> tuple[Plan, Any]:
        """A plan and its code. `tallies` says how each of the costs adds up."""
        plan = compiler.make_plan(inputs, output_names, roots, layout, self.target, rows)
        return plan, compiler.make_code(plan)

    def optimizer_state(
        self, settings: Mapping[str, float], weight_bytes: int, arena: Any, held: Array
    ) -> tuple[Any, Array]:
        """A state that starts from the bytes `held`, and a view of it that has at least its counters."""
        state = optimizer.OptimizerState(settings, weight_bytes, arena)
        placed = np.frombuffer(memoryview(state.piece), np.uint8)
        placed[:] = held
        return state, placed

    def loops(self) -> Loops:
        """A process that only predicts never imports these."""
        from kestrel.core import backprop, epochs, score

        return Loops(score.Scorer, backprop.Stepper, backprop.Trainer, epochs.Epochs)
