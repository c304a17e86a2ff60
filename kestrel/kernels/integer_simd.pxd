# The vocabulary of the integer kernels. Every word gives the same bits on every instruction set.

from libc.stdint cimport int8_t, int32_t, uint8_t

from kestrel.kernels.simd cimport vec


cdef extern from "integer.h" nogil:
    ctypedef struct ivec:  # LANES int32, or four times as many bytes
        pass

    enum:
        BYTE_PANEL_VECTORS
        BYTE_ACCUMULATORS
        DOT_OFFSET  # what ibroadcast takes from each byte; the planner makes up for it in the bias

    ivec iload(const void *p)
    void istore(void *p, ivec x)
    ivec isplat(int32_t x)
    ivec iwiden(const uint8_t *p)  # reads LANES bytes
    ivec iwiden_signed(const int8_t *p)
    void inarrow(uint8_t *p, ivec x, int n)  # writes n bytes, from lanes that are 0 to 255
    vec ito_float(ivec x)
    ivec itruncate(vec x)

    ivec iadd(ivec a, ivec b)  # wraps
    ivec imul(ivec a, ivec b)
    ivec ihigh(ivec a, ivec b)  # a * b >> 32, for b >= 0
    ivec ishift(ivec a, ivec counts)  # to the right, rounding down
    ivec imax(ivec a, ivec b)
    ivec imin(ivec a, ivec b)
    ivec iadd_product(ivec sum, ivec byte, ivec weight)  # of lanes that were widened from bytes

    ivec ibroadcast(const uint8_t *p)  # four bytes, into every lane
    ivec idot(ivec sum, ivec a, ivec b)  # adds to each lane its four broadcast bytes of a times its signed bytes of b

    # Adds to `found`, which starts at zero, table[byte] for each byte from `first` to `first` + 15.
    ivec ipick(ivec found, const uint8_t *table, ivec bytes, int first)
