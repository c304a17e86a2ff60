"""The kernels, compiled with the neon shim."""

include "kernels.pxi"
