from enum import IntEnum
from typing import final

from kestrel.core.program import Code

class Domain(IntEnum):
    REAL = 0
    NOT_NEGATIVE = 1
    PROBABILITY = 2
    CLASSES = 3

@final
class Feed:
    def __new__(
        cls, code: Code, names: tuple[str, ...], domains: tuple[Domain, ...], arrays: tuple[object, ...] | None = None
    ) -> Feed: ...
    @property
    def count(self) -> int: ...
