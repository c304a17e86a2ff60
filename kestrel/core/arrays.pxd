cimport numpy as cnp

from kestrel.kernels.table cimport Kernels


cpdef enum:
    MAX_RANK = 8


cdef struct Rows:  # a caller's array, as `count` rows of `width` elements
    char *data
    Py_ssize_t count, width
    Py_ssize_t stride  # bytes from row to row
    int size  # bytes in an element
    bint direct  # it can stand in for a buffer of the plan: the plan's type, aligned, in C order, rows first
    # The rest is set only where it is not direct.
    char kind  # NumPy's letter for the element type
    bint swapped, awkward  # in the other byte order; that, or unaligned, or half precision
    int rank  # of one row, with adjacent axes merged; at least 1
    Py_ssize_t shape[MAX_RANK]
    Py_ssize_t strides[MAX_RANK]


cpdef cnp.ndarray as_numbers(object value, str name)
cdef cnp.ndarray as_levels(object value, str name)
cdef cnp.ndarray as_indices(object value, str name)
cdef cnp.ndarray new_array(int rank, cnp.npy_intp *shape, int element)
cdef cnp.ndarray checked_out(object out, int rank, const cnp.npy_intp *shape, int element, str name)
cdef bint overlap(cnp.ndarray a, cnp.ndarray b) except -1
cdef void describe(Rows *rows, cnp.ndarray array, int batch_axis, int element) noexcept
cdef void read_rows(const Kernels *kernels, const Rows *rows, Py_ssize_t first, Py_ssize_t count,
                    float *out) noexcept nogil
cdef void move_rows(const Rows *rows, Py_ssize_t first, Py_ssize_t count, char *buffer, bint into_array) noexcept nogil
