"""One block from the allocator, handed out front to back."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.number cimport PyNumber_Index
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from kestrel.core.matrix cimport view_of
from kestrel.kernels.system cimport shared_add, shared_load
from kestrel.kernels.table cimport round_up

import functools
import sys


cdef extern from *:
    """
    #ifdef __SANITIZE_ADDRESS__
    #include <sanitizer/asan_interface.h>
    #else
    #define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
    #define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
    #endif
    """
    # Under AddressSanitizer, touching bytes that the arena has not handed out is an error. Otherwise these do nothing.
    void forbid "ASAN_POISON_MEMORY_REGION"(void *start, size_t size)
    void permit "ASAN_UNPOISON_MEMORY_REGION"(void *start, size_t size)

# Small pages land at random in the second-level cache, so weights that would just fit there evict one another.
cdef Py_ssize_t HUGE_FROM = 1 << 19
cdef Py_ssize_t HUGE_PAGE = 1 << 21


@functools.cache
def _madvise():
    import ctypes
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))


cdef ask_for_huge_pages(size_t address, size_t size):
    """Advice that Linux is free to ignore. Small pages that the allocator has used before are given back first."""
    import mmap
    _madvise()(address, size, mmap.MADV_DONTNEED)
    _madvise()(address, size, mmap.MADV_HUGEPAGE)


cdef Py_ssize_t checked_size(object size, str name) except -1:
    size = PyNumber_Index(size)
    if size < 0:
        raise ValueError(f"{name} must not be negative, got {size}")
    if size > PY_SSIZE_T_MAX // 4:
        raise MemoryError(f"{name} is {size}, which is more than this machine can address")
    return size


@cython.final
cdef class Arena:
    """A fixed block of `capacity` bytes. What it hands out is zeroed, aligned to 64 bytes, and keeps it alive.

    >>> arena = Arena(1024)
    >>> m = arena.matrix(4, 3)
    >>> arena.used
    48
    """

    def __cinit__(self, capacity):
        self.capacity = checked_size(capacity, "an arena's capacity")
        cdef bint huge = self.capacity >= HUGE_FROM and sys.platform == "linux"
        cdef size_t unit = HUGE_PAGE if huge else ALIGNMENT, size = round_up(self.capacity, unit)
        self.allocation = calloc(size + unit, 1)
        if self.allocation == NULL:
            raise MemoryError(f"the system has no block of {capacity:,} bytes for an arena")
        self.base = <char *>self.allocation + -<size_t>self.allocation % unit
        forbid(self.allocation, size + unit)
        if huge:
            ask_for_huge_pages(<size_t>self.base, size)

    def __dealloc__(self):
        free(self.allocation)

    def __repr__(self):
        return f"Arena(capacity={self.capacity}, used={self.used})"

    cpdef Piece allocate(self, object size):
        """The next `size` bytes, as an object with the buffer protocol."""
        cdef Py_ssize_t wanted = checked_size(size, "a size in bytes")
        cdef Piece piece = Piece.__new__(Piece)
        cdef Py_ssize_t start
        with cython.critical_section(self):
            start = min(round_up(self.used, ALIGNMENT), self.capacity)
            if wanted > self.capacity - start:
                raise MemoryError(
                    f"the arena is full: {wanted} bytes were asked for, but {self.used} of its {self.capacity} are "
                    f"used and {self.capacity - start} are free after alignment; make a larger arena or reset this one")
            self.used = start + wanted
            shared_add(&self.live, 1)
        piece.arena, piece.data, piece.size = self, self.base + start, wanted
        permit(piece.data, wanted)
        return piece

    def matrix(self, rows, cols):
        """A new matrix of zeros, whose rows follow one another."""
        rows, cols = checked_size(rows, "rows"), checked_size(cols, "cols")
        cdef Piece piece = self.allocate(rows * cols * sizeof(float))
        return view_of(piece, <float *>piece.data, rows, cols, cols, True)

    def reset(self):
        """Make the whole block free again. Raises BufferError while anything that it handed out is alive."""
        with cython.critical_section(self):
            live = shared_load(&self.live)
            if live:
                raise BufferError(f"cannot reset the arena: {live} of its allocations are still in use; "
                                  "delete the matrices, views and networks that lie in it first")
            permit(self.base, self.used)
            memset(self.base, 0, self.used)
            forbid(self.base, self.used)
            self.used = 0


@cython.final
@cython.no_gc
cdef class Piece:
    """Bytes of an arena."""

    def __dealloc__(self):
        if self.arena is not None:
            shared_add(&self.arena.live, -1)

    def __getbuffer__(self, Py_buffer *buffer, int flags):
        PyBuffer_FillInfo(buffer, self, self.data, self.size, False, flags)
