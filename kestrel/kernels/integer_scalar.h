typedef int32_t ivec;

enum { BYTE_PANEL_VECTORS = 4, BYTE_ACCUMULATORS = 8, DOT_OFFSET = 0 };

KS_INLINE ivec iload(const void *p) { return four_bytes(p); }
KS_INLINE void istore(void *p, ivec x) { memcpy(p, &x, 4); }
KS_INLINE ivec isplat(int32_t x) { return x; }
KS_INLINE ivec iwiden(const uint8_t *p) { return *p; }
KS_INLINE void inarrow(uint8_t *p, ivec x, int n) { (void)n; *p = (uint8_t)x; }
KS_INLINE vec ito_float(ivec x) { return (float)x; }
KS_INLINE ivec itruncate(vec x) { return (ivec)x; }

KS_INLINE ivec iadd(ivec a, ivec b) { return (ivec)((uint32_t)a + (uint32_t)b); }
KS_INLINE ivec imul(ivec a, ivec b) { return (ivec)((uint32_t)a * (uint32_t)b); }
KS_INLINE ivec ihigh(ivec a, ivec b) { return (ivec)((int64_t)a * b >> 32); }
KS_INLINE ivec ishift(ivec a, ivec counts) { return a >> counts; }
KS_INLINE ivec imax(ivec a, ivec b) { return a > b ? a : b; }
KS_INLINE ivec imin(ivec a, ivec b) { return a < b ? a : b; }

KS_INLINE void istore_part(void *p, ivec x, int n) { memcpy(p, &x, (size_t)n); }
KS_INLINE ivec ibyte_max(ivec a, ivec b) {
    uint8_t *x = (uint8_t *)&a, *y = (uint8_t *)&b;
    int i;
    for (i = 0; i < 4; i++) x[i] = x[i] > y[i] ? x[i] : y[i];
    return a;
}
KS_INLINE ivec ibyte_min(ivec a, ivec b) { return ~ibyte_max(~a, ~b); }
KS_INLINE void izip(ivec *x) {
    uint8_t bytes[16];
    int i;
    for (i = 0; i < 16; i++) bytes[i] = ((const uint8_t *)x)[i % 4 * 4 + i / 4];
    memcpy(x, bytes, 16);
}
KS_INLINE ivec ipack(const ivec *x) {
    uint8_t bytes[4];
    int i;
    for (i = 0; i < 4; i++) bytes[i] = (uint8_t)imin(imax(x[i], 0), 255);
    return four_bytes(bytes);
}

KS_INLINE ivec ioffset(ivec bytes) { return bytes; }
KS_INLINE ivec idot(ivec sum, ivec a, ivec b) {
    int bit;
    for (bit = 0; bit < 32; bit += 8) sum = iadd(sum, (uint8_t)(a >> bit) * (int8_t)(b >> bit));
    return sum;
}

/* With no instruction to pick among sixteen, the first call does the whole table. */
KS_INLINE ivec ipick(ivec found, const uint8_t *table, ivec bytes, int first) {
    uint32_t picked = 0;
    int bit;
    for (bit = 0; bit < 32; bit += 8) picked |= (uint32_t)table[(uint8_t)(bytes >> bit)] << bit;
    return first ? found : (ivec)picked;
}
