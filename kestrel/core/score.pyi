from collections.abc import Sequence
from enum import IntEnum

from typing_extensions import disjoint_base

from kestrel.core.arena import Arena
from kestrel.core.feed import Feed
from kestrel.core.program import Code, Program, Weights

class Tally(IntEnum):
    SUMMED = 0
    AVERAGED = 1
    HITS = 2

@disjoint_base
class Scorer(Program):
    def __init__(
        self, code: Code, weights: Weights, arena: Arena, slots: int, terms: Sequence[tuple[Tally, int, int, bool]]
    ) -> None: ...
    @property
    def counts_hits(self) -> bool: ...
    def check(self, feed: Feed) -> None: ...
    def evaluate(self, feed: Feed) -> tuple[float, float | None]: ...
