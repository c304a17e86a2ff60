#include <immintrin.h>

typedef __m256 vec;

/* 16 registers: 6 x 2 accumulators, 2 vectors of B and a broadcast of A. */
enum { LANES = 8, PANEL_VECTORS = 2, ACCUMULATORS = 12 };

KS_INLINE __m256i first_lanes(int n) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
KS_INLINE vec power_of_two(__m256i n) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_add_epi32(n, _mm256_set1_epi32(127)), 23));
}

KS_INLINE vec vload(const float *p) { return _mm256_loadu_ps(p); }
KS_INLINE void vstore(float *p, vec x) { _mm256_storeu_ps(p, x); }
KS_INLINE vec vload_part(const float *p, int n) { return _mm256_maskload_ps(p, first_lanes(n)); }
/* In pieces of 4, 2 and 1: the masked store is microcoded on AMD. */
KS_INLINE void vstore_part(float *p, vec x, int n) {
    __m128 rest = _mm256_castps256_ps128(x);
    if (n == 8) { _mm256_storeu_ps(p, x); return; }
    if (n & 4) { _mm_storeu_ps(p, rest); rest = _mm256_extractf128_ps(x, 1); p += 4; }
    if (n & 2) { _mm_storel_pi((__m64 *)p, rest); rest = _mm_movehl_ps(rest, rest); p += 2; }
    if (n & 1) _mm_store_ss(p, rest);
}
KS_INLINE vec vsplat(float x) { return _mm256_set1_ps(x); }
KS_INLINE vec vblend_part(vec x, vec rest, int n) {
    return _mm256_blendv_ps(rest, x, _mm256_castsi256_ps(first_lanes(n)));
}

KS_INLINE vec vadd(vec a, vec b) { return _mm256_add_ps(a, b); }
KS_INLINE vec vsub(vec a, vec b) { return _mm256_sub_ps(a, b); }
KS_INLINE vec vmul(vec a, vec b) { return _mm256_mul_ps(a, b); }
KS_INLINE vec vdiv(vec a, vec b) { return _mm256_div_ps(a, b); }
KS_INLINE vec vfma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
KS_INLINE vec vsqrt(vec x) { return _mm256_sqrt_ps(x); }
KS_INLINE vec vmax(vec a, vec b) { return _mm256_max_ps(a, b); }
KS_INLINE vec vmin(vec a, vec b) { return _mm256_min_ps(a, b); }

KS_INLINE vec vif_less(vec a, vec b, vec yes, vec no) {
    return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}
KS_INLINE vec vif_at_most(vec a, vec b, vec yes, vec no) {
    return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LE_OQ));
}
KS_INLINE uint64_t vnonzero(vec x) {
    return (uint32_t)_mm256_movemask_ps(_mm256_cmp_ps(x, _mm256_setzero_ps(), _CMP_NEQ_UQ));
}

KS_INLINE vec vscale(vec x, vec n) {
    __m256i whole = _mm256_cvtps_epi32(n), half = _mm256_srai_epi32(whole, 1);
    return vmul(vmul(x, power_of_two(half)), power_of_two(_mm256_sub_epi32(whole, half)));
}
KS_INLINE vec vexponent(vec x) {
    return vsub(_mm256_cvtepi32_ps(_mm256_srli_epi32(_mm256_castps_si256(x), 23)), vsplat(127));
}
KS_INLINE vec vfrom_int(vec bits) { return _mm256_cvtepi32_ps(_mm256_castps_si256(bits)); }

KS_INLINE float vsum(vec x) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}
KS_INLINE float vlargest(vec x) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

KS_INLINE void vexchange(vec *a, vec *b, int span) {
    vec x = *a, y = *b;
    if (span == 1) {
        *a = _mm256_blend_ps(x, _mm256_moveldup_ps(y), 0xaa), *b = _mm256_blend_ps(y, _mm256_movehdup_ps(x), 0x55);
    } else if (span == 2) {
        *a = _mm256_shuffle_ps(x, y, 0x44), *b = _mm256_shuffle_ps(x, y, 0xee);
    } else {
        *a = _mm256_permute2f128_ps(x, y, 0x20), *b = _mm256_permute2f128_ps(x, y, 0x31);
    }
}
