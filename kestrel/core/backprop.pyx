"""One training step: gather, forward, cost, backward, update."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport fabsf, isfinite

from kestrel.core.locks cimport Lock
from kestrel.core.program cimport SCRATCH, WEIGHTS, execute
from kestrel.core.score cimport cost_of, no_totals
from kestrel.kernels.table cimport panel_width

from kestrel.errors import divergence, too_many_rows

cnp.import_array()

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
        return turn.walk(self.code.instructions + self.code.forward_end,
                         self.code.instructions + self.code.backward_end, machine)

    cdef int step(self, Feed feed, const Order *order, Totals *epoch, Turn turn) except -1 nogil:
        """Train on the mini-batch that follows the rows already in `epoch`, and add its cost there."""
        cdef Machine machine
        cdef Py_ssize_t first = epoch.rows
        self.ready(&machine, feed, min(feed.count - first, self.code.rows))
        self.state.prepare(&machine, <double>first / feed.count)
        feed.gather(&machine, order, first, turn)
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
        raise divergence(self.state.counters.epochs, batch, cost, self.state.settings.rate)

    def differentiate(self, Feed feed not None):
        """Run the forward and backward parts on the whole feed, and return the scratch, where the gradients are."""
        cdef Machine machine
        cdef Totals totals = no_totals()
        cdef Turn turn = Turn(self)
        self.ready(&machine, feed, feed.count)
        with nogil:
            turn.begin()
            try:
                feed.gather(&machine, NULL, 0, turn)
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
    cdef object arrange  # puts any arguments in the plan's order, or says what is wrong with them
    cdef tuple keys  # the names that x, y and sample_weight each hold arrays for; None if `arrange` must always run
    cdef list arrays

    def __cinit__(self, Stepper stepper not None, Feed feed not None, arrange, tuple keys):
        if stepper.state is None:
            raise ValueError("this program has no optimizer")
        self.stepper, self.feed, self.turn, self.busy, self.arrange = stepper, feed, Turn(stepper), Lock(), arrange
        self.keys, self.arrays = keys, [None] * len(feed.names)

    cdef bint take(self, tuple arguments) except -1:
        """Fill `arrays` with no allocation, if each argument is an array or a dict with just the right keys."""
        cdef Py_ssize_t i, count = 0
        cdef tuple names
        for i in range(3):
            given, names = arguments[i], self.keys[i]
            if i < 2 and type(given) is dict and len(given) == len(names):
                for name in names:
                    if name not in given:
                        return False
                    self.arrays[count] = given[name]
                    count += 1
            elif len(names) == 1 and cnp.PyArray_Check(given):
                self.arrays[count] = given
                count += 1
            elif names or given is not None:
                return False
        return True

    def __call__(self, x, y, sample_weight=None):
        cdef Totals totals = no_totals()
        if not self.busy.try_acquire():
            with nogil:
                self.busy.wait()
        try:
            if self.keys is None or not self.take((x, y, sample_weight)):
                self.arrays[:] = self.arrange(x, y, sample_weight)
            self.feed.bind(self.arrays)
            if self.feed.count > self.stepper.code.rows:
                raise too_many_rows(self.feed.count, self.stepper.code.rows)
            self.stepper.check(self.feed)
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
