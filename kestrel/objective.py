"""A network's graph with its losses attached, planned for scoring, for gradients or for training."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from kestrel import checks, losses
from kestrel.core.feed import Domain
from kestrel.core.score import Tally
from kestrel.graph import shapes
from kestrel.graph.autodiff import backpropagate
from kestrel.graph.back_end import BackEnd
from kestrel.graph.model import Graph, mixes_rows
from kestrel.graph.modes import for_training
from kestrel.graph.node import Node, apply, topological_order
from kestrel.graph.plan import Roots
from kestrel.graph.storage import WeightLayout
from kestrel.losses import Loss
from kestrel.optimizers import LARGEST


class Objective(NamedTuple):
    """The loss of each output that has targets; the cost is their sum."""

    losses: tuple[tuple[str, Loss], ...]
    weighted: bool = False
    class_weight: tuple[float, ...] | None = None


class Task(NamedTuple):
    """What to plan. It is the key under which the plan is kept."""

    objective: Objective
    rows: int
    kind: Literal["score", "gradients", "train"]
    parameters: tuple[str, ...] = ()  # to differentiate
    finite_difference: bool = False
    clip_norm: float | None = None

    @property
    def keeps(self) -> bool:
        """A custom loss is traced at each call, since the variables that it reads may have changed."""
        return all(losses.is_built_in(loss) for _, loss in self.objective.losses)


def _by_class(graph: Graph, given: Any, count: int) -> tuple[float, ...]:
    if isinstance(given, Mapping):
        labels = graph.classes or range(count)
        if not set(given) <= set(labels):
            raise ValueError(f"class_weight has the labels {list(given)}, but the classes are {list(labels)!s:.200}")
        given = [given.get(label, 1) for label in labels]
    if np.ndim(given) != 1:
        raise TypeError(f"class_weight must be a weight for each class, or a dict from label to weight; got {given!r}")
    return tuple(checks.real(weight, "each class weight", below=LARGEST) for weight in given)


def choose(graph: Graph, last: Mapping[str, Loss], loss: Any, y: Any, weighted: bool, class_weight: Any) -> Objective:
    """With no loss named, an output keeps the one that it `last` trained with, or gets the one that suits it."""
    outputs = graph.outputs
    real = [name for name, node in outputs.items() if node.dtype == "float32"]
    names = list(y if isinstance(y, Mapping) else loss if isinstance(loss, Mapping) else real)
    for name in [*names, *(loss if isinstance(loss, Mapping) else ())]:
        checks.choice(name, "a key of y or of loss", outputs)
    chosen = []
    for name in sorted(names, key=list(outputs).index):
        named = loss.get(name) if isinstance(loss, Mapping) else loss
        if named is None and last.get(name) == "custom":
            raise ValueError("this network was trained with a custom loss, which is not saved; pass it as loss=")
        if named is not None and not callable(named):
            checks.choice(named, "loss", losses.COSTS)
        chosen.append((name, last.get(name, losses.default(outputs[name])) if named is None else named))
    if not chosen:
        raise ValueError(f"y names no output; the network has {list(outputs)}")
    if class_weight is not None:
        class_weight = _by_class(graph, class_weight, max(shapes.size(outputs[chosen[0][0]].shape[-1:]), 2))
    return Objective(tuple(chosen), weighted, class_weight)


def _class_weights(weights: tuple[float, ...], loss: Loss, output: Node, target: Node) -> Node:
    by_label = losses.domain(loss, output) == Domain.CLASSES
    if not by_label and losses.hits(loss, output, target) is None:
        raise ValueError("class_weight needs a classifier; for other networks use sample_weight")
    classes = shapes.length(output.shape[-1]) if by_label else 2
    if len(weights) != classes:
        raise ValueError(f"class_weight is for {len(weights)} classes, but the network has {classes}")
    return (target * weights).sum(-1, keepdims=True) if by_label else target * (weights[1] - weights[0]) + weights[0]


def _adds_up(cost: Node) -> bool:
    """Whether the costs of tiles give the cost of the whole: it is a multiple of a sum or mean of each row's costs."""
    counts = 0
    while cost.batch_axis is None and cost.op in ("sum", "reshape", "multiply", "divide"):
        if cost.op == "multiply" and cost.inputs[0].op == "constant":
            cost = cost.inputs[1]
            continue
        factor = [node.op for node in topological_order(cost.inputs[1:])]
        if not {*factor} <= {"constant", "multiply", *["row_count"] * (cost.op == "divide")}:
            break
        cost, counts = cost.inputs[0], counts + factor.count("row_count")
    by_row = not any(mixes_rows(node) or node.op == "row_count" for node in topological_order([cost]))
    return by_row and cost.batch_axis is not None and counts <= 1


