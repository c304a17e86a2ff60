"""Optimizers and learning-rate schedules. They are settings; the moments live with the network that they train."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kestrel import checks
from kestrel.core.optimizer import Decay
from kestrel.kernels.table import Rule

LARGEST = 1e30  # for a coefficient, so that it stays finite in float32 after Adam's bias correction
SMALLEST_EPSILON = 1e-30  # keeps Adam's divisor from being flushed to zero


class _Settings:
    """Prints, saves and restores as its constructor's arguments, and never changes once it is made."""

    def _set(self, **values: Any) -> None:
        vars(self).update(values)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} cannot be changed; pass a new one to fit, or use a schedule")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def describe(self) -> dict[str, Any]:
        values = {name: v.describe() if isinstance(v, _Settings) else v for name, v in vars(self).items()}
        return {"kind": type(self).__name__, **values}


class StepDecay(_Settings):
    """Multiplies the rate by `factor` after every `every` epochs.

    >>> SGD(0.1, schedule=StepDecay(every=10, factor=0.5)).schedule
    StepDecay(every=10, factor=0.5)
    """

    every: int
    factor: float

    def __init__(self, every: int, factor: float = 0.1) -> None:
        self._set(every=checks.whole(every, "every"), factor=checks.real(factor, "factor", positive=True, below=1))


class CosineDecay(_Settings):
    """Lowers the rate at each step along half a cosine, to `final` times its first value after `epochs`.

    >>> Adam(3e-3, schedule=CosineDecay(epochs=8)).schedule
    CosineDecay(epochs=8, final=0.0)
    """

    epochs: int
    final: float

    def __init__(self, epochs: int, final: float = 0.0) -> None:
        self._set(epochs=checks.whole(epochs, "epochs"), final=checks.real(final, "final", below=1))


Schedule = StepDecay | CosineDecay | None


class Optimizer(_Settings):
    """What all optimizers take. `clip_norm` scales the gradients down when their joint L2 norm exceeds it."""

    learning_rate: float
    weight_decay: float
    decay_biases: bool
    clip_norm: float | None
    schedule: Schedule

    def __init__(
        self, learning_rate: float, weight_decay: float, decay_biases: bool, clip_norm: float | None, schedule: Schedule
    ) -> None:
        if not isinstance(schedule, Schedule):
            raise TypeError(
                f"schedule must be a StepDecay, a CosineDecay, or None for a constant rate; got {schedule!r}"
            )
        self._set(
            learning_rate=checks.real(learning_rate, "learning_rate", below=LARGEST),
            weight_decay=checks.real(weight_decay, "weight_decay", below=LARGEST),
            decay_biases=bool(decay_biases),
            clip_norm=None if clip_norm is None else checks.real(clip_norm, "clip_norm", positive=True),
            schedule=schedule,
        )

    def native(self) -> dict[str, float]:
        """The settings of the native optimizer: plain descent, which subclasses build on."""
        decay, span, factor = Decay.CONSTANT, 1, 1.0
        if isinstance(self.schedule, StepDecay):
            decay, span, factor = Decay.STEPWISE, self.schedule.every, self.schedule.factor
        elif isinstance(self.schedule, CosineDecay):
            decay, span, factor = Decay.COSINE, self.schedule.epochs, self.schedule.final
        return {
            **dict.fromkeys(("beta1", "beta2", "epsilon", "decoupled_decay"), 0),
            **{"rule": Rule.DESCENT, "rate": self.learning_rate, "coupled_decay": self.weight_decay},
            **{"decay": decay, "span": min(span, 2**62), "factor": factor, "decay_biases": self.decay_biases},
        }


class SGD(Optimizer):
    """Gradient descent, with momentum and weight decay as PyTorch defines them.

    >>> SGD(0.01, momentum=0.9).momentum
    0.9
    """

    momentum: float
    nesterov: bool

    def __init__(
        self,
        learning_rate: float = 0.01,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        decay_biases: bool = True,
        clip_norm: float | None = None,
        schedule: Schedule = None,
    ) -> None:
        super().__init__(learning_rate, weight_decay, decay_biases, clip_norm, schedule)
        self._set(momentum=checks.real(momentum, "momentum", below=1), nesterov=bool(nesterov))

    def native(self) -> dict[str, float]:
        rule = Rule.DESCENT if not self.momentum else Rule.NESTEROV if self.nesterov else Rule.MOMENTUM
        return super().native() | {"rule": rule, "beta1": self.momentum}


class Adam(Optimizer):
    """Adam. Weight decay is added to the gradient, as an L2 penalty; see AdamW for the other kind.

    >>> Adam(1e-3, clip_norm=1.0).beta1
    0.9
    """

    beta1: float
    beta2: float
    epsilon: float
    DEFAULT_DECAY = 0.0

    def __init__(
        self,
        learning_rate: float = 1e-3,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float | None = None,
        decay_biases: bool = True,
        clip_norm: float | None = None,
        schedule: Schedule = None,
    ) -> None:
        super().__init__(
            learning_rate,
            self.DEFAULT_DECAY if weight_decay is None else weight_decay,
            decay_biases,
            clip_norm,
            schedule,
        )
        self._set(
            beta1=checks.real(beta1, "beta1", below=1),
            beta2=checks.real(beta2, "beta2", below=1),
            epsilon=checks.real(epsilon, "epsilon", positive=True, below=LARGEST),
        )

    def native(self) -> dict[str, float]:
        epsilon = max(self.epsilon, SMALLEST_EPSILON)
        return super().native() | {"rule": Rule.ADAM, "beta1": self.beta1, "beta2": self.beta2, "epsilon": epsilon}


class AdamW(Adam):
    """Adam, with each weight also shrunk by the rate times `weight_decay` at each step.

    >>> AdamW(1e-3).weight_decay
    0.01
    """

    DEFAULT_DECAY = 0.01

    def native(self) -> dict[str, float]:
        return super().native() | {"coupled_decay": 0, "decoupled_decay": self.weight_decay}


def restore(description: Mapping[str, Any]) -> Optimizer:
    """The optimizer that `describe` described."""

    def build(values: Mapping[str, Any], *kinds: type) -> Any:
        kind = checks.choice(values["kind"], "kind", {kind.__name__: kind for kind in kinds})
        return kind(**{name: value for name, value in values.items() if name != "kind"})

    schedule = description["schedule"] and build(description["schedule"], StepDecay, CosineDecay)
    optimizer: Optimizer = build({**description, "schedule": schedule}, SGD, Adam, AdamW)
    return optimizer
