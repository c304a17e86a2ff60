from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike, NDArray

from kestrel.core.program import Code, Program

def check_names(given: object, names: tuple[str, ...], role: str, all_needed: bool) -> int: ...
def count_rows(code: Code, arrays: list[NDArray[Any]], labels: tuple[str, ...]) -> int: ...

class Executor(Program):
    # Any: a network with several outputs gives a tuple of arrays.
    def predict(
        self, x: ArrayLike | Mapping[str, ArrayLike], out: NDArray[Any] | None = None
    ) -> NDArray[Any] | Any: ...
    def _predict_several(self, x: ArrayLike | Mapping[str, ArrayLike], out: NDArray[Any] | None) -> Any: ...
    def _port_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]: ...
    def run(
        self, inputs: Mapping[str, ArrayLike], out: dict[str, NDArray[Any]] | None = None
    ) -> dict[str, NDArray[Any]]: ...
