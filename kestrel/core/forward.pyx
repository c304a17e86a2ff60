"""The forward loop: rows go through the plan a tile at a time, straight from and to the caller's arrays."""

cimport numpy as cnp
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.stdint cimport uint64_t

from kestrel.core.arrays cimport (MAX_RANK, as_indices, as_levels, as_numbers, checked_out, describe, move_rows,
                                  new_array, overlap, read_rows)
from kestrel.core.matmul cimport LONG_WORK, PARALLEL_WORK, STREAMED_ROWS
from kestrel.core.pool cimport run_tasks, thread_limit
from kestrel.core.program cimport MAX_PORTS, PORTS, Code, Machine, execute
from kestrel.kernels.system cimport enter_float_mode, leave_float_mode

from collections.abc import Mapping

cnp.import_array()


cdef struct Call:
    PyObject *program
    const Rows *arrays  # one for each port
    Py_ssize_t count
    int threads  # for each tile's products
    bint staged  # an output lies over an input, so inputs are copied first


cdef inline void run_tile(Program program, const Call *call, Py_ssize_t tile, int slot) noexcept nogil:
    """Only the last tile writes an output that has no batch axis, since it may lie over an input that all tiles read.

    An empty batch still has such outputs, so it runs one row, on whatever the scratch holds.
    """
    cdef Machine machine
    cdef int i, inputs = program.code.inputs, ports = inputs + program.code.outputs
    cdef Py_ssize_t first = tile * program.code.rows
    cdef bint last = call.count - first <= program.code.rows
    cdef const Rows *array
    program.start(&machine, slot, call.threads)
    machine.rows = max(min(call.count - first, program.code.rows), 1)
    for i in range(ports):
        array = &call.arrays[i]
        if i >= inputs:
            if array.direct and array.count and (last or program.code.ports[i].batch_axis >= 0):
                machine.bases[<int>PORTS + i] = array.data + first * array.stride
        elif array.direct and array.count and not call.staged:
            machine.bases[<int>PORTS + i] = array.data + first * array.stride
        elif program.code.ports[i].element != cnp.NPY_FLOAT32:
            move_rows(array, first, min(machine.rows, array.count), machine.bases[<int>PORTS + i], False)
        else:
            read_rows(machine.kernels, array, first, min(machine.rows, array.count),
                      <float *>machine.bases[<int>PORTS + i])
    execute(program.code.instructions + program.code.prepare_end,
            program.code.instructions + program.code.count, &machine)
    for i in range(inputs, ports):
        array = &call.arrays[i]
        if not array.direct and (last or program.code.ports[i].batch_axis >= 0):
            move_rows(array, first, min(machine.rows, array.count), machine.bases[<int>PORTS + i], True)


cdef void tile_task(void *call, Py_ssize_t tile, int thread) noexcept nogil:
    run_tile(<Program>(<Call *>call).program, <Call *>call, tile, thread)


cdef void run_tiles(Program program, Call *call) noexcept nogil:
    """Threads take whole tiles if there are enough of them, and otherwise share each product."""
    cdef Py_ssize_t tiles = (max(call.count, 1) - 1) // program.code.rows + 1
    cdef int i, threads = min(thread_limit(), program.slots)
    cdef uint64_t mode = enter_float_mode()
    cdef bint by_tiles = (tiles > 1 and program.code.row_work * call.count >= PARALLEL_WORK
                          and (tiles >= 4 * threads or program.code.largest_work < PARALLEL_WORK))
    for i in range(program.code.inputs, program.code.inputs + program.code.outputs):
        if call.staged and program.code.ports[i].batch_axis < 0:
            by_tiles = False  # the last tile must run last
    call.threads = 1 if by_tiles else threads
    run_tasks(tile_task, call, tiles, threads if by_tiles else 1)
    leave_float_mode(mode)


cdef void prepare(Program program) noexcept nogil:
    """Work out again what depends on the weights alone."""
    cdef Machine machine
    cdef uint64_t mode = enter_float_mode()
    program.start(&machine, 0, 1)
    machine.rows, program.prepared_at = 1, program.weights.lock.writes
    execute(program.code.instructions, program.code.instructions + program.code.prepare_end, &machine)
    leave_float_mode(mode)


