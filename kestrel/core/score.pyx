"""The cost of a network on some data, summed in double."""

from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free

from kestrel.core.pool cimport thread_limit
from kestrel.core.program cimport SCRATCH

cdef Py_ssize_t CHECKED_AT_ONCE = 1 << 22  # values; a few milliseconds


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

    cpdef check(self, Feed feed):
        """Raise ValueError at the first value that the feed may not hold."""
        cdef Machine machine
        cdef Py_ssize_t i, first, at_once, width = 1
        self.ready(&machine, feed, 0)
        for i in range(self.code.inputs):
            width += self.code.ports[i].width
        at_once = CHECKED_AT_ONCE // width + 1
        for first from 0 <= first < feed.count by at_once:
            if first:
                PyErr_CheckSignals()
            feed.check(&machine, first, min(feed.count, first + at_once))

    cdef int ready(self, Machine *machine, Feed feed, Py_ssize_t rows) except -1 nogil:
        if feed is None or feed.code is not self.code or feed.count == 0 or rows > self.code.rows:
            raise ValueError("the data does not fit this program")
        self.start(machine, 0, min(thread_limit(), self.slots))
        machine.rows, machine.noise_key = rows, 0
        return 0

    cdef int forward(self, const Machine *machine, Totals *totals, Turn turn) except -1 nogil:
        """Run the forward part and add its costs to `totals`."""
        cdef const Term *term
        cdef double total
        cdef int i
        turn.walk(self.code.instructions, self.code.instructions + self.code.forward_end, machine)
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
            feed.gather(&machine, NULL, totals.rows, turn)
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
