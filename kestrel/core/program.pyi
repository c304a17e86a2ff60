from enum import IntEnum
from typing import Final, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Buffer, disjoint_base

from kestrel.core.arena import Arena, Piece

MAX_PORTS: Final[int]
OPERANDS: Final[int]
TABLES: Final[int]

class Kind(IntEnum):
    MAP = 0
    COPY = 1
    REDUCE = 2
    PRODUCT = 3
    LEARN = 4
    UPDATE = 5
    WINDOW = 6
    INTEGER = 7
    NOISE = 8
    ROW_COUNT = 9

class Base(IntEnum):
    NOWHERE = 0
    WEIGHTS = 1
    CONSTANTS = 2
    SCRATCH = 3
    PORTS = 4

class Dimension(IntEnum):
    M = 0
    N = 1
    K = 2
    LOOPS = 3

@final
class Code:
    def __new__(cls, encoded: object) -> Code: ...
    @property
    def rows(self) -> int: ...
    def program_bytes(self, slots: int, borrows: bool = False) -> int: ...

@final
class Weights:
    def __new__(cls, piece: Piece) -> Weights: ...
    @property
    def piece(self) -> Piece: ...
    def read(self, *pieces: Piece) -> list[NDArray[np.uint8]]: ...
    def write(self, data: Buffer | NDArray[np.uint8]) -> None: ...

@disjoint_base
class Program:
    def __init__(
        self, code: Code, weights: Weights, arena: Arena, slots: int, lender: Program | None = None
    ) -> None: ...
