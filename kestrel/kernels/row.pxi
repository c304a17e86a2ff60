# The micro-kernel for one row of A at a time: for a batch of one, and for skipping the zeros of a sparse A.

cdef enum:
    CHAINS = 8  # independent sums that hide an FMA's latency on two ports
    GROUP = CHAINS * LANES  # columns that one pass over a row covers
    MASK_BITS = 64


cdef inline uint64_t nonzero_mask(const float *a, Py_ssize_t count) noexcept nogil:
    """One bit for each of the first min(count, MASK_BITS) elements."""
    cdef uint64_t mask = 0
    cdef int j
    if count >= MASK_BITS:
        for j from 0 <= j < MASK_BITS by LANES:
            mask |= vnonzero(vload(a + j)) << j
    else:
        for j from 0 <= j < count by LANES:
            mask |= vnonzero(vload_part(a + j, min(count - j, LANES))) << j
    return mask


cdef inline void add_multiple(vec *sums, int width, const Strip *s, const float *a, Py_ssize_t k) noexcept nogil:
    cdef const float *b = s.b + k * s.b_row
    cdef int j
    for j in range(width):
        if j == (width - 1) // PANEL_VECTORS * PANEL_VECTORS:
            b = s.b_end + k * s.b_end_row
        elif j and j % PANEL_VECTORS == 0:
            b += s.b_panel
        sums[j] = vfma(vsplat(a[k]), vload(b + j % PANEL_VECTORS * LANES), sums[j])


cdef inline void rows(int width, bint sparse, const Strip *strip) noexcept nogil:
    """Needs a.col to be 1. A strip narrower than CHAINS vectors deals its terms out to several sets of sums."""
    cdef Strip s = strip[0]
    cdef int j, turn, sets = min(CHAINS // width, 4)
    cdef vec sums[4][CHAINS]
    cdef Py_ssize_t i, k
    cdef const float *a
    # Each mask is made one step early, so that it is ready when the loop over the last one mispredicts its end.
    cdef uint64_t mask, coming = nonzero_mask(s.a.data, s.k) if sparse else 0
    for i in range(s.m):
        a = s.a.data + i * s.a.row
        begin_row(sums[0], width, &s, i)
        for turn in range(1, sets):
            for j in range(width):
                sums[turn][j] = vsplat(0)
        if sparse:
            for k from 0 <= k < s.k by MASK_BITS:
                mask = coming
                if k + MASK_BITS < s.k:
                    coming = nonzero_mask(a + k + MASK_BITS, s.k - k - MASK_BITS)
                elif i + 1 < s.m:
                    coming = nonzero_mask(a + s.a.row, s.k)
                while mask:
                    for turn in range(sets):
                        if mask:
                            add_multiple(sums[turn], width, &s, a, k + lowest_bit(mask))
                            mask &= mask - 1
        else:
            for k in range(s.k // sets):
                for turn in range(sets):
                    add_multiple(sums[turn], width, &s, a, k * sets + turn)
            for k in range(s.k - s.k % sets, s.k):
                add_multiple(sums[0], width, &s, a, k)
        for j in range(width):
            if sets == 4:
                sums[0][j] = vadd(vadd(sums[0][j], sums[1][j]), vadd(sums[2][j], sums[3][j]))
            elif sets == 2:
                sums[0][j] = vadd(sums[0][j], sums[1][j])
        end_row(sums[0], width, &s, i)


cdef inline void rows_of_width(int width, bint sparse, const Strip *s) noexcept nogil:
    if width == CHAINS:
        rows(CHAINS, sparse, s)
    elif width == 7:
        rows(7, sparse, s)
    elif width == 6:
        rows(6, sparse, s)
    elif width == 5:
        rows(5, sparse, s)
    elif width == 4:
        rows(4, sparse, s)
    elif width == 3:
        rows(3, sparse, s)
    elif width == 2:
        rows(2, sparse, s)
    else:
        rows(1, sparse, s)


cdef void row_strip(int width, const Strip *s) noexcept nogil:
    rows_of_width(width, False, s)


cdef void sparse_strip(int width, const Strip *s) noexcept nogil:
    rows_of_width(width, True, s)
