"""The lock on a network's activations, and the one on its weights, which readers share."""

cimport cython
from cpython.pythread cimport (NOWAIT_LOCK, WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock,
                               PyThread_free_lock, PyThread_release_lock)

from kestrel.kernels.system cimport shared_swap, sleep_briefly, yield_core

import os
import weakref
from _thread import get_ident

cdef object every_lock = weakref.WeakValueDictionary()
cdef dict held_for_fork = {}  # the locks that each forking thread reads under


cdef inline void back_off(int *tries) noexcept nogil:
    """Offer the core for some tens of microseconds, which covers a short call; after that, sleep."""
    if tries[0] < 200:
        tries[0] += 1
        yield_core()
    else:
        sleep_briefly()


@cython.final
cdef class Lock:
    """Costs one atomic add where nobody waits, and is free again in the child of a fork."""

    def __cinit__(self):
        self.baton = PyThread_allocate_lock()
        if self.baton == NULL:
            raise MemoryError("the system has no lock to give")
        PyThread_acquire_lock(self.baton, WAIT_LOCK)
        every_lock[id(self)] = self

    def __dealloc__(self):
        if self.baton != NULL:
            PyThread_release_lock(self.baton)
            PyThread_free_lock(self.baton)

    cdef void wait(self) noexcept nogil:
        PyThread_acquire_lock(self.baton, WAIT_LOCK)
        shared_add(&self.handovers, 1)

    cdef void hand_over(self) noexcept nogil:
        PyThread_release_lock(self.baton)

    cdef void wait_to_read(self) noexcept nogil:
        self.end_read()
        if not self.try_acquire():
            self.wait()
        shared_add(&self.readers, 1)
        self.release()

    cdef void begin_write(self) noexcept nogil:
        cdef int tries = 0
        if not self.try_acquire():
            self.wait()
        shared_swap(&self.writing, 1)
        while shared_load(&self.readers):
            back_off(&tries)

    cdef void end_write(self) noexcept nogil:
        """Returns only when a waiter, if there is one, has the lock: a writer that comes straight back is next."""
        cdef int tries = 0
        cdef int64_t before = shared_load(&self.handovers)
        cdef bint awaited = self.contended()
        self.writes += 1
        shared_swap(&self.writing, 0)
        self.release()
        while awaited and shared_load(&self.handovers) == before:
            back_off(&tries)


def _hold_writers():
    """Wait for each step or write under way, so that the child gets whole weights. No writer runs Python meanwhile."""
    cdef Lock lock
    held = held_for_fork[get_ident()] = []
    for reference in every_lock.valuerefs():
        lock = reference()
        if lock is not None:
            held.append(lock)
            if not lock.try_read():
                with nogil:
                    lock.wait_to_read()


def _release_writers():
    cdef Lock lock
    for lock in held_for_fork.pop(get_ident(), ()):
        lock.end_read()


def _free_every_lock():
    cdef Lock lock
    held_for_fork.clear()
    for lock in every_lock.values():
        lock.wanted = lock.readers = lock.writing = 0
        PyThread_acquire_lock(lock.baton, NOWAIT_LOCK)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_writers, after_in_parent=_release_writers, after_in_child=_free_every_lock)
