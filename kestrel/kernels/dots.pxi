# The product of a few rows with a transposed B, as dot products: transposing B would take longer than the arithmetic.

cdef enum:
    DOT_ROWS = ACCUMULATORS // 6  # with DOT_COLS, as many sums as leave registers for the operands
    DOT_COLS = 4
    DOT_LENGTH = 16  # for each row of A, the length at which summing a vector's lanes costs what transposing does


cdef inline Py_ssize_t dot_span(const Product *p) noexcept nogil:
    """How much of a column of B is adjacent in memory."""
    return min(p.k, <Py_ssize_t>PANEL) if p.layout == TRANSPOSED_PANELS else p.k


cdef inline bint by_dots(const Product *p) noexcept nogil:
    return ((p.layout == TRANSPOSED_PANELS or (p.layout == STRIDED and p.b.row == 1 and p.b.col != 1))
            and 0 < p.m <= 2 * TALLEST and p.m * DOT_LENGTH <= dot_span(p)
            and p.a.col == 1 and p.bias == NULL and not p.relu and p.update == NULL)


cdef inline void add_terms(vec *sums, int height, int width, const Strided *a, const Strided *b, Py_ssize_t at,
                           int lanes) noexcept nogil:
    cdef vec column
    cdef int i, j
    for j in range(width):
        column = vload(b.data + j * b.col + at) if lanes == LANES else vload_part(b.data + j * b.col + at, lanes)
        for i in range(height):
            sums[i * DOT_COLS + j] = vfma(
                vload(a.data + i * a.row + at) if lanes == LANES else vload_part(a.data + i * a.row + at, lanes),
                column, sums[i * DOT_COLS + j])


cdef inline void dot_tile(int height, int width, Strided c, Strided a, Strided b, Py_ssize_t k,
                          bint accumulate) noexcept nogil:
    cdef vec sums[DOT_ROWS * DOT_COLS]
    cdef Py_ssize_t at, whole = k - <size_t>k % LANES
    cdef int i, j
    for i in range(DOT_ROWS * DOT_COLS):
        sums[i] = vsplat(0)
    for at from 0 <= at < whole by LANES:
        add_terms(sums, height, width, &a, &b, at, LANES)
    if k > whole:
        add_terms(sums, height, width, &a, &b, whole, k - whole)
    for i in range(height):
        for j in range(width):
            c.data[i * c.row + j] = vsum(sums[i * DOT_COLS + j]) + (c.data[i * c.row + j] if accumulate else 0)


cdef inline void dot_columns(int width, const Product *p, const Region *part, Py_ssize_t left) noexcept nogil:
    cdef Py_ssize_t top, front, k, span = dot_span(p)
    cdef Strided b = corner(&p.b, 0, left)
    for front from 0 <= front < p.k by span:
        k, top = min(p.k - front, span), part.top
        if p.layout == TRANSPOSED_PANELS:
            b.col = panel_width(front, p.k, PANEL, LANES)
            b.data = p.b.data + front * p.n + left * b.col
        while top < part.bottom:
            if top + DOT_ROWS <= part.bottom:
                dot_tile(DOT_ROWS, width, corner(&p.c, top, left), corner(&p.a, top, front), b, k, front > 0)
                top += DOT_ROWS
            elif top + 2 <= part.bottom:
                dot_tile(2, width, corner(&p.c, top, left), corner(&p.a, top, front), b, k, front > 0)
                top += 2
            else:
                dot_tile(1, width, corner(&p.c, top, left), corner(&p.a, top, front), b, k, front > 0)
                top += 1


cdef void dot_product(const Product *p, const Region *part) noexcept nogil:
    cdef Py_ssize_t left, whole = part.right - (part.right - part.left) % DOT_COLS
    for left from part.left <= left < whole by DOT_COLS:
        dot_columns(DOT_COLS, p, part, left)
    for left in range(whole, part.right):
        dot_columns(1, p, part, left)
