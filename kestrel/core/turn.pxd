cimport cython
from libc.stdint cimport uint64_t

from kestrel.core.locks cimport Lock
from kestrel.core.program cimport Instruction, Machine


@cython.final
cdef class Turn:
    cdef Lock lock
    cdef object tick  # called at each pause, or None
    cdef bint holding
    cdef uint64_t caller_mode
    cdef double work, pause_at
    cdef float *nudged  # a weight that holds a trial value, or NULL
    cdef float kept  # its own value, which it has whenever the lock is let go

    cdef void begin(self) noexcept nogil
    cdef void end(self) noexcept nogil
    cdef void put_back(self) noexcept nogil
    cdef int pause(self) except -1 nogil
    cdef int spend(self, double work) except -1 nogil
    cdef int attend(self) except -1 with gil
    cdef int walk(self, const Instruction *ins, const Instruction *end, const Machine *machine) except -1 nogil
    cdef int walk_bands(self, const Instruction *ins, const Machine *machine) except -1 nogil
