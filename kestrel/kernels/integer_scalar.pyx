"""The integer kernels, compiled for scalar."""

include "integer.pxi"
