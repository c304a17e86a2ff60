"""Numbered cases, each run under caps on memory and time. docs/hardening.md describes the runs."""

import contextlib
import math
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

FIRST = int(os.environ.get("KESTREL_FUZZ_SEED", "0"))
COUNT = int(os.environ.get("KESTREL_FUZZ_COUNT", "0"))  # unset in the suite, where each test has its own
MOST_SECONDS = 30  # of processor time, which a busy machine does not inflate
MOST_BYTES = 2**30 * (4 + 2 * os.cpu_count())  # of new address space: a row may take 1 GiB, on each thread


class Overtime(BaseException):
    """Not an Exception, so that no reader takes it for damage."""


def _interrupt(*_):
    raise Overtime(f"it took more than {MOST_SECONDS} s")


@contextlib.contextmanager
def _capped(memory=True):
    import resource

    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, _interrupt)
    if memory:
        resource.setrlimit(resource.RLIMIT_AS, (min(held + MOST_BYTES, limits[0] % 2**64), limits[1]))
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.fixture
def fuzz(tmp_path):
    """fuzz(case, short, share) counts what case(number) returns: for `short` cases, or for a share of a long run's."""
    if sys.platform != "linux":
        pytest.skip("needs Linux, for its caps")

    def run(case, short, share=1, memory=True):
        outcomes = Counter()
        for number in range(FIRST, FIRST + (math.ceil(COUNT * share) or short)):
            (tmp_path / "case").write_text(str(number))  # for a crash, which leaves no other trace of it
            try:
                with _capped(memory):
                    outcomes[case(number)] += 1
            except BaseException as error:
                error.add_note(f"To repeat this case: .ci/fuzz {number} 1")
                raise
        print(f"{outcomes.total():,} cases:", ", ".join(f"{n:,} {name}" for name, n in sorted(outcomes.items())))
        return outcomes

    return run
