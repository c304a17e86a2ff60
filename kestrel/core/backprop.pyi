from collections.abc import Callable, Sequence
from typing import Any, final

from typing_extensions import disjoint_base

from kestrel.core.arena import Arena
from kestrel.core.feed import Feed
from kestrel.core.optimizer import OptimizerState
from kestrel.core.program import Code, Weights
from kestrel.core.score import Scorer, Tally

@disjoint_base
class Stepper(Scorer):
    def __init__(
        self,
        code: Code,
        weights: Weights,
        arena: Arena,
        slots: int,
        terms: Sequence[tuple[Tally, int, int, bool]],
        nudged: Sequence[tuple[int, int, int, int]],
        state: OptimizerState | None,
    ) -> None: ...
    def differentiate(self, feed: Feed) -> memoryview: ...

@final
class Trainer:
    def __new__(
        cls,
        stepper: Stepper,
        feed: Feed,
        arrange: Callable[[Any, Any, Any], tuple[object, ...]],
        keys: tuple[tuple[str, ...], ...] | None,
    ) -> Trainer: ...
    def __call__(self, x: object, y: object, sample_weight: object = None) -> float: ...
