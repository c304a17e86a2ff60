# Elementwise functions over a block, and uniform noise.

cdef inline vec evaluate(Function function, vec x, vec y) noexcept nogil:
    cdef vec zero = vsplat(0)
    cdef vec one = vsplat(1)
    if function == ADD:
        return vadd(x, y)
    if function == SUBTRACT:
        return vsub(x, y)
    if function == MULTIPLY:
        return vmul(x, y)
    if function == DIVIDE:
        return vdiv(x, y)
    if function == POWER:
        return vpower(x, y)
    if function == MAXIMUM:
        return vif_at_most(x, x, vmax(x, y), x)
    if function == MINIMUM:
        return vif_at_most(x, x, vmin(x, y), x)
    if function == GREATER:
        return vif_less(y, x, one, zero)
    if function == EQUAL:
        return vif_at_most(x, y, vif_at_most(y, x, one, zero), zero)
    if function == KEEP:
        return vif_at_most(y, zero, zero, x)
    if function == DROP:
        return vif_less(zero, y, zero, x)
    if function == SQRT:
        return vsqrt(x)
    if function == EXP:
        return vexp(x)
    if function == EXPM1:
        return vexpm1(x)
    if function == LOG:
        return vlog(x)
    if function == LOG1P:
        return vlog1p(x)
    if function == TANH:
        return vtanh(x)
    if function == ERF:
        return verf(x)
    if function == TO_FLOAT:
        return vfrom_int(x)
    if function == RELU:
        return vmax(zero, x)
    if function == SIGMOID:
        return over_logistic(one, x)
    if function == LEAKY_RELU:
        return vif_less(zero, x, x, vmul(x, y))
    if function == ELU:
        return vif_less(zero, x, x, vmul(negative_expm1(x), y))
    if function == SILU:
        return over_logistic(x, x)
    if function == GELU:
        return vmul(x, vfma(verf(vmul(x, vsplat(0.707106781))), vsplat(0.5), vsplat(0.5)))
    if function == RELU6:
        return clamp(x, 0, 6)
    if function == HARD_SIGMOID:
        return hard_sigmoid(x)
    if function == HARD_SWISH:
        return vmul(x, hard_sigmoid(x))
    if function == SOFTPLUS:
        return vadd(vmax(zero, x), vlog1p(vexp(vmin(x, vsub(zero, x)))))
    if function == TANH_GRADIENT:
        return vmul(x, vsub(one, vmul(y, y)))
    return vmul(x, vmul(y, vsub(one, y)))  # SIGMOID_GRADIENT


cdef inline void map_with(Function function, Py_ssize_t rows, Py_ssize_t cols,
                          const Strided *out, const Strided *x, const Strided *y) noexcept nogil:
    # An operand that is constant along a row is read from a local vector that never advances.
    cdef float x_fixed[LANES]
    cdef float y_fixed[LANES]
    cdef Strided to = out[0], left = x[0], right = y[0]
    cdef Py_ssize_t i, j, whole = cols - cols % LANES
    cdef int rest = cols % LANES
    cdef const float *xs
    cdef const float *ys
    for i in range(rows):
        xs = left.data + i * left.row
        ys = right.data + i * right.row
        if left.col == 0:
            vstore(x_fixed, vsplat(xs[0]))
            xs = x_fixed
        if right.col == 0:
            vstore(y_fixed, vsplat(ys[0]))
            ys = y_fixed
        for j from 0 <= j < whole by LANES:
            vstore(to.data + j, evaluate(function, vload(xs), vload(ys)))
            xs += left.col * LANES
            ys += right.col * LANES
        if rest:
            vstore_part(to.data + whole, evaluate(function, vload_part(xs, rest), vload_part(ys, rest)), rest)
        to.data += to.row


