"""One training step: gather, forward, cost, backward, update."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport fabsf, isfinite

from kestrel.core.locks cimport Lock
from kestrel.core.program cimport SCRATCH, WEIGHTS, execute
from kestrel.core.score cimport cost_of, no_totals
from kestrel.kernels.table cimport panel_width

from kestrel.errors import DivergenceError

# A central difference errs by about nudge^2 from curvature and 2^-24 / nudge from rounding; this balances the two.
cdef float NUDGE = 1.0 / 256


cdef class Stepper(Scorer):
    """Runs a plan with forward, backward and update parts. One thread at a time may use it."""

    def __init__(self, code, weights, arena, slots, terms, nudged, OptimizerState state):
        Scorer.__init__(self, code, weights, arena, slots, terms)
        self.state = state
        self.nudged = <Nudged *>PyMem_Calloc(len(nudged) + 1, sizeof(Nudged))
        if self.nudged == NULL:
            raise MemoryError("no memory to describe the parameters")
        for i, (offset, rows, cols, gradient) in enumerate(nudged):
            self.nudged[i] = Nudged(offset, rows, cols, gradient)
        self.nudged_count = len(nudged)

    def __dealloc__(self):
        PyMem_Free(self.nudged)

    cdef int differences(self, const Machine *machine, Turn turn) except -1 nogil:
        """Nudge each weight up and down, and take its gradient from the change in cost."""
        cdef const Nudged *p
        cdef Py_ssize_t index, i, j, left
        cdef int panel = machine.kernels.panel
        cdef float *weight
        cdef float kept, nudge
        cdef Totals above, below
        for index in range(self.nudged_count):
            p = &self.nudged[index]
            for i in range(p.rows):
                for j in range(p.cols):
                    left = j - j % panel
                    weight = <float *>(machine.bases[<int>WEIGHTS] + p.offset) + (
                        left * p.rows + i * panel_width(left, p.cols, panel, machine.kernels.lanes) + j - left)
                    kept, above, below = weight[0], no_totals(), no_totals()
                    nudge = NUDGE * max(fabsf(kept), 1)
                    turn.nudged, turn.kept = weight, kept
                    weight[0] = kept + nudge
                    self.forward(machine, &above, turn)
                    weight[0] = kept - nudge
                    self.forward(machine, &below, turn)
                    turn.put_back()
                    (<float *>(machine.bases[<int>SCRATCH] + p.gradient))[i * p.cols + j] = (
                        (cost_of(&above) - cost_of(&below)) / (2 * nudge))
        return 0

    cdef int backward(self, const Machine *machine, Turn turn) except -1 nogil:
        if self.nudged_count:
            self.differences(machine, turn)
        return self.walk(self.code.forward_end, self.code.backward_end, machine, turn)

    cdef int step(self, Feed feed, const Order *order, Totals *epoch, Turn turn) except -1 nogil:
        """Train on the mini-batch that follows the rows already in `epoch`, and add its cost there."""
        cdef Machine machine
        cdef Py_ssize_t first = epoch.rows
        self.ready(&machine, feed, min(feed.count - first, self.code.rows))
        self.state.prepare(&machine, <double>first / feed.count)
        feed.gather(&machine, order, first)
        self.forward(&machine, epoch, turn)
        if not isfinite(epoch.summed + epoch.averaged):
            self.diverge(first // self.code.rows, cost_of(epoch))
        self.backward(&machine, turn)
        execute(self.code.instructions + self.code.backward_end, self.code.instructions + self.code.count, &machine)
        if machine.optimizer.diverged:
            self.state.forget_moments()
            self.diverge(first // self.code.rows, 0)
        self.state.counters.steps += 1
        self.state.counters.draws += 1
        return 0

    cdef int diverge(self, Py_ssize_t batch, double cost) except -1 with gil:
        cause = "an update overflowed" if isfinite(cost) else f"the cost became {cost}"
        raise DivergenceError(
            f"training diverged in epoch {self.state.counters.epochs + 1}, at batch {batch + 1}: {cause}. The weights "
            f"are still finite. Start again with a lower learning rate, such as {self.state.settings.rate / 10:.3g}, "
            "or scale the data")

    def differentiate(self, Feed feed not None):
        """Run the forward and backward parts on the whole feed, and return the scratch, where the gradients are."""
        cdef Machine machine
        cdef Totals totals = no_totals()
        cdef Turn turn = Turn(self)
        self.ready(&machine, feed, feed.count)
        with nogil:
            turn.begin()
            try:
                feed.gather(&machine, NULL, 0)
                self.forward(&machine, &totals, turn)
                self.backward(&machine, turn)
            finally:
                turn.end()
        return memoryview(self.piece)[self.scratch - self.piece.data:]


@cython.final
cdef class Trainer:
    """`cost = step(x, y)` takes one step on one mini-batch, and returns its cost before the step."""

    cdef Stepper stepper
    cdef Feed feed
    cdef Turn turn
    cdef Lock busy
    cdef object arrange

    def __cinit__(self, Stepper stepper not None, Feed feed not None, arrange):
        if stepper.state is None:
            raise ValueError("this program has no optimizer")
        self.stepper, self.feed, self.turn, self.busy, self.arrange = stepper, feed, Turn(stepper), Lock(), arrange

    def __call__(self, x, y, sample_weight=None):
        cdef Machine machine
        cdef Totals totals = no_totals()
        cdef tuple arrays = self.arrange(x, y, sample_weight)
        if not self.busy.try_acquire():
            with nogil:
                self.busy.wait()
        try:
            self.feed.bind(arrays)
            if self.feed.count > self.stepper.code.rows:
                raise ValueError(f"x has {self.feed.count} rows, but this trainer was planned for at most "
                                 f"{self.stepper.code.rows}; make one with a larger batch_size")
            self.stepper.ready(&machine, self.feed, 0)
            self.feed.check(&machine, 0, self.feed.count)
            with nogil:
                self.turn.begin()
                try:
                    self.stepper.step(self.feed, NULL, &totals, self.turn)
                    self.stepper.state.counters.epochs += 1
                finally:
                    self.turn.end()
        finally:
            self.busy.release()
        return cost_of(&totals)
