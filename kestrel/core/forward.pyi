from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike, NDArray

from kestrel.core.program import Program

class Executor(Program):
    # Any: a network with several outputs gives a tuple of arrays.
    def predict(
        self, x: ArrayLike | Mapping[str, ArrayLike], out: NDArray[Any] | None = None
    ) -> NDArray[Any] | Any: ...
    def _predict_several(self, x: ArrayLike | Mapping[str, ArrayLike], out: NDArray[Any] | None) -> Any: ...
    def run(
        self, inputs: Mapping[str, ArrayLike], out: dict[str, NDArray[Any]] | None = None
    ) -> dict[str, NDArray[Any]]: ...
