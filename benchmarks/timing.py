"""Times Python statements against each other, in turns."""

import statistics
import textwrap
import time
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

TURN_SECONDS = 0.01  # long beside the clock's cost, and short enough that most turns escape an interruption
RACE_SECONDS = 3.0  # slow calls get fewer rounds, to stay near this
FEWEST_ROUNDS, MOST_ROUNDS = 3, 11
IDLE_SECONDS = 0.012  # the kernel books other threads' time at each tick, and ticks are at most 10 ms apart


@dataclass
class Call:
    """One contender's way to do the work, as source, so that no Python frame of the harness is timed with it."""

    statement: str  # takes its input as `x`
    names: dict[str, Any]  # become local variables
    inputs: Sequence[Any] = (None,)  # taken in rotation
    answer: str = "y"  # an expression for the result, read after the statement and never timed
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # held during each turn
    warmup: Sequence[Any] = ()  # smaller inputs to warm up on, where one call is long
    finish: str = ""  # a statement after the last call of a turn, timed with it: the wait for a GPU

    def result(self, index: int = 0) -> Any:
        """Runs the statement once, on the input at `index`."""
        scope = self.names | {"x": self.inputs[index]}
        with self.context():
            exec(self.statement, scope)
            return eval(self.answer, scope)

    def turn(self, count: int) -> float:
        """Warms up, then returns the mean seconds of `count` calls."""
        setup = "\n".join(f"{name} = _names[{name!r}]" for name in self.names)
        scope: dict[str, Any] = {"_names": self.names}
        loop = f"for x in _inputs:\n{textwrap.indent(self.statement, ' ')}\n{self.finish}"
        timer = timeit.Timer(loop, setup, globals=scope)
        inputs = list(islice(cycle(self.inputs), count))
        with self.context():
            scope["_inputs"] = self.warmup or inputs[-(count // 3 + 1) :]
            timer.timeit(1)
            scope["_inputs"] = inputs
            return timer.timeit(1) / count

    def calibrate(self, seconds: float) -> tuple[int, float]:
        """Returns how many calls fill `seconds`, and a rough time for one."""
        count = 1
        while (each := self.turn(count)) * count < seconds / 4:
            count *= 4
        return max(1, round(seconds / each)), each


def wait_for_idle_threads() -> None:
    """Returns once the last contender's workers have stopped spinning, so that each keeps its default wait policy."""
    for _ in range(250):
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        if time.process_time() - before < IDLE_SECONDS / 10:
            return
    raise RuntimeError("a thread is still busy seconds after its turn; unset OMP_WAIT_POLICY and its like")


def turns(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Yields every name once a round, each round led by the next."""
    for first in range(rounds):
        yield from islice(cycle(names), first, first + len(names))


def race(
    calls: Mapping[str, Call], quick: bool = False, threads: int = 1, fewest: int = FEWEST_ROUNDS
) -> dict[str, float]:
    """Returns each contender's median seconds a call."""
    seconds = TURN_SECONDS / 5 if quick else TURN_SECONDS
    plans = {name: call.calibrate(seconds) for name, call in calls.items()}
    affordable = int(RACE_SECONDS / sum(count * each for count, each in plans.values()))
    rounds = FEWEST_ROUNDS if quick else max(min(affordable, MOST_ROUNDS), fewest)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name in turns(list(calls), rounds):
        if threads > 1:
            wait_for_idle_threads()
        samples[name].append(calls[name].turn(plans[name][0]))
    return {name: statistics.median(times) for name, times in samples.items()}


def fastest(*ways: Call) -> Call:
    """Picks the best of one contender's ways to do the same work, by a short race."""
    seconds = race({str(i): way for i, way in enumerate(ways)}, quick=True)
    return ways[int(min(seconds, key=seconds.__getitem__))]
