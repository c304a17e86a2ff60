"""Checks backprop against finite differences.

Differences in float32 are too noisy to expose a small error, so they are taken on the graph in float64. A nudge that
crosses a kink would measure a blend of two slopes, so every branch is held to the side that the executor took.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from kestrel import checks
from kestrel.core.feed import Domain
from kestrel.core.program import MAX_PORTS
from kestrel.core.score import Tally
from kestrel.graph import compiler, passes, reference, shapes
from kestrel.graph.node import Array, Node, topological_order
from kestrel.graph.plan import Roots
from kestrel.model import Model
from kestrel.network import Data, Losses, Network
from kestrel.objective import Costs

NUDGE = 1e-6  # in float64, curvature then errs by about 1e-12 and rounding by 1e-10 of the cost
NOISE_MARGIN = 10  # times the change that rounding alone makes to a gradient, within which errors do not count
FLOOR = 1e-8  # nor do errors below this, which the differences themselves can make
ROUNDING = 2**-24  # the most that float32 changes a result by, relative to it
TRIALS = 4  # of random rounding; in any one, the errors may happen to cancel
COMPARISONS = ("equal", "greater")  # rounding must not turn them, as it would a tie

Slope = Callable[[Node, Array], float]
Probe = tuple[tuple[int, ...] | None, float, float]  # a position, and the slope there by backprop and by differences


class GradientReport(NamedTuple):
    """An error is relative to the largest gradient in its parameter. A report is true if it is `ok`."""

    ok: bool
    max_error: float
    parameter: str  # the worst one, such as "dense0.weight"
    position: tuple[int, ...] | None  # of the worst entry, or None for a random direction through all of them
    backprop: float
    finite_difference: float

    def __bool__(self) -> bool:
        return self.ok


def _as_planned(node: Node, array: Array, domain: Domain, rows: int) -> Array:
    """Data that the feed has accepted, as the plan sees it."""
    shape, values = shapes.at(node.shape, rows), array.astype(np.float32).astype(np.float64)
    if domain == Domain.CLASSES and values.size < shapes.size(shape):
        values = values.reshape(-1, 1) == np.arange(shape[-1])
    return values.reshape(shape).astype(np.float64)


def _conditions(
    model: Model, costs: Costs, order: list[Node], values: Mapping[Node, Array], rows: int
) -> dict[Node, Array]:
    branches = [node for node in order if node.op in reference.BRANCHES]
    inputs = {name: values[node] for name, node in costs.inputs.items()}
    found: dict[Node, Array] = {}
    at_once = MAX_PORTS - len(inputs)
    for start in range(0, len(branches), at_once):
        chosen = branches[start : start + at_once]
        names, roots = [str(i) for i in range(len(chosen))], Roots([node.inputs[1] for node in chosen])
        code = compiler.make_code(compiler.make_plan(costs.inputs, names, roots, model.layout, model.target, rows))
        found.update(zip(chosen, compiler.make_executor(code, model.weights).run(inputs).values(), strict=True))
    return found


def _slope_function(model: Model, costs: Costs, given: Mapping[Node, Array], rows: int) -> Slope:
    """A function from a parameter and a direction to the cost's central difference that way."""
    terms = passes.expand([cost for _, cost in costs.terms])
    order = topological_order(terms)
    base, conditions = dict(given), _conditions(model, costs, order, given, rows)
    reference.evaluate(order, base, rows, conditions)
    affected: dict[Node, list[Node]] = {}

    def cost(parameter: Node, change: Array) -> float:
        values = base | {parameter: base[parameter] + change}
        reference.evaluate(affected[parameter], values, rows, conditions)
        tallies = zip(costs.terms, terms, strict=True)
        return float(sum(values[t].sum() if tally == Tally.SUMMED else values[t].mean() for (tally, _), t in tallies))

    def slope(parameter: Node, direction: Array) -> float:
        if parameter not in affected:
            reached = {parameter}
            reached.update(node for node in order if not reached.isdisjoint(node.inputs))
            affected[parameter] = [node for node in order if node in reached]
        return (cost(parameter, NUDGE * direction) - cost(parameter, -NUDGE * direction)) / (2 * NUDGE)

    return slope


