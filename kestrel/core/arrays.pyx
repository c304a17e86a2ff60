"""Callers' arrays: checking them, and reading and writing their rows whatever their type and strides."""

cimport numpy as cnp
from libc.math cimport INFINITY, NAN, ldexpf
from libc.stdint cimport uint16_t, uint64_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy

import numpy as np

cnp.import_array()


cpdef cnp.ndarray as_numbers(object value, str name):
    """`value` as an array of real numbers, with no copy if it is one already."""
    if cnp.PyArray_CheckExact(value) and cnp.PyArray_TYPE(value) <= cnp.NPY_DOUBLE:
        return value
    if getattr(value, "requires_grad", False) is True:
        value = value.detach()
    if hasattr(value, "is_floating_point") and value.is_floating_point() and value.element_size() < 4:
        value = value.float()  # NumPy has no type for PyTorch's bfloat16
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill them or drop their rows")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype.kind == "O":  # a data frame with columns of several types, or integers past 64 bits
        for element in array.flat:
            if isinstance(element, (str, bytes, complex, np.complexfloating)) or not hasattr(element, "__float__"):
                raise TypeError(f"{name} must hold real numbers, but holds a {type(element).__name__}"
                                + (f": {element!r:.40}" if array.ndim else ""))
    elif array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, but has type {array.dtype}")
    elif array.dtype.itemsize <= 8:
        return array
    return array.astype(np.float64)


cdef cnp.ndarray as_levels(object value, str name):
    """`value` as int8, if it holds signed integers that fit."""
    cdef cnp.ndarray array = as_numbers(value, name)
    if cnp.PyArray_TYPE(array) == cnp.NPY_INT8:
        return array
    if array.dtype.kind != "i":
        raise TypeError(f"predict_int8 takes signed integer levels, got {array.dtype}; pass real values to predict")
    if array.size and not -128 <= array.min() <= array.max() <= 127:
        raise ValueError(f"levels go from -128 to 127, got {array.min()} to {array.max()}")
    return array.astype(np.int8)


cdef cnp.ndarray as_indices(object value, str name):
    """`value` as int32, if it holds integers that fit."""
    cdef cnp.ndarray array = as_numbers(value, name)
    if cnp.PyArray_TYPE(array) == cnp.NPY_INT32 and cnp.PyArray_ISNOTSWAPPED(array):
        return array
    indices = array.astype(np.int32) if array.dtype.kind in "iu" else None
    if indices is None or not np.array_equal(indices, array):
        raise ValueError(f"{name} must hold integers that fit in int32, but has type {array.dtype} or larger values")
    return indices


cdef cnp.ndarray new_array(int rank, cnp.npy_intp *shape, int element):
    return cnp.PyArray_SimpleNew(rank, shape, element)


cdef cnp.ndarray checked_out(object out, int rank, const cnp.npy_intp *shape, int element, str name):
    """`out`, if results of this shape and element type can be written to it."""
    if not cnp.PyArray_Check(out):
        raise TypeError(f"{name} must be a NumPy array, got {type(out).__name__}")
    cdef cnp.ndarray array = <cnp.ndarray>out
    cdef bint fits = cnp.PyArray_NDIM(array) == rank
    cdef int i
    for i in range(rank):
        fits = fits and cnp.PyArray_DIM(array, i) == shape[i]
    if not fits:
        raise ValueError(f"{name} has shape {out.shape}, but the result has shape "
                         f"{tuple([shape[i] for i in range(rank)])}")
    if cnp.PyArray_TYPE(array) != element or not cnp.PyArray_ISNOTSWAPPED(array):
        raise TypeError(f"{name} has type {out.dtype}, but the result is {cnp.PyArray_DescrFromType(element)}")
    if not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError(f"{name} is read-only; pass a writable array")
    if not cnp.PyArray_IS_C_CONTIGUOUS(array) and not cnp.PyArray_IS_F_CONTIGUOUS(array) and overlaps_itself(array):
        raise ValueError(f"{name} has strides {out.strides}, so its elements overlap one another")
    return array


