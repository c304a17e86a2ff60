# Depthwise convolution and max pooling. Channels are adjacent and never mix, so they make the lanes.

cdef inline void window_tile(Window window, int height, const Product *p, Py_ssize_t top, Py_ssize_t left,
                             int lanes) noexcept nogil:
    """One vector of channels, for `height` windows."""
    cdef vec results[TALLEST]
    cdef const float *starts[TALLEST]
    cdef vec x, weight = identity(MAX if window == MAX_POOL else SUM)
    cdef Py_ssize_t k
    cdef int i
    if window == DEPTHWISE and p.bias != NULL:
        weight = load_lanes(p.bias + left, lanes)
    for i in range(height):
        results[i], starts[i] = weight, p.a.data + p.a_rows[top + i] + left
    if window == DEPTHWISE and p.adds:
        for i in range(height):
            results[i] = load_lanes(p.c.data + (top + i) * p.c.row + left, lanes)
    for k in range(p.k):
        if window == DEPTHWISE:
            weight = load_lanes(p.b.data + k * p.b.row + left, lanes)
        for i in range(height):
            x = load_lanes(starts[i] + p.a_cols[k], lanes)
            results[i] = vfma(x, weight, results[i]) if window == DEPTHWISE else combine(MAX, results[i], x)
    for i in range(height):
        x = evaluate(RELU, results[i], results[i]) if p.relu else results[i]
        vstore_part(p.c.data + (top + i) * p.c.row + left, x, lanes)


cdef inline void route_gradient(const Product *p, Py_ssize_t top, Py_ssize_t left, int lanes) noexcept nogil:
    cdef Py_ssize_t k, at, start = p.a_rows[top] + left
    cdef vec x, share, largest = identity(MAX), rest = load_lanes(p.b.data + top * p.b.row + left, lanes)
    for k in range(p.k):
        largest = vmax(largest, load_lanes(p.a.data + start + p.a_cols[k], lanes))
    for k in range(p.k):
        at = start + p.a_cols[k]
        x = load_lanes(p.a.data + at, lanes)
        share, rest = vif_less(x, largest, vsplat(0), rest), vif_less(x, largest, rest, vsplat(0))
        vstore_part(p.c.data + at, vadd(load_lanes(p.c.data + at, lanes), share), lanes)


cdef inline void window_rows(Window window, int height, const Product *p, Py_ssize_t top) noexcept nogil:
    cdef Py_ssize_t left, whole = p.n - <size_t>p.n % LANES
    for left from 0 <= left < whole by LANES:
        if window == MAX_POOL_GRADIENT:
            route_gradient(p, top, left, LANES)
        else:
            window_tile(window, height, p, top, left, LANES)
    if whole < p.n and window == MAX_POOL_GRADIENT:
        route_gradient(p, top, whole, p.n - whole)
    elif whole < p.n:
        window_tile(window, height, p, top, whole, p.n - whole)


cdef inline void windows_with(Window window, int height, const Product *product) noexcept nogil:
    cdef Product p = product[0]
    cdef Py_ssize_t top, i, whole
    cdef Region block
    cdef Strided c
    for top from 0 <= top < p.m by BLOCK_ROWS:
        block = Region(top, min(top + BLOCK_ROWS, p.m), 0, p.n)
        whole = block.bottom - (block.bottom - top) % height
        for i from top <= i < whole by height:
            window_rows(window, height, &p, i)
        for i in range(whole, block.bottom):
            window_rows(window, 1, &p, i)
        c = corner(&p.c, top, 0)
        run_stages(product, &block, &c)


cdef void window_block(Window window, const Product *p) noexcept nogil:
    if window == DEPTHWISE:
        windows_with(DEPTHWISE, TALLEST, p)
    elif window == MAX_POOL:
        windows_with(MAX_POOL, TALLEST // 2, p)
    else:
        windows_with(MAX_POOL_GRADIENT, 1, p)
