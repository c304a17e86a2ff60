"""Costs, gradients and training steps. The host starts a run of steps, and hears of them only when it asks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kestrel.core.records import end_epoch, take_back, write_records
from kestrel.core.score import Tally
from kestrel.cuda.code import Code
from kestrel.cuda.device import Arena, Launch
from kestrel.cuda.feed import Feed, Order
from kestrel.cuda.program import OptimizerState, Program, Weights, download, upload
from kestrel.errors import divergence, too_many_rows
from kestrel.graph.node import Array

RUNNING = 2**31 - 1  # in `halt`, while no batch has diverged
Terms = Sequence[tuple[Tally, int, int, bool]]


class Scorer(Program):
    def __init__(
        self, code: Code, weights: Weights, block: Arena, slots: int, terms: Terms, state: OptimizerState | None = None
    ) -> None:
        super().__init__(code, weights, block, state)
        self.terms, self.counts_hits = terms, any(kind == Tally.HITS for kind, *_ in terms)

    def check(self, feed: Feed) -> None:
        feed.check()

    def begin(self) -> None:
        with self.device.turn():
            self.totals.zero_()
            self.halt.fill_(RUNNING)

    def _run(self, total: int) -> None:
        """On the `total` rows in the staging."""
        batch, batched = self.code.rows, self.code.batched

        def launches() -> Iterator[Launch]:
            for step, top in enumerate(range(0, total, batch)):
                ports = [staging[step * each] for staging, each in zip(self.staging, batched, strict=True)]
                yield from self.launches("main", batch, min(total - top, batch), ports, step)

        self.replays.run(total, launches())

    def figures(self, rows: int) -> tuple[float, float]:
        """The cost and the share of right answers in the `rows` since `begin`."""
        with self.device.turn(), np.errstate(all="ignore"):
            sums = download(self.totals).reshape(len(self.terms), -1).sum(axis=1).tolist()
        totals = dict.fromkeys(Tally, 0.0)
        for total, (kind, _, width, _) in zip(sums, self.terms, strict=True):
            totals[kind] += total if kind == Tally.SUMMED else total / width / rows
        return totals[Tally.SUMMED] + totals[Tally.AVERAGED], totals[Tally.HITS]

    def score(self, feed: Feed) -> tuple[float, float]:
        with self.device.turn():
            self.begin()
            for top in range(0, feed.count, self.code.rows):
                rows = min(feed.count - top, self.code.rows)
                feed.gather(self.staging, feed.in_order, top, rows)
                self._run(rows)
            return self.figures(feed.count)

    def evaluate(self, feed: Feed) -> tuple[float, float | None]:
        cost, hits = self.score(feed)
        return cost, hits if self.counts_hits else None


class Stepper(Scorer):
    def __init__(
        self, code: Code, weights: Weights, block: Arena, slots: int, terms: Terms, nudged: object, state: Any
    ) -> None:
        super().__init__(code, weights, block, slots, terms, state)
        self.optimizer: OptimizerState = state
        self._records = np.zeros(self.records.shape, np.int32)

    def differentiate(self, feed: Feed) -> Array:
        """The scratch, where the gradients are."""
        with self.device.turn():
            self.score(feed)
            end = max(buffer.offset + buffer.size for buffer in self.code.plan.gradients)
            return download(self._regions["scratch"][:end])

    def steps(self, feed: Feed, order: Order, first: int) -> int:
        """Start as many steps as one replay holds, from row `first` of an epoch, and give the row after them."""
        batch = self.code.rows
        total = min(feed.count - first, self.code.steps * batch)
        with self.device.turn():
            feed.gather(self.staging, order, first, total)
            write_records(self.optimizer.native, self._records[: -(-total // batch)], first, batch, feed.count)
            upload(self.records, self._records)  # which waits for the steps before, so the host is never far ahead
            self.weights.writes += 1
            self._run(total)
        return first + total

    def cost(self, rows: int) -> float:
        """Of the `rows` since `begin`, or an error if a batch diverged. No batch after that one changed a weight."""
        with self.device.turn():
            cost, halt = self.figures(rows)[0], int(self.halt.item())
            if halt == RUNNING:
                return cost
            (batch, overflowed), state = divmod(halt, 2), self.optimizer
            if overflowed:
                state.moments.zero_()
            epochs = take_back(state.native, -(-rows // self.code.rows) - batch, bool(overflowed))
            raise divergence(epochs, batch, 0 if overflowed else math.nan if math.isfinite(cost) else cost, state.rate)


class Trainer:
    """`cost = step(x, y)` takes one step on one mini-batch, and returns its cost before the step."""

    def __init__(self, stepper: Stepper, feed: Feed, arrange: Callable[..., Sequence[Any]], keys: object) -> None:
        self._stepper, self._feed, self._arrange = stepper, feed, arrange

    def __call__(self, x: Any, y: Any, sample_weight: Any = None) -> float:
        stepper, feed = self._stepper, self._feed
        with stepper.device.turn():
            feed.bind(self._arrange(x, y, sample_weight))
            if feed.count > stepper.code.rows:
                raise too_many_rows(feed.count, stepper.code.rows)
            feed.check()
            stepper.begin()
            cost = stepper.cost(stepper.steps(feed, feed.in_order, 0))
            end_epoch(stepper.optimizer.native, False)
            return cost