cdef bint overlaps_itself(cnp.ndarray array) noexcept:
    """Whether some axis steps by less than the span of the axes with shorter steps."""
    cdef int i, j
    cdef Py_ssize_t span, step
    for i in range(cnp.PyArray_NDIM(array)):
        span, step = cnp.PyArray_ITEMSIZE(array), llabs(cnp.PyArray_STRIDE(array, i))
        for j in range(cnp.PyArray_NDIM(array)):
            if j != i and llabs(cnp.PyArray_STRIDE(array, j)) <= step:
                span += llabs(cnp.PyArray_STRIDE(array, j)) * (cnp.PyArray_DIM(array, j) - 1)
        if cnp.PyArray_DIM(array, i) > 1 and step < span:
            return True
    return False


cdef inline void bounds(cnp.ndarray array, Py_ssize_t period, char **low, char **high) noexcept:
    """The bytes that an array spans, leaving out any axis that steps by a multiple of `period`, unless that is 0."""
    cdef int i
    cdef Py_ssize_t reach
    low[0] = high[0] = cnp.PyArray_BYTES(array)
    high[0] += cnp.PyArray_ITEMSIZE(array)
    for i in range(cnp.PyArray_NDIM(array)):
        if period == 0 or cnp.PyArray_STRIDE(array, i) % period:
            reach = cnp.PyArray_STRIDE(array, i) * (cnp.PyArray_DIM(array, i) - 1)
            (high if reach > 0 else low)[0] += reach


cdef inline bint apart(cnp.ndarray a, cnp.ndarray b, Py_ssize_t period) noexcept:
    """Whether two arrays keep to separate parts of memory, or of each `period` bytes of it if that is not 0."""
    cdef char *a_low
    cdef char *a_high
    cdef char *b_low
    cdef char *b_high
    bounds(a, period, &a_low, &a_high)
    bounds(b, period, &b_low, &b_high)
    if period == 0:
        return a_high <= b_low or b_high <= a_low
    cdef Py_ssize_t distance = ((b_low - a_low) % period + period) % period
    return a_high - a_low <= distance and b_high - b_low <= period - distance


cdef bint overlap(cnp.ndarray a, cnp.ndarray b) except -1:
    """Whether two arrays share a byte. NumPy allocates to answer, so columns of one buffer are told apart here."""
    cdef int i
    if apart(a, b, 0):
        return False
    for i in range(cnp.PyArray_NDIM(a)):
        if apart(a, b, llabs(cnp.PyArray_STRIDE(a, i))):
            return False
    return np.shares_memory(a, b)


cdef void describe(Rows *rows, cnp.ndarray array, int batch_axis, int element) noexcept:
    """With a batch axis of -1 the whole array is one row. Its rank is at most MAX_RANK."""
    cdef int i
    cdef Py_ssize_t length, stride
    rows.data = cnp.PyArray_BYTES(array)
    rows.count = 1 if batch_axis < 0 else cnp.PyArray_DIM(array, batch_axis)
    rows.width, rows.size = 1, cnp.PyArray_ITEMSIZE(array)
    for i in range(cnp.PyArray_NDIM(array)):
        if i != batch_axis:
            rows.width *= cnp.PyArray_DIM(array, i)
    rows.direct = (cnp.PyArray_TYPE(array) == element and cnp.PyArray_ISCARRAY_RO(array)
                   and (batch_axis <= 0 or rows.count == 1))
    if rows.direct:
        rows.stride = 0 if batch_axis < 0 else rows.width * rows.size
        return
    rows.stride = 0 if batch_axis < 0 else cnp.PyArray_STRIDE(array, batch_axis)
    rows.kind = array.descr.kind
    rows.swapped = not cnp.PyArray_ISNOTSWAPPED(array)
    rows.awkward = rows.swapped or not cnp.PyArray_ISALIGNED(array) or cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT16
    rows.rank, rows.shape[0], rows.strides[0] = 1, 1, rows.size
    for i in range(cnp.PyArray_NDIM(array)):
        length, stride = cnp.PyArray_DIM(array, i), cnp.PyArray_STRIDE(array, i)
        if i == batch_axis or length == 1:
            continue
        if rows.shape[rows.rank - 1] == 1 or rows.strides[rows.rank - 1] == length * stride:
            length *= rows.shape[rows.rank - 1]
        else:
            rows.rank += 1
        rows.shape[rows.rank - 1], rows.strides[rows.rank - 1] = length, stride


