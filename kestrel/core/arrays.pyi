from typing import Any, Final

from numpy.typing import NDArray

MAX_RANK: Final[int]

def as_numbers(value: object, name: str) -> NDArray[Any]: ...
