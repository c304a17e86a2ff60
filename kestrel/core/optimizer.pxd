cimport cython
from libc.stdint cimport int64_t, uint64_t

from kestrel.core.arena cimport Piece
from kestrel.core.program cimport Machine
from kestrel.kernels.table cimport Optimizer


cpdef enum Decay:
    CONSTANT
    STEPWISE
    COSINE


cdef struct Settings:
    int rule, decay
    double rate, beta1, beta2, epsilon
    double coupled_decay, decoupled_decay
    bint decay_biases
    double span, factor  # of the schedule: in epochs; at each drop, or at the end of the cosine


cdef struct Counters:
    int64_t steps  # since the moments were zero
    int64_t epochs  # of this optimizer; the schedule follows them
    uint64_t seed
    int64_t shuffles, draws  # epochs and steps since the seed was set; they key the shuffle and dropout


@cython.final
cdef class OptimizerState:
    cdef Settings settings
    cdef Optimizer coefficients
    cdef readonly Piece piece  # the counters, then the moments
    cdef Counters *counters
    cdef Py_ssize_t weight_bytes

    cdef double rate_at(self, double epoch) noexcept nogil
    cdef void prepare(self, Machine *machine, double part_of_epoch) noexcept nogil
    cdef uint64_t shuffle_key(self) noexcept nogil
    cdef void forget_moments(self) noexcept nogil
