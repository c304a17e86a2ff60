"""An optimizer's schedule written out ahead, for steps that run on a device with no word from the host."""

from libc.stdint cimport int32_t, uint64_t

from kestrel.core.feed cimport shuffled
from kestrel.core.optimizer cimport OptimizerState
from kestrel.core.program cimport Machine, mix
from kestrel.kernels.table cimport Optimizer


# The 32-bit words of one step's record. Those before DECAY_BIASES are floats, as in Optimizer.
cpdef enum Field:
    RATE
    DECAY
    SHRINK
    BETA1
    BETA2
    REST1
    REST2
    EPSILON
    CORRECTION2
    DECAY_BIASES
    BATCH  # counted from the start of the epoch
    KEYS  # and on: two words for each stream of noise


def write_records(OptimizerState state not None, int32_t[:, ::1] records not None, Py_ssize_t first, Py_ssize_t batch,
                  Py_ssize_t count):
    """A record for each step from row `first` of an epoch of `count` rows. The steps then count as taken."""
    cdef Machine machine
    cdef const Optimizer *o = &state.coefficients
    cdef float *floats
    cdef uint64_t key
    cdef Py_ssize_t i, stream
    if records.shape[1] < <int>KEYS or batch < 1 or count < 1:
        raise ValueError(f"a record has at least {<int>KEYS} words, and a batch and an epoch at least one row")
    for i in range(records.shape[0]):
        state.prepare(&machine, <double>(first + i * batch) / count)
        floats = <float *>&records[i, 0]
        floats[<int>RATE], floats[<int>DECAY], floats[<int>SHRINK] = o.rate, o.decay, o.shrink
        floats[<int>BETA1], floats[<int>BETA2] = o.beta1, o.beta2
        floats[<int>REST1], floats[<int>REST2] = o.rest1, o.rest2
        floats[<int>EPSILON], floats[<int>CORRECTION2] = o.epsilon, o.correction2
        records[i, <int>DECAY_BIASES], records[i, <int>BATCH] = o.decay_biases != 0, first // batch + i
        for stream in range((records.shape[1] - <int>KEYS) // 2):
            key = mix(machine.noise_key + stream)
            records[i, <int>KEYS + 2 * stream] = <int32_t>key
            records[i, <int>KEYS + 2 * stream + 1] = <int32_t>(key >> 32)
        state.counters.steps += 1
        state.counters.draws += 1


def take_back(OptimizerState state not None, Py_ssize_t steps, bint moments_cleared):
    """Uncount steps that changed nothing, and give the epochs done."""
    state.counters.steps = 0 if moments_cleared else max(state.counters.steps - steps, 0)
    state.counters.draws -= steps
    return state.counters.epochs


def end_epoch(OptimizerState state not None, bint of_fit):
    state.counters.epochs += 1
    state.counters.shuffles += of_fit


def epoch_order(OptimizerState state not None, Py_ssize_t count):
    """The fields of the next epoch's Order."""
    cdef dict order = shuffled(state.shuffle_key(), count)
    order["keys"] = order["keys"][:order["rounds"]]
    return order
