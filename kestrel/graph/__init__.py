"""The graph, its ops and gradients, and the passes and planner that turn it into instructions."""

from kestrel.graph import convolution, elementwise, modes, structural

__all__ = ["convolution", "elementwise", "modes", "structural"]  # importing them fills the op table
