"""Gives buffers offsets in one block, so that two share bytes only if they are never alive together.

No block can be smaller than the most bytes alive at one step. Placing buffers in order of time reaches that for a
chain of layers; placing them in order of size often comes nearer for a graph with branches.
"""

import bisect
import itertools
from collections.abc import Sequence

Lifetime = tuple[int, int]  # the first and the last step that touch a buffer

MOST_BY_SIZE = 400  # buffers; that way takes time in their square


def align(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def _events(lifetimes: Sequence[Lifetime]) -> list[tuple[int, bool, int]]:
    """The step, whether it is a death, and the buffer. Within a step, births come first."""
    return sorted((step, bool(dies), i) for i, lifetime in enumerate(lifetimes) for dies, step in enumerate(lifetime))


def peak(sizes: Sequence[int], lifetimes: Sequence[Lifetime]) -> int:
    """The most bytes alive at one step."""
    changes = (-sizes[i] if dies else sizes[i] for _, dies, i in _events(lifetimes))
    return max(itertools.accumulate(changes), default=0)


def _by_time(sizes: Sequence[int], lifetimes: Sequence[Lifetime], room: int) -> list[int]:
    """Each buffer takes the smallest free gap that it fits, and the block grows only if there is none.

    In a gap that reaches the top but not the bottom it goes at the top, so a chain alternates between the two ends.
    """
    offsets = [0] * len(sizes)
    gaps: list[tuple[int, int]] = []  # size and start, sorted
    starts: dict[int, int] = {}  # of the gap that ends at each offset
    ends: dict[int, int] = {}

    def free(start: int, end: int) -> None:
        if start < end:
            bisect.insort(gaps, (end - start, start))
            starts[end], ends[start] = start, end

    def claim(start: int) -> tuple[int, int]:
        end = ends.pop(start)
        del starts[end], gaps[bisect.bisect_left(gaps, (end - start, start))]
        return start, end

    free(0, room)
    for _, dies, i in _events(lifetimes):
        size = sizes[i]
        if size and dies:
            start, end = offsets[i], offsets[i] + size
            free(claim(starts[start])[0] if start in starts else start, claim(end)[1] if end in ends else end)
        elif size:
            fit = bisect.bisect_left(gaps, (size, 0))
            if fit < len(gaps):
                start, end = claim(gaps[fit][1])
            else:
                start = claim(starts[room])[0] if room in starts else room
                end = room = start + size
            offsets[i] = end - size if start and end == room else start
            free(start, offsets[i])
            free(offsets[i] + size, end)
    return offsets


def _by_size(sizes: Sequence[int], lifetimes: Sequence[Lifetime]) -> list[int]:
    """Large buffers are the hardest to fit, so they go first, each in the lowest gap among those that it meets."""
    offsets = [0] * len(sizes)
    placed: list[tuple[int, int, int, int]] = []  # start, end and lifetime, sorted
    for i in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        for start, end, first, last in placed:
            if first <= lifetimes[i][1] and lifetimes[i][0] <= last:
                if offsets[i] + sizes[i] <= start:
                    break
                offsets[i] = max(offsets[i], end)
        bisect.insort(placed, (offsets[i], offsets[i] + sizes[i], *lifetimes[i]))
    return offsets


def place(sizes: Sequence[int], lifetimes: Sequence[Lifetime], alignment: int) -> list[int]:
    """The offset of each buffer.

    >>> place([128, 64, 128], [(0, 1), (1, 2), (2, 3)], 64)
    [0, 128, 0]
    """
    padded = [align(size, alignment) for size in sizes]

    def extent(offsets: Sequence[int]) -> int:
        return max(map(sum, zip(offsets, padded, strict=True)), default=0)

    least = peak(padded, lifetimes)
    offsets = _by_time(padded, lifetimes, least)
    if extent(offsets) > least and len(sizes) <= MOST_BY_SIZE:
        return min(offsets, _by_size(padded, lifetimes), key=extent)
    return offsets