class Costs:
    """The inputs that an objective needs, in the order that `arrange` gives their arrays, and its cost terms."""

    def __init__(self, graph: Graph, objective: Objective, trained: Sequence[Node] = (), rows: int = 1) -> None:
        several = len(graph.inputs) > 1
        self.inputs = {f"x[{name!r}]" if several else "x": node for name, node in graph.inputs.items()}
        self.domains = [Domain.REAL] * len(self.inputs)
        self.terms: list[tuple[Tally, Node]] = []
        self.hits: Node | None = None
        outputs = [losses.scored(graph.outputs[name]) for name, _ in objective.losses]
        outputs, self.assignments = for_training(outputs, set(trained), rows) if trained else (outputs, [])
        row_weight = Node("input", (), {}, (shapes.BATCH,))
        for (name, loss), output in zip(objective.losses, outputs, strict=True):
            if output.dtype != "float32":
                raise ValueError(f"output {name!r} holds {output.dtype}, which has no gradient; name another in y")
            target = Node("input", (), {}, output.shape)
            self.inputs[f"y[{name!r}]" if len(graph.outputs) > 1 else "y"] = target
            self.domains.append(losses.domain(loss, output))
            cost = losses.costs(loss, output, target)
            reduced = output.batch_axis is not None and cost.batch_axis is None
            if cost.batch_axis is None and (objective.weighted or objective.class_weight is not None):
                raise ValueError(
                    "weights need a cost for each row; let the loss return its costs without reducing them"
                )
            if objective.class_weight is not None:
                weights = _class_weights(objective.class_weight, loss, output, target)
                cost = cost * weights.reshape(weights.shape[: len(cost.shape)])
            if objective.weighted:
                cost = cost * row_weight.reshape([dim if dim == shapes.BATCH else 1 for dim in cost.shape])
            summed = loss == "sse" or (reduced and all(node.op != "row_count" for node in topological_order([cost])))
            self.terms.append((Tally.SUMMED if summed else Tally.AVERAGED, cost))
            if self.hits is None:
                self.hits = losses.hits(loss, output, target)
        if objective.weighted:
            self.inputs["sample_weight"] = row_weight
            self.domains.append(Domain.NOT_NEGATIVE)
        known = {*self.inputs.values(), *graph.parameters.values()}
        for node in topological_order([cost for _, cost in self.terms]):
            if node.op in ("input", "parameter") and node not in known:
                raise ValueError(f"the loss uses {node}, which is not part of the network")

    def gradients(self, parameters: Sequence[Node]) -> list[Node]:
        seeds: dict[Node, Node] = {}
        for tally, cost in self.terms:
            seed = Node.constant(1 if tally == Tally.SUMMED else 1 / shapes.size(cost.shape))
            if tally == Tally.AVERAGED and cost.batch_axis is not None:
                seed = seed / apply("row_count")
            seed = seed.broadcast_to(cost.shape)
            seeds[cost] = seeds[cost] + seed if cost in seeds else seed
        found = backpropagate(seeds, set(parameters).__contains__)
        return [found[p] if p in found else Node.constant(0).broadcast_to(p.shape) for p in parameters]