def _roundings(
    gradients: list[Node], given: Mapping[Node, Array], rows: int, generator: np.random.Generator
) -> list[float]:
    """How much of each gradient float32 cannot know.

    Near a minimum, or where a parameter has no effect, a gradient is what is left of terms that cancel. So backprop
    runs in float64, and again with every result moved at random by as much as float32 would round it.
    """
    roots = passes.expand(gradients)
    order, exact = topological_order(roots), dict(given)
    reference.evaluate(order, exact, rows, {})
    conditions = {node: exact[node.inputs[1]] for node in order if node.op in reference.BRANCHES}
    changes = []
    with np.errstate(invalid="ignore"):
        for _ in range(TRIALS):
            values = dict(given)
            for node in order:
                reference.evaluate([node], values, rows, conditions)
                if node.op in COMPARISONS:
                    values[node] = exact[node]
                elif node.inputs and node.dtype == "float32":
                    values[node] = values[node] * (1 + ROUNDING * generator.uniform(-1, 1, values[node].shape))
            changes.append([np.abs(values[root] - exact[root]).max() for root in roots])
    return list(np.nan_to_num(np.max(changes, axis=0), posinf=0).tolist())


def _probes(
    parameter: Node, gradient: Array, slope: Slope, entries: int, generator: np.random.Generator
) -> list[Probe]:
    largest = np.argsort(-np.abs(gradient), axis=None)
    chosen = [*largest[: entries // 2], *generator.permutation(largest[entries // 2 :])[: entries - entries // 2]]
    direction = generator.choice([-1.0, 1.0], gradient.shape) / np.sqrt(gradient.size)
    found: list[Probe] = [(None, float((gradient * direction).sum()), slope(parameter, direction))]
    direction = np.zeros(gradient.shape)
    for flat in chosen:
        position = tuple(map(int, np.unravel_index(flat, gradient.shape)))
        direction[position] = 1
        found.append((position, float(gradient[position]), slope(parameter, direction)))
        direction[position] = 0
    return found


def _reports(name: str, probes: list[Probe], rounding: float, tolerance: float) -> Iterator[GradientReport]:
    noise = NOISE_MARGIN * rounding + FLOOR
    scale = max(abs(numeric) for _, _, numeric in probes) + noise / max(tolerance, 1e-12)
    for where, analytic, numeric in probes:
        error = float(np.nan_to_num(abs(analytic - numeric) / scale, nan=np.inf, posinf=np.inf))
        yield GradientReport(error <= tolerance, error, name, where, analytic, numeric)


def gradcheck(
    net: Network, x: Data, y: Data, *, loss: Losses = None, tolerance: float = 1e-3, entries: int = 64, seed: int = 0
) -> GradientReport:
    """Compare `net.gradients` with finite differences. The network is not changed.

    Each parameter is checked at up to `entries` entries, the largest and some at random, and along one random
    direction through all of them.

    >>> gradcheck(Network([3, 5, 2], seed=0), [[1, 2, 3]], [[0, 1]], loss="mse").ok
    True
    """
    from kestrel import training

    tolerance, entries = checks.real(tolerance, "tolerance"), checks.whole(entries, "entries")
    # The reference runs on the CPU, whichever device the gradients come from.
    model, generator = (net if net.device == "cpu" else net.to("cpu"))._model, np.random.default_rng(seed)
    objective = model.objective(loss, y)
    arrays, rows = training.as_arrays(model, objective, x, y, None)
    gradients = training.gradients(net._model, objective, arrays, rows, "backprop")
    if not gradients:
        raise ValueError("the network has no parameters to check")
    costs = Costs(model.graph, objective)
    data = zip(costs.inputs.values(), arrays, costs.domains, strict=True)
    arrays = tuple(_as_planned(node, array, domain, rows) for node, array, domain in data)
    parameters, weights = model.graph.parameters, model.layout.unpack(model.weights.read()[0])
    given = dict(zip(costs.inputs.values(), arrays, strict=True))
    given |= {node: w.astype(np.float64) for node, w in zip(parameters.values(), weights, strict=True)}
    slope = _slope_function(model, costs, given, rows)
    roundings = _roundings(costs.gradients(list(parameters.values())), given, rows, generator)
    reports = [
        report
        for (name, parameter), gradient, rounding in zip(parameters.items(), gradients, roundings, strict=True)
        for report in _reports(name, _probes(parameter, gradient, slope, entries, generator), rounding, tolerance)
    ]
    return max(reports, key=lambda report: report.max_error)