cdef void map_block(Function function, Py_ssize_t rows, Py_ssize_t cols,
                    const Strided *out, const Strided *x, const Strided *y) noexcept nogil:
    """out = function(x, y). Column strides are 1, or 0 for x and y. A function of x alone is given x for y.

    The literal in each branch gives each function a loop of its own.
    """
    if function == ADD:
        map_with(ADD, rows, cols, out, x, y)
    elif function == SUBTRACT:
        map_with(SUBTRACT, rows, cols, out, x, y)
    elif function == MULTIPLY:
        map_with(MULTIPLY, rows, cols, out, x, y)
    elif function == DIVIDE:
        map_with(DIVIDE, rows, cols, out, x, y)
    elif function == POWER:
        map_with(POWER, rows, cols, out, x, y)
    elif function == MAXIMUM:
        map_with(MAXIMUM, rows, cols, out, x, y)
    elif function == MINIMUM:
        map_with(MINIMUM, rows, cols, out, x, y)
    elif function == GREATER:
        map_with(GREATER, rows, cols, out, x, y)
    elif function == EQUAL:
        map_with(EQUAL, rows, cols, out, x, y)
    elif function == KEEP:
        map_with(KEEP, rows, cols, out, x, y)
    elif function == DROP:
        map_with(DROP, rows, cols, out, x, y)
    elif function == SQRT:
        map_with(SQRT, rows, cols, out, x, y)
    elif function == EXP:
        map_with(EXP, rows, cols, out, x, y)
    elif function == EXPM1:
        map_with(EXPM1, rows, cols, out, x, y)
    elif function == LOG:
        map_with(LOG, rows, cols, out, x, y)
    elif function == LOG1P:
        map_with(LOG1P, rows, cols, out, x, y)
    elif function == TANH:
        map_with(TANH, rows, cols, out, x, y)
    elif function == ERF:
        map_with(ERF, rows, cols, out, x, y)
    elif function == TO_FLOAT:
        map_with(TO_FLOAT, rows, cols, out, x, y)
    elif function == RELU:
        map_with(RELU, rows, cols, out, x, y)
    elif function == SIGMOID:
        map_with(SIGMOID, rows, cols, out, x, y)
    elif function == LEAKY_RELU:
        map_with(LEAKY_RELU, rows, cols, out, x, y)
    elif function == ELU:
        map_with(ELU, rows, cols, out, x, y)
    elif function == SILU:
        map_with(SILU, rows, cols, out, x, y)
    elif function == GELU:
        map_with(GELU, rows, cols, out, x, y)
    elif function == RELU6:
        map_with(RELU6, rows, cols, out, x, y)
    elif function == HARD_SIGMOID:
        map_with(HARD_SIGMOID, rows, cols, out, x, y)
    elif function == HARD_SWISH:
        map_with(HARD_SWISH, rows, cols, out, x, y)
    elif function == SOFTPLUS:
        map_with(SOFTPLUS, rows, cols, out, x, y)
    elif function == TANH_GRADIENT:
        map_with(TANH_GRADIENT, rows, cols, out, x, y)
    elif function == SIGMOID_GRADIENT:
        map_with(SIGMOID_GRADIENT, rows, cols, out, x, y)


cdef void noise(float *out, Py_ssize_t origin, Py_ssize_t count, uint64_t key) noexcept nogil:
    """Uniform numbers in (0, 1): a hash of the key and the position, so the same on every instruction set."""
    cdef Py_ssize_t i
    cdef uint32_t bits, first = <uint32_t>(key + origin), second = <uint32_t>(key >> 32)
    for i in range(count):
        bits = (<uint32_t>i + first) * <uint32_t>0x9E3779B1U
        bits = (bits ^ (bits >> 16) ^ second) * <uint32_t>0x85EBCA6BU
        bits = (bits ^ (bits >> 13)) * <uint32_t>0xC2B2AE35U
        out[i] = <float><int32_t>((bits ^ (bits >> 16)) >> 8 | 1) * <float>(1.0 / (1 << 24))
