"""Checks on the arguments of public functions."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def whole(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def real(value: Any, name: str, *, positive: bool = False, below: float = math.inf) -> float:
    """A finite number from 0 up."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= float(value) < below or (positive and value == 0):
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be {'above' if positive else 'at least'} 0 and {limit}, got {value}")
    return float(value)


def choice(value: Any, name: str, choices: Mapping[str, T]) -> T:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return choices[value]
