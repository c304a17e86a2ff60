"""Measures of memory, as Linux counts it. `.ci/soak` runs this folder."""

import contextlib
import gc
import re
import sys
from pathlib import Path

import pytest


def resident(field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


@pytest.fixture
def peak_under():
    """Asserts that the resident set never grows by `limit` bytes during a block."""

    @contextlib.contextmanager
    def watch(limit, name):
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # the high-water mark starts again from here
        before = resident()
        yield
        grown = max(resident("VmHWM") - before, 0)
        print(f"\n{name}: peak +{grown / 1e6:,.0f} MB", end="")
        assert grown < limit, name

    return watch


@pytest.fixture
def stays_flat():
    """Repeats a job, and asserts that after the first tenth neither the resident set nor Python's objects grow."""

    def measure():
        gc.collect()
        # The blocks include what the collector does not track, such as numbers and arrays.
        return resident(), len(gc.get_objects()), sys.getallocatedblocks()

    def repeat(job, times, name):
        marks = []
        for tenth in range(10):
            for i in range(times * tenth // 10, times * (tenth + 1) // 10):
                job(i)
            marks.append(measure())
        size, objects, blocks = (max(later) - first for first, *later in zip(*marks, strict=True))
        print(f"\n{name}: {marks[0][0] / 1e6:.0f} MB; {size:+,} bytes, {objects:+} objects, {blocks:+} blocks", end="")
        assert size < 2**20
        assert objects < 100
        assert blocks < 500

    return repeat
