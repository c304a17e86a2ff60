from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kestrel.core.optimizer import OptimizerState

class Field(IntEnum):
    RATE = 0
    DECAY = 1
    SHRINK = 2
    BETA1 = 3
    BETA2 = 4
    REST1 = 5
    REST2 = 6
    EPSILON = 7
    CORRECTION2 = 8
    DECAY_BIASES = 9
    BATCH = 10
    KEYS = 11

def write_records(state: OptimizerState, records: NDArray[np.int32], first: int, batch: int, count: int) -> None: ...
def take_back(state: OptimizerState, steps: int, moments_cleared: bool) -> int: ...
def end_epoch(state: OptimizerState, of_fit: bool) -> None: ...
def epoch_order(state: OptimizerState, count: int) -> dict[str, Any]: ...
