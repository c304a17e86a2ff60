"""Runs a fully integer network on quantized values."""

from kestrel.core.arena import Arena
from kestrel.core.forward import Executor
from kestrel.graph import compiler
from kestrel.graph.integer_ends import integer_ends
from kestrel.graph.plan import Roots
from kestrel.model import Model


class IntegerRunner(Executor):
    """It has an arena of its own, planned when a network is first asked for levels."""

    def __init__(self, model: Model) -> None:
        self.ends = ends = integer_ends(model.graph)
        roots = Roots(list(ends.outputs.values()))
        plan = compiler.make_plan(ends.inputs, list(ends.outputs), roots, model.layout, model.target, model.code.rows)
        code = compiler.make_code(plan)
        super().__init__(code, model.weights, Arena(code.program_bytes(model.slots)), model.slots)