cdef inline void forward(Program program, const Rows *arrays, Py_ssize_t count, bint staged) noexcept:
    cdef Call call = Call(<PyObject *>program, arrays, 1 if count < 0 else count, 1, staged)
    cdef uint64_t mode
    program.enter()
    if program.code.prepare_end and program.prepared_at != program.weights.lock.writes:
        prepare(program)
    if program.code.row_work * max(call.count, <Py_ssize_t>STREAMED_ROWS) >= LONG_WORK:
        with nogil:
            run_tiles(program, &call)
            program.leave()
        return
    if call.count <= program.code.rows:
        mode = enter_float_mode()
        run_tile(program, &call, 0, 0)
        leave_float_mode(mode)
    else:
        run_tiles(program, &call)
    program.leave()


cdef str expected_shape(const Port *port):
    shape = ["n" if i == port.batch_axis else port.shape[i] for i in range(port.rank)]
    batch = str(tuple(shape)).replace("'", "")
    return batch if port.batch_axis < 0 else f"{batch}, or {tuple([size for size in shape if size != 'n'])} for one row"


cdef inline cnp.ndarray as_input(object value, const Port *port, str name):
    if port.element == cnp.NPY_FLOAT32:
        return as_numbers(value, name)
    return as_indices(value, name) if port.element == cnp.NPY_INT32 else as_levels(value, name)


cdef int bind_input(Rows *rows, const Port *port, cnp.ndarray array, Py_ssize_t *count, str name) except -1:
    """Check an array against its port, and against the count of rows that earlier arrays have settled."""
    cdef bint single = port.batch_axis >= 0 and array.ndim == port.rank - 1
    cdef bint fits = single or array.ndim == port.rank
    cdef int i
    for i in range(port.rank):
        if fits and i != port.batch_axis:
            fits = array.shape[i - (single and i > port.batch_axis)] == port.shape[i]
    if not fits:
        raise ValueError(f"{name} has shape {(<object>array).shape}, but the network expects {expected_shape(port)}")
    describe(rows, array, -1 if single else port.batch_axis, port.element)
    if port.batch_axis < 0:
        return 0
    if count[0] != ANY and count[0] != (SINGLE if single else rows.count):
        raise ValueError(f"{name} has shape {(<object>array).shape}, but what came before it has "
                         + ("one row with no batch axis" if count[0] == SINGLE else f"{count[0]} rows"))
    count[0] = SINGLE if single else rows.count
    return 0


cdef inline cnp.ndarray bind_output(Rows *rows, const Port *port, object out, Py_ssize_t count, str name):
    cdef cnp.npy_intp shape[MAX_RANK]
    cdef int i, rank = 0
    cdef cnp.ndarray array
    for i in range(port.rank):
        if i != port.batch_axis or count >= 0:
            shape[rank] = count if i == port.batch_axis else port.shape[i]
            rank += 1
    array = new_array(rank, shape, port.element) if out is None else checked_out(out, rank, shape, port.element, name)
    describe(rows, array, port.batch_axis if count >= 0 else -1, port.element)
    return array


cdef bint same_elements(cnp.ndarray a, cnp.ndarray b) noexcept:
    cdef int i
    cdef bint same = a.data == b.data and a.ndim == b.ndim and cnp.PyArray_ITEMSIZE(a) == cnp.PyArray_ITEMSIZE(b)
    for i in range(a.ndim):
        same = same and a.shape[i] == b.shape[i] and (a.shape[i] == 1 or a.strides[i] == b.strides[i])
    return same


cdef inline bint by_name(object x) except -1:
    """The usual types come first, since asking an abstract class is slow."""
    if cnp.PyArray_Check(x) or type(x) is list or type(x) is tuple:
        return False
    return type(x) is dict or isinstance(x, Mapping)


cpdef int check_names(object given, tuple names, str role, bint all_needed) except -1:
    if type(given) is not dict and not isinstance(given, Mapping):
        raise TypeError(f"the {role}s must be a dict with the keys {list(names)}, got {type(given).__name__}")
    cdef Py_ssize_t known = 0  # counted by looking up, since an iterator would be allocated
    for name in names:
        known += name in given
    if known != len(given):
        name = [key for key in given if key not in names][0]
        raise ValueError(f"the network has no {role} named {name!r}; its {role}s are {list(names)}")
    if all_needed and known != len(names):
        raise ValueError(f"missing {role}s: {[name for name in names if name not in given]}")
    return 0


