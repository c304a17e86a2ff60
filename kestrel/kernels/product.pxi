# The loops around the micro-kernels: cache blocking, packing, and what happens to a finished block.

cdef enum:
    BLOCK_DEPTH = 512  # with BLOCK_COLS, a block of B that fills half of a 1 MiB second-level cache
    BLOCK_COLS = 256
    BLOCK_ROWS = 96  # a multiple of every tile's height and of LANES
    FEW_ROWS = 32  # up to here, packing an already row-major B costs more than it saves
    WIDE_SPAN = 1 << 16  # floats; a transposed A that spans more is packed, or each k would miss the cache
    COLUMNS_AHEAD = 12  # of A, prefetched while packing: each lies on a page of its own
    CACHED_WEIGHTS = 1 << 13  # fewer stay in the first-level cache, where skipping saves one row nothing
    DOT_LENGTH = 12  # for each row of A, the k at which adding up lanes costs what transposing B would
    DOT_OVERHEAD = 4 * LANES  # of finishing one dot product, in multiply-adds
    TRANSPOSE_COST = 10 * LANES  # for each k, in multiply-adds
    UNZIP_COST = LANES  # the same for each column, if there are up to four and nothing lies between the rows
    SPLIT_DEPTH = 32  # rows of B that can be packed in the time that starting another pass takes
    SAMPLED_LINES = 6
    SAMPLED_LENGTH = 1024


cdef struct Panels:  # a block of B, as the micro-kernels read it
    const float *full
    Py_ssize_t row, panel  # strides within the full panels, and between them
    const float *tail  # the narrow last panel
    Py_ssize_t tail_row


cdef inline Panels in_panels(const float *b, Py_ssize_t k, Py_ssize_t n, Py_ssize_t top,
                             Py_ssize_t left) noexcept nogil:
    """The part from (top, left) of a k by n matrix that lies in panels."""
    cdef Py_ssize_t rest = <size_t>n % PANEL, tail_row = round_up(rest, LANES)
    return Panels(b + left * k + top * PANEL, PANEL, k * PANEL, b + (n - rest) * k + top * tail_row, tail_row)


cdef inline bint packs_b(const Product *p) noexcept nogil:
    if p.layout == STRIDED:
        # Skipping zeros leaves a load for each multiply-add, so there none may straddle two cache lines.
        return (p.b.col != 1 or (p.m > TALLEST and p.n > 4 * GROUP)
                or (p.m > FEW_ROWS and (p.b.row > GROUP or (p.sparse and p.b.row % LANES != 0))))
    return p.layout == TRANSPOSED_PANELS


cdef inline bint packs_a(const Product *p) noexcept nogil:
    return p.a_rows == NULL and p.a.col != 1 and (p.sparse or p.m == 1 or llabs(p.a.col) * p.k > WIDE_SPAN)


cdef inline Py_ssize_t packed_b_size(const Product *p) noexcept nogil:
    return round_up(min(p.k, BLOCK_DEPTH) * round_up(min(p.n, BLOCK_COLS), LANES), LINE) if p.layout != PANELS else 0


cdef inline Py_ssize_t transposed_size(const Product *p) noexcept nogil:
    return round_up(min(p.k, BLOCK_DEPTH), LINE) * LANES if p.m > 1 or p.layout == STRIDED else 0


cdef inline Py_ssize_t packed_a_size(const Product *p) noexcept nogil:
    return min(p.m, BLOCK_ROWS) * round_up(min(p.k, BLOCK_DEPTH), LINE) if packs_a(p) else 0


cdef Py_ssize_t workspace(const Product *p) noexcept nogil:
    """An upper bound for this product and for any with smaller m, n or k."""
    cdef Py_ssize_t k = round_up(min(p.k, BLOCK_DEPTH), LINE), m = min(p.m, BLOCK_ROWS)
    cdef Py_ssize_t n = round_up(min(p.n, BLOCK_COLS), LANES)
    return ((k * n if p.layout != PANELS else 0) + transposed_size(p)
            + (m * k if p.a_rows == NULL and p.a.col != 1 else 0) + (m * n if p.update != NULL else 0))


