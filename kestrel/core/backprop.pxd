from kestrel.core.feed cimport Feed, Order
from kestrel.core.optimizer cimport OptimizerState
from kestrel.core.program cimport Machine
from kestrel.core.score cimport Scorer, Totals
from kestrel.core.turn cimport Turn


cdef struct Nudged:  # a parameter whose gradient comes from finite differences
    Py_ssize_t offset, rows, cols  # in the weights, where it lies in panels
    Py_ssize_t gradient  # the offset of its row-major gradient in the scratch


cdef class Stepper(Scorer):
    cdef OptimizerState state  # None if the plan has no updates
    cdef Nudged *nudged
    cdef int nudged_count

    cdef int differences(self, const Machine *machine, Turn turn) except -1 nogil
    cdef int backward(self, const Machine *machine, Turn turn) except -1 nogil
    cdef int step(self, Feed feed, const Order *order, Totals *epoch, Turn turn) except -1 nogil
    cdef int diverge(self, Py_ssize_t batch, double cost) except -1 with gil
