# The vocabulary of the integer kernels. Every word gives the same bits on every instruction set.

from libc.stdint cimport int32_t, uint8_t

from kestrel.kernels.simd cimport vec


cdef extern from "integer.h" nogil:
    ctypedef struct ivec:  # LANES int32, or four times as many bytes
        pass

    enum:
        BYTE_PANEL_VECTORS
        BYTE_ACCUMULATORS
        DOT_OFFSET  # what ioffset takes from each byte; the planner makes up for it in the bias

    ivec iload(const void *p)
    void istore(void *p, ivec x)
    void istore_part(void *p, ivec x, int n)  # the first n bytes, from 1 up
    int32_t four_bytes(const void *p)
    ivec isplat(int32_t x)
    ivec iwiden(const uint8_t *p)  # reads LANES bytes
    void inarrow(uint8_t *p, ivec x, int n)  # writes n bytes, from lanes that are 0 to 255
    vec ito_float(ivec x)
    ivec itruncate(vec x)

    ivec iadd(ivec a, ivec b)  # wraps
    ivec imul(ivec a, ivec b)
    ivec ihigh(ivec a, ivec b)  # a * b >> 32, for b >= 0
    ivec ishift(ivec a, ivec counts)  # to the right, rounding down
    ivec imax(ivec a, ivec b)
    ivec imin(ivec a, ivec b)
    ivec ibyte_max(ivec a, ivec b)
    ivec ibyte_min(ivec a, ivec b)

    # Four vectors of lanes stand for one of bytes. Lane l of vector j is byte 16 * (l // 4) + 4 * j + l % 4, an order
    # that no instruction set crosses 128 bits for; with one lane it is byte j.
    void izip(ivec *x)  # four vectors of bytes become four of lanes, each lane with its byte of all four
    ivec ipack(const ivec *x)  # each lane becomes its byte, held between 0 and 255

    ivec ioffset(ivec bytes)  # as idot takes them
    ivec idot(ivec sum, ivec a, ivec b)  # adds to each lane its four bytes of a times its four signed bytes of b

    # Adds to `found`, which starts at zero, table[byte] for each byte from `first` to `first` + 15.
    ivec ipick(ivec found, const uint8_t *table, ivec bytes, int first)
