# The micro-kernel whose vectors run along k. It serves columns too few to fill a vector, and a transposed B when
# there are too few rows to repay transposing it.

cdef enum:
    DOT_ROWS = ACCUMULATORS // 6  # with DOT_COLS, as many sums as leave registers for the operands
    DOT_COLS = 4
    DOTS = DOT_ROWS * DOT_COLS


cdef inline void add_terms(vec *sums, int height, const Strided *a, const float **columns, Py_ssize_t at,
                           int lanes) noexcept nogil:
    cdef vec rows[DOT_ROWS]
    cdef vec column
    cdef int i, j
    for i in range(height):
        rows[i] = load_lanes(a.data + i * a.row + at, lanes)
    for j in range(DOT_COLS):
        column = load_lanes(columns[j] + at, lanes)
        for i in range(height):
            sums[i * DOT_COLS + j] = vfma(rows[i], column, sums[i * DOT_COLS + j])


cdef inline void fold_pairs(vec *sums, int span) noexcept nogil:
    """One round of adding up the lanes of all the sums together. After the last, sum i is lane i."""
    cdef int i
    for i in range(DOTS):
        if span < LANES and i % (2 * span) == 0:
            vexchange(&sums[i], &sums[i + span], span)
            sums[i] = vadd(sums[i], sums[i + span])


cdef inline void dot_tile(int height, int width, const Strip *s, const float **columns, Py_ssize_t top,
                          Py_ssize_t left) noexcept nogil:
    cdef vec sums[DOTS]
    cdef float results[DOTS]
    cdef Strided a = corner(&s.a, top, 0)
    cdef Py_ssize_t at, whole = s.k - <size_t>s.k % LANES
    cdef int i, j, lanes
    for i in range(DOTS):
        sums[i] = vsplat(0)
    for at from 0 <= at < whole by LANES:
        add_terms(sums, height, &a, columns, at, LANES)
    if s.k > whole:
        add_terms(sums, height, &a, columns, whole, s.k - whole)
    fold_pairs(sums, 1)
    fold_pairs(sums, 2)
    fold_pairs(sums, 4)
    fold_pairs(sums, 8)
    for i from 0 <= i < DOTS by LANES:
        vstore(results + i, sums[i])
    for i in range(height):
        for j from 0 <= j < width by LANES:
            lanes = min(width - j, LANES)
            sums[0] = vload_part(results + i * DOT_COLS + j, lanes)
            if s.start.data != NULL:
                sums[0] = vadd(sums[0], vload_part(s.start.data + (top + i) * s.start.row + left + j, lanes))
            vstore_part(s.c.data + (top + i) * s.c.row + left + j,
                        evaluate(RELU, sums[0], sums[0]) if s.relu else sums[0], lanes)


cdef void dot_strip(const Strip *strip, Py_ssize_t n) noexcept nogil:
    """Needs a.col to be 1. Column j of b is k adjacent elements from b + j * b_row."""
    cdef Strip s = strip[0]
    cdef const float *columns[DOT_COLS]
    cdef Py_ssize_t top, left
    cdef int j, width
    for left from 0 <= left < n by DOT_COLS:
        width = min(n - left, DOT_COLS)
        for j in range(DOT_COLS):
            columns[j] = s.b + (left + min(j, width - 1)) * s.b_row
        top = 0
        while top + DOT_ROWS <= s.m:
            dot_tile(DOT_ROWS, width, &s, columns, top, left)
            top += DOT_ROWS
        if DOT_ROWS > 2 and top + 2 <= s.m:
            dot_tile(2, width, &s, columns, top, left)
            top += 2
        if top < s.m:
            dot_tile(1, width, &s, columns, top, left)
