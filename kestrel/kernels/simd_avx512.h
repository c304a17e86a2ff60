#include <immintrin.h>

typedef __m512 vec;

/* 32 registers: 6 x 4 accumulators, 4 vectors of B and a broadcast of A. */
enum { LANES = 16, PANEL_VECTORS = 4, ACCUMULATORS = 24 };

KS_INLINE __mmask16 first_lanes(int n) { return (__mmask16)((1u << n) - 1); }

KS_INLINE vec vload(const float *p) { return _mm512_loadu_ps(p); }
KS_INLINE void vstore(float *p, vec x) { _mm512_storeu_ps(p, x); }
KS_INLINE vec vload_part(const float *p, int n) { return _mm512_maskz_loadu_ps(first_lanes(n), p); }
KS_INLINE void vstore_part(float *p, vec x, int n) { _mm512_mask_storeu_ps(p, first_lanes(n), x); }
KS_INLINE vec vsplat(float x) { return _mm512_set1_ps(x); }
KS_INLINE vec vblend_part(vec x, vec rest, int n) { return _mm512_mask_blend_ps(first_lanes(n), rest, x); }

KS_INLINE vec vadd(vec a, vec b) { return _mm512_add_ps(a, b); }
KS_INLINE vec vsub(vec a, vec b) { return _mm512_sub_ps(a, b); }
KS_INLINE vec vmul(vec a, vec b) { return _mm512_mul_ps(a, b); }
KS_INLINE vec vdiv(vec a, vec b) { return _mm512_div_ps(a, b); }
KS_INLINE vec vfma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
KS_INLINE vec vsqrt(vec x) { return _mm512_sqrt_ps(x); }
KS_INLINE vec vmax(vec a, vec b) { return _mm512_max_ps(a, b); }
KS_INLINE vec vmin(vec a, vec b) { return _mm512_min_ps(a, b); }

KS_INLINE vec vif_less(vec a, vec b, vec yes, vec no) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), no, yes);
}
KS_INLINE vec vif_at_most(vec a, vec b, vec yes, vec no) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LE_OQ), no, yes);
}
KS_INLINE uint64_t vnonzero(vec x) { return _mm512_cmp_ps_mask(x, _mm512_setzero_ps(), _CMP_NEQ_UQ); }

KS_INLINE vec vscale(vec x, vec n) { return _mm512_scalef_ps(x, n); }
KS_INLINE vec vexponent(vec x) { return _mm512_getexp_ps(x); }
KS_INLINE vec vfrom_int(vec bits) { return _mm512_cvtepi32_ps(_mm512_castps_si512(bits)); }

KS_INLINE float vsum(vec x) { return _mm512_reduce_add_ps(x); }
KS_INLINE float vlargest(vec x) { return _mm512_reduce_max_ps(x); }

KS_INLINE void vexchange(vec *a, vec *b, int span) {
    vec x = *a, y = *b;
    if (span == 1) {
        *a = _mm512_mask_moveldup_ps(x, 0xaaaa, y), *b = _mm512_mask_movehdup_ps(y, 0x5555, x);
    } else if (span == 2) {
        *a = _mm512_shuffle_ps(x, y, 0x44), *b = _mm512_shuffle_ps(x, y, 0xee);
    } else if (span == 4) {
        *a = _mm512_mask_shuffle_f32x4(x, 0xf0f0, y, y, 0xa0), *b = _mm512_mask_shuffle_f32x4(y, 0x0f0f, x, x, 0xf5);
    } else {
        *a = _mm512_shuffle_f32x4(x, y, 0x44), *b = _mm512_shuffle_f32x4(x, y, 0xee);
    }
}
