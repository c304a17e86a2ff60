# Dense layers, convolutions and pooling. Element (i, j) of x lies at x_rows[i] + x_cols[j].
#
# `settings` holds the lowest and the highest result, the same repeated in four bytes, and whether x_cols[j] is 4 j.
# For each vector of channels, `channels` holds a vector each of biases, multipliers, offsets and shifts. Wherever four
# vectors of channels are worked on together, they and their weights are in the order that ipack takes.

cdef inline const int32_t *settings_at(const IntegerCall *c, Py_ssize_t left) noexcept nogil:
    return c.channels + 4 * left


cdef inline ivec rescale(ivec total, const int32_t *settings) noexcept nogil:
    """The offset is the zero point and one half, at the shift's scale, so this rounds once, with halves up."""
    total = iadd(ihigh(total, iload(settings + LANES)), iload(settings + 2 * LANES))
    return ishift(total, iload(settings + 3 * LANES))


cdef inline void store_bytes(uint8_t *out, ivec levels, Py_ssize_t count) noexcept nogil:
    if count >= BYTES:
        istore(out, levels)
    else:
        istore_part(out, levels, count)


cdef inline ivec packed(const ivec *four, const int32_t *bounds) noexcept nogil:
    return ibyte_min(ibyte_max(ipack(four), isplat(bounds[2])), isplat(bounds[3]))


cdef inline void add_step(ivec *sums, int height, int width, const uint8_t **starts, Py_ssize_t at,
                          const uint8_t *w) noexcept nogil:
    cdef ivec weights[BYTE_PANEL_VECTORS]
    cdef ivec x
    cdef int i, j
    for j in range(width):
        weights[j] = iload(w + j * BYTES)
    for i in range(height):
        x = ioffset(isplat(four_bytes(starts[i] + at)))
        for j in range(width):
            sums[i * BYTE_PANEL_VECTORS + j] = idot(sums[i * BYTE_PANEL_VECTORS + j], x, weights[j])


cdef inline uint64_t nonzero_steps(const uint8_t *x, Py_ssize_t count) noexcept nogil:
    """One bit for each of the first min(count, MASK_BITS) groups of four bytes."""
    cdef uint64_t mask = 0
    cdef int j
    count = min(count, <Py_ssize_t>MASK_BITS)
    for j from 0 <= j < count by LANES:
        mask |= vnonzero(ito_float(iload(x + 4 * j))) << j
    return mask & ~0ULL >> (MASK_BITS - count)


cdef inline void tiles(int height, int width, bint sparse, const IntegerCall *call, Py_ssize_t left, Py_ssize_t top,
                       Py_ssize_t bottom) noexcept nogil:
    """Each step of k takes four adjacent bytes of x. The weights lie in panels, with those four together."""
    cdef IntegerCall c = call[0]
    cdef ivec sums[TALLEST][BYTE_PANEL_VECTORS]
    cdef ivec x
    cdef uint64_t mask
    cdef const uint8_t *starts[TALLEST]
    cdef const uint8_t *w
    cdef const int32_t *settings = settings_at(&c, left)
    cdef uint8_t *out
    cdef int i, j, last = min(c.n - left - (width - 1) * LANES, LANES)
    cdef Py_ssize_t k, step
    cdef int32_t bounds[4]
    memcpy(bounds, c.settings, sizeof(bounds))
    while top < bottom:
        for i in range(height):
            starts[i] = c.x + c.x_rows[top + i]
            for j in range(width):
                sums[i][j] = iload(settings + 4 * j * LANES)
        w = c.y + 4 * left * c.k
        if sparse:
            for k from 0 <= k < c.k by MASK_BITS:
                mask = nonzero_steps(starts[0] + 4 * k, c.k - k)
                while mask:
                    step = k + lowest_bit(mask)
                    add_step(sums[0], height, width, starts, 4 * step, w + step * width * BYTES)
                    mask &= mask - 1
        else:
            for k in range(c.k):
                add_step(sums[0], height, width, starts, c.x_cols[k], w + k * width * BYTES)
        for j in range(width):
            for i in range(height):
                sums[i][j] = rescale(sums[i][j], settings + 4 * j * LANES)
        for i in range(height):
            out = c.out + (top + i) * c.out_row + left
            if width == 4:
                store_bytes(out, packed(sums[i], bounds), c.n - left)
                continue
            for j in range(width):
                x = imin(imax(sums[i][j], isplat(bounds[0])), isplat(bounds[1]))
                if j < width - 1 or last == LANES:
                    inarrow(out + j * LANES, x, LANES)
                else:
                    inarrow(out + j * LANES, x, last)
        top += height


