cimport cython


@cython.final
cdef class Matrix:
    cdef object owner  # keeps `data` alive
    cdef float *data  # element (i, j) is data[i * stride + j]
    cdef readonly Py_ssize_t rows, cols, stride
    cdef bint writable
    cdef Py_ssize_t[2] buffer_shape, buffer_strides  # for the buffer protocol, in bytes

    cdef void point_at(self, object owner, float *data, Py_ssize_t rows, Py_ssize_t cols, Py_ssize_t stride,
                       bint writable) noexcept
    cdef Matrix combine(self, int function, object other, tuple shape, str name)


cdef Matrix view_of(object owner, float *data, Py_ssize_t rows, Py_ssize_t cols, Py_ssize_t stride, bint writable)
