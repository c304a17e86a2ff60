# Dense layers, convolutions and pooling. Element (i, j) of x lies at x_rows[i] + x_cols[j].
#
# `settings` holds the lowest and the highest result. For each vector of channels, `channels` holds a vector each
# of biases, multipliers, offsets and shifts.

cdef inline const int32_t *settings_at(const IntegerCall *c, Py_ssize_t left) noexcept nogil:
    return c.channels + 4 * left


cdef inline ivec requantize(ivec total, const int32_t *settings, ivec low, ivec high) noexcept nogil:
    """The offset is the zero point and one half, at the shift's scale, so this rounds once, with halves up."""
    total = iadd(ihigh(total, iload(settings + LANES)), iload(settings + 2 * LANES))
    return imin(imax(ishift(total, iload(settings + 3 * LANES)), low), high)


cdef inline void tiles(int height, int width, const IntegerCall *call, Py_ssize_t left, Py_ssize_t top,
                       Py_ssize_t bottom) noexcept nogil:
    """Each step of k takes four adjacent bytes of x. The weights lie in panels, with those four together."""
    cdef IntegerCall c = call[0]
    cdef ivec sums[TALLEST][BYTE_PANEL_VECTORS]
    cdef ivec weights[BYTE_PANEL_VECTORS]
    cdef ivec x
    cdef const uint8_t *starts[TALLEST]
    cdef const uint8_t *w
    cdef const int32_t *settings = settings_at(&c, left)
    cdef uint8_t *out
    cdef int i, j, last = min(c.n - left - (width - 1) * LANES, LANES)
    cdef Py_ssize_t k
    while top < bottom:
        for i in range(height):
            starts[i] = c.x + c.x_rows[top + i]
            for j in range(width):
                sums[i][j] = iload(settings + 4 * j * LANES)
        w = c.y + 4 * left * c.k
        for k in range(c.k):
            for j in range(width):
                weights[j] = iload(w + j * BYTES)
            for i in range(height):
                x = ibroadcast(starts[i] + c.x_cols[k])
                for j in range(width):
                    sums[i][j] = idot(sums[i][j], x, weights[j])
            w += width * BYTES
        for j in range(width):
            for i in range(height):
                sums[i][j] = requantize(sums[i][j], settings + 4 * j * LANES, isplat(c.settings[0]),
                                        isplat(c.settings[1]))
        for i in range(height):
            out = c.out + (top + i) * c.out_row + left
            for j in range(width):
                if j < width - 1 or last == LANES:
                    inarrow(out + j * LANES, sums[i][j], LANES)
                else:
                    inarrow(out + j * LANES, sums[i][j], last)
        top += height


cdef inline void panel(int width, const IntegerCall *c, Py_ssize_t left) noexcept nogil:
    cdef int height = min(BYTE_ACCUMULATORS // width, TALLEST)
    cdef Py_ssize_t whole = c.m - c.m % height, pairs = c.m - (c.m - whole) % 2
    tiles(height, width, c, left, 0, whole)
    tiles(2, width, c, left, whole, pairs)
    tiles(1, width, c, left, pairs, c.m)


cdef void product(const IntegerCall *c) noexcept nogil:
    cdef Py_ssize_t left, width
    for left from 0 <= left < c.n by PANEL:
        width = <size_t>(c.n - left + LANES - 1) // LANES
        if width >= BYTE_PANEL_VECTORS:
            panel(BYTE_PANEL_VECTORS, c, left)
        elif width == 1:
            panel(1, c, left)
        elif BYTE_PANEL_VECTORS > 2 and width == 2:
            panel(2, c, left)
        elif BYTE_PANEL_VECTORS > 3:
            panel(3, c, left)


cdef inline void window_tile(bint weighted, int height, const IntegerCall *c, Py_ssize_t top, Py_ssize_t left,
                             int lanes) noexcept nogil:
    cdef ivec results[TALLEST]
    cdef const uint8_t *starts[TALLEST]
    cdef ivec x, weight = iload(settings_at(c, left)) if weighted else isplat(0)
    cdef Py_ssize_t k
    cdef int i
    for i in range(height):
        results[i], starts[i] = weight, c.x + c.x_rows[top + i] + left
    for k in range(c.k):
        if weighted:
            weight = iwiden_signed(<const int8_t *>c.y + k * c.y_row + left)
        for i in range(height):
            x = iwiden(starts[i] + c.x_cols[k])
            results[i] = iadd_product(results[i], x, weight) if weighted else imax(results[i], x)
    for i in range(height if weighted else 0):
        results[i] = requantize(results[i], settings_at(c, left), isplat(c.settings[0]), isplat(c.settings[1]))
    for i in range(height):
        inarrow(c.out + (top + i) * c.out_row + left, results[i], lanes)


cdef inline void window_rows(bint weighted, int height, const IntegerCall *c, Py_ssize_t top) noexcept nogil:
    cdef Py_ssize_t left, whole = c.n - <size_t>c.n % LANES
    for left from 0 <= left < whole by LANES:
        window_tile(weighted, height, c, top, left, LANES)
    if whole < c.n:
        window_tile(weighted, height, c, top, whole, c.n - whole)


cdef inline void windows(bint weighted, const IntegerCall *call) noexcept nogil:
    """A depthwise convolution, or the maximum of each window. Channels are adjacent and make the lanes."""
    cdef IntegerCall c = call[0]
    cdef Py_ssize_t top, whole = c.m - <size_t>c.m % TALLEST
    for top from 0 <= top < whole by TALLEST:
        window_rows(weighted, TALLEST, &c, top)
    for top in range(whole, c.m):
        window_rows(weighted, 1, &c, top)
