from collections.abc import Callable
from typing import final

import numpy as np
from numpy.typing import NDArray

from kestrel.core.arena import Piece
from kestrel.core.backprop import Stepper
from kestrel.core.feed import Feed
from kestrel.core.score import Scorer

@final
class Epochs:
    def __new__(
        cls,
        stepper: Stepper,
        feed: Feed,
        scorer: Scorer | None,
        judged: Feed | None,
        best: Piece | None,
        shuffle: bool,
        patience: int,
        report: Callable[[float, float], object] | None,
    ) -> Epochs: ...
    @property
    def done(self) -> int: ...
    @property
    def out_of_patience(self) -> bool: ...
    @property
    def best_epoch(self) -> int | None: ...
    def run(self, records: NDArray[np.float64], judge_first: bool) -> int: ...
    def restore_best(self) -> None: ...
