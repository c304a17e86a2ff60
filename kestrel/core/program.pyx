"""A plan in native form, the memory that it runs in, and the dispatcher that walks its instructions."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcpy

from kestrel.core.arena cimport ALIGNMENT, Arena
from kestrel.core.matmul cimport PARALLEL_WORK, STREAMED_ROWS, integer_call, simd_product
from kestrel.core.pool cimport run_tasks
from kestrel.kernels.system cimport shared_swap
from kestrel.kernels.table cimport (MAX_POOL_GRADIENT, PANELS, SETTINGS_HEADER, Function, IntegerCall, IntegerFunction,
                                    Layout, Product, Reduction, Region, Strided, Update, Window, integer_kernels_for,
                                    kernels_for, round_up, strided)

import numpy as np


cdef enum:
    INSTRUCTION_WORK = 2000  # and an empty instruction as this many
    SHARED_WORK = 1 << 20  # less than a product needs, since such steps lie between products that keep workers awake


cdef inline Strided locate(const Instruction *ins, int slot, const Machine *machine,
                           const Py_ssize_t *shifts) noexcept nogil:
    cdef const Operand *operand = &ins.operands[slot]
    cdef char *at = machine.bases[operand.base] + operand.offset
    return strided(<float *>(at + shifts[slot] if shifts != NULL else at), operand.row, operand.col)


cdef inline Py_ssize_t extent(const Instruction *ins, int axis, const Machine *machine) noexcept nogil:
    return ins.fixed[axis] + ins.per_row[axis] * machine.rows


cdef inline const int32_t *table(const Instruction *ins, int axis, const Machine *machine) noexcept nogil:
    return <int32_t *>locate(ins, <int>TABLES + axis, machine, NULL).data


cdef inline void fill_product(Product *p, const Instruction *ins, const Machine *machine,
                              const Py_ssize_t *shifts) noexcept nogil:
    cdef int i
    p.m, p.n, p.k = extent(ins, 0, machine), extent(ins, 1, machine), extent(ins, 2, machine)
    p.c, p.a, p.b = locate(ins, 0, machine, shifts), locate(ins, 1, machine, shifts), locate(ins, 2, machine, shifts)
    p.bias = locate(ins, 3, machine, shifts).data
    p.a_rows, p.adds = NULL, ins.origin != 0
    if ins.indirect:
        p.a_rows, p.a_cols = table(ins, 0, machine), table(ins, 1, machine)
    p.layout, p.relu, p.stage_count, p.update = <Layout>ins.code, ins.relu, ins.stage_count, NULL
    for i in range(ins.stage_count):
        p.stages[i].function, p.stages[i].y = <Function>ins.stages[i], locate(ins, 4 + i, machine, shifts)


cdef inline void fill_update(Update *u, const Instruction *ins, const Machine *machine) noexcept nogil:
    cdef Py_ssize_t offset = ins.operands[0].offset
    u.optimizer, u.rows, u.cols = machine.optimizer, ins.fixed[0], ins.fixed[1]
    u.is_matrix = ins.kind == LEARN or ins.code
    u.weights = <float *>(machine.bases[<int>WEIGHTS] + offset)
    u.first, u.second = <float *>(machine.moments[0] + offset), <float *>(machine.moments[1] + offset)


cdef inline void dispatch_integer(const Instruction *ins, const Machine *machine,
                                  const Py_ssize_t *shifts) noexcept nogil:
    cdef IntegerCall c
    cdef Strided out = locate(ins, 0, machine, shifts), x = locate(ins, 1, machine, shifts)
    cdef Strided y = locate(ins, 2, machine, shifts)
    c.m, c.n, c.k = extent(ins, 0, machine), extent(ins, 1, machine), ins.fixed[2]
    c.out, c.out_row, c.out_col = <uint8_t *>out.data, out.row, out.col
    c.x, c.x_row, c.x_col, c.y, c.y_row = <uint8_t *>x.data, x.row, x.col, <uint8_t *>y.data, y.row
    c.settings = <int32_t *>locate(ins, 3, machine, NULL).data
    if ins.indirect:
        c.channels = c.settings + <int>SETTINGS_HEADER
        c.x_rows, c.x_cols = table(ins, 0, machine), table(ins, 1, machine)
    integer_call(machine.integer_kernels, <IntegerFunction>ins.code, &c, machine.threads)


cdef inline void dispatch(const Instruction *ins, const Machine *machine, const Py_ssize_t *shifts) noexcept nogil:
    cdef const Kernels *kernels = machine.kernels
    cdef Product product
    cdef Update update
    cdef Region whole
    if ins.kind == PRODUCT or ins.kind == LEARN:
        fill_product(&product, ins, machine, shifts)
        if (product.m == 1 and ins.code == PANELS and product.a.col == 1 and ins.kind == PRODUCT
                and product.n * product.k < <int>PARALLEL_WORK // <int>STREAMED_ROWS):
            kernels.one_row(&product, ins.may_skip_zeros)
            return
        product.sparse = ins.may_skip_zeros and kernels.worth_skipping(&product)
        if ins.kind == LEARN:
            fill_update(&update, ins, machine)
            product.update = &update
        simd_product(kernels, &product, machine.threads, machine.workspace, machine.slot_bytes)
        return
    if ins.kind == INTEGER:
        dispatch_integer(ins, machine, shifts)
        return
    cdef Py_ssize_t m = extent(ins, 0, machine), n = extent(ins, 1, machine)
    cdef Strided out = locate(ins, 0, machine, shifts), x = locate(ins, 1, machine, shifts), y
    if ins.kind == MAP:
        y = locate(ins, 2, machine, shifts)
        kernels.map(<Function>ins.code, m, n, &out, &x, &y)
    elif ins.kind == REDUCE:
        kernels.reduce(<Reduction>ins.code, m, n, &out, &x, ins.origin != 0)
    elif ins.kind == COPY:
        kernels.copy(m, n, &out, &x)
    elif ins.kind == UPDATE:
        fill_update(&update, ins, machine)
        whole.top, whole.bottom, whole.left, whole.right = 0, m, 0, n
        kernels.update(&update, &whole, &x)
    elif ins.kind == WINDOW:
        fill_product(&product, ins, machine, shifts)
        kernels.window(<Window>ins.code, &product)
    elif ins.kind == NOISE:
        kernels.noise(out.data, ins.origin, n, mix(machine.noise_key + ins.code))
    else:
        out.data[0] = machine.rows


cdef void repeat(const Instruction *ins, const Machine *machine, int depth, const Py_ssize_t *outer) noexcept nogil:
    cdef const Loop *loop = &ins.loops[depth]
    cdef Py_ssize_t shifts[OPERANDS]
    cdef Py_ssize_t i
    cdef int slot
    for i in range(loop.count * machine.rows if loop.batched else loop.count):
        for slot in range(OPERANDS):
            shifts[slot] = i * loop.steps[slot] + (outer[slot] if depth else 0)
        if depth + 1 < ins.loop_count:
            repeat(ins, machine, depth + 1, shifts)
        else:
            dispatch(ins, machine, shifts)


cdef inline void run(const Instruction *ins, const Machine *machine) noexcept nogil:
    if ins.loop_count:
        repeat(ins, machine, 0, NULL)
    else:
        dispatch(ins, machine, NULL)


cdef Py_ssize_t length_of(const Instruction *ins, int axis, const Machine *machine) noexcept nogil:
    if axis < LOOPS:
        return extent(ins, axis, machine)
    return ins.loops[axis - LOOPS].count * (machine.rows if ins.loops[axis - LOOPS].batched else 1)


cdef void narrow(Instruction *ins, int axis, Py_ssize_t first, Py_ssize_t end, const Machine *machine) noexcept nogil:
    """Keep a stretch of one axis of a float instruction. Pieces of an axis that is summed must run in order."""
    cdef Py_ssize_t step = first * <Py_ssize_t>sizeof(float)
    cdef int slot, still = -1  # the operand that has no such axis
    if axis >= LOOPS:
        for slot in range(OPERANDS):
            ins.operands[slot].offset += first * ins.loops[axis - LOOPS].steps[slot]
        ins.loops[axis - LOOPS].count, ins.loops[axis - LOOPS].batched = end - first, False
        return
    if axis == K:
        ins.operands[1].offset += step * ins.operands[1].col
        ins.operands[2].offset += step * ins.operands[2].row
        ins.operands[<int>TABLES + 1].offset += step
        if end < extent(ins, K, machine):
            ins.relu, ins.stage_count = False, 0
    else:
        if ins.kind == WINDOW and ins.code == MAX_POOL_GRADIENT:
            still = 0  # its table places the results
        elif ins.kind == PRODUCT or ins.kind == WINDOW:
            still = 2 if axis == M else 1
        for slot in range(OPERANDS):
            if slot != still:
                ins.operands[slot].offset += step * (ins.operands[slot].row if axis == M else ins.operands[slot].col)
    if axis == K or ins.kind == NOISE or (ins.kind == REDUCE and axis == M and ins.operands[0].row == 0):
        ins.origin += first
    ins.fixed[axis], ins.per_row[axis] = end - first, 0


cdef struct Sharing:
    const Instruction *instruction
    const Machine *machine


cdef void share_task(void *job, Py_ssize_t task, int thread) noexcept nogil:
    """Some rows of the batch."""
    cdef const Machine *machine = (<Sharing *>job).machine
    cdef Instruction part = (<Sharing *>job).instruction[0]
    cdef Py_ssize_t rows = length_of(&part, part.shares.axis, machine) // part.shares.length
    cdef Py_ssize_t first = rows * task // machine.threads, end = rows * (task + 1) // machine.threads
    if first < end:
        narrow(&part, part.shares.axis, first * part.shares.length, end * part.shares.length, machine)
        run(&part, machine)


cdef void execute(const Instruction *first, const Instruction *end, const Machine *machine) noexcept nogil:
    cdef Sharing sharing
    while first != end:
        if machine.threads > 1 and first.row_work * machine.rows >= SHARED_WORK:
            sharing.instruction, sharing.machine = first, machine
            run_tasks(share_task, &sharing, machine.threads, machine.threads)
        else:
            run(first, machine)
        first += 1


cdef int fill_instruction(Instruction *ins, object source, Py_ssize_t rows) except -1:
    cdef int i, j
    cdef double repeats = 1
    cdef double[3] extents = [1, 1, ELEMENT_WORK]
    ins.kind, ins.code, ins.relu, ins.may_skip_zeros = source.kind, source.code, source.relu, source.may_skip_zeros
    ins.loop_count, ins.stage_count, ins.indirect = len(source.loops), len(source.stages), len(source.operands) > TABLES
    if ins.loop_count > MAX_RANK or ins.stage_count > MAX_STAGES or len(source.operands) > OPERANDS:
        raise ValueError(f"the executor has no room for {source}")
    for i, function in enumerate(source.stages):
        ins.stages[i] = function
    for i, (count, batched) in enumerate(source.extents):
        ins.fixed[i], ins.per_row[i] = (0, count) if batched else (count, 0)
        extents[i] = count * (rows if batched else 1)
    for i, (base, offset, row, col) in enumerate(source.operands):
        ins.operands[i] = Operand(base, offset, row, col)
    for i, ((count, batched), steps) in enumerate(source.loops):
        ins.loops[i].count, ins.loops[i].batched = count, batched
        repeats *= count * (rows if batched else 1)
        for j, step in enumerate(steps):
            ins.loops[i].steps[j] = step
    ins.work = repeats * extents[0] * extents[1] * extents[2] * (ELEMENT_WORK if ins.kind == WINDOW else 1)
    ins.work += INSTRUCTION_WORK
    shares = source.shares()
    if shares:
        ins.shares, ins.row_work = Cut(shares.axis, shares.length), ins.work / rows
    for i, (axis, length) in enumerate(source.bands(rows)):
        ins.bands[i] = Cut(axis, length)
    return 0


@cython.final
cdef class Code:
    """The instructions of an encoded plan, for its instruction set. Programs share it; it never changes."""

    def __cinit__(self, encoded):
        ports = encoded.inputs + encoded.outputs
        if len(ports) > MAX_PORTS:
            raise ValueError(f"a graph may have {MAX_PORTS} inputs and outputs, got {len(ports)}")
        self.kernels = kernels_for(encoded.isa)
        if encoded.integer_isa:
            self.integer_kernels = integer_kernels_for(encoded.integer_isa)
        self.count, self.inputs, self.outputs = len(encoded.instructions), len(encoded.inputs), len(encoded.outputs)
        self.prepare_end, self.forward_end, self.backward_end = encoded.part_ends
        self.fixed_bytes = round_up(max(encoded.fixed_bytes, len(encoded.constants)), ALIGNMENT)
        self.rows, self.weight_bytes, self.constants = encoded.rows, encoded.weight_bytes, encoded.constants
        self.names = tuple([port.name for port in ports])
        self.input_names, self.output_names = self.names[:self.inputs], self.names[self.inputs:]
        self.labels = tuple([f"input {name!r}" for name in self.input_names]
                            + [f"out[{name!r}]" for name in self.output_names])
        self.instructions = <Instruction *>PyMem_Calloc(self.count + 1, sizeof(Instruction))
        self.ports = <Port *>PyMem_Calloc(len(ports) + 1, sizeof(Port))
        if self.instructions == NULL or self.ports == NULL:
            raise MemoryError("no memory for the plan's instructions")
        cdef int i, j
        for i, port in enumerate(ports):
            self.ports[i].offset, self.ports[i].element = port.offset, np.dtype(port.dtype).num
            self.ports[i].rank, self.ports[i].batch_axis, self.ports[i].width = len(port.shape), -1, 1
            for j, length in enumerate(port.shape):
                if length is None:
                    self.ports[i].batch_axis = j
                else:
                    self.ports[i].shape[j] = length
                    self.ports[i].width *= length

        cdef Machine nowhere
        cdef Product product
        cdef Update update
        cdef Instruction *ins
        cdef Py_ssize_t workspace = self.integer_kernels != NULL  # they may read a little past the scratch
        nowhere.rows = self.rows
        for i in range(<int>PORTS + len(ports)):
            nowhere.bases[i] = <char *>self.ports
        for i, source in enumerate(encoded.instructions):
            ins = &self.instructions[i]
            fill_instruction(ins, source, self.rows)
            if i >= self.prepare_end:
                self.work += ins.work
                self.row_work += (ins.work - INSTRUCTION_WORK) / self.rows
                self.largest_work = max(self.largest_work, ins.work)
            if ins.kind == PRODUCT or ins.kind == LEARN:
                fill_product(&product, ins, &nowhere, NULL)
                product.update = &update if ins.kind == LEARN else NULL
                workspace = max(workspace, self.kernels.workspace(&product))
        self.workspace_offset = round_up(encoded.scratch_bytes, ALIGNMENT)
        self.slot_bytes = self.workspace_offset + round_up(workspace * sizeof(float), ALIGNMENT)

    def __dealloc__(self):
        PyMem_Free(self.instructions)
        PyMem_Free(self.ports)

    def program_bytes(self, int slots, bint borrows=False):
        """What a program with scratch for `slots` threads takes from its arena.

        It can borrow another program's constants unless it writes prepared values after them.
        """
        return (0 if borrows and not self.prepare_end else self.fixed_bytes) + <object>self.slot_bytes * slots


@cython.final
cdef class Weights:
    """The bytes of every parameter, which programs share, and the lock on them."""

    def __cinit__(self, Piece piece not None):
        self.piece, self.lock = piece, Lock()

    def read(self, *pieces):
        """Copies of the weights, and of other pieces that change with them, all from one moment between steps."""
        cdef Piece piece
        cdef unsigned char[::1] copy
        copies = [np.empty(piece.size, np.uint8) for piece in (self.piece, *pieces)]
        if not self.lock.try_read():
            with nogil:
                self.lock.wait_to_read()
        try:
            for copy, piece in zip(copies, (self.piece, *pieces)):
                memcpy(&copy[0] if piece.size else piece.data, piece.data, piece.size)
        finally:
            self.lock.end_read()
        return copies

    def write(self, const unsigned char[::1] data not None):
        """Replace all of the weights at once."""
        if data.shape[0] != self.piece.size:
            raise ValueError(f"the weights take {self.piece.size} bytes, got {data.shape[0]}")
        if self.piece.size:
            with nogil:
                self.lock.begin_write()
                memcpy(self.piece.data, &data[0], self.piece.size)
                self.lock.end_write()


cdef class Program:
    """Code, the weights that it reads, and scratch from an arena. Its constants are its own or a `lender`'s."""

    def __init__(self, Code code not None, Weights weights not None, Arena arena not None, int slots,
                 Program lender=None):
        if shared_swap(&self.claimed, 1):
            raise RuntimeError("this object is already set up; make a new one")
        if weights.piece.size < code.weight_bytes or slots < 1:
            raise ValueError(f"the code needs {code.weight_bytes} bytes of weights and at least one slot")
        if lender is not None and (lender.code is None or lender.code.fixed_bytes < code.fixed_bytes
                                   or lender.code.constants != code.constants):
            raise ValueError("constants can be borrowed only from a program whose code has the same ones")
        cdef Py_ssize_t fixed_bytes = code.program_bytes(0, lender is not None)
        self.piece = arena.allocate(code.program_bytes(slots, lender is not None))
        # The first program on some weights is the network's own. It saves a lock by using the one that writers take.
        self.lock = Lock() if shared_swap(&weights.claimed, 1) else weights.lock
        self.weights, self.slots, self.prepared_at = weights, slots, -1
        self.scratch = self.piece.data + fixed_bytes
        if fixed_bytes < code.fixed_bytes:
            self.constants = lender.constants
        else:
            self.constants = self.piece
            memcpy(self.piece.data, <const char *>code.constants, len(code.constants))
        self.code = code
