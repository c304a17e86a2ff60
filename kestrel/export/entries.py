"""The plans behind a header's functions: prediction on real values, prediction on levels, and a training step."""

import functools
import operator
from collections.abc import Mapping, Sequence

from kestrel.core.score import Tally
from kestrel.export.lowering import TARGET, LoopLowering
from kestrel.graph import compiler, passes, shapes
from kestrel.graph.integer_ends import IntegerEnds, integer_ends
from kestrel.graph.integer_fusion import simplified
from kestrel.graph.model import Graph
from kestrel.graph.node import Array, Node, topological_order
from kestrel.graph.plan import Plan, Roots
from kestrel.graph.storage import WeightLayout
from kestrel.objective import Costs, Objective


class Entries:
    """The parameters named in `trained` lie in the arena. The rest become constants, which fold."""

    def __init__(self, graph: Graph, weights: Mapping[str, Array], trained: Sequence[str]) -> None:
        constants = {
            node: Node.constant(weights[name]) for name, node in graph.parameters.items() if name not in trained
        }
        outputs = passes.rewrite(list(graph.outputs.values()), lambda node, _: node, constants)
        parameters = {name: graph.parameters[name] for name in trained}
        self.graph = Graph(graph.inputs, dict(zip(graph.outputs, outputs, strict=True)), parameters)
        self.layout = WeightLayout(parameters.values(), (), TARGET)
        self.initial = self.layout.pack([weights[name] for name in trained]).view("float32")

    def _plan(self, inputs: Mapping[str, Node], outputs: Mapping[str, Node], updates: Sequence[Node] = ()) -> Plan:
        nodes = simplified([*outputs.values(), *updates])
        roots = Roots(nodes[: len(outputs)], updates=nodes[len(outputs) :])
        return compiler.make_plan(inputs, list(outputs), roots, self.layout, TARGET, 1, LoopLowering)

    def predict(self) -> Plan:
        return self._plan(self.graph.inputs, self.graph.outputs)

    def predict_int8(self) -> tuple[Plan, IntegerEnds] | None:
        """Only a fully integer network has one."""
        try:
            ends = integer_ends(self.graph)
        except ValueError:
            return None
        return self._plan(ends.inputs, ends.outputs), ends

    def train_step(self, objective: Objective) -> Plan:
        """Its inputs are the network's, the targets and the rate, and its output is the cost."""
        costs, parameters = Costs(self.graph, objective), list(self.graph.parameters.values())
        terms = [
            cost.sum() if tally == Tally.SUMMED else cost.sum() / shapes.size(cost.shape) for tally, cost in costs.terms
        ]
        rate = Node("input", (), {}, ())
        updates = [
            Node("assign", (parameter, parameter - rate * gradient), {}, ())
            for parameter, gradient in zip(parameters, costs.gradients(parameters), strict=True)
        ]
        cost, *updates = passes.rewrite(
            [functools.reduce(operator.add, terms), *updates],
            lambda node, _: Node.constant(1) if node.op == "row_count" else node,
        )
        if {node.op for node in topological_order(updates)} & {"patches", "depthwise_gradient", "max_pool_gradient"}:
            raise ValueError(
                "a header trains dense layers, and this network's gradient goes through a convolution or a pooling; "
                "freeze the layers up to the last of those with net.freeze"
            )
        return self._plan({**costs.inputs, "rate": rate}, {"cost": cost}, updates)
