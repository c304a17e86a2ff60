"""A plan as kernels: which there are, their text for a number of rows, and the memory that they need."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from kestrel.core.records import Field
from kestrel.core.score import Tally
from kestrel.cuda.blocks import block_of, program_count
from kestrel.cuda.lowering import TARGET
from kestrel.cuda.schedule import Group, Schedule
from kestrel.cuda.source import Kernel, Settings
from kestrel.cuda.work import Work, tally, works_of
from kestrel.graph import compiler, shapes
from kestrel.graph.node import Node
from kestrel.graph.placement import align
from kestrel.graph.plan import Plan, Roots
from kestrel.graph.storage import Buffer, WeightLayout, row_major

MOST_STEPS = 32  # in one replay, which share the host's work of starting it
STAGED_BYTES = 2**26  # of the mini-batches that are gathered for one replay
REPLAY_WORK = 1e12  # multiply-adds in one replay, a few hundredths of a second, so that Ctrl-C is felt
CHECKED_ROWS = 64


class Code:
    """`prepare` runs when the weights have changed, and `main` on each tile or mini-batch."""

    def __init__(self, plan: Plan, roots: Roots, tallies: Sequence[Tally], half: bool) -> None:
        self.plan, self.rows, self.half = plan, plan.rows, half
        self.ports = [*plan.inputs, *plan.outputs]
        self.batched = [shapes.batch_axis(port.shape) is not None for port in self.ports]
        self.totals = Buffer("constants", 0, 0, "float64")
        ends = (0, plan.prepare_end, plan.forward_end, len(plan.steps))
        prepare, main, backward = (
            [work for step in plan.steps[start:end] for work in works_of(step, plan.rows)]
            for start, end in itertools.pairwise(ends)
        )
        for i, (node, buffer) in enumerate(zip(roots.costs, plan.costs, strict=True)):
            shape = node.moveaxis(node.batch_axis, 0).shape if node.batch_axis else node.shape
            main.append(tally(i, row_major(buffer, shape, plan.rows), self.totals))
        main += backward

        literals = self._literals([*prepare, *main])
        kept = {*plan.gradients, *(port.buffer for port in plan.outputs)}
        schedules = [Schedule(works, plan.rows, kept, literals) for works in (prepare, main)]
        self.prepare, self.main = (schedule.launches() for schedule in schedules)
        groups = [group for schedule in schedules for group in schedule.groups]
        if half:
            _halve_operands(groups, kept)
        self.slots = max(program_count(group, block_of(group, plan.rows), plan.rows) for group in groups)
        self.totals.size = 8 * self.slots * len(tallies)
        costs = zip(tallies, roots.costs, strict=True)
        per_row = {i for i, (kind, node) in enumerate(costs) if kind != Tally.SUMMED and node.batch_axis is None}
        recomputed = schedules[0].recomputed | schedules[1].recomputed
        self._settings = Settings(half, None, literals, recomputed, self.slots, frozenset(per_row))
        kernels = self.kernels(self.prepare + self.main, plan.rows, None)
        plan.place([[key[0] for key in kernel.arguments if not isinstance(key, str)] for kernel in kernels])

        streams = max((work.number + 1 for work in main if work.op == "noise"), default=0)
        self.record_length = align(Field.KEYS + 2 * streams, 4)  # Triton compiles again for an unaligned address
        self.port_bytes = [align(port.buffer.size, TARGET.alignment) for port in self.ports]
        work = 1 + sum(shapes.length(work.rows, plan.rows) * work.cols * max(work.depth, 1) for work in main)
        most = min(MOST_STEPS, STAGED_BYTES // sum(self.port_bytes), int(REPLAY_WORK / work))
        self.steps = max(most, 1) if roots.updates else 1
        # The CPU's code for the same inputs and no steps, through which they get the CPU's checks and messages.
        cpu, inputs = compiler.cpu_target(), {p.name: Node("input", (), {}, p.shape, p.dtype) for p in plan.inputs}
        rows = min(plan.rows, CHECKED_ROWS)
        self.checker = compiler.make_code(compiler.make_plan(inputs, (), Roots(), WeightLayout((), (), cpu), cpu, rows))

    def _literals(self, works: Sequence[Work]) -> dict[Buffer, float]:
        constants = self.plan.constants
        return {
            buffer: np.frombuffer(constants, buffer.dtype, 1, buffer.offset).item()
            for buffer in (access.buffer for work in works for access in work.operands)
            if buffer.region == "constants" and buffer.size == buffer.itemsize and buffer.offset < len(constants)
        }

    def kernels(self, launches: Sequence[Sequence[Group]], rows: int, rule: int | None) -> list[Kernel]:
        """With blocks that suit `rows`, and with this optimizer's rule."""
        settings = self._settings._replace(rule=rule)
        return [Kernel(groups, [block_of(group, rows) for group in groups], settings) for groups in launches]

    def sizes(self) -> list[int]:
        """Of the constants, the scratch, the totals, the steps' records, the halt, and each port's staging."""
        own = [self.plan.fixed_bytes, self.plan.scratch_bytes, self.totals.size, 4 * self.steps * self.record_length, 4]
        return own + [self.steps * size for size in self.port_bytes]

    def program_bytes(self, slots: int) -> int:
        return slots * sum(align(size, TARGET.alignment) for size in self.sizes())


def _halve_operands(groups: Sequence[Group], kept: set[Buffer]) -> None:
    """A value that only products read from memory is stored as they will round it."""
    halved: dict[Buffer, bool] = {}
    for group in groups:
        for work in group.works:
            for i, (buffer, *_) in enumerate(work.operands):
                if (work, i) not in group.held and buffer.region == "scratch" and buffer.port is None:
                    halved[buffer] = halved.get(buffer, True) and work.op == "product"
    for buffer, wanted in halved.items():
        if wanted and buffer.dtype == "float32" and buffer not in kept:
            buffer.dtype, buffer.itemsize, buffer.size = "float16", 2, buffer.size // 2
