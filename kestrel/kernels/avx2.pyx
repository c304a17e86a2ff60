"""The kernels, compiled with the avx2 shim."""

include "kernels.pxi"
