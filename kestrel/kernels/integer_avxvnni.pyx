"""The integer kernels, compiled for avxvnni."""

include "integer.pxi"
