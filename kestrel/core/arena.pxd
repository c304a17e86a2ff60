cimport cython


cpdef enum:
    ALIGNMENT = 64  # a cache line, and the widest vector


@cython.final
cdef class Arena:
    cdef void *allocation  # as the allocator gave it
    cdef char *base  # the first aligned byte
    cdef readonly Py_ssize_t capacity, used
    cdef Py_ssize_t live  # pieces that are still referenced

    cpdef Piece allocate(self, object size)


@cython.final
cdef class Piece:
    cdef Arena arena
    cdef char *data
    cdef readonly Py_ssize_t size
