# The dense micro-kernel: a tile of C stays in registers while k runs.

cdef enum:
    TALLEST = 8  # enough chains to hide an FMA's latency on two ports; more rows would spill the address registers


cdef struct Strip:  # c = relu(start + a b), for up to a few panels' width of b
    Py_ssize_t m, k
    Strided a
    const int32_t *a_rows  # as in Product
    const int32_t *a_cols
    const float *b  # readable in whole vectors
    Py_ssize_t b_row, b_panel  # from one k to the next, and from one panel to the next
    const float *b_end  # for the row kernel, the last of those panels, which may be narrower
    Py_ssize_t b_end_row
    int last  # lanes of the last vector that belong to c
    Strided start  # the bias (row is 0), the sums so far, or NULL for zeros
    Strided c
    bint relu


cdef inline void begin_row(vec *sums, int width, const Strip *s, Py_ssize_t i) noexcept nogil:
    cdef int j
    cdef const float *start = s.start.data + i * s.start.row
    if s.start.data == NULL:
        for j in range(width):
            sums[j] = vsplat(0)
    else:
        for j in range(width):
            sums[j] = vload(start + j * LANES) if j < width - 1 else vload_part(start + j * LANES, s.last)


cdef inline void end_row(vec *sums, int width, const Strip *s, Py_ssize_t i) noexcept nogil:
    cdef int j
    cdef float *c = s.c.data + i * s.c.row
    if s.relu:
        for j in range(width):
            sums[j] = evaluate(RELU, sums[j], sums[j])
    for j in range(width):
        if j < width - 1 or s.last == LANES:
            vstore(c + j * LANES, sums[j])
        else:
            vstore_part(c + j * LANES, sums[j], s.last)


cdef inline void tiles(int height, int width, bint indirect, const Strip *strip, Py_ssize_t top,
                       Py_ssize_t bottom) noexcept nogil:
    """Rows top to bottom, `height` at a time. Takes height * width + width + 1 registers.

    Every sum runs through k in order, so the way that rows are grouped never changes a bit.
    """
    cdef Strip s = strip[0]
    cdef vec sums[TALLEST][PANEL_VECTORS]
    cdef vec b[PANEL_VECTORS]
    cdef vec a
    cdef const float *a_starts[TALLEST]
    cdef const float *a_next
    cdef const float *b_next
    cdef int i, j
    cdef Py_ssize_t k
    while top < bottom:
        for i in range(height):
            begin_row(sums[i], width, &s, top + i)
            if indirect:
                a_starts[i] = s.a.data + s.a_rows[top + i]
        a_next = s.a.data + top * s.a.row
        b_next = s.b
        for k in range(s.k):
            for j in range(width):
                b[j] = vload(b_next + j * LANES)
            for i in range(height):
                a = vsplat(a_starts[i][s.a_cols[k]] if indirect else a_next[i * s.a.row])
                for j in range(width):
                    sums[i][j] = vfma(a, b[j], sums[i][j])
            a_next += s.a.col
            b_next += s.b_row
        for i in range(height):
            end_row(sums[i], width, &s, top + i)
        top += height


cdef inline void tiles_of_width(int width, bint indirect, const Strip *s) noexcept nogil:
    """The tallest tiles that fit, then 4, 2 and 1 rows. Two tiles of 4 are quicker than one of 6 and one of 2."""
    cdef int height = min(ACCUMULATORS // width, TALLEST)
    cdef Py_ssize_t top = s.m - s.m % height, bottom
    if height == 6 and top and s.m - top in (2, 3):
        top -= height
    tiles(height, width, indirect, s, 0, top)
    if height > 4:
        bottom = s.m - (s.m - top) % 4
        tiles(4, width, indirect, s, top, bottom)
        top = bottom
    if s.m - top >= 2:
        tiles(2, width, indirect, s, top, top + 2)
        top += 2
    tiles(1, width, indirect, s, top, s.m)


cdef inline void tiles_of_panel(int width, bint indirect, const Strip *s) noexcept nogil:
    """One panel, `width` vectors wide."""
    if width == PANEL_VECTORS:
        tiles_of_width(PANEL_VECTORS, indirect, s)
    elif width == 1:
        tiles_of_width(1, indirect, s)
    elif PANEL_VECTORS > 2 and width == 2:
        tiles_of_width(2, indirect, s)
    elif PANEL_VECTORS > 3:
        tiles_of_width(3, indirect, s)


cdef void dense_strip(int width, const Strip *s) noexcept nogil:
    tiles_of_panel(width, False, s)


cdef void indirect_strip(int width, const Strip *s) noexcept nogil:
    """A convolution: each row of A is a patch of the image, read where it lies."""
    tiles_of_panel(width, True, s)