cdef Panels pack_b(const Product *p, Py_ssize_t top, Py_ssize_t k, Py_ssize_t left, Py_ssize_t n,
                   float *packed) noexcept nogil:
    cdef Py_ssize_t i, j, width, stored
    cdef Strided to, source
    for j from 0 <= j < n by PANEL:
        width = panel_width(j, n, PANEL, LANES)
        if p.layout == STRIDED:
            to, source = strided(packed + j * k, width, 1), corner(&p.b, top, left + j)
            copy_block(k, min(n - j, PANEL), &to, &source)
        else:
            for i from 0 <= i < k by PANEL:
                stored = panel_width(top + i, p.k, PANEL, LANES)
                to = strided(packed + j * k + i * width, width, 1)
                source = strided(p.b.data + (top + i) * p.n + (left + j) * stored, 1, stored)
                copy_block(min(k - i, PANEL), min(n - j, PANEL), &to, &source)
    return in_panels(packed, k, n, 0, 0)


cdef inline Strided pack_a(const Product *p, const Strided *a, Py_ssize_t m, Py_ssize_t k,
                           float *packed) noexcept nogil:
    """The row kernel needs rows of adjacent elements. The tile only needs a transposed A's columns brought together."""
    cdef Strided to = strided(packed, round_up(k, LINE), 1)
    cdef Py_ssize_t i, j
    if p.sparse or p.m == 1 or a.row != 1:
        copy_block(m, k, &to, a)
        return to
    for j in range(k):
        for i from 0 <= i < m + LINE by LINE:
            prefetch_far(a.data + (j + COLUMNS_AHEAD) * a.col + i)
        copy_row(packed + j * m, a.data + j * a.col, m)
    return strided(packed, 1, m)


cdef inline Panels in_place(const Product *p, Py_ssize_t top, Py_ssize_t k, Py_ssize_t left, Py_ssize_t n, bint roomy,
                            float *packed) noexcept nogil:
    """A row-major B as it lies. Only a last panel whose vectors could overrun B is packed."""
    cdef Py_ssize_t whole = n - <size_t>n % PANEL
    cdef const float *full = corner(&p.b, top, left).data
    cdef Panels b
    if <size_t>n % LANES and not roomy:
        b = pack_b(p, top, k, left + whole, n - whole, packed)
    else:
        b.tail, b.tail_row = full + whole, p.b.row
    b.full, b.row, b.panel = full, p.b.row, PANEL
    return b


cdef inline void sparse_passes(int width, const Strip *whole) noexcept nogil:
    """Take k one mask at a time, so that those rows of B stay in the first-level cache for all the rows of A."""
    cdef Strip s = whole[0]
    cdef Py_ssize_t left = whole.k
    while left > 0:
        s.k = left if left <= MASK_BITS + MASK_BITS // 4 else MASK_BITS  # a short last pass is not worth its overhead
        left -= s.k
        s.relu = whole.relu and left <= 0
        sparse_strip(width, &s)
        s.start = s.c
        s.a.data += MASK_BITS
        s.b += MASK_BITS * s.b_row
        s.b_end += MASK_BITS * s.b_end_row


