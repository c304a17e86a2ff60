from enum import IntEnum
from typing import Final

MAX_STAGES: Final[int]
SETTINGS_HEADER: Final[int]

class Function(IntEnum):
    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    POWER = 4
    MAXIMUM = 5
    MINIMUM = 6
    GREATER = 7
    EQUAL = 8
    KEEP = 9
    DROP = 10
    SQRT = 11
    EXP = 12
    EXPM1 = 13
    LOG = 14
    LOG1P = 15
    TANH = 16
    ERF = 17
    TO_FLOAT = 18
    RELU = 19
    SIGMOID = 20
    LEAKY_RELU = 21
    ELU = 22
    SILU = 23
    GELU = 24
    RELU6 = 25
    HARD_SIGMOID = 26
    HARD_SWISH = 27
    SOFTPLUS = 28
    TANH_GRADIENT = 29
    SIGMOID_GRADIENT = 30

class Reduction(IntEnum):
    SUM = 0
    MAX = 1
    ARGMAX = 2
    NAN_FLAG = 3
    SOFTMAX = 4
    LOG_SOFTMAX = 5

class Layout(IntEnum):
    STRIDED = 0
    PANELS = 1
    TRANSPOSED_PANELS = 2

class Window(IntEnum):
    DEPTHWISE = 0
    MAX_POOL = 1
    MAX_POOL_GRADIENT = 2

class IntegerFunction(IntEnum):
    QUANTIZE = 0
    DEQUANTIZE = 1
    LOOKUP = 2
    FLIP = 3
    INTEGER_ADD = 4
    INTEGER_SOFTMAX = 5
    INTEGER_COPY = 6
    INTEGER_PRODUCT = 7
    INTEGER_DEPTHWISE = 8
    INTEGER_MAX_POOL = 9

class Rule(IntEnum):
    DESCENT = 0
    MOMENTUM = 1
    NESTEROV = 2
    ADAM = 3

def available() -> list[str]: ...
def isa() -> str: ...
def use(name: str, integer: str | None = None) -> None: ...
def integer_available() -> list[str]: ...
def integer_isa() -> str: ...
def integer_geometry(name: str) -> tuple[int, int, int]: ...
def geometry(name: str) -> tuple[int, int, int]: ...
