"""The integer kernels, compiled for avx512vnni."""

include "integer.pxi"
