"""An optimizer's state: its moments, its place in the schedule, and the coefficients of the next step."""

cimport cython
from libc.math cimport M_PI, cos, floor, pow, sqrt
from libc.string cimport memset

from kestrel.core.arena cimport ALIGNMENT, Arena
from kestrel.core.program cimport mix
from kestrel.kernels.table cimport ADAM, DESCENT, Rule


def moment_count(int rule):
    return 2 if rule == ADAM else 0 if rule == DESCENT else 1


def state_bytes(int rule, weight_bytes):
    """What an OptimizerState takes from its arena: a header of counters, then moments laid out like the weights."""
    return ALIGNMENT + moment_count(rule) * weight_bytes


@cython.final
cdef class OptimizerState:
    """Everything that changes from step to step besides the weights. It changes only under their lock."""

    def __cinit__(self, Settings settings, Py_ssize_t weight_bytes, Arena arena not None):
        self.settings, self.weight_bytes = settings, weight_bytes
        self.piece = arena.allocate(state_bytes(settings.rule, weight_bytes))
        self.counters = <Counters *>self.piece.data

    cdef double rate_at(self, double epoch) noexcept nogil:
        cdef Settings *s = &self.settings
        if s.decay == STEPWISE:
            return s.rate * pow(s.factor, floor(epoch / s.span))
        if s.decay == COSINE:
            return s.rate * (s.factor + (1 - s.factor) * (1 + cos(M_PI * min(epoch / s.span, 1))) / 2)
        return s.rate

    cdef void prepare(self, Machine *machine, double part_of_epoch) noexcept nogil:
        """Set a machine up for the next step."""
        cdef Settings *s = &self.settings
        cdef Optimizer *o = &self.coefficients
        cdef double rate = self.rate_at(self.counters.epochs + part_of_epoch)
        o.rule, o.rate, o.decay, o.shrink = <Rule>s.rule, rate, s.coupled_decay, rate * s.decoupled_decay
        o.beta1, o.beta2, o.rest1, o.rest2, o.epsilon = s.beta1, s.beta2, 1 - s.beta1, 1 - s.beta2, s.epsilon
        o.decay_biases, o.diverged = s.decay_biases, 0
        if s.rule == ADAM:
            o.rate = rate / (1 - pow(s.beta1, self.counters.steps + 1))
            o.correction2 = 1 / sqrt(1 - pow(s.beta2, self.counters.steps + 1))
        machine.optimizer, machine.noise_key = o, mix(mix(~self.counters.seed) + self.counters.draws)
        # A moment that the rule lacks is never read, but its address is still worked out.
        machine.moments[0] = self.piece.data + <int>ALIGNMENT
        machine.moments[1] = machine.moments[0] + (self.weight_bytes if s.rule == ADAM else 0)

    cdef uint64_t shuffle_key(self) noexcept nogil:
        return mix(mix(self.counters.seed) + self.counters.shuffles)

    cdef void forget_moments(self) noexcept nogil:
        memset(self.piece.data + <int>ALIGNMENT, 0, self.piece.size - <int>ALIGNMENT)
        self.counters.steps = 0
