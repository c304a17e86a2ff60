"""A float32 matrix whose rows lie a stride apart, so that rows and columns of another are views."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport (PyBUF_ANY_CONTIGUOUS, PyBUF_C_CONTIGUOUS, PyBUF_F_CONTIGUOUS, PyBUF_FORMAT, PyBUF_ND,
                             PyBUF_STRIDES, PyBUF_WRITABLE, PyBuffer_IsContiguous)
from cpython.pystate cimport PyThreadState
from libc.math cimport INFINITY, isnan
from libc.stdint cimport int32_t

from kestrel.core.arrays cimport as_numbers, overlap
from kestrel.kernels.table cimport ADD, ARGMAX, MULTIPLY, SUBTRACT, SUM, Function, Strided, active_kernels, strided

import operator

import numpy as np

cnp.import_array()

cdef object UNSET = object()


cdef extern from "Python.h":
    PyThreadState *PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState *state)


cdef enum:
    LARGE = 1 << 18  # elements; a pass over as many takes about as long as a product that lets go of the GIL
    ARGMAX_SPAN = 1 << 16  # elements that the kernel searches at once: it reads them twice, and counts in 32 bits


cdef inline PyThreadState *leave_python_if_large(Matrix matrix) noexcept:
    """As `with nogil`, under a condition. Only C may run until return_to_python."""
    return PyEval_SaveThread() if matrix.rows * matrix.cols >= LARGE else NULL


cdef inline void return_to_python(PyThreadState *state) noexcept:
    if state != NULL:
        PyEval_RestoreThread(state)


cdef inline bint beats(float later, float earlier) noexcept nogil:
    """As in NumPy's argmax, the first NaN beats everything."""
    return not later <= earlier and not isnan(earlier)