cdef inline void multiply(Strip *s, const Panels *b, Py_ssize_t n, Py_ssize_t m, bint sparse) noexcept nogil:
    """Walk a strip across n columns of a product that has m rows in all."""
    cdef bint by_rows = s.a_rows == NULL and (sparse or m == 1)
    cdef Py_ssize_t cols
    cdef int width
    s.b, s.b_row, s.b_panel = b.full, b.row, b.panel
    while n > 0:
        cols = min(n, <Py_ssize_t>(GROUP if by_rows else PANEL))
        if <size_t>cols % PANEL:
            s.b_end, s.b_end_row = b.tail, b.tail_row
        else:
            s.b_end, s.b_end_row = s.b + (<size_t>cols // PANEL - 1) * b.panel, b.row
        if cols < PANEL:
            s.b, s.b_row = b.tail, b.tail_row
        width = <size_t>(cols + LANES - 1) // LANES
        s.last = cols - (width - 1) * LANES
        if s.a_rows != NULL:
            indirect_strip(width, s)
        elif not by_rows:
            dense_strip(width, s)
        elif not sparse:
            row_strip(width, s)
        elif m == 1:
            sparse_strip(width, s)
        else:
            sparse_passes(width, s)
        n -= cols
        s.b += <size_t>cols // PANEL * b.panel
        s.c.data += cols
        if s.start.data != NULL:
            s.start.data += cols


cdef inline void run_stages(const Product *p, const Region *block, const Strided *c) noexcept nogil:
    cdef int i
    cdef Strided y
    cdef Py_ssize_t m = block.bottom - block.top, n = block.right - block.left
    for i in range(p.stage_count):
        y = corner(&p.stages[i].y, block.top, block.left)
        if c.row == n and y.row == n * y.col:
            map_block(p.stages[i].function, 1, m * n, c, c, &y)
        else:
            map_block(p.stages[i].function, m, n, c, c, &y)


cdef inline Strided bias_from(const Product *p, Py_ssize_t left) noexcept nogil:
    return strided(p.bias + left if p.bias != NULL else NULL, 0, 1)


cdef inline int odd_columns(const Product *p) noexcept nogil:
    """The last columns, if they fill so little of a vector that dot products are quicker, transposing included."""
    cdef int odd = <size_t>p.n % LANES
    cdef Py_ssize_t saved = p.k * (LANES - round_up(odd, DOT_COLS)) - DOT_OVERHEAD * round_up(odd, DOT_COLS)
    if p.a.col != 1 or p.sparse:
        return 0
    if p.layout == STRIDED and p.b.col == 1 and p.b.row == p.n <= 4:  # cheap to transpose, and a short tile only waits
        return odd if max(p.m, <Py_ssize_t>TALLEST) * saved > UNZIP_COST * p.n * p.k else 0
    return odd if p.m * saved > TRANSPOSE_COST * p.k else 0


cdef inline Py_ssize_t roomy_rows(const Product *p) noexcept nogil:
    """The first rows of a row-major B, whose last vectors end before B does, and so can be read whole where they lie.

    It is 0 unless that saves more packing than a second pass over C, for the other rows, would cost.
    """
    if (p.layout != STRIDED or p.update != NULL or p.k < SPLIT_DEPTH + p.m * (p.n // PANEL + 1) or p.b.row < p.n
            or <size_t>p.n % LANES == 0 or packs_b(p) or odd_columns(p)):
        return 0
    return p.k - (round_up(p.n, LANES) - p.n + p.b.row - 1) // p.b.row


cdef void blocked_product(const Product *p, const Region *part, float *workspace) noexcept nogil:
    cdef float *transposed = workspace + packed_b_size(p)
    cdef float *packed_a = transposed + transposed_size(p)
    cdef float *gradient = packed_a + packed_a_size(p)
    cdef Py_ssize_t left, front, top, n, odd, roomy = roomy_rows(p)
    cdef Region block
    cdef Panels b
    cdef Strip s
    cdef Strided c, a
    cdef bint finishing
    # A is packed again for each block of columns, so then blocks of the same size are wider and less deep.
    cdef bint wide = packs_a(p) and not p.sparse and p.k > BLOCK_DEPTH and p.n > BLOCK_COLS
    cdef Py_ssize_t cols = <int>BLOCK_COLS << wide, depth = <int>BLOCK_DEPTH >> wide
    for left from part.left <= left < part.right by cols:
        n = min(part.right - left, cols)
        odd = odd_columns(p) if left + n == p.n else 0
        front, finishing = 0, False
        while not finishing:
            s.k = min((roomy if front < roomy else p.k) - front, depth)
            finishing = front + s.k == p.k
            s.relu = p.relu and finishing
            if packs_b(p):
                b = pack_b(p, front, s.k, left, n, workspace)
            elif p.layout == PANELS:
                b = in_panels(p.b.data, p.k, p.n, front, left)
            else:
                b = in_place(p, front, s.k, left, n - odd, front < roomy, workspace)
            if odd:
                c = strided(transposed, round_up(s.k, LINE), 1)
                a = strided(b.tail + (n - odd) % PANEL, 1, b.tail_row)
                copy_block(odd, s.k, &c, &a)
            for top from part.top <= top < part.bottom by BLOCK_ROWS:
                s.m = min(part.bottom - top, BLOCK_ROWS)
                s.a = a = corner(&p.a, top, front)
                s.a_rows = NULL
                if p.a_rows != NULL:
                    s.a_rows, s.a_cols = p.a_rows + top, p.a_cols + front
                elif packs_a(p):
                    s.a = pack_a(p, &a, s.m, s.k, packed_a)
                s.c = c = corner(&p.c, top, left) if p.update == NULL else strided(gradient, round_up(n, LANES), 1)
                s.start = c if front or p.adds else bias_from(p, left)
                multiply(&s, &b, n - odd, p.m, p.sparse)
                if odd:
                    s.b, s.b_row = transposed, round_up(s.k, LINE)
                    dot_strip(&s, odd)
                if finishing:
                    block = Region(top, top + s.m, left, left + n)
                    run_stages(p, &block, &c)
                    if p.update != NULL:
                        update_block(p.update, &block, &c)
            front += s.k


cdef void dot_product(const Product *p, const Region *part, Py_ssize_t span) noexcept nogil:
    """With a transposed B as it lies, `span` of k at a time."""
    cdef Strip s
    cdef Py_ssize_t front
    s.m, s.c = part.bottom - part.top, corner(&p.c, part.top, part.left)
    for front from 0 <= front < p.k by span:
        s.k, s.a = min(p.k - front, span), corner(&p.a, part.top, front)
        s.b_row = panel_width(front, p.k, PANEL, LANES) if p.layout == TRANSPOSED_PANELS else p.b.col
        s.b = p.b.data + front * p.n + part.left * s.b_row
        s.start = s.c if front or p.adds else bias_from(p, part.left)
        s.relu = p.relu and front + s.k == p.k
        dot_strip(&s, part.right - part.left)
    run_stages(p, part, &s.c)


cdef void product(const Product *p, const Region *part, float *workspace) noexcept nogil:
    """Compute `part` of a product. It starts at a multiple of GROUP columns, and ends at one or at n."""
    cdef bint transposed = p.layout == TRANSPOSED_PANELS or (
        p.layout == STRIDED and p.b.row == 1 and (p.b.col != 1 or p.n == 1))
    cdef Py_ssize_t span = min(p.k, <Py_ssize_t>PANEL) if p.layout == TRANSPOSED_PANELS else p.k
    if transposed and 0 < p.m <= FEW_ROWS and p.m * DOT_LENGTH <= span and p.a.col == 1 and p.update == NULL:
        dot_product(p, part, span)
    else:
        blocked_product(p, part, workspace)


cdef void one_row(const Product *p, bint may_skip_zeros) noexcept nogil:
    """All of a product of one row of adjacent elements with panels. It reads each weight once, so needs no blocks."""
    cdef Strip s
    cdef Panels b = in_panels(p.b.data, p.k, p.n, 0, 0)
    cdef int i
    s.m, s.k, s.relu, s.a_rows = 1, p.k, p.relu, NULL
    s.a, s.c, s.start = strided(p.a.data, 0, 1), strided(p.c.data, 0, 1), strided(p.bias, 0, 1)
    multiply(&s, &b, p.n, 1, may_skip_zeros and p.k * p.n >= CACHED_WEIGHTS and worth_skipping(p))
    for i in range(p.stage_count):
        map_block(p.stages[i].function, 1, p.n, &p.c, &p.c, &p.stages[i].y)


cdef bint worth_skipping(const Product *p) noexcept nogil:
    """Whether a few lines of A hold so many zeros that the row kernel beats the tile."""
    cdef bint by_rows = p.a.col == 1
    cdef Py_ssize_t lines = p.m if by_rows else p.k, length = min(p.k if by_rows else p.m, SAMPLED_LENGTH)
    cdef Py_ssize_t i, j, sampled = min(lines, SAMPLED_LINES), apart = p.a.row if by_rows else p.a.col
    cdef const float *line
    cdef vec zero = vsplat(0), one = vsplat(1), count = zero, values
    if (not by_rows and p.a.row != 1) or p.k < MASK_BITS // 2 or p.n < GROUP // 2 or p.m == 0:
        return False
    if sampled > 1:
        apart *= lines // sampled
    for i in range(sampled):
        line = p.a.data + i * apart
        for j from 0 <= j < length by LANES:
            values = vload_part(line + j, min(length - j, LANES))
            count = vadd(count, vif_at_most(values, zero, vif_less(values, zero, one, zero), one))
    return vsum(count) < sampled * length * (0.75 if p.m == 1 else 0.6 if p.n > GROUP // 2 else 0.35)
