from collections.abc import Mapping
from enum import IntEnum
from typing import final

from kestrel.core.arena import Arena, Piece

class Decay(IntEnum):
    CONSTANT = 0
    STEPWISE = 1
    COSINE = 2

def moment_count(rule: int) -> int: ...
def state_bytes(rule: int, weight_bytes: int) -> int: ...

@final
class OptimizerState:
    def __new__(cls, settings: Mapping[str, float], weight_bytes: int, arena: Arena) -> OptimizerState: ...
    @property
    def piece(self) -> Piece: ...
