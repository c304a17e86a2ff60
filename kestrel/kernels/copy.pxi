# Moving data: strided copies, transposes, and conversion to float32.

cdef enum:
    LINES_AHEAD = 64  # about as many cache misses as a core can have under way


cdef inline vec load_lanes(const float *x, int lanes) noexcept nogil:
    return vload(x) if lanes == LANES else vload_part(x, lanes)


cdef inline void exchange_blocks(vec *lines, int span) noexcept nogil:
    cdef int i
    for i in range(LANES):
        if span < LANES and not i & span:
            vexchange(&lines[i], &lines[i + span], span)


cdef inline void transpose(vec *lines) noexcept nogil:
    """Transpose the 2 by 2 blocks of a square of LANES vectors, then the 2 by 2 blocks of those, and so on."""
    exchange_blocks(lines, 1)
    exchange_blocks(lines, 2)
    exchange_blocks(lines, 4)
    exchange_blocks(lines, 8)


cdef inline void transpose_tile(float *out, Py_ssize_t out_row, const float *x, Py_ssize_t x_col,
                                int rows, int cols) noexcept nogil:
    """out[i, j] = x[i + j * x_col], for at most LANES rows and columns."""
    cdef vec lines[LANES]
    cdef int i
    for i in range(LANES):
        lines[i] = vload_part(x + i * x_col, rows) if i < cols else vsplat(0)
    transpose(lines)
    for i in range(LANES):
        if i < rows:
            vstore_part(out + i * out_row, lines[i], cols)


cdef inline void copy_row(float *out, const float *x, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t j, whole = count - count % LANES
    for j from 0 <= j < whole by LANES:
        vstore(out + j, vload(x + j))
    if count > whole:
        vstore_part(out + whole, vload_part(x + whole, count - whole), count - whole)


cdef inline void unzip(int count, const Strided *out, const float *x, Py_ssize_t length) noexcept nogil:
    """Deal x out to `count` rows. With a literal count, the compiler turns this into shuffles."""
    cdef Py_ssize_t j
    cdef int i
    for j in range(length):
        for i in range(count):
            out.data[i * out.row + j] = x[j * count + i]


cdef void copy_block(Py_ssize_t rows, Py_ssize_t cols, const Strided *out, const Strided *x) noexcept nogil:
    """Copy four-byte elements, bit for bit, between any strides."""
    cdef Strided to = out[0], source = x[0]
    cdef Py_ssize_t i, j
    if to.col == 1 and source.col == 1:
        for i in range(rows):
            copy_row(to.data + i * to.row, source.data + i * source.row, cols)
    elif to.col == 1 and source.col == 0:
        for i in range(rows):
            for j from 0 <= j < cols by LANES:
                vstore_part(to.data + i * to.row + j, vsplat(source.data[i * source.row]), min(cols - j, LANES))
    elif to.col == 1 and source.row == 1 and source.col == rows and 2 <= rows <= 4 and cols >= 2 * LANES:
        if rows == 2:
            unzip(2, &to, source.data, cols)
        elif rows == 3:
            unzip(3, &to, source.data, cols)
        else:
            unzip(4, &to, source.data, cols)
    elif to.col == 1 and source.row == 1 and rows > 2 and cols > 2:
        for j from 0 <= j < cols by LANES:
            for i from 0 <= i < rows by LANES:
                if i + LANES <= rows and j + LANES <= cols:
                    transpose_tile(to.data + i * to.row + j, to.row, source.data + i + j * source.col, source.col,
                                   LANES, LANES)
                else:
                    transpose_tile(to.data + i * to.row + j, to.row, source.data + i + j * source.col, source.col,
                                   min(rows - i, LANES), min(cols - j, LANES))
    else:
        for i in range(rows):
            for j in range(cols):
                to.data[i * to.row + j * to.col] = source.data[i * source.row + j * source.col]


cdef void gather(float *out, const float *x, Py_ssize_t width, const Py_ssize_t *chosen,
                 Py_ssize_t count) noexcept nogil:
    """Copy the chosen rows of x, asking memory for those ahead meanwhile: the hardware cannot guess them."""
    cdef Py_ssize_t i, j, whole = width - width % LINE, ahead = 1 + LINES_AHEAD * LINE // width
    cdef const float *row
    cdef const float *coming
    for i in range(count):
        row, coming = x + chosen[i] * width, x + chosen[min(i + ahead, count - 1)] * width
        for j from 0 <= j < whole by LINE:
            prefetch(coming + j)
            copy_row(out + j, row + j, LINE)
        prefetch(coming + width - 1)
        copy_row(out + whole, row + whole, width - whole)
        out += width


ctypedef fused number:
    float
    double
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t


cdef inline void widen(float *out, const number *x, Py_ssize_t count, Py_ssize_t step) noexcept nogil:
    cdef Py_ssize_t i
    if step == sizeof(number):
        for i in range(count):
            out[i] = <float>x[i]
    else:
        for i in range(count):
            out[i] = <float>(<const number *>(<const char *>x + i * step))[0]


cdef void convert(float *out, const char *x, Py_ssize_t count, Py_ssize_t step, char kind, int size) noexcept nogil:
    """Read aligned numbers of a NumPy kind ("f", "i", or unsigned) and size, `step` bytes apart."""
    if kind == c"f":
        if size == 8:
            widen(out, <const double *>x, count, step)
        elif step == 4:
            copy_row(out, <const float *>x, count)
        else:
            widen(out, <const float *>x, count, step)
    elif kind == c"i":
        if size == 1:
            widen(out, <const int8_t *>x, count, step)
        elif size == 2:
            widen(out, <const int16_t *>x, count, step)
        elif size == 4:
            widen(out, <const int32_t *>x, count, step)
        else:
            widen(out, <const int64_t *>x, count, step)
    elif size == 1:
        widen(out, <const uint8_t *>x, count, step)
    elif size == 2:
        widen(out, <const uint16_t *>x, count, step)
    elif size == 4:
        widen(out, <const uint32_t *>x, count, step)
    else:
        widen(out, <const uint64_t *>x, count, step)
