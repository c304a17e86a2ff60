cimport cython
from libc.stdint cimport int64_t


cpdef enum:
    ALIGNMENT = 64  # a cache line, and the widest vector


@cython.final
cdef class Arena:
    cdef void *allocation  # as the allocator gave it
    cdef char *base  # the first aligned byte
    cdef readonly Py_ssize_t capacity, used
    cdef int64_t live  # pieces that are still referenced; any thread may drop one

    cpdef Piece allocate(self, object size)


@cython.final
cdef class Piece:
    cdef Arena arena
    cdef char *data
    cdef readonly Py_ssize_t size
