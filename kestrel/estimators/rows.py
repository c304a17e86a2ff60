"""An estimator's rows, dense or sparse, with their targets and weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from kestrel.graph.node import Array
from kestrel.network import Network

BLOCK_VALUES = 2**22  # of a sparse matrix that are made dense at once: 16 MB, enough to hide the cost of a call


def dense(x: Any) -> Any:
    return x.toarray() if sparse.issparse(x) else x


def blocks(x: Any) -> Iterator[slice]:
    rows = max(BLOCK_VALUES // x.shape[1], 1) if sparse.issparse(x) else x.shape[0]
    return (slice(first, first + rows) for first in range(0, x.shape[0], rows))


def network_outputs(network: Network, x: Any) -> Array:
    parts: list[Array] = [network.predict(dense(x[rows])) for rows in blocks(x)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def checked_weights(sample_weight: Any, rows: int) -> Array | None:
    if sample_weight is None:
        return None
    given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weight: Array = check_array(
        given, ensure_2d=False, dtype=np.float64, ensure_non_negative=True, input_name="sample_weight"
    )
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weight.shape}, but X has {rows} rows, so ({rows},) was expected")
    return weight


class Data(NamedTuple):
    x: Any
    y: Array  # class indices for a softmax output, and otherwise a column for each output
    weight: Array | None

    def take(self, rows: Any) -> Data:
        return Data(self.x[rows], self.y[rows], None if self.weight is None else self.weight[rows])

    def merged(self) -> Data:
        """Each distinct row once, in sorted order, with the weight of all its copies."""
        x = dense(self.x)
        totals: dict[bytes, tuple[int, float]] = {}
        for i, weight in enumerate(np.ones(len(x)) if self.weight is None else self.weight):
            if weight:
                key = x[i].tobytes() + self.y[i].tobytes()
                totals[key] = i, totals.get(key, (i, 0))[1] + weight
        if not totals:
            return self
        rows, weights = zip(*(totals[key] for key in sorted(totals)), strict=True)
        return Data(x[list(rows)], self.y[list(rows)], np.array(weights))

    def normalised(self) -> tuple[Data, float]:
        """With weights that average 1, as a Kestrel loss divides by the rows and not by their weight; and their sum."""
        if self.weight is None:
            return self, len(self.y)
        total = float(self.weight.sum())
        if not total:
            raise ValueError("sample_weight is zero for all of the training rows; some must be positive")
        return self._replace(weight=(self.weight * (len(self.y) / total)).astype(np.float32)), total
