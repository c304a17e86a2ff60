# Sums, maxima and softmax along the rows or down the columns of a block.

cdef enum:
    RUN = 256  # terms that a sum adds one by one; longer ones are halved, so the error grows with the logarithm


cdef inline vec combine(Reduction reduction, vec a, vec b) noexcept nogil:
    return vadd(a, b) if reduction == SUM else evaluate(MAXIMUM, a, b)


cdef inline vec identity(Reduction reduction) noexcept nogil:
    return vsplat(0 if reduction == SUM else -INFINITY)


cdef inline vec fold_run(Reduction reduction, const float *x, Py_ssize_t count, Py_ssize_t step,
                         int lanes) noexcept nogil:
    """Combine `count` vectors of `lanes` floats that lie `step` apart, in two chains."""
    cdef vec even = identity(reduction), odd = even
    cdef Py_ssize_t i
    for i in range(0, count - 1, 2):
        even = combine(reduction, even, vload_part(x + i * step, lanes))
        odd = combine(reduction, odd, vload_part(x + (i + 1) * step, lanes))
    if count & 1:
        even = combine(reduction, even, vload_part(x + (count - 1) * step, lanes))
    return combine(reduction, even, odd)


cdef void fold_halves(Reduction reduction, float *out, const float *x, Py_ssize_t count, Py_ssize_t step,
                      int lanes) noexcept nogil:
    cdef float other[LANES]
    if count <= RUN:
        vstore(out, fold_run(reduction, x, count, step, lanes))
    else:
        fold_halves(reduction, out, x, count // 2, step, lanes)
        fold_halves(reduction, other, x + count // 2 * step, count - count // 2, step, lanes)
        vstore(out, combine(reduction, vload(out), vload(other)))


cdef inline vec fold(Reduction reduction, const float *x, Py_ssize_t count, Py_ssize_t step, int lanes) noexcept nogil:
    cdef float result[LANES]
    if count <= RUN:
        return fold_run(reduction, x, count, step, lanes)
    fold_halves(reduction, result, x, count, step, lanes)
    return vload(result)


cdef inline float fold_row(Reduction reduction, const float *x, Py_ssize_t count) noexcept nogil:
    cdef int rest = count % LANES
    cdef vec lanes = fold(reduction, x, count // LANES, LANES, LANES)
    if rest:
        lanes = combine(reduction, lanes, vblend_part(vload_part(x + count - rest, rest), identity(reduction), rest))
    if reduction == SUM:
        return vsum(lanes)
    return NAN if vnonzero(vif_at_most(lanes, lanes, vsplat(0), lanes)) else vlargest(lanes)


cdef inline void fold_block(Reduction reduction, Py_ssize_t rows, Py_ssize_t cols,
                            const Strided *out, const Strided *x, bint adds) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef int lanes
    cdef vec result
    if out.col == 0:
        for i in range(rows):
            out.data[i * out.row] = fold_row(reduction, x.data + i * x.row, cols)
    else:
        for j from 0 <= j < cols by LANES:
            lanes = min(cols - j, LANES)
            result = fold(reduction, x.data + j, rows, x.row, lanes)
            if adds:
                result = combine(reduction, vload_part(out.data + j, lanes), result)
            vstore_part(out.data + j, result, lanes)


cdef inline int32_t argmax_row(const float *x, Py_ssize_t count) noexcept nogil:
    """The first largest element or, as in NumPy, the first NaN."""
    cdef vec largest = vsplat(fold_row(MAX, x, count)), values
    cdef Py_ssize_t j
    cdef uint64_t found
    cdef int lanes
    for j from 0 <= j < count by LANES:
        lanes = min(count - j, LANES)
        values = vload_part(x + j, lanes)
        found = vnonzero(vif_at_most(values, values, vif_at_most(largest, values, vsplat(1), vsplat(0)), values))
        if found & ((1ULL << lanes) - 1):
            return j + lowest_bit(found)
    return 0


cdef inline float nan_flag(const float *x, Py_ssize_t count) noexcept nogil:
    return NAN if not all_finite(x, count) and isnan(fold_row(MAX, x, count)) else 0


cdef inline void softmax_rows(bint logarithm, Py_ssize_t rows, Py_ssize_t cols,
                              const Strided *out, const Strided *x) noexcept nogil:
    """At most LANES rows, so that their reciprocals or logarithms take one vector. out may be x."""
    cdef float sums[LANES]
    cdef vec largest, shifted, powers, running
    cdef Py_ssize_t i, j
    cdef int lanes
    cdef float *to
    vstore(sums, vsplat(1))
    for i in range(rows):
        to = out.data + i * out.row
        largest = vsplat(fold_row(MAX, x.data + i * x.row, cols))
        running = vsplat(0)
        for j from 0 <= j < cols by LANES:
            lanes = min(cols - j, LANES)
            # Two finite logits can differ by more than the largest float.
            shifted = vmax(vsplat(-FLT_MAX), vsub(vload_part(x.data + i * x.row + j, lanes), largest))
            powers = vexp(shifted)
            running = vadd(running, vblend_part(powers, vsplat(0), lanes))
            vstore_part(to + j, shifted if logarithm else powers, lanes)
        sums[i] = vsum(running)
    vstore(sums, vlog(vload(sums)) if logarithm else vdiv(vsplat(1), vload(sums)))
    cdef Strided each_row = strided(sums, 1, 0)
    map_with(SUBTRACT if logarithm else MULTIPLY, rows, cols, out, out, &each_row)


cdef void reduce_block(Reduction reduction, Py_ssize_t rows, Py_ssize_t cols,
                       const Strided *out, const Strided *x, bint adds) noexcept nogil:
    """Reduce each row of x, whose columns are adjacent.

    SUM and MAX reduce each column instead if out.col is 1, and then with `adds` they take in what out holds.
    """
    cdef Py_ssize_t i
    cdef Strided to, source
    if reduction == SUM:
        fold_block(SUM, rows, cols, out, x, adds)
    elif reduction == MAX:
        fold_block(MAX, rows, cols, out, x, adds)
    elif reduction == NAN_FLAG:
        for i in range(rows):
            out.data[i * out.row] = nan_flag(x.data + i * x.row, cols)
    elif reduction == ARGMAX:
        for i in range(rows):
            (<int32_t *>out.data)[i * out.row] = argmax_row(x.data + i * x.row, cols)
    else:
        for i from 0 <= i < rows by LANES:
            to, source = corner(out, i, 0), corner(x, i, 0)
            if reduction == SOFTMAX:
                softmax_rows(False, min(rows - i, LANES), cols, &to, &source)
            else:
                softmax_rows(True, min(rows - i, LANES), cols, &to, &source)


cdef double total(const float *x, Py_ssize_t count) noexcept nogil:
    """The sum of x, in double. Separate chains let the compiler vectorise it."""
    cdef double chains[LINE]
    cdef double result = 0
    cdef Py_ssize_t i, j, whole = count - count % LINE
    if whole:
        for j in range(LINE):
            chains[j] = 0
        for i from 0 <= i < whole by LINE:
            for j in range(LINE):
                chains[j] += x[i + j]
        for j in range(LINE):
            result += chains[j]
    for i in range(whole, count):
        result += x[i]
    return result


cdef bint all_finite(const float *x, Py_ssize_t count) noexcept nogil:
    """Zero times x is zero unless x is infinite or NaN."""
    cdef vec zero = vsplat(0), even = zero, odd = zero
    cdef Py_ssize_t i, whole = count - count % (2 * LANES)
    for i from 0 <= i < whole by 2 * LANES:
        even = vfma(vload(x + i), zero, even)
        odd = vfma(vload(x + i + LANES), zero, odd)
    for i from whole <= i < count by LANES:
        even = vfma(vload_part(x + i, min(count - i, LANES)), zero, even)
    return vnonzero(vadd(even, odd)) == 0
