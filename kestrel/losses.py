"""Losses, as expressions of an output and a target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from kestrel import checks
from kestrel.core.feed import Domain
from kestrel.graph import shapes
from kestrel.graph.node import Node
from kestrel.graph.passes import source_of
from kestrel.graph.shapes import BATCH

Cost: TypeAlias = Callable[[Node, Node], Node]
HALF_A_LEVEL = 1 / 512  # of a quantized probability
CLASS_OUTPUTS = ("softmax", "log_softmax")


@dataclass(frozen=True)
class Huber:
    """Half the squared error up to `delta`, and growing linearly past it. The loss "huber" is Huber(1.0).

    >>> Huber(0.5)
    Huber(delta=0.5)
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        checks.real(self.delta, "delta", positive=True)

    def __call__(self, output: Node, target: Node) -> Node:
        error = abs(output - target)
        clipped = error.apply("minimum", float(self.delta))
        return clipped * (error - clipped * 0.5)


Loss: TypeAlias = str | Cost


def _before(output: Node, activation: str) -> Node:
    """The output as it is before that activation, if it ends with it, through any reshapes and transposes."""
    views = []
    node = output
    while node.op in ("reshape", "transpose"):
        views.append(node)
        node = node.inputs[0]
    if node.op != activation:
        return output
    node = node.inputs[0].apply("log_softmax") if activation == "softmax" and views else node.inputs[0]
    for view in reversed(views):
        node = node.apply(view.op, **view.attributes)
    return node


def _cross_entropy(output: Node, target: Node) -> Node:
    if not output.shape or output.shape[-1] in (1, BATCH) or source_of(output).op == "sigmoid":
        raise ValueError(
            "cross_entropy chooses one of several classes, from a softmax or linear output; for a single output or "
            "for sigmoid outputs use loss='binary_cross_entropy'"
        )
    logits = _before(output, "softmax")
    if source_of(output).op == "softmax" and logits is output:  # a slice of probabilities
        logits = output.apply("maximum", 1e-30).apply("log")
    return logits.apply("cross_entropy", target)


def _binary_cross_entropy(output: Node, target: Node) -> Node:
    logits = _before(output, "sigmoid")
    if logits is output and source_of(output).op in ("sigmoid", *CLASS_OUTPUTS):
        raise ValueError(
            "binary_cross_entropy needs a whole sigmoid or linear output; for softmax use loss='cross_entropy'"
        )
    return logits.apply("softplus") - logits * target


def _squared_error(output: Node, target: Node) -> Node:
    return (output - target) ** 2


COSTS: dict[str, Cost] = {
    "mse": _squared_error,
    "sse": _squared_error,
    "mae": lambda output, target: abs(output - target),
    "huber": Huber(),
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
}


def is_built_in(loss: Loss) -> bool:
    return isinstance(loss, str | Huber)


def scored(output: Node) -> Node:
    """The output as losses take it. Quantized probabilities become an activation of logits again, with no zeros."""
    if output.op != "probabilities":
        return output
    floor = HALF_A_LEVEL / shapes.size(output.shape[-1:]) if output.attributes["exclusive"] else HALF_A_LEVEL
    logits = output.apply("maximum", floor).apply("log")
    if output.attributes["exclusive"]:
        return logits.apply("softmax")
    return (logits - (1 - output).apply("maximum", floor).apply("log")).apply("sigmoid")


def default(output: Node) -> str:
    activation = source_of(scored(output)).op
    if activation in CLASS_OUTPUTS:
        return "cross_entropy"
    return "binary_cross_entropy" if activation == "sigmoid" else "mse"


def costs(loss: Loss, output: Node, target: Node) -> Node:
    """The costs that the loss is the mean or the sum of."""
    result = (loss if callable(loss) else checks.choice(loss, "loss", COSTS))(output, target)
    if not isinstance(result, Node) or result.eager:
        raise TypeError(
            f"a custom loss must return an expression of its output and target, got {type(result).__name__}; "
            "use Python's operators and Kestrel's functions, such as ks.log"
        )
    return result


def domain(loss: Loss, output: Node) -> Domain:
    """What the targets may be."""
    if loss == "cross_entropy" or (output.op == "softmax" and is_built_in(loss)):
        return Domain.CLASSES
    return Domain.PROBABILITY if loss == "binary_cross_entropy" else Domain.REAL


def hits(loss: Loss, output: Node, target: Node) -> Node | None:
    """Ones where a classifier is right, or None if this is no classifier."""
    if domain(loss, output) == Domain.CLASSES:
        chosen, wanted = (node.apply("argmax").apply("to_float") for node in (output, target))
        return chosen.apply("equal", wanted)
    is_probability = source_of(output).op == "sigmoid"
    if is_probability or loss == "binary_cross_entropy":
        return output.apply("greater", 0.5 * is_probability).apply("equal", target.apply("greater", 0.5))
    return None


def describe(loss: Loss) -> Any:
    """The loss as JSON. A custom one is code, which a file never holds, so it is only marked."""
    return loss if isinstance(loss, str) else {"huber": float(loss.delta)} if isinstance(loss, Huber) else "custom"


def restore(description: Any) -> Loss:
    if isinstance(description, dict):
        return Huber(description["huber"])
    checks.choice(description, "loss", {**COSTS, "custom": None})
    return str(description)
