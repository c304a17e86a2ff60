"""The kernels, compiled with the scalar shim."""

include "kernels.pxi"
