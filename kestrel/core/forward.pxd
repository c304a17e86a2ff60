cimport numpy as cnp

from kestrel.core.arrays cimport Rows
from kestrel.core.program cimport Port, Program


cdef enum:
    SINGLE = -1  # a count of rows: one row, given with no batch axis
    ANY = -2  # no array has settled the count yet


cdef int bind_input(Rows *rows, const Port *port, cnp.ndarray array, Py_ssize_t *count, str name) except -1
cdef str expected_shape(const Port *port)


cdef class Executor(Program):
    pass
