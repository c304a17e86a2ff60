cpdef enum:
    MAX_THREADS = 64

# One task of a job. `thread` is 0 for the caller, and below the number of threads that the job asked for.
ctypedef void (*Task)(void *job, Py_ssize_t task, int thread) noexcept nogil

cdef int thread_limit() noexcept nogil
cdef void run_tasks(Task function, void *job, Py_ssize_t tasks, int threads) noexcept nogil
