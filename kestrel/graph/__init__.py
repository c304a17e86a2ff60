"""The graph, its ops and gradients, and the passes and planner that turn it into instructions."""

from kestrel.graph import elementwise, structural

__all__ = ["elementwise", "structural"]  # importing them fills the op table