def count_rows(Code code not None, list arrays not None, tuple labels not None):
    """Check the shapes of the inputs, and give their rows, or a negative number if none has a batch axis."""
    cdef Rows rows
    cdef Py_ssize_t i = 0, count = ANY
    for array, label, _ in zip(arrays, labels, code.input_names):
        bind_input(&rows, &code.ports[i], as_numbers(array, label), &count, label)
        i += 1
    return count


cdef class Executor(Program):
    """Runs a plan that has only a forward part."""

    def predict(self, x, out=None):
        """The output for one row or a batch, as a new array or in `out`. With `out` nothing is allocated.

        A network with several outputs gives them as a tuple. Given a dict, this is `run`.

        >>> import kestrel as ks
        >>> ks.Network([3, 8, 2], seed=0).predict([[1, 2, 3]]).shape
        (1, 2)
        """
        if self.code is None or self.code.inputs != 1 or self.code.outputs != 1 or by_name(x):
            return self._predict_several(x, out)
        cdef Rows arrays[2]
        cdef Py_ssize_t count = ANY
        cdef cnp.ndarray source = as_input(x, &self.code.ports[0], "x")
        bind_input(&arrays[0], &self.code.ports[0], source, &count, "x")
        cdef cnp.ndarray result = bind_output(&arrays[1], &self.code.ports[1], out, count, "out")
        if out is not None and overlap(source, result):
            raise ValueError("out overlaps x; pass a separate array, or use run() to write a state over its input")
        forward(self, arrays, count, False)
        return result

    def _predict_several(self, x, out):
        if by_name(x):
            return self.run(x, out)
        inputs, outputs = self._port_names()
        if len(inputs) != 1 or out is not None:
            raise TypeError(f"this network has the inputs {list(inputs)} and the outputs {list(outputs)}; call run() "
                            "with dicts of them")
        return tuple(self.run({inputs[0]: x}).values())

    def _check_ready(self):
        if self.code is None:
            raise RuntimeError("this object was never initialised")

    def _port_names(self):
        self._check_ready()
        return self.code.input_names, self.code.output_names

    def run(self, inputs, out=None):
        """Every output by name, from every input by name. An output may be written over an input of its shape.

        `out` holds arrays for any of the outputs. If it holds all of them it is returned, and nothing is allocated.

        >>> import kestrel as ks
        >>> ks.Network([3, 8, 2], seed=0).run({"input": [1, 2, 3]})["output"].shape
        (2,)
        """
        if self.code is None:
            self._check_ready()
        check_names(inputs, self.code.input_names, "input", True)
        if out is not None:
            check_names(out, self.code.output_names, "output", False)
        cdef Rows arrays[MAX_PORTS]
        cdef PyObject *held[MAX_PORTS]
        cdef int i, j, bound = 0, first_output = self.code.inputs
        cdef Py_ssize_t count = ANY
        cdef bint staged = False
        cdef cnp.ndarray array
        results = out if out is not None and len(out) == self.code.outputs else {}
        try:
            for i in range(first_output + self.code.outputs):
                name, label, given = self.code.names[i], self.code.labels[i], None
                if i < first_output:
                    array = as_input(inputs[name], &self.code.ports[i], label)
                else:
                    given = out.get(name) if out is not None else None
                    array = bind_output(&arrays[i], &self.code.ports[i], given, count, label)
                    if results is not out or given is None:
                        results[name] = array
                Py_INCREF(array)  # another thread may empty the dicts during the run
                held[i], bound = <PyObject *>array, i + 1
                for j in range(i if given is not None else 0):
                    if (j < first_output and same_elements(<cnp.ndarray>held[j], array)
                            and self.code.ports[j].batch_axis == self.code.ports[i].batch_axis):
                        staged = True
                    elif overlap(<cnp.ndarray>held[j], array):
                        raise ValueError(f"{label} overlaps {self.code.labels[j]}; an output may only lie "
                                         "exactly over an input")
                if i == first_output - 1:
                    for j in range(first_output):
                        bind_input(&arrays[j], &self.code.ports[j], <cnp.ndarray>held[j], &count, self.code.labels[j])
            forward(self, arrays, count, staged)
        finally:
            for i in range(bound):
                Py_XDECREF(held[i])
        return results
