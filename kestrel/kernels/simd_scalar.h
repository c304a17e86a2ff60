#include <math.h>
#include <string.h>

typedef float vec;

/* 16 registers on the smallest target: 3 x 4 accumulators and their operands. */
enum { LANES = 1, PANEL_VECTORS = 4, ACCUMULATORS = 12 };

KS_INLINE int32_t bits_of(vec x) { int32_t bits; memcpy(&bits, &x, 4); return bits; }
KS_INLINE vec power_of_two(int n) { uint32_t bits = (uint32_t)(n + 127) << 23; vec x; memcpy(&x, &bits, 4); return x; }

KS_INLINE vec vload(const float *p) { return *p; }
KS_INLINE void vstore(float *p, vec x) { *p = x; }
KS_INLINE vec vload_part(const float *p, int n) { (void)n; return *p; }
KS_INLINE void vstore_part(float *p, vec x, int n) { (void)n; *p = x; }
KS_INLINE vec vsplat(float x) { return x; }
KS_INLINE vec vblend_part(vec x, vec rest, int n) { (void)rest; (void)n; return x; }

KS_INLINE vec vadd(vec a, vec b) { return a + b; }
KS_INLINE vec vsub(vec a, vec b) { return a - b; }
KS_INLINE vec vmul(vec a, vec b) { return a * b; }
KS_INLINE vec vdiv(vec a, vec b) { return a / b; }
KS_INLINE vec vfma(vec a, vec b, vec c) { return a * b + c; }
KS_INLINE vec vsqrt(vec x) { return sqrtf(x); }
KS_INLINE vec vmax(vec a, vec b) { return a > b ? a : b; }
KS_INLINE vec vmin(vec a, vec b) { return a < b ? a : b; }

KS_INLINE vec vif_less(vec a, vec b, vec yes, vec no) { return a < b ? yes : no; }
KS_INLINE vec vif_at_most(vec a, vec b, vec yes, vec no) { return a <= b ? yes : no; }
KS_INLINE uint64_t vnonzero(vec x) { return x != 0; }

KS_INLINE vec vscale(vec x, vec n) {
    int whole = fabsf(n) <= 250 ? (int)n : 0; /* C leaves the cast of a NaN or a huge value undefined */
    return x * power_of_two(whole / 2) * power_of_two(whole - whole / 2);
}
KS_INLINE vec vexponent(vec x) { return (float)((uint32_t)bits_of(x) >> 23) - 127; }
KS_INLINE vec vfrom_int(vec bits) { return (float)bits_of(bits); }

KS_INLINE float vsum(vec x) { return x; }
KS_INLINE float vlargest(vec x) { return x; }

KS_INLINE void vexchange(vec *a, vec *b, int span) { (void)a; (void)b; (void)span; }
