"""Vector kernels, written once and compiled for each instruction set."""
