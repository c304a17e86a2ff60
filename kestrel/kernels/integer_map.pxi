# The integer kernels that take a row at a time.

cdef inline void quantize(uint8_t *out, const float *x, Py_ssize_t n, const float *settings) noexcept nogil:
    """`settings` is 1 / scale, and the zero point plus a half. The two steps never fuse, so that all targets agree."""
    cdef vec factor = vsplat(settings[0]), offset = vsplat(settings[1]), level
    cdef Py_ssize_t j
    cdef int lanes
    for j from 0 <= j < n by LANES:
        lanes = min(n - j, LANES)
        level = vadd(vmul(vload(x + j) if lanes == LANES else vload_part(x + j, lanes), factor), offset)
        level = vif_less(vsplat(0), level, vmin(vsplat(255), level), vsplat(0))  # a NaN becomes 0
        if lanes == LANES:
            inarrow(out + j, itruncate(level), LANES)
        else:
            inarrow(out + j, itruncate(level), lanes)


cdef inline void dequantize(float *out, const uint8_t *x, Py_ssize_t n, const float *settings) noexcept nogil:
    """`settings` is the scale and the zero point."""
    cdef vec scale = vsplat(settings[0]), zero = vsplat(settings[1])
    cdef Py_ssize_t j, whole = n - <size_t>n % LANES
    for j from 0 <= j < whole by LANES:
        vstore(out + j, vmul(vsub(ito_float(iwiden(x + j)), zero), scale))
    if whole < n:
        vstore_part(out + whole, vmul(vsub(ito_float(iwiden(x + whole)), zero), scale), n - whole)


cdef inline void lookup(uint8_t *out, const uint8_t *x, Py_ssize_t n, const uint8_t *table) noexcept nogil:
    """Reads nothing past x, which may be a caller's array."""
    cdef Py_ssize_t j, whole = n - <size_t>n % BYTES
    cdef ivec found
    cdef int first
    for j from 0 <= j < whole by BYTES:
        found = isplat(0)
        for first in range(0, 256, 16):
            found = ipick(found, table, iload(x + j), first)
        istore(out + j, found)
    for j in range(whole, n):
        out[j] = table[x[j]]


cdef inline void flip(uint8_t *out, const uint8_t *x, Py_ssize_t n) noexcept nogil:
    """Between signed and unsigned levels."""
    cdef Py_ssize_t j
    for j in range(n):
        out[j] = x[j] ^ 128


cdef inline void add(uint8_t *out, const uint8_t *x, const uint8_t *y, Py_ssize_t n,
                     const int32_t *settings) noexcept nogil:
    """`settings` is the lowest and highest result, the multipliers of x and y, the offset and the shift."""
    cdef ivec low = isplat(settings[0]), high = isplat(settings[1]), left = isplat(settings[2])
    cdef ivec right = isplat(settings[3]), offset = isplat(settings[4]), shift = isplat(settings[5]), total
    cdef Py_ssize_t j
    for j from 0 <= j < n by LANES:
        total = iadd(iadd(imul(iwiden(x + j), left), imul(iwiden(y + j), right)), offset)
        total = imin(imax(ishift(total, shift), low), high)
        if n - j >= LANES:
            inarrow(out + j, total, LANES)
        else:
            inarrow(out + j, total, n - j)


cdef inline void softmax(uint8_t *out, const uint8_t *x, Py_ssize_t n, const int32_t *settings) noexcept nogil:
    """`settings` is the level that stands for 1, then the exponential of each distance below the row's maximum."""
    cdef const uint32_t *powers = <const uint32_t *>settings + 1
    cdef uint32_t total = 0, one = settings[0]
    cdef uint8_t largest = 0
    cdef Py_ssize_t j
    for j in range(n):
        largest = max(largest, x[j])
    for j in range(n):
        total += powers[largest - x[j]]
    for j in range(n):
        out[j] = min((powers[largest - x[j]] * one + total // 2) // total, <uint32_t>255)


cdef inline void copy(uint8_t *out, Py_ssize_t out_col, const uint8_t *x, Py_ssize_t x_col,
                      Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t j
    if out_col == 1 and x_col == 1:
        memcpy(out, x, n)
    elif out_col == 1 and x_col == 0:
        memset(out, x[0], n)
    else:
        for j in range(n):
            out[j * out_col] = x[j * x_col]


cdef inline void each_row(IntegerFunction function, const IntegerCall *call) noexcept nogil:
    cdef IntegerCall c = call[0]
    cdef Py_ssize_t i
    for i in range(c.m):
        if function == QUANTIZE:
            quantize(c.out + i * c.out_row, <const float *>c.x + i * c.x_row, c.n, <const float *>c.settings)
        elif function == DEQUANTIZE:
            dequantize(<float *>c.out + i * c.out_row, c.x + i * c.x_row, c.n, <const float *>c.settings)
        elif function == LOOKUP:
            lookup(c.out + i * c.out_row, c.x + i * c.x_row, c.n, <const uint8_t *>c.settings)
        elif function == FLIP:
            flip(c.out + i * c.out_row, c.x + i * c.x_row, c.n)
        elif function == INTEGER_ADD:
            add(c.out + i * c.out_row, c.x + i * c.x_row, c.y + i * c.y_row, c.n, c.settings)
        elif function == INTEGER_SOFTMAX:
            softmax(c.out + i * c.out_row, c.x + i * c.x_row, c.n, c.settings)
        else:
            copy(c.out + i * c.out_row, c.out_col, c.x + i * c.x_row, c.x_col, c.n)
