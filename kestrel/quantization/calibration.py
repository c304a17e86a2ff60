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

# A row is an outlier if it strays from the median by over OUTLIER_FACTOR times what TYPICAL_SHARE of the rows do.
TYPICAL_SHARE = 0.9
OUTLIER_FACTOR = 3
CHUNK_ELEMENTS = 2**22  # of the samples that are converted at once


def _typical(low: Array, high: Array) -> Array:
    """Which rows are not outliers, from each one's extremes."""
    centre = np.median((low + high) / 2)
    reach = np.maximum(high - centre, centre - low)
    typical = np.quantile(reach[reach > 0], TYPICAL_SHARE, method="lower") if reach.any() else 0
    return np.asarray(reach <= OUTLIER_FACTOR * typical)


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
        self.rows = np.flatnonzero(np.all([_typical(*self._extremes(name)) for name in self.arrays], axis=0))

    def _extremes(self, name: str) -> tuple[Array, Array]:
        array = self.arrays[name]
        axes = tuple(range(1, array.ndim))
        low, high = array.min(axes).astype(np.float64), array.max(axes).astype(np.float64)
        broken = np.flatnonzero(~(np.maximum(-low, high) <= np.finfo(np.float32).max))
        if len(broken):
            raise ValueError(f"row {broken[0]} of the samples of {name!r} is not finite")
        return low, high

    def drop_outliers(self, values: Sequence[Node]) -> None:
        """Also leave out the rows that stray in these values: a normaliser can make much of a small feature."""
        if values:
            table = np.concatenate(
                list(self._tables([x for value in values for x in (-value, value)], "max", self.rows))
            )
            finite = [
                (-low, high) for low, high in table.T.reshape(len(values), 2, -1) if np.isfinite(low + high).all()
            ]
            kept = np.all([np.ones(len(table)), *(_typical(*pair) for pair in finite)], axis=0)
            self.rows = self.rows[kept] if kept.any() else self.rows

    def _batches(self, rows: Array) -> Iterator[dict[str, Array]]:
        width = sum(array[0].size for array in self.arrays.values())
        for chunk in (
            np.array_split(rows, min(len(rows), len(rows) * width // CHUNK_ELEMENTS + 1)) if self.batched else rows
        ):
            yield self.shared | {
                name: np.moveaxis(array[chunk], 0, self.inputs[name].batch_axis or 0) if self.batched else array[chunk]
                for name, array in self.arrays.items()
            }

    def outliers(self) -> "Samples":
        """The rows that are left out."""
        others = copy.copy(self)
        others.rows = np.setdiff1d(np.arange(self.count), self.rows)
        return others

    def measure(self, values: Sequence[Node], reduction: str, most: int | None = None) -> Array:
        """The "max" or "sum" of each value over the rows that are not outliers, or over `most` of those."""
        rows = self.rows if most is None else self.rows[:: -(-len(self.rows) // most)]
        combine = np.max if reduction == "max" else np.sum
        return np.asarray(combine([combine(part, axis=0) for part in self._tables(values, reduction, rows)], axis=0))

    def _tables(self, values: Sequence[Node], reduction: str, rows: Array) -> Iterator[Array]:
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
        return (executor.run(batch)["table"].astype(np.float64) for batch in self._batches(rows))
