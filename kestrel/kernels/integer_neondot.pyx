"""The integer kernels, compiled for neondot."""

include "integer.pxi"
