"""Runs a graph on sample rows, to see the range of each value and the error of its quantized form."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kestrel.core.arrays import as_numbers
from kestrel.graph import compiler, shapes
from kestrel.graph.node import Array, Node, apply, topological_order
from kestrel.graph.plan import Roots
from kestrel.graph.storage import WeightLayout

# A row's stray is how far it lies from the median, in units of what TYPICAL_SHARE of the rows keep within.
TYPICAL_SHARE = 0.9
# The strays at which the ranges may stop. A row within the first always counts; one past the last would leave the
# typical rows a single level.
STRAY_LIMITS = (3, 6, 12, 24, 48, 96, 192)
CHUNK_ELEMENTS = 2**22  # of the samples that are converted at once


def _strays(low: Array, high: Array, judges: Array) -> Array:
    """For each row, from its extremes. The rows `judges` say what is typical."""
    centre = np.median((low[judges] + high[judges]) / 2)
    reach = np.nan_to_num(np.maximum(high - centre, centre - low), nan=np.inf, posinf=np.inf)
    moving = reach[judges][reach[judges] > 0]
    if not len(moving):
        return np.where(reach > 0, np.inf, 0)
    return np.asarray(reach / np.quantile(moving, TYPICAL_SHARE, method="lower"))


class Samples:
    """Rows for each input, with the rows first. For a graph with no batch axis, a row is a whole input."""

    def __init__(self, inputs: Mapping[str, Node], given: Any) -> None:
        if not isinstance(given, Mapping) and len(inputs) == 1:
            given = dict.fromkeys(inputs, given)
        if not isinstance(given, Mapping) or set(given) != set(inputs):
            raise ValueError(f"samples must be a dict with the keys {list(inputs)}")
        self.inputs, self.batched = inputs, any(node.batch_axis is not None for node in inputs.values())
        self.arrays: dict[str, Array] = {}
        self.shared: dict[str, Array] = {}  # inputs that all the rows of a batch have in common
        for name, node in inputs.items():
            array = as_numbers(given[name], f"the samples of {name!r}")
            expected = node.shape if self.batched else (shapes.BATCH, *node.shape)
            axis = shapes.batch_axis(expected)
            rows = array.shape[axis] if axis is not None and array.ndim == len(expected) else 1
            if array.shape != shapes.at(expected, rows) or not rows:
                raise ValueError(
                    f"the samples of {name!r} have shape {array.shape}, but must have {expected}, n from 1 up"
                )
            if axis is None:
                self.shared[name] = array
            else:
                self.arrays[name] = np.moveaxis(array, axis, 0)
        counts = {len(array) for array in self.arrays.values()}
        if len(counts) > 1:
            raise ValueError(f"the samples must have as many rows for each input, got {sorted(counts)}")
        self.count = counts.pop()
        self.rows = np.arange(self.count)  # those in use
        self._input_strays = np.max([_strays(*self._extremes(name), self.rows) for name in self.arrays], axis=0)

    def _extremes(self, name: str) -> tuple[Array, Array]:
        array = self.arrays[name]
        axes = tuple(range(1, array.ndim))
        low, high = array.min(axes).astype(np.float64), array.max(axes).astype(np.float64)
        broken = np.flatnonzero(~(np.maximum(-low, high) <= np.finfo(np.float32).max))
        if len(broken):
            raise ValueError(f"row {broken[0]} of the samples of {name!r} is not finite")
        return low, high

    def choices(self, values: Sequence[Node]) -> list["Samples"]:
        """Sets of rows that the ranges might cover: the typical ones, and then with ever farther ones added.

        A row may stray at an input, or in these values: a normaliser can make much of a small feature.
        """
        strays = self._input_strays
        typical = np.flatnonzero(strays <= max(STRAY_LIMITS[0], strays.min()))
        if values:
            table = self.by_row([x for value in values for x in (-value, value)], "max")
            for negated_low, high in table.T.reshape(len(values), 2, -1):
                if np.isfinite([negated_low[typical], high[typical]]).all():
                    strays = np.maximum(strays, _strays(-negated_low, high, typical))
        within = [np.flatnonzero(strays <= max(limit, strays.min())) for limit in STRAY_LIMITS]
        return [self._with(rows) for rows in {len(rows): rows for rows in within}.values()]

    def _with(self, rows: Array) -> "Samples":
        chosen = copy.copy(self)
        chosen.rows = rows
        return chosen

    def _batches(self, rows: Array) -> Iterator[dict[str, Array]]:
        width = sum(array[0].size for array in self.arrays.values())
        for chunk in (
            np.array_split(rows, min(len(rows), len(rows) * width // CHUNK_ELEMENTS + 1)) if self.batched else rows
        ):
            yield self.shared | {
                name: np.moveaxis(array[chunk], 0, self.inputs[name].batch_axis or 0) if self.batched else array[chunk]
                for name, array in self.arrays.items()
            }

    def others(self) -> "Samples":
        """The rows that are not in use."""
        return self._with(np.setdiff1d(np.arange(self.count), self.rows))

    def thinned(self, most: int) -> "Samples":
        """Up to `most` of the rows, evenly spaced."""
        return self._with(self.rows[:: -(-len(self.rows) // most)])

    def by_row(self, values: Sequence[Node], reduction: str) -> Array:
        """The "max" or "sum" of each value, in a column of its own, for each row."""
        return np.concatenate(list(self._tables(values, reduction)))

    def measure(self, values: Sequence[Node], reduction: str) -> Array:
        """The "max" or "sum" of each value over all of the rows."""
        combine = np.max if reduction == "max" else np.sum
        return np.asarray(combine([combine(part, axis=0) for part in self._tables(values, reduction)], axis=0))

    def _tables(self, values: Sequence[Node], reduction: str) -> Iterator[Array]:
        """For some of the rows at a time: the reduction of each value, in a column of its own."""
        columns = []
        for value in values:
            by_row = (
                value.reshape(1, -1)
                if value.batch_axis is None
                else value.moveaxis(value.batch_axis, 0).reshape(shapes.BATCH, -1)
            )
            columns.append(by_row.apply(reduction, axis=1).broadcast_to((shapes.BATCH if self.batched else 1, 1)))
        table, target = apply("concatenate", *columns, axis=1), compiler.cpu_target()
        plan = compiler.make_plan(
            self.inputs,
            ["table"],
            Roots([table]),
            WeightLayout((), (), target),
            target,
            compiler.tile_rows(topological_order([table])),
        )
        executor = compiler.make_executor(compiler.make_code(plan), slots=compiler.slot_count())
        return (executor.run(batch)["table"].astype(np.float64) for batch in self._batches(self.rows))
