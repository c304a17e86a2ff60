cimport cython
from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport int64_t

from kestrel.kernels.system cimport shared_add, shared_load


@cython.final
cdef class Lock:
    cdef int64_t wanted  # the holder and those who wait; taking a free lock is one atomic add
    cdef int64_t handovers  # times that a waiter has got it
    cdef PyThread_type_lock baton  # held except while the lock passes to a waiter
    cdef int64_t readers, writing
    cdef int64_t writes  # that have ended
    cdef object __weakref__

    cdef void wait(self) noexcept nogil
    cdef void hand_over(self) noexcept nogil
    cdef void wait_to_read(self) noexcept nogil
    cdef void begin_write(self) noexcept nogil
    cdef void end_write(self) noexcept nogil

    # A caller that holds the GIL lets go of it to wait, whenever one of these two returns False.
    cdef inline bint try_acquire(self) noexcept nogil:
        """If this fails, wait() must follow."""
        return shared_add(&self.wanted, 1) == 0

    cdef inline bint try_read(self) noexcept nogil:
        """If this fails, wait_to_read() must follow."""
        shared_add(&self.readers, 1)
        return not shared_load(&self.writing)

    cdef inline void release(self) noexcept nogil:
        if shared_add(&self.wanted, -1) > 1:
            self.hand_over()

    cdef inline void end_read(self) noexcept nogil:
        shared_add(&self.readers, -1)

    cdef inline bint contended(self) noexcept nogil:
        return shared_load(&self.wanted) > 1
