"""Gives buffers offsets in one block, so that two share bytes only if they are never alive together."""

from collections.abc import Sequence

import numpy as np


def align(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def place(sizes: Sequence[int], lifetimes: Sequence[tuple[int, int]], alignment: int) -> list[int]:
    """The offset of each buffer. A lifetime is the first and the last step that touch it.

    Large buffers are the hardest to fit, so they go first. Each takes the lowest gap that it fits, among the buffers
    already placed that are alive at the same time as it.

    >>> place([128, 64, 128], [(0, 1), (1, 2), (2, 3)], 64)
    [0, 128, 0]
    """
    order = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    first, last = np.array([lifetimes[i] for i in order], np.int64).reshape(-1, 2).T.copy()
    starts, ends = np.zeros((2, len(order)), np.int64)
    offsets = [0] * len(order)
    for count, i in enumerate(order):
        size, offset = align(sizes[i], alignment), 0
        rivals = ((first[:count] <= last[count]) & (last[:count] >= first[count])).nonzero()[0]
        if len(rivals):
            rivals = rivals[starts[rivals].argsort(kind="stable")]
            free_from = np.concatenate([[0], np.maximum.accumulate(ends[rivals])])
            gaps = (starts[rivals] - free_from[:-1] >= size).nonzero()[0]
            offset = int(free_from[gaps[0] if len(gaps) else -1])
        offsets[i], starts[count], ends[count] = offset, offset, offset + size
    return offsets
