"""The loop over epochs: shuffling, validation, early stopping, and keeping the best weights."""

cimport cython
from libc.math cimport INFINITY, NAN
from libc.string cimport memcpy

from kestrel.core.arena cimport Piece
from kestrel.core.backprop cimport Stepper
from kestrel.core.feed cimport Feed, Order, shuffled
from kestrel.core.optimizer cimport Counters
from kestrel.core.score cimport Scorer, Totals, cost_of, no_totals
from kestrel.core.turn cimport Turn


@cython.final
cdef class Epochs:
    """One call of `fit`. After each epoch `scorer`, if there is one, judges the weights on the `judged` data."""

    cdef Stepper stepper
    cdef Scorer scorer
    cdef Feed feed, judged
    cdef Piece best  # a copy of the best weights so far, or None
    cdef Turn turn
    cdef bint shuffle
    cdef Py_ssize_t patience
    cdef double best_cost
    cdef Totals totals  # of the epoch under way
    cdef object report  # takes the epochs done, with a fraction, and the cost so far of the one under way
    cdef Py_ssize_t best_done
    cdef readonly Py_ssize_t done
    cdef readonly bint out_of_patience

    def __cinit__(self, Stepper stepper not None, Feed feed not None, Scorer scorer, Feed judged, Piece best,
                  bint shuffle, Py_ssize_t patience, report):
        if (stepper.state is None or (scorer is None) != (judged is None)
                or (best is not None and best.size != stepper.weights.piece.size)):
            raise ValueError("the parts of this training run do not fit together")
        self.stepper, self.feed, self.scorer, self.judged, self.best = stepper, feed, scorer, judged, best
        self.shuffle = shuffle and feed.count > stepper.code.rows
        self.patience, self.best_cost, self.report, self.turn = patience, INFINITY, report, Turn(stepper)

    @property
    def best_epoch(self):
        """Counted from 1, with 0 for the weights before the first; None if none was judged."""
        return self.best_done if self.best_cost < INFINITY else None

    def _report(self):
        self.report(self.done + <double>self.totals.rows / self.feed.count,
                    cost_of(&self.totals) if self.totals.rows else NAN)

    cdef int judge(self, Totals *judged) except -1 nogil:
        self.scorer.score(self.judged, judged, self.turn)
        if cost_of(judged) < self.best_cost:
            self.best_cost, self.best_done = cost_of(judged), self.done
            if self.best is not None:
                memcpy(self.best.data, self.stepper.weights.piece.data, self.best.size)
        self.out_of_patience = 0 < self.patience <= self.done - self.best_done
        return 0

    cdef int epoch(self, double *record) except -1 nogil:
        cdef Counters *counters = self.stepper.state.counters
        cdef Order order
        cdef Totals judged
        if self.shuffle:
            order = shuffled(self.stepper.state.shuffle_key(), self.feed.count)
        while self.totals.rows < self.feed.count:
            self.stepper.step(self.feed, &order if self.shuffle else NULL, &self.totals, self.turn)
            self.turn.spend(self.stepper.code.work)
            if self.turn.lock.contended():
                self.turn.end()
                self.turn.begin()
        record[0], record[1], record[2] = cost_of(&self.totals), NAN, NAN
        self.totals = no_totals()
        counters.epochs += 1
        counters.shuffles += 1
        self.done += 1
        if self.scorer is not None:
            self.judge(&judged)
            record[1], record[2] = cost_of(&judged), judged.hits / judged.rows
        return 0

    def run(self, double[:, ::1] records not None, bint judge_first):
        """Train for an epoch for each row of `records`, and write there its cost, judged cost and accuracy."""
        cdef Py_ssize_t i = 0
        cdef Totals judged
        if records.shape[1] != 3:
            raise ValueError("a record has three columns")
        self.turn.tick = None if self.report is None else self._report
        with nogil:
            self.turn.begin()
            try:
                if judge_first and self.scorer is not None:
                    self.judge(&judged)
                while i < records.shape[0] and not self.out_of_patience:
                    self.epoch(&records[i, 0])
                    i += 1
            finally:
                self.turn.end()
                with gil:
                    self.turn.tick = None  # it refers back to this object, which holds the data
        return i

    def restore_best(self):
        if self.best is not None and self.best_cost < INFINITY:
            self.stepper.weights.write(self.best)
