"""The kernels, compiled with the avx512 shim."""

include "kernels.pxi"
