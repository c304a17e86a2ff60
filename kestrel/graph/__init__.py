"""The graph, its ops and gradients, and the passes and planner that turn it into instructions."""

from kestrel.graph import convolution, elementwise, integer, modes, structural

__all__ = ["convolution", "elementwise", "integer", "modes", "structural"]  # importing them fills the op table
