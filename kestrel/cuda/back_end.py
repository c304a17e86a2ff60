"""The GPU's parts, under the names by which a model asks for the CPU's."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from kestrel.core.score import Tally
from kestrel.cuda.backprop import Scorer, Stepper, Trainer
from kestrel.cuda.code import Code
from kestrel.cuda.device import Arena, Device
from kestrel.cuda.epochs import Epochs
from kestrel.cuda.feed import Feed, resident
from kestrel.cuda.lowering import TARGET, GpuLowering, HalfLowering
from kestrel.cuda.program import OptimizerState, Weights
from kestrel.graph import compiler, shapes
from kestrel.graph.back_end import BackEnd, Loops
from kestrel.graph.model import Graph
from kestrel.graph.node import Array, Node, topological_order
from kestrel.graph.plan import Plan, Roots
from kestrel.graph.storage import WeightLayout

TILE_ROWS = 2**16  # several blocks for each processor
TILE_ELEMENTS = 2**24  # in a tile's widest value: 64 MB


class GpuBackEnd(BackEnd):
    def __init__(self, index: int | None, precision: str) -> None:
        gpu = Device(index)
        self.target, self.device, self.precision = TARGET, gpu.name, precision
        self.description = f"{gpu.name}, {precision}" + ", in Triton's interpreter on the CPU" * gpu.interpreted
        self.Arena, self.Weights, self.Feed, self.as_numbers = (
            functools.partial(part, gpu) for part in (Arena, Weights, Feed, resident)
        )

    def layout(self, graph: Graph) -> WeightLayout:
        return WeightLayout(graph.parameters.values(), (), TARGET)

    def tile_rows(self, graph: Graph) -> int:
        widths = [shapes.size(node.shape) for node in graph.nodes if node.batch_axis is not None]
        return max(1, min(TILE_ROWS, TILE_ELEMENTS // max(widths, default=TILE_ELEMENTS)))

    def slots(self) -> int:
        return 1

    def compile(
        self,
        inputs: Mapping[str, Node],
        output_names: Sequence[str],
        roots: Roots,
        layout: WeightLayout,
        rows: int,
        tallies: Sequence[Tally] = (),
    ) -> tuple[Plan, Any]:
        """Gradients are always float32: those of a mean over a large batch are too small for float16."""
        if any(node.op == "slot" for node in topological_order(roots.gradients)):
            raise ValueError("gradient='finite_difference' runs only on the CPU; use net.to('cpu')")
        half = self.precision == "float16" and not roots.gradients and not roots.updates
        lowering = HalfLowering if half else GpuLowering
        plan = compiler.make_plan(inputs, output_names, roots, layout, TARGET, rows, lowering)
        return plan, Code(plan, roots, tallies, half)

    def optimizer_state(
        self, settings: Mapping[str, float], weight_bytes: int, arena: Any, held: Array
    ) -> tuple[Any, Array]:
        state = OptimizerState(settings, weight_bytes, arena, held)
        return state, state.header

    def loops(self) -> Loops:
        return Loops(Scorer, Stepper, Trainer, Epochs)
