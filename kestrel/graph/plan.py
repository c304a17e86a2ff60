"""The planner: a fused graph becomes a flat list of steps, with an offset for every buffer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kestrel.graph import shapes
from kestrel.graph.lowering import Lowering, Step
from kestrel.graph.node import Node
from kestrel.graph.placement import align, place
from kestrel.graph.shapes import Shape
from kestrel.graph.storage import Buffer, Target, View, WeightLayout


class Port(NamedTuple):
    """An input or output. Its buffer has the batch first, wherever `shape`, the caller's, has it."""

    name: str
    shape: Shape
    dtype: str
    buffer: Buffer


class Roots(NamedTuple):
    """What a plan computes. Besides the outputs, the values of `costs` and `gradients` stay in the scratch."""

    outputs: Sequence[Node] = ()
    costs: Sequence[Node] = ()
    gradients: Sequence[Node] = ()
    updates: Sequence[Node] = ()


class Plan:
    """Steps in four parts: prepare, forward, backward, and updates, which alone change weights.

    In a plan for inference, the steps that read no input make the first part, which runs only when the weights have
    changed. What they leave for the rest lies after the constants.
    """

    def __init__(
        self,
        inputs: Mapping[str, Node],
        output_names: Sequence[str],
        roots: Roots,
        weights: WeightLayout,
        target: Target,
        rows: int,
        back_end: type[Lowering],
    ) -> None:
        self.weights, self.target, self.rows = weights, target, rows
        lowering = back_end(weights, target, rows)
        ports: list[Port] = []
        for name, node in (*inputs.items(), *zip(output_names, roots.outputs, strict=True)):
            buffer = lowering.add_input(node) if len(ports) < len(inputs) else lowering.keep(node)
            buffer.port = len(ports)
            ports.append(Port(name, node.shape, node.dtype, buffer))
        self.inputs, self.outputs = ports[: len(inputs)], ports[len(inputs) :]
        self.costs = [lowering.keep(node) for node in roots.costs]
        self.forward_end, lowering.past_forward = len(lowering.steps), True
        self.gradients = [lowering.keep(node) for node in roots.gradients]
        lowering.lower([source for update in roots.updates for source in update.inputs])
        self.backward_end = len(lowering.steps)
        lowering.lower(roots.updates)

        self.steps, self.constants = lowering.steps, bytes(lowering.constants)
        self.prepare_end, self.fixed_bytes = 0, len(self.constants)
        if lowering.prepares and not roots.costs and not roots.updates and not roots.gradients:
            self._hoist()
        # A plan whose gradients are filled in from outside runs its forward part many times on the same inputs.
        self._pinned = [*lowering.slots, *(port.buffer for port in self.inputs if lowering.slots)]
        self._ports_in_scratch = lowering.ports_in_scratch
        self.place([[view.buffer for view in (step.out, *step.operands)] for step in self.steps])

    def place(self, uses: Sequence[Sequence[Buffer]]) -> None:
        """From the buffers that each step touches. A back end that joins steps places them again, for its own."""
        self.lifetimes = {
            buffer: span
            for buffer, span in self._lifetimes(uses).items()
            if self._ports_in_scratch or buffer.port is None
        }
        sizes = [buffer.size for buffer in self.lifetimes]
        if sum(sizes) >= 2**62:
            raise MemoryError(f"a batch of {self.rows} rows needs more memory than can be addressed")
        offsets = place(sizes, list(self.lifetimes.values()), self.target.alignment)
        for buffer, offset in zip(self.lifetimes, offsets, strict=True):
            buffer.offset = offset
        self.scratch_bytes = max((buffer.offset + buffer.size for buffer in self.lifetimes), default=0)

    def __str__(self) -> str:
        def text(view: View) -> str:
            return f"{view.buffer.region}@{view.buffer.offset + view.byte_offset}{view.shape}"

        return "\n".join(
            f"{text(step.out)} = {step.op}({', '.join(map(text, step.operands))}) {step.attributes or ''}".rstrip()
            for step in self.steps
        )

    def _hoist(self) -> None:
        varying = {port.buffer for port in (*self.inputs, *self.outputs)}
        for step in self.steps:
            batched = shapes.batch_axis(step.out.shape) is not None or step.op in ("noise", "row_count")
            if batched or any(view.buffer in varying for view in step.operands):
                varying.add(step.out.buffer)
        prepare: list[Step] = [step for step in self.steps if step.out.buffer not in varying]
        forward = [step for step in self.steps if step.out.buffer in varying]
        for buffer in dict.fromkeys(view.buffer for step in forward for view in step.operands):
            if buffer.region == "scratch" and buffer not in varying:
                buffer.region, buffer.offset = "constants", self.fixed_bytes
                self.fixed_bytes += align(buffer.size, self.target.alignment)
        self.steps, self.prepare_end = prepare + forward, len(prepare)

    def _lifetimes(self, uses: Sequence[Sequence[Buffer]]) -> dict[Buffer, tuple[int, int]]:
        """The first and last step that need each buffer of the scratch."""
        end = len(uses)
        lifetimes = {port.buffer: (self.prepare_end, self.prepare_end) for port in self.inputs}
        for i, buffers in enumerate(uses):
            for buffer in buffers:
                if buffer.region == "scratch":
                    lifetimes[buffer] = lifetimes.get(buffer, (i, i))[0], i
        for buffer in [port.buffer for port in self.outputs] + self.costs + self.gradients:
            lifetimes[buffer] = lifetimes.get(buffer, (end, end))[0], end
        return lifetimes | dict.fromkeys(self._pinned, (0, end))