cdef inline char *run_start(const Rows *rows, Py_ssize_t row, Py_ssize_t run) noexcept nogil:
    """The address of a row's `run`th line along its last axis."""
    cdef char *at = rows.data + row * rows.stride
    cdef int axis
    for axis in range(rows.rank - 2, -1, -1):
        at += run % rows.shape[axis] * rows.strides[axis]
        run //= rows.shape[axis]
    return at


cdef float read_awkward(const Kernels *kernels, const Rows *rows, const char *at) noexcept nogil:
    cdef uint64_t aligned = 0
    cdef float value
    cdef int i, exponent, fraction
    for i in range(rows.size):
        (<char *>&aligned)[i] = at[rows.size - 1 - i if rows.swapped else i]
    if rows.kind != c"f" or rows.size != 2:
        kernels.convert(&value, <char *>&aligned, 1, rows.size, rows.kind, rows.size)
        return value
    i = (<uint16_t *>&aligned)[0]  # IEEE half precision: a sign, 5 bits of exponent, 10 of fraction
    exponent, fraction = i >> 10 & 31, i & 1023
    if exponent == 31:
        value = NAN if fraction else INFINITY
    else:
        value = ldexpf(fraction + (1024 if exponent else 0), max(exponent, 1) - 25)
    return -value if i >> 15 else value


cdef void read_rows(const Kernels *kernels, const Rows *rows, Py_ssize_t first, Py_ssize_t count,
                    float *out) noexcept nogil:
    """Convert `count` rows to adjacent float32."""
    if rows.direct:
        kernels.convert(out, rows.data + first * rows.stride, count * rows.width, sizeof(float), c"f", sizeof(float))
        return
    cdef Py_ssize_t row, run, j, length = rows.shape[rows.rank - 1], step = rows.strides[rows.rank - 1]
    cdef Py_ssize_t runs = 1 if rows.rank == 1 else rows.width // max(length, 1)
    cdef const char *at
    if rows.rank == 1 and rows.stride == length * step:
        length, count = length * count, 1
    for row in range(first, first + count):
        for run in range(runs):
            at = run_start(rows, row, run)
            if rows.awkward:
                for j in range(length):
                    out[j] = read_awkward(kernels, rows, at + j * step)
            else:
                kernels.convert(out, at, length, step, rows.kind, rows.size)
            out += length


cdef void move_rows(const Rows *rows, Py_ssize_t first, Py_ssize_t count, char *buffer, bint into_array) noexcept nogil:
    """Copy rows, with no conversion, between an array and a buffer where they are adjacent."""
    if rows.direct:
        move(rows.data + first * rows.stride, buffer, count * rows.width * rows.size, into_array)
        return
    cdef Py_ssize_t row, run, j, length = rows.shape[rows.rank - 1], step = rows.strides[rows.rank - 1]
    cdef char *at
    for row in range(first, first + count):
        for run in range(rows.width // max(length, 1)):
            at = run_start(rows, row, run)
            for j in range(length):
                if rows.size == sizeof(float):
                    move(at + j * step, buffer + j * sizeof(float), sizeof(float), into_array)
                else:
                    move(at + j * step, buffer + j, 1, into_array)
            buffer += length * rows.size


cdef inline void move(char *element, char *buffer, size_t size, bint into_array) noexcept nogil:
    memcpy(element if into_array else buffer, buffer if into_array else element, size)
