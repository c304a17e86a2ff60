"""Training data: checked where it lies, and gathered into the plan's inputs a mini-batch at a time."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport fabs, isfinite
from libc.string cimport memset

from kestrel.core.arrays cimport as_numbers, read_rows
from kestrel.core.forward cimport ANY, SINGLE, bind_input
from kestrel.core.matmul cimport LONG_WORK
from kestrel.core.program cimport ELEMENT_WORK, PORTS, Port, mix
from kestrel.kernels.table cimport Kernels

import numpy as np

cnp.import_array()

cdef double SUM_TOLERANCE = 5e-3  # of a row of probabilities; passes half precision, and thirds written as 0.333


cdef enum:
    CHUNK = 64  # rows that are gathered together, with no pause


cdef Order shuffled(uint64_t key, Py_ssize_t count) noexcept nogil:
    cdef Order order
    cdef int i, bits = 4
    while 1ULL << bits < <uint64_t>count:
        bits += 1
    order.count, order.mask, order.shift = count, (1ULL << bits) - 1, (bits + 1) // 2
    # Few bits mix poorly, and some orders of a small set would come up more often than others.
    order.rounds = 4 if bits > 12 else 8 if bits > 8 else <int>MAX_ROUNDS
    for i in range(order.rounds):
        order.keys[i] = mix(key + i)
    return order


cdef inline Py_ssize_t row_at(const Order *order, uint64_t position) noexcept nogil:
    """Each round permutes the numbers up to `mask`; repeating until the result is a row permutes the rows.

    So a shuffle takes no memory, whatever the size of the data.
    """
    cdef int i
    while True:
        for i in range(order.rounds):
            position = (position * (order.keys[i] >> 24 | 1) + order.keys[i]) & order.mask
            position ^= position >> order.shift
        if position < order.count:
            return position


cdef inline void expand_labels(float *values, Py_ssize_t count, Py_ssize_t classes) noexcept nogil:
    """Turn the first `count` values into one-hot rows, in place, from the back."""
    cdef Py_ssize_t i
    cdef float label
    for i in range(count - 1, -1, -1):
        label = values[i]
        memset(values + i * classes, 0, classes * sizeof(float))
        if 0 <= label < classes:  # checked before, but the caller can write to the array since
            values[i * classes + <Py_ssize_t>label] = 1


cdef Py_ssize_t first_fault(const Kernels *kernels, const Column *column, const float *values, Py_ssize_t count,
                            Py_ssize_t classes) noexcept nogil:
    """The index of the first value outside the column's domain, or -1. For a bad sum it is the row's last value."""
    cdef Py_ssize_t i
    cdef float x
    if column.domain == REAL and kernels.finite(values, count):
        return -1
    for i in range(count):
        x = values[i]
        if not isfinite(x) or (column.domain != REAL and x < 0):
            return i
        if column.classes:
            if x >= classes or x != <Py_ssize_t>x:
                return i
        elif column.domain >= PROBABILITY and x > 1:
            return i
        elif (column.domain == CLASSES and i % classes == classes - 1
              and fabs(kernels.total(values + i + 1 - classes, classes) - 1) > SUM_TOLERANCE):
            return i
    return -1


cdef Py_ssize_t scan(const Kernels *kernels, const Column *column, const Port *port, float *buffer, Py_ssize_t room,
                     Py_ssize_t first, Py_ssize_t end) noexcept nogil:
    cdef const Rows *rows = &column.rows
    cdef Py_ssize_t count, fault
    while first < end:
        count = min(end - first, room)
        if rows.direct:
            buffer = <float *>(rows.data + first * rows.stride)
        else:
            read_rows(kernels, rows, first, count, buffer)
        fault = first_fault(kernels, column, buffer, count * rows.width, port.shape[max(port.rank - 1, 0)])
        if fault >= 0:
            return first * rows.width + fault
        first += count
    return -1


cdef str fault_message(str name, object array, const Column *column, const Port *port, Py_ssize_t fault):
    cdef bint moved = port.batch_axis > 0 and array.ndim == port.rank
    index = [int(i) for i in np.unravel_index(fault, np.moveaxis(array, port.batch_axis, 0).shape if moved
                                              else array.shape)]
    if moved:
        index.insert(port.batch_axis, index.pop(0))
    value = array[tuple(index)]
    where = f"{name}{index or ''} is {value}"
    if not abs(float(value)) <= float(np.finfo(np.float32).max):
        return f"{where}, but training values must be finite in float32"
    if column.classes:
        return f"{where}, but a label must be a whole number from 0 to {column.classes - 1}"
    if column.domain == NOT_NEGATIVE:
        return f"{where}, but it must not be negative"
    if not 0 <= value <= 1:
        return f"{where}, but targets for probabilities must be from 0 to 1"
    return (f"{name}{index[:len(index) - 1] or ''} sums to {array[tuple(index[:len(index) - 1])].sum():.6g}, but "
            "a softmax output or cross-entropy needs labels or rows that sum to 1; for several labels a row use a "
            "sigmoid output")


@cython.final
cdef class Feed:
    """Arrays for the inputs of some code. Nothing is copied but the rows of the mini-batch in hand."""

    def __cinit__(self, Code code not None, tuple names not None, tuple domains not None, tuple arrays=None):
        if not len(names) == len(domains) == code.inputs:
            raise ValueError(f"the code has {code.inputs} inputs, got {names}")
        self.code, self.names, self.arrays = code, names, [None] * len(names)
        self.columns = <Column *>PyMem_Calloc(len(names) + 1, sizeof(Column))
        if self.columns == NULL:
            raise MemoryError("no memory to describe the training data")
        for i, domain in enumerate(domains):
            self.columns[i].domain = domain
        if arrays is not None:
            self.bind(list(arrays))

    def __dealloc__(self):
        PyMem_Free(self.columns)

    cdef int bind(self, list arrays) except -1:
        """Check the shapes. An array may leave out a last axis of one, or of classes if it holds labels."""
        cdef Py_ssize_t count = ANY, i, last
        cdef cnp.ndarray array
        cdef Port port
        cdef Column *column
        cdef bint lacking
        self.count = 0
        if len(arrays) != len(self.names):
            raise TypeError(f"expected {', '.join(self.names)}; got {len(arrays)} arrays")
        for i in range(len(arrays)):
            array, port, column = as_numbers(arrays[i], self.names[i]), self.code.ports[i], &self.columns[i]
            column.classes = 0
            if count != ANY and port.rank > 1 and port.batch_axis == 0:
                last = port.shape[port.rank - 1]
                lacking = array.ndim == port.rank - 1 - (count == SINGLE)
                if column.domain == CLASSES and (lacking or (array.ndim and array.shape[array.ndim - 1] == 1)):
                    column.classes, port.shape[port.rank - 1] = last, 1
                if lacking and port.shape[port.rank - 1] == 1:
                    port.rank -= 1
                elif lacking and count != SINGLE:
                    raise ValueError(
                        f"{self.names[i]} has shape {(<object>array).shape}, but the network takes {last} values a row "
                        "there; for class labels use loss='cross_entropy', or one-hot rows")
            bind_input(&column.rows, &port, array, &count, self.names[i])
            self.arrays[i] = array
        if count == 0:
            raise ValueError(f"{self.names[0]} has no rows")
        self.count = max(count, 1)
        return 0

    cdef int check(self, Machine *machine, Py_ssize_t first, Py_ssize_t end) except -1:
        """Check the values of some rows, using the machine's input buffers."""
        cdef Py_ssize_t i, fault, stop
        cdef Column *column
        cdef float *buffer
        for i in range(len(self.names)):
            column, buffer = &self.columns[i], <float *>machine.bases[<int>PORTS + i]
            stop = min(end, column.rows.count)
            if (stop - first) * column.rows.width * <int>ELEMENT_WORK < LONG_WORK:
                fault = scan(machine.kernels, column, &self.code.ports[i], buffer, self.code.rows, first, stop)
            else:
                with nogil:
                    fault = scan(machine.kernels, column, &self.code.ports[i], buffer, self.code.rows, first, stop)
            if fault >= 0:
                raise ValueError(fault_message(self.names[i], self.arrays[i], column, &self.code.ports[i], fault))
        return 0

    cdef int gather(self, Machine *machine, const Order *order, Py_ssize_t first, Turn turn) except -1 nogil:
        """Fill the inputs of a newly started machine from position `first` of an order, or of the data if NULL."""
        cdef Py_ssize_t chosen[CHUNK]
        cdef Py_ssize_t i, done, row, count, width
        cdef Column *column
        cdef float *out
        for done from 0 <= done < machine.rows by CHUNK:
            count, width = min(machine.rows - done, CHUNK), 0
            for row in range(count if order != NULL else 0):
                chosen[row] = row_at(order, first + done + row)
            for i in range(self.code.inputs):
                column = &self.columns[i]
                if order == NULL or self.code.ports[i].batch_axis < 0:
                    if column.rows.direct and not column.classes:
                        machine.bases[<int>PORTS + i] = column.rows.data + first * column.rows.stride
                        continue
                out = <float *>machine.bases[<int>PORTS + i]
                if self.code.ports[i].batch_axis < 0:
                    if done == 0:
                        read_rows(machine.kernels, &column.rows, first, 1, out)
                    continue
                out += done * self.code.ports[i].width
                width += self.code.ports[i].width
                if order == NULL:
                    read_rows(machine.kernels, &column.rows, first + done, count, out)
                else:
                    gather_rows(machine.kernels, &column.rows, chosen, count, out)
                if column.classes:
                    expand_labels(out, count * column.rows.width, column.classes)
            if count == CHUNK:
                turn.spend(count * width * <double>ELEMENT_WORK)
        return 0


cdef inline void gather_rows(const Kernels *kernels, const Rows *rows, const Py_ssize_t *chosen, Py_ssize_t count,
                             float *out) noexcept nogil:
    cdef Py_ssize_t i
    if rows.direct:
        kernels.gather(out, <float *>rows.data, rows.width, chosen, count)
    else:
        for i in range(count):
            read_rows(kernels, rows, chosen[i], 1, out + i * rows.width)