cdef inline void panel(int width, const IntegerCall *c, Py_ssize_t left) noexcept nogil:
    cdef int height = min(BYTE_ACCUMULATORS // width, TALLEST)
    cdef Py_ssize_t whole = c.m - c.m % height, pairs = c.m - (c.m - whole) % 2
    # One long row waits on its weights, so it skips those of zeros, as in the dark parts of an image.
    if DOT_OFFSET == 0 and c.m == 1 and c.settings[4] and c.k >= MASK_BITS:
        tiles(1, width, True, c, left, 0, 1)
        return
    tiles(height, width, False, c, left, 0, whole)
    tiles(2, width, False, c, left, whole, pairs)
    tiles(1, width, False, c, left, pairs, c.m)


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


cdef inline void depthwise_tile(int height, const IntegerCall *c, Py_ssize_t top, Py_ssize_t left) noexcept nogil:
    """A vector of channels, for `height` windows. Each step of k takes four taps, so x_cols has 4 k entries."""
    cdef ivec sums[DEPTHWISE_ROWS][4]
    cdef ivec taps[4]
    cdef const uint8_t *starts[DEPTHWISE_ROWS]
    cdef const uint8_t *w = c.y + 4 * left * c.k
    cdef const int32_t *settings = settings_at(c, left)
    cdef Py_ssize_t k
    cdef int i, j
    for i in range(height):
        starts[i] = c.x + c.x_rows[top + i] + left
        for j in range(4):
            sums[i][j] = iload(settings + 4 * j * LANES)
    for k in range(c.k):
        for i in range(height):
            for j in range(4):
                taps[j] = ioffset(iload(starts[i] + c.x_cols[4 * k + j]))
            izip(taps)
            for j in range(4):
                sums[i][j] = idot(sums[i][j], taps[j], iload(w + j * BYTES))
        w += 4 * BYTES
    for j in range(4):
        for i in range(height):
            sums[i][j] = rescale(sums[i][j], settings + 4 * j * LANES)
    for i in range(height):
        store_bytes(c.out + (top + i) * c.out_row + left, packed(sums[i], c.settings), c.n - left)


cdef void depthwise(const IntegerCall *call) noexcept nogil:
    cdef IntegerCall c = call[0]
    cdef Py_ssize_t top, left, whole = c.m - <size_t>c.m % DEPTHWISE_ROWS
    for left from 0 <= left < c.n by BYTES:
        for top from 0 <= top < whole by DEPTHWISE_ROWS:
            depthwise_tile(DEPTHWISE_ROWS, &c, top, left)
        for top in range(whole, c.m):
            depthwise_tile(1, &c, top, left)


cdef void max_pool(const IntegerCall *call) noexcept nogil:
    cdef IntegerCall c = call[0]
    cdef Py_ssize_t i, k, left
    cdef ivec largest
    for i in range(c.m):
        for left from 0 <= left < c.n by BYTES:
            largest = isplat(0)
            for k in range(c.k):
                largest = ibyte_max(largest, iload(c.x + c.x_rows[i] + c.x_cols[k] + left))
            store_bytes(c.out + i * c.out_row + left, largest, c.n - left)
