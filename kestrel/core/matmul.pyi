from typing import Literal, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kestrel.core.matrix import Matrix

_Method: TypeAlias = Literal["auto", "naive", "blocked", "simd"]
_Out = TypeVar("_Out", Matrix, NDArray[np.float32])

@overload
def matmul(  # type: ignore[overload-overlap]
    a: Matrix,
    b: ArrayLike,
    out: None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    method: _Method = "auto",
) -> Matrix: ...
@overload
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    out: None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    method: _Method = "auto",
) -> NDArray[np.float32]: ...
@overload
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    out: _Out,
    transpose_a: bool = False,
    transpose_b: bool = False,
    method: _Method = "auto",
) -> _Out: ...
