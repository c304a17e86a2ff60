from kestrel.core.feed cimport Feed
from kestrel.core.program cimport Machine, Program
from kestrel.core.turn cimport Turn


# How a buffer that the forward part leaves counts towards the totals.
cpdef enum Tally:
    SUMMED  # over rows and elements
    AVERAGED  # over rows and elements
    HITS  # ones for right answers


cdef struct Term:
    Tally tally
    Py_ssize_t offset, width  # in the scratch; elements for each row
    bint by_row  # if not, the graph has already summed or averaged over the rows


cdef struct Totals:
    double summed, averaged, hits  # the last two are not yet divided by the rows
    Py_ssize_t rows


cdef inline Totals no_totals() noexcept nogil:
    return Totals(0, 0, 0, 0)


cdef inline double cost_of(const Totals *totals) noexcept nogil:
    return totals.summed + totals.averaged / totals.rows


cdef class Scorer(Program):
    cdef Term *terms
    cdef int term_count
    cdef readonly bint counts_hits

    cpdef check(self, Feed feed)
    cdef int ready(self, Machine *machine, Feed feed, Py_ssize_t rows) except -1 nogil
    cdef int forward(self, const Machine *machine, Totals *totals, Turn turn) except -1 nogil
    cdef int score(self, Feed feed, Totals *totals, Turn turn) except -1 nogil
