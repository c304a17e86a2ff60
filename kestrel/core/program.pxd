cimport cython
from libc.stdint cimport int64_t, uint64_t

from kestrel.core.arena cimport Piece
from kestrel.core.arrays cimport MAX_RANK
from kestrel.core.locks cimport Lock
from kestrel.kernels.table cimport MAX_STAGES, IntegerKernels, Kernels, Optimizer


cpdef enum Kind:
    MAP  # out = function(x, y) over m by n
    COPY
    REDUCE
    PRODUCT  # out = stages(relu(x y + bias))
    LEARN  # a product that is the gradient of the weights in out, and updates them
    UPDATE  # the same from the gradient in x
    WINDOW  # with the operands of a product
    INTEGER
    NOISE
    ROW_COUNT


# What an operand's offset counts from. Port i has base PORTS + i, since a port may be a caller's array.
cpdef enum Base:
    NOWHERE
    WEIGHTS
    CONSTANTS
    SCRATCH
    PORTS


# What an instruction can be cut along.
cpdef enum Dimension:
    M
    N
    K
    LOOPS  # loop i is LOOPS + i


cpdef enum:
    MAX_PORTS = 128
    TABLES = 4 + MAX_STAGES  # out, x, y, the bias and one operand for each stage come before x's two offset tables
    OPERANDS = TABLES + 2


cdef enum:
    ELEMENT_WORK = 8  # an elementwise step takes about as long as this many multiply-adds


cdef struct Operand:
    int base
    Py_ssize_t offset  # bytes
    Py_ssize_t row, col  # elements


cdef struct Loop:
    Py_ssize_t count
    bint batched  # runs once for each row instead
    Py_ssize_t steps[OPERANDS]  # bytes


cdef struct Cut:
    int axis  # a Dimension
    Py_ssize_t length  # of each piece, or 0 for no cut


cdef struct Instruction:
    Kind kind
    int code  # a Function, a Reduction, a Layout or the like; a stream of noise; or whether a matrix is updated
    int loop_count, stage_count
    bint relu, may_skip_zeros, indirect
    int stages[MAX_STAGES]
    double row_work  # for each row of the batch, if threads may take some rows each; otherwise 0
    Py_ssize_t fixed[3]  # m, n and k are each fixed + per_row * rows
    Py_ssize_t per_row[3]
    Py_ssize_t origin  # where a piece begins in an axis that is summed, or in a stream of noise
    Operand operands[OPERANDS]
    double work  # in multiply-adds, at the planned rows
    Loop loops[MAX_RANK]  # around the kernel, for values of more than two axes
    Cut shares  # into the rows of the batch, if row_work is not 0
    Cut bands[2]  # the outer first


cdef struct Port:  # an input or output, with the batch first in its buffer
    Py_ssize_t offset  # of that buffer in the scratch
    Py_ssize_t width  # elements in one row
    int element  # NumPy's type number
    int rank
    int batch_axis  # in the caller's array, or -1
    Py_ssize_t shape[MAX_RANK]


cdef struct Machine:  # one thread's view of a run
    const Kernels *kernels
    const IntegerKernels *integer_kernels
    Py_ssize_t rows
    int threads  # that one product may use
    char *workspace
    Py_ssize_t slot_bytes
    Optimizer *optimizer
    char *moments[2]  # each laid out like the weights
    uint64_t noise_key
    char *bases[<int>PORTS + <int>MAX_PORTS]


@cython.final
cdef class Code:
    cdef const Kernels *kernels
    cdef const IntegerKernels *integer_kernels  # or NULL
    cdef Instruction *instructions
    cdef Port *ports  # the inputs, then the outputs
    cdef int count, inputs, outputs
    cdef int prepare_end, forward_end, backward_end  # the updates follow
    cdef readonly Py_ssize_t rows  # that the buffers have room for
    cdef Py_ssize_t weight_bytes, fixed_bytes  # the latter hold the constants and what is prepared from the weights
    cdef Py_ssize_t workspace_offset, slot_bytes  # a slot is one thread's scratch, then its workspace
    cdef double work, row_work, largest_work  # in multiply-adds: all of it, for each row, in one instruction
    cdef tuple names, input_names, output_names  # of the ports
    cdef tuple labels  # what an error calls each port
    cdef bytes constants


@cython.final
cdef class Weights:
    cdef readonly Piece piece
    cdef Lock lock
    cdef int64_t claimed  # by the first program on them


cdef class Program:
    cdef int64_t claimed  # by a call of __init__
    cdef Code code  # set last
    cdef Weights weights
    cdef Piece piece  # the constants, unless they are borrowed, then the slots
    cdef Piece constants  # that piece, or the lender's
    cdef char *scratch
    cdef int slots
    cdef int64_t prepared_at  # the count of writes to the weights when the first part of the plan last ran
    cdef Lock lock  # on the scratch

    cdef inline void start(self, Machine *machine, int slot, int threads) noexcept nogil:
        """Point a machine at one slot, with every port in its own buffer there."""
        cdef char *scratch = self.scratch + slot * self.code.slot_bytes
        cdef int i
        machine.kernels, machine.threads, machine.slot_bytes = self.code.kernels, threads, self.code.slot_bytes
        machine.integer_kernels = self.code.integer_kernels
        machine.workspace = scratch + self.code.workspace_offset
        machine.bases[<int>NOWHERE], machine.bases[<int>WEIGHTS] = NULL, self.weights.piece.data
        machine.bases[<int>CONSTANTS], machine.bases[<int>SCRATCH] = self.constants.data, scratch
        for i in range(self.code.inputs + self.code.outputs):
            machine.bases[<int>PORTS + i] = scratch + self.code.ports[i].offset

    cdef inline void enter(self) noexcept:
        """Wait for the scratch, and for the weights to be still."""
        if not self.lock.try_acquire():
            with nogil:
                self.lock.wait()
        if self.lock is not self.weights.lock and not self.weights.lock.try_read():
            with nogil:
                self.weights.lock.wait_to_read()

    cdef inline void leave(self) noexcept nogil:
        if self.lock is not self.weights.lock:
            self.weights.lock.end_read()
        self.lock.release()


cdef Py_ssize_t length_of(const Instruction *ins, int axis, const Machine *machine) noexcept nogil
cdef void narrow(Instruction *ins, int axis, Py_ssize_t first, Py_ssize_t end, const Machine *machine) noexcept nogil
cdef void execute(const Instruction *first, const Instruction *end, const Machine *machine) noexcept nogil


cdef inline uint64_t mix(uint64_t bits) noexcept nogil:
    """A hash in which every input bit reaches every output bit (the finaliser of SplitMix64)."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return bits ^ (bits >> 31)
