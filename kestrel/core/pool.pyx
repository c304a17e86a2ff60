"""The worker threads.

A job is a count of tasks. Each thread starts on a share of its own, so that it meets the same data from job to job,
and then takes what is left of the others'. The caller works too and waits only for tasks that have begun, so a worker
that is asleep or has lost its core delays nobody.
"""

from cpython.pythread cimport WAIT_LOCK, PyThread_acquire_lock, PyThread_release_lock, PyThread_type_lock
from libc.stdint cimport int64_t
from libc.string cimport memset

from kestrel.kernels.system cimport (clock_seconds, enter_float_mode, shared_add, shared_load, shared_swap, spin_once,
                                     yield_core)

import operator
import os


cdef extern from "pythread.h" nogil:  # neither needs the GIL, though Cython's own declarations ask for it
    PyThread_type_lock PyThread_allocate_lock()
    unsigned long PyThread_start_new_thread(void (*function)(void *) noexcept nogil, void *argument)

cdef double AWAKE_SECONDS = 200e-6  # bridges the serial parts of a training step; waking costs about a quarter of it
cdef int SPINS = 64  # between offers of the core to other processes, about a microsecond


cdef struct Share:
    int64_t next, end  # tasks not yet taken
    int64_t asleep
    PyThread_type_lock alarm  # held except to wake the worker; NULL until the worker is started
    char padding[96]  # keeps other threads' shares off this cache line and its prefetched twin


cdef struct Pool:
    int64_t taken  # by a caller; others run their jobs alone
    int64_t posted  # counts the jobs' openings and closings, so it is odd while one is open
    int64_t helping  # workers that may be reading the job
    Task function
    void *job
    int threads
    char padding[128]
    Share shares[MAX_THREADS]


cdef Pool pool
cdef int64_t limit = 1


cdef void take_tasks(int thread) noexcept nogil:
    cdef int turn
    cdef int64_t task
    cdef Share *share
    for turn in range(pool.threads):
        share = &pool.shares[(thread + turn) % pool.threads]
        while shared_load(&share.next) < share.end:
            task = shared_add(&share.next, 1)
            if task < share.end:
                pool.function(pool.job, task, thread)


cdef int64_t wait_for_job(Share *share, int64_t seen, double until) noexcept nogil:
    """Return `posted` once it is not `seen`, spinning until the clock reads `until` and asleep after that."""
    cdef int spins = 0
    while shared_load(&pool.posted) == seen:
        spin_once()
        spins += 1
        if spins % SPINS:
            continue
        if clock_seconds() < until:
            yield_core()
            continue
        shared_swap(&share.asleep, 1)
        # If a job came meanwhile, whoever clears the flag settles whether the alarm rings.
        if shared_load(&pool.posted) == seen or not shared_swap(&share.asleep, 0):
            PyThread_acquire_lock(share.alarm, WAIT_LOCK)
            break
    return shared_load(&pool.posted)


cdef void work(void *argument) noexcept nogil:
    cdef int thread = <int><size_t>argument
    cdef int64_t seen = 0
    cdef double until = 0
    enter_float_mode()
    while True:
        seen = wait_for_job(&pool.shares[thread], seen, until)
        if seen & 1:
            shared_add(&pool.helping, 1)
            if shared_load(&pool.posted) == seen and thread < pool.threads:
                take_tasks(thread)
                until = clock_seconds() + AWAKE_SECONDS
            shared_add(&pool.helping, -1)


cdef void wake(int thread) noexcept nogil:
    """A worker that cannot be started is not missed: the others take its share."""
    cdef Share *share = &pool.shares[thread]
    if share.alarm == NULL:
        share.alarm = PyThread_allocate_lock()
        if share.alarm != NULL:
            PyThread_acquire_lock(share.alarm, WAIT_LOCK)
            PyThread_start_new_thread(work, <void *><size_t>thread)
    elif shared_load(&share.asleep) and shared_swap(&share.asleep, 0):
        PyThread_release_lock(share.alarm)


cdef void run_tasks(Task function, void *job, Py_ssize_t tasks, int threads) noexcept nogil:
    cdef Py_ssize_t task
    cdef int thread, spins = 0
    threads = min(threads, tasks)
    if threads <= 1 or shared_swap(&pool.taken, 1):
        for task in range(tasks):
            function(job, task, 0)
        return
    pool.function, pool.job, pool.threads = function, job, threads
    for thread in range(threads):
        pool.shares[thread].next = tasks * thread // threads
        pool.shares[thread].end = tasks * (thread + 1) // threads
    shared_add(&pool.posted, 1)
    for thread in range(1, threads):
        wake(thread)
    take_tasks(0)
    shared_add(&pool.posted, 1)
    while shared_load(&pool.helping):
        spin_once()
        spins += 1
        if spins % (4 * SPINS) == 0:
            yield_core()
    shared_swap(&pool.taken, 0)


cdef int thread_limit() noexcept nogil:
    return <int>shared_load(&limit)


def cores():
    """The cores that this process may run on, up to MAX_THREADS."""
    found = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(found, MAX_THREADS)


def threads():
    """The most threads that one large call uses.

    >>> threads() >= 1
    True
    """
    return thread_limit()


def set_threads(count):
    """Let large calls use up to `count` threads, and never more than 64. Results do not depend on it.

    The default is KESTREL_THREADS, or else the cores in the affinity mask.

    >>> set_threads(threads())
    """
    count = operator.index(count)
    if count < 1:
        raise ValueError(f"the number of threads must be at least 1, got {count}")
    shared_swap(&limit, min(count, MAX_THREADS))


def _forget_workers():
    memset(&pool, 0, sizeof(pool))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)

cdef str requested = os.environ.get("KESTREL_THREADS", "").strip()
if requested and not (requested.isdecimal() and int(requested) > 0):
    raise ValueError(f"KESTREL_THREADS must be a whole number from 1 up, got {requested!r}")
set_threads(int(requested) if requested else cores())
