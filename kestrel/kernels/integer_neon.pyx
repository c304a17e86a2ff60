"""The integer kernels, compiled for neon."""

include "integer.pxi"
