"""Weights as int8, with a step for each column."""

import numpy as np

from kestrel.graph.node import Array

TOP = 127  # the level of a column's largest weight
TOLERANCE = 2e-4  # in steps; float32 errs by a tenth of this at the top level
PROBED_ROWS = 16  # enough to rule out nearly every wrong grid before all the rows are tried


def _on_steps(weights: Array, steps: Array) -> Array:
    levels = weights / steps
    return np.asarray(((np.abs(levels - np.rint(levels)) < TOLERANCE) & (levels < TOP + 0.5)).all(0))


def on_grid(weights: Array, least: Array, rounding: bool) -> tuple[Array, Array] | None:
    """The levels of a matrix, and each column's step, which is at least `least`.

    Weights that were int8 already keep their exact values: their grid is found by trying each level for the largest.
    Others are rounded if `rounding`, and otherwise there is no result.
    """
    largest = np.abs(weights).max(0)
    steps = np.maximum(largest / TOP, least)
    lost = np.flatnonzero((largest / TOP > least) & ~_on_steps(weights, steps))
    for level in (TOP + 1, *range(TOP - 1, 0, -1)):
        trial = largest[lost] / level
        found = _on_steps(weights[:PROBED_ROWS, lost], trial)
        found[found] = _on_steps(weights[:, lost[found]], trial[found])
        steps[lost[found]], lost = trial[found], lost[~found]
    if len(lost) and not rounding:
        return None
    return np.rint(weights / steps).astype(np.int8), steps
