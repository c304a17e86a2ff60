cimport cython
from libc.stdint cimport uint64_t

from kestrel.core.arrays cimport Rows
from kestrel.core.program cimport Code, Machine
from kestrel.core.turn cimport Turn


# The values that an array may hold. All are finite.
cpdef enum Domain:
    REAL
    NOT_NEGATIVE
    PROBABILITY
    CLASSES  # labels, or rows of probabilities that sum to one


cdef struct Column:  # the data for one input of the plan
    Rows rows
    Domain domain
    Py_ssize_t classes  # if it holds labels, which become one-hot rows; otherwise 0


cdef enum:
    MAX_ROUNDS = 16


cdef struct Order:  # a shuffle, as a function from position to row
    uint64_t keys[MAX_ROUNDS]
    uint64_t count, mask
    int shift, rounds


cdef Order shuffled(uint64_t key, Py_ssize_t count) noexcept nogil


@cython.final
cdef class Feed:
    cdef Code code
    cdef Column *columns
    cdef tuple names
    cdef list arrays  # keeps the columns' data alive
    cdef readonly Py_ssize_t count

    cdef int bind(self, list arrays) except -1
    cdef int check(self, Machine *machine, Py_ssize_t first, Py_ssize_t end) except -1
    cdef int gather(self, Machine *machine, const Order *order, Py_ssize_t first, Turn turn) except -1 nogil
