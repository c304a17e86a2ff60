"""The cost of a network on some data, summed in double; and the turns in which long work holds the weights."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free

from kestrel.core.pool cimport thread_limit
from kestrel.core.program cimport PRODUCT, SCRATCH, execute, keep_rows
from kestrel.kernels.system cimport clock_seconds, enter_float_mode, leave_float_mode

cdef double PAUSE_SECONDS = 0.025  # Ctrl-C is felt well within 0.1 s, and waiting for the GIL stays a small cost
cdef double CLOCK_WORK = 5e6  # multiply-adds between looks at the clock, about 50 microseconds
cdef double BAND_WORK = 5e8  # multiply-adds in one band of a long product, a few milliseconds
cdef Py_ssize_t BAND_ROWS = 96  # a band is a multiple of this, and so of every kernel's height
cdef Py_ssize_t CHECKED_AT_ONCE = 1 << 22  # values; a few milliseconds


@cython.final
cdef class Turn:
    """Sole use of the weights. It pauses now and then, with the lock let go, for signal handlers and `tick`."""

    def __cinit__(self, Program program not None):
        self.lock = program.weights.lock

    cdef void begin(self) noexcept nogil:
        self.lock.begin_write()
        self.holding = True
        self.caller_mode = enter_float_mode()

    cdef void end(self) noexcept nogil:
        if self.holding:
            self.holding = False
            self.put_back()
            leave_float_mode(self.caller_mode)
            self.lock.end_write()

    cdef void put_back(self) noexcept nogil:
        if self.nudged != NULL:
            self.nudged[0], self.nudged = self.kept, NULL

    cdef int pause(self) except -1 nogil:
        cdef float *nudged = self.nudged
        cdef float trial = 0 if nudged == NULL else nudged[0]
        self.end()
        self.attend()
        self.pause_at = clock_seconds() + PAUSE_SECONDS
        self.begin()
        if nudged != NULL:
            self.nudged, self.kept = nudged, nudged[0]
            nudged[0] = trial
        return 0

    cdef int attend(self) except -1 with gil:
        PyErr_CheckSignals()
        if self.tick is not None:
            self.tick()
        return 0

    cdef int spend(self, double work) except -1 nogil:
        """Call only outside an update. After an error the turn has ended."""
        self.work += work
        if self.work > CLOCK_WORK:
            self.work = 0
            if clock_seconds() > self.pause_at:
                self.pause()
        return 0


cdef int execute_in_bands(const Instruction *product, const Machine *machine, Turn turn) except -1 nogil:
    """Run a long product a band of rows at a time, so that the turn can pause. The bands depend on shapes alone."""
    cdef Instruction band
    cdef Py_ssize_t top, m = product.fixed[0] + product.per_row[0] * machine.rows
    cdef Py_ssize_t height = BAND_ROWS * (<Py_ssize_t>(m * BAND_WORK / product.work) // BAND_ROWS + 1)
    for top from 0 <= top < m by height:
        band = product[0]
        keep_rows(&band, top, min(height, m - top))
        execute(&band, &band + 1, machine)
        turn.spend(BAND_WORK)
    return 0


cdef class Scorer(Program):
    """Runs a plan whose forward part leaves costs in the scratch."""

    def __init__(self, code, weights, arena, slots, terms):
        Program.__init__(self, code, weights, arena, slots)
        self.terms = <Term *>PyMem_Calloc(len(terms) + 1, sizeof(Term))
        if self.terms == NULL:
            raise MemoryError("no memory to describe the costs")
        for i, (tally, offset, width, by_row) in enumerate(terms):
            self.terms[i] = Term(tally, offset, width, by_row)
            self.counts_hits |= tally == HITS
        self.term_count = len(terms)

    def __dealloc__(self):
        PyMem_Free(self.terms)

    def check(self, Feed feed not None):
        """Raise ValueError at the first value that the feed may not hold."""
        cdef Machine machine
        cdef Py_ssize_t i, first = 0, width = 1
        self.ready(&machine, feed, 0)
        for i in range(self.code.inputs):
            width += self.code.ports[i].width
        while first < feed.count:
            feed.check(&machine, first, min(feed.count, first + CHECKED_AT_ONCE // width + 1))
            first += CHECKED_AT_ONCE // width + 1
            PyErr_CheckSignals()

    cdef int ready(self, Machine *machine, Feed feed, Py_ssize_t rows) except -1 nogil:
        if feed.code is not self.code or feed.count == 0 or rows > self.code.rows:
            raise ValueError("the data does not fit this program")
        self.start(machine, 0, min(thread_limit(), self.slots))
        machine.rows, machine.noise_key = rows, 0
        return 0

    cdef int walk(self, int first, int end, const Machine *machine, Turn turn) except -1 nogil:
        """Run instructions that change no weight."""
        cdef const Instruction *ins = self.code.instructions + first
        while ins < self.code.instructions + end:
            if ins.work > 2 * BAND_WORK and ins.kind == PRODUCT:
                execute_in_bands(ins, machine, turn)
            else:
                execute(ins, ins + 1, machine)
                turn.spend(ins.work)
            ins += 1
        return 0

    cdef int forward(self, const Machine *machine, Totals *totals, Turn turn) except -1 nogil:
        """Run the forward part and add its costs to `totals`."""
        cdef const Term *term
        cdef double total
        cdef int i
        self.walk(0, self.code.forward_end, machine, turn)
        for i in range(self.term_count):
            term = &self.terms[i]
            total = machine.kernels.total(<float *>(machine.bases[<int>SCRATCH] + term.offset),
                                          term.width * (machine.rows if term.by_row else 1))
            if term.tally == SUMMED:
                totals.summed += total
            else:
                total *= <double>(1 if term.by_row else machine.rows) / term.width
                (&totals.hits if term.tally == HITS else &totals.averaged)[0] += total
        totals.rows += machine.rows
        return 0

    cdef int score(self, Feed feed, Totals *totals, Turn turn) except -1 nogil:
        cdef Machine machine
        totals[0] = no_totals()
        while totals.rows < feed.count:
            self.ready(&machine, feed, min(feed.count - totals.rows, self.code.rows))
            feed.gather(&machine, NULL, totals.rows)
            self.forward(&machine, totals, turn)
        return 0

    def evaluate(self, Feed feed not None):
        """The cost over all of the feed, and the share of right answers or None."""
        cdef Totals totals
        cdef Turn turn = Turn(self)
        with nogil:
            turn.begin()
            try:
                self.score(feed, &totals, turn)
            finally:
                turn.end()
        return cost_of(&totals), totals.hits / totals.rows if self.counts_hits else None
