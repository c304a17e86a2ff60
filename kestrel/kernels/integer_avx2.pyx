"""The integer kernels, compiled for avx2."""

include "integer.pxi"