cdef Py_ssize_t first_largest(const float *x, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t left, best = 0
    cdef int32_t found = 0
    cdef Strided span, out = strided(<float *>&found, 1, 0)
    for left from 0 <= left < count by ARGMAX_SPAN:
        span = strided(x + left, 0, 1)
        active_kernels().reduce(ARGMAX, 1, min(count - left, <Py_ssize_t>ARGMAX_SPAN), &out, &span, False)
        if beats(x[left + found], x[best]):
            best = left + found
    return best


cdef Matrix view_of(object owner, float *data, Py_ssize_t rows, Py_ssize_t cols, Py_ssize_t stride, bint writable):
    cdef Matrix matrix = Matrix.__new__(Matrix, UNSET)
    matrix.point_at(owner, data, rows, cols, stride, writable)
    return matrix


cdef object selected(object key, Py_ssize_t length, str axis):
    if isinstance(key, slice):
        return range(length)[key]
    index = operator.index(key)
    if not -length <= index < length:
        raise IndexError(f"{axis} {index} is out of range for a matrix with {length} {axis}s")
    return range(index % length, index % length + 1)


@cython.final
cdef class Matrix:
    """Wraps a 2-D float32 array with no copy. `Arena.matrix` makes one in an arena.

    Slices are views, and `np.asarray` shares their memory. The named arithmetic methods work in place.

    >>> table = Matrix(np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]], np.float32))
    >>> inputs, targets = table[:, :2], table[:, 2:]
    >>> targets.rows, targets.cols, targets.stride, targets.sum()
    (4, 1, 3, 2.0)
    """

    def __cinit__(self, array):
        if array is UNSET:
            return
        if not isinstance(array, np.ndarray) or array.dtype != np.float32:
            raise TypeError(f"Matrix wraps a float32 NumPy array, got {getattr(array, 'dtype', type(array).__name__)}; "
                            "convert it with np.ascontiguousarray(x, np.float32)")
        cdef cnp.ndarray source = np.asarray(array)[...]
        if source.ndim != 2:
            raise ValueError(f"Matrix wraps a 2-D array, got shape {array.shape}")
        if source.size and not (cnp.PyArray_ISALIGNED(source) and (source.shape[1] == 1 or source.strides[1] == 4)):
            raise ValueError(f"Matrix needs aligned rows of adjacent elements, got strides {array.strides}; "
                             "make a copy with array.copy()")
        self.point_at(source, <float *>source.data, source.shape[0], source.shape[1],
                      source.strides[0] // 4 if source.shape[0] > 1 else source.shape[1],
                      cnp.PyArray_ISWRITEABLE(source))

    cdef void point_at(self, object owner, float *data, Py_ssize_t rows, Py_ssize_t cols, Py_ssize_t stride,
                       bint writable) noexcept:
        self.owner, self.data, self.writable = owner, data, writable
        self.rows, self.cols, self.stride = rows, cols, stride
        self.buffer_shape[0], self.buffer_shape[1] = rows, cols
        self.buffer_strides[0], self.buffer_strides[1] = stride * 4, 4

    def __getbuffer__(self, Py_buffer *buffer, int flags):
        if flags & PyBUF_WRITABLE and not self.writable:
            raise BufferError("the matrix is read-only")
        buffer.buf, buffer.len, buffer.readonly = self.data, self.rows * self.cols * 4, not self.writable
        buffer.itemsize, buffer.ndim, buffer.suboffsets, buffer.internal = 4, 2, NULL, NULL
        buffer.shape, buffer.strides, buffer.format = self.buffer_shape, self.buffer_strides, NULL
        cdef int order = flags & (PyBUF_C_CONTIGUOUS | PyBUF_F_CONTIGUOUS | PyBUF_ANY_CONTIGUOUS) & ~PyBUF_STRIDES
        cdef bint takes_strides = flags & PyBUF_STRIDES == PyBUF_STRIDES
        if (order or not takes_strides) and not PyBuffer_IsContiguous(buffer, c"F" if order & PyBUF_F_CONTIGUOUS
                                                                      else c"C"):
            raise BufferError("the matrix is not contiguous; use its copy()")
        if flags & PyBUF_FORMAT:
            buffer.format = b"f"
        if not takes_strides:
            buffer.strides = NULL
        if not flags & PyBUF_ND:
            buffer.ndim, buffer.shape = 1, NULL
        buffer.obj = self

    @property
    def shape(self):
        return self.rows, self.cols

    def __repr__(self):
        return f"Matrix({np.array2string(np.asarray(self), separator=', ', prefix='Matrix(')}, stride={self.stride})"

    def __reduce__(self):
        return Matrix, (np.array(self),)

    def __len__(self):
        return self.rows

    def __getitem__(self, key):
        """m[i, j] is a float. Any other index gives a view, which is always 2-D."""
        if not isinstance(key, tuple):
            key = key, slice(None)
        if len(key) != 2:
            raise IndexError(f"a matrix takes a row index and a column index, got {len(key)} indices")
        rows, cols = selected(key[0], self.rows, "row"), selected(key[1], self.cols, "column")
        if cols.step != 1 and len(cols) > 1:
            raise ValueError(f"a view's columns are adjacent, so their step must be 1, got {cols.step}")
        cdef float *data = self.data
        if rows and cols:
            data += <Py_ssize_t>rows.start * self.stride + <Py_ssize_t>cols.start
        if not isinstance(key[0], slice) and not isinstance(key[1], slice):
            return data[0]
        return view_of(self.owner, data, len(rows), len(cols), self.stride * (rows.step if len(rows) > 1 else 1),
                       self.writable)

    def __setitem__(self, key, value):
        np.asarray(self)[key] = value

    def row(self, index):
        """A view of one row."""
        return self[operator.index(index), :]

    def col(self, index):
        """A view of one column."""
        return self[:, operator.index(index)]

    def copy(self):
        """A matrix with the same values in memory of its own."""
        return Matrix(np.array(self, order="C"))

    cdef Matrix combine(self, int function, object other, tuple shape, str name):
        """self = function(self, other), where other has `shape` and is repeated along the axes that it lacks."""
        if not self.writable:
            raise ValueError("the matrix is read-only")
        cdef cnp.ndarray array = np.require(as_numbers(other, name), np.float32, ["C", "A"])
        if (<object>array).shape not in (shape, (1,) + shape):
            raise ValueError(f"{name} has shape {(<object>array).shape}, but the matrix needs {shape}")
        if overlap(array, np.asarray(self)):
            array = array.copy()
        cdef Strided x = strided(self.data, self.stride, 1)
        cdef Strided y = strided(<float *>array.data, self.cols if len(shape) == 2 else 0, 1 if shape else 0)
        cdef PyThreadState *state = leave_python_if_large(self)
        if self.cols:
            active_kernels().map(<Function>function, self.rows, self.cols, &x, &x, &y)
        return_to_python(state)
        return self

    def add(self, other):
        """Add a matrix of the same shape, in place."""
        return self.combine(ADD, other, self.shape, "the other matrix")

    def subtract(self, other):
        """Subtract a matrix of the same shape, in place."""
        return self.combine(SUBTRACT, other, self.shape, "the other matrix")

    def scale(self, factor):
        """Multiply by a number, in place."""
        return self.combine(MULTIPLY, factor, (), "the factor")

    def add_bias(self, bias):
        """Add one row to every row, in place."""
        return self.combine(ADD, bias, (self.cols,), "the bias")

    def __iadd__(self, other):
        return self.add(other)

    def __isub__(self, other):
        return self.subtract(other)

    def __imul__(self, factor):
        return self.scale(factor)

    def __add__(self, other):
        return self.copy().add(other)

    def __sub__(self, other):
        return self.copy().subtract(other)

    def __mul__(self, factor):
        return self.copy().scale(factor)

    def __rmul__(self, factor):
        return self * factor

    def sum(self, axis=None):
        """The sum of everything, in double; or an array of the sums down each column (0) or along each row (1)."""
        cdef double total = 0
        cdef Py_ssize_t i
        cdef PyThreadState *state
        if axis is None:
            state = leave_python_if_large(self)
            for i in range(self.rows):
                total += active_kernels().total(self.data + i * self.stride, self.cols)
            return_to_python(state)
            return total
        cdef bint along_rows = selected(axis, 2, "dimension").start
        cdef cnp.ndarray sums = np.empty(self.rows if along_rows else self.cols, np.float32)
        cdef Strided x = strided(self.data, self.stride, 1)
        cdef Strided out = strided(<float *>sums.data, along_rows, not along_rows)
        state = leave_python_if_large(self)
        active_kernels().reduce(SUM, self.rows, self.cols, &out, &x, False)
        return_to_python(state)
        return sums

    def argmax(self, axis=None):
        """As NumPy's: the flat index of the first largest element, or an array of them for columns (0) or rows (1)."""
        cdef bint whole = axis is None, along_rows = whole or selected(axis, 2, "dimension").start
        if (along_rows and not self.cols) or ((whole or not along_rows) and not self.rows):
            raise ValueError(f"argmax has no elements to choose among in a matrix of shape {self.shape}")
        cdef cnp.ndarray indices = np.zeros(1 if whole else self.rows if along_rows else self.cols, np.intp)
        cdef Py_ssize_t *best = <Py_ssize_t *>indices.data
        cdef const float *row
        cdef float largest = -INFINITY
        cdef Py_ssize_t i, j
        cdef PyThreadState *state = leave_python_if_large(self)
        for i in range(self.rows):
            row = self.data + i * self.stride
            if whole:
                j = first_largest(row, self.cols)
                if beats(row[j], largest):
                    best[0], largest = i * self.cols + j, row[j]
            elif along_rows:
                best[i] = first_largest(row, self.cols)
            else:
                for j in range(self.cols):
                    if beats(row[j], self.data[best[j] * self.stride + j]):
                        best[j] = i
        return_to_python(state)
        return best[0] if whole else indices
