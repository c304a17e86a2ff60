"""The code that runs a fully integer network on quantized values, over the constants of the network's own code."""

from typing import NamedTuple

from kestrel.core.arena import Arena
from kestrel.core.forward import Executor
from kestrel.core.program import Code, Weights
from kestrel.graph import compiler
from kestrel.graph.integer_ends import IntegerEnds, integer_ends
from kestrel.graph.integer_lowering import IntegerLowering
from kestrel.graph.model import Graph
from kestrel.graph.node import Array
from kestrel.graph.plan import Plan, Roots
from kestrel.graph.storage import Buffer, Target, WeightLayout


class Levels(NamedTuple):
    ends: IntegerEnds
    code: Code
    scratch_bytes: int
    borrows: bool  # whether the network's constants hold all that the code needs

    def program_bytes(self, slots: int) -> int:
        return self.code.program_bytes(slots, self.borrows)

    def executor(self, network: Executor, weights: Weights, arena: Arena, slots: int) -> Executor:
        return Executor(self.code, weights, arena, slots, network if self.borrows else None)


def _lowering_over(held: bytes) -> type[IntegerLowering]:
    class Borrowing(IntegerLowering):
        """Finds each constant among those held. Both plans make them in one order, so the search only goes forward."""

        def __init__(self, weights: WeightLayout, target: Target, rows: int) -> None:
            super().__init__(weights, target, rows)
            self.constants, self.searched = bytearray(held), 0

        def _constant(self, array: Array) -> Buffer:
            buffer = super()._constant(array)
            added = self.constants[buffer.offset :]
            for place in range(self.searched, len(held), self.target.alignment):
                if held.startswith(added, place):
                    del self.constants[buffer.offset :]
                    buffer.offset, self.searched = place, place + len(added)
                    break
            return buffer

    return Borrowing


def plan_levels(graph: Graph, real: Plan) -> Levels | None:
    """From the plan for real values. None unless the graph is fully integer."""
    try:
        ends = integer_ends(graph)
    except ValueError:
        return None
    roots, lowering = Roots(list(ends.outputs.values())), _lowering_over(real.constants)
    plan = compiler.make_plan(ends.inputs, list(ends.outputs), roots, real.weights, real.target, real.rows, lowering)
    borrows = plan.constants == real.constants
    if borrows:
        plan.constants = real.constants  # so that the two codes hold one copy
    return Levels(ends, compiler.make_code(plan), plan.scratch_bytes, borrows)
