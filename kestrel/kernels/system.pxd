# The parts of the shim that do not depend on the vector width.

from libc.stdint cimport int64_t, uint64_t


cdef extern from "cpu.h" nogil:
    bint cpu_has_avx2()
    bint cpu_has_avx512()
    bint cpu_has_neon()
    bint cpu_has_avx512vnni()
    bint cpu_has_avxvnni()
    bint cpu_has_neondot()
    uint64_t enter_float_mode()  # flushes denormals and returns the caller's mode
    void leave_float_mode(uint64_t saved)


cdef extern from "threads.h" nogil:
    int64_t shared_load(int64_t *p)
    int64_t shared_add(int64_t *p, int64_t n)  # returns the value before
    int64_t shared_swap(int64_t *p, int64_t n)
    void spin_once()
    void yield_core()
    void sleep_briefly()
    double clock_seconds()
