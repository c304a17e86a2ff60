# The vocabulary that every kernel is written in. Each instruction set defines it in its own header.

from libc.stdint cimport uint64_t


cdef extern from "simd.h" nogil:
    ctypedef struct vec:  # LANES floats in a register
        pass

    enum:
        LANES
        PANEL_VECTORS  # the width of a register tile, and of a packed panel of B
        ACCUMULATORS  # the registers that a tile may fill with sums

    vec vload(const float *p)
    void vstore(float *p, vec x)
    vec vload_part(const float *p, int n)  # 1 <= n <= LANES; touches only n floats, and the other lanes are 0
    void vstore_part(float *p, vec x, int n)
    vec vsplat(float x)
    vec vblend_part(vec x, vec rest, int n)  # the first n lanes of x, the others of rest

    vec vadd(vec a, vec b)
    vec vsub(vec a, vec b)
    vec vmul(vec a, vec b)
    vec vdiv(vec a, vec b)
    vec vfma(vec a, vec b, vec c)  # a * b + c
    vec vsqrt(vec x)
    vec vmax(vec a, vec b)  # a NaN in b comes through; one in a may not
    vec vmin(vec a, vec b)

    vec vif_less(vec a, vec b, vec yes, vec no)  # a NaN compares false
    vec vif_at_most(vec a, vec b, vec yes, vec no)
    uint64_t vnonzero(vec x)  # one bit a lane; a NaN is not zero

    vec vscale(vec x, vec n)  # x * 2^n, for whole n from -250 to 250
    vec vexponent(vec x)  # floor(log2(x)), for positive normal x
    vec vfrom_int(vec bits)  # reads each lane as an int32

    float vsum(vec x)
    float vlargest(vec x)

    void vexchange(vec *a, vec *b, int span)  # in blocks of `span` lanes, a's odd ones swap with b's even ones

    int lowest_bit(uint64_t bits)  # bits is not 0
    void prefetch(const void *p)  # into the first-level cache; p need not be valid
    void prefetch_far(const void *p)  # into the second-level cache