def _clipped(gradients: Sequence[Node], limit: float) -> list[Node]:
    """As PyTorch's clip_grad_norm_."""
    norm = functools.reduce(operator.add, [(g * g).reshape(-1).sum() for g in gradients]).apply("sqrt")
    scale = (limit / (norm + 1e-6)).apply("minimum", 1)
    return [g * scale for g in gradients]


class Planned:
    """The code for a task, and where in its scratch the costs and gradients lie."""

    def __init__(self, graph: Graph, layout: WeightLayout, back_end: BackEnd, task: Task) -> None:
        self._back_end = back_end
        parameters = [graph.parameters[name] for name in task.parameters]
        costs = Costs(graph, task.objective, parameters if task.kind == "train" else (), task.rows)
        terms = [*costs.terms, (Tally.HITS, costs.hits)] if task.kind == "score" and costs.hits else costs.terms
        if task.finite_difference:
            gradients = [Node("slot", (), {}, parameter.shape) for parameter in parameters]
        else:
            gradients = costs.gradients(parameters)
        updates = []
        if task.kind == "train":
            applied = _clipped(gradients, task.clip_norm) if task.clip_norm else gradients
            updates = [
                Node("update", (parameter, gradient), {"in_panels": parameter in layout.matrices}, ())
                for parameter, gradient in zip(parameters, applied, strict=True)
            ][::-1]
        kept = gradients if task.finite_difference or task.kind == "gradients" else []
        roots = Roots((), [node for _, node in terms], kept, updates + costs.assignments)
        tallies = [tally for tally, _ in terms]
        self.plan, self.code = back_end.compile(costs.inputs, (), roots, layout, task.rows, tallies)
        self.adds_up = all(_adds_up(cost) for _, cost in costs.terms)
        self.names, self.domains = tuple(costs.inputs), tuple(costs.domains)
        self.terms = [
            (tally, buffer.offset, shapes.size(node.shape), node.batch_axis is not None)
            for (tally, node), buffer in zip(terms, self.plan.costs, strict=True)
        ]
        self.nudged = []
        for parameter, gradient in zip(parameters, self.plan.gradients if task.finite_difference else (), strict=False):
            buffer, panels = layout.places[parameter]
            self.nudged.append((buffer.offset, panels.rows, panels.cols, gradient.offset))

    def feed(self, arrays: tuple[Any, ...], prefix: str = "") -> Any:
        return self._back_end.Feed(self.code, tuple(prefix + name for name in self.names), self.domains, arrays)


def _in_order(given: Any, names: Sequence[str], several: bool, role: str) -> list[Any]:
    if not isinstance(given, Mapping):
        if several:
            raise TypeError(f"{role} must be a dict with the keys {list(names)}, got {type(given).__name__}")
        return [given]
    if set(given) != set(names):
        raise ValueError(f"{role} has the keys {list(given)}, but {list(names)} were expected")
    return [given[name] for name in names]


def _class_indices(y: Any, classes: Sequence[object], role: str) -> Any:
    """One label a row becomes the index of its class. Rows of probabilities stay as they are."""
    labels = np.asarray(y)
    if labels.shape[1:] not in ((), (1,)):
        return y
    index = {label: i for i, label in enumerate(classes)}
    try:
        return np.reshape([index[label] for label in labels.ravel().tolist()], labels.shape)
    except KeyError as error:
        raise ValueError(f"{role} holds the label {error}, but the network's classes are {classes!s:.200}") from None


def arrange(
    graph: Graph, objective: Objective, x: Any, y: Any, sample_weight: Any, prefix: str = ""
) -> tuple[Any, ...]:
    """A user's data in the order of the plan's inputs."""
    if objective.weighted != (sample_weight is not None):
        raise TypeError("a trainer takes sample_weight at every step if it was made with weighted=True, or else never")
    targets = _in_order(y, [name for name, _ in objective.losses], len(objective.losses) > 1, prefix + "y")
    return (
        *_in_order(x, list(graph.inputs), len(graph.inputs) > 1, prefix + "x"),
        *([_class_indices(target, graph.classes, prefix + "y") for target in targets] if graph.classes else targets),
        *[sample_weight] * objective.weighted,
    )
