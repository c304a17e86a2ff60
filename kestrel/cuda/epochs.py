"""The loop over epochs, as in core/epochs.pyx."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import torch

from kestrel.core.records import end_epoch, epoch_order
from kestrel.cuda.backprop import Scorer, Stepper
from kestrel.cuda.feed import Feed, Order
from kestrel.graph.node import Array

LOOK_SECONDS = 0.1  # between looks at the cost, each of which leaves the GPU idle for a moment


class Epochs:
    def __init__(
        self,
        stepper: Stepper,
        feed: Feed,
        scorer: Scorer | None,
        judged: Feed | None,
        best: torch.Tensor | None,
        shuffle: bool,
        patience: int,
        report: Callable[[float, float], object] | None,
    ) -> None:
        self.stepper, self.feed, self.scorer, self.judged, self.best = stepper, feed, scorer, judged, best
        self.shuffle, self.patience, self.report = shuffle and feed.count > stepper.code.rows, patience, report
        self.done, self.out_of_patience = 0, False
        self.best_epoch: int | None = None
        self._best_cost, self._looked = math.inf, time.monotonic()

    def _judge(self) -> tuple[float, float]:
        if self.scorer is None or self.judged is None:
            return math.nan, math.nan
        with self.stepper.device.turn():
            cost, hits = self.scorer.score(self.judged)
            if cost < self._best_cost:
                self._best_cost, self.best_epoch = cost, self.done
                if self.best is not None:
                    self.best.copy_(self.stepper.weights.piece)
        self.out_of_patience = 0 < self.patience <= self.done - (self.best_epoch or 0)
        return cost, hits

    def _epoch(self) -> float:
        stepper, feed, state, rows = self.stepper, self.feed, self.stepper.optimizer.native, 0
        order = Order(stepper.device, epoch_order(state, feed.count)) if self.shuffle else feed.in_order
        stepper.begin()
        while rows < feed.count:
            rows = stepper.steps(feed, order, rows)
            stepper.device.give_way()
            if time.monotonic() > self._looked + LOOK_SECONDS:
                cost, self._looked = stepper.cost(rows), time.monotonic()
                if self.report:
                    self.report(self.done + rows / feed.count, cost)
        with stepper.device.turn():
            cost = stepper.cost(rows)
            end_epoch(state, True)
        self.done += 1
        return cost

    def run(self, records: Array, judge_first: bool) -> int:
        """Train for an epoch for each row of `records`, and write there its cost, judged cost and accuracy."""
        if judge_first:
            self._judge()
        count = 0
        while count < len(records) and not self.out_of_patience:
            records[count] = self._epoch(), *self._judge()
            count += 1
        return count

    def restore_best(self) -> None:
        if self.best is not None and self.best_epoch is not None:
            self.stepper.weights.write(self.best)
