#include <arm_neon.h>

typedef float32x4_t vec;

/* 32 registers: 6 x 4 accumulators, 4 vectors of B and a broadcast of A. */
enum { LANES = 4, PANEL_VECTORS = 4, ACCUMULATORS = 24 };

static const uint32_t LANE_BITS[4] = {1, 2, 4, 8};

KS_INLINE vec power_of_two(int32x4_t n) {
    return vreinterpretq_f32_s32(vshlq_n_s32(vaddq_s32(n, vdupq_n_s32(127)), 23));
}

KS_INLINE vec vload(const float *p) { return vld1q_f32(p); }
KS_INLINE void vstore(float *p, vec x) { vst1q_f32(p, x); }
KS_INLINE vec vload_part(const float *p, int n) {
    vec x;
    if (n == 4) return vld1q_f32(p);
    x = vld1q_lane_f32(p, vdupq_n_f32(0), 0);
    if (n > 1) x = vld1q_lane_f32(p + 1, x, 1);
    if (n > 2) x = vld1q_lane_f32(p + 2, x, 2);
    return x;
}
KS_INLINE void vstore_part(float *p, vec x, int n) {
    if (n == 4) { vst1q_f32(p, x); return; }
    vst1q_lane_f32(p, x, 0);
    if (n > 1) vst1q_lane_f32(p + 1, x, 1);
    if (n > 2) vst1q_lane_f32(p + 2, x, 2);
}
KS_INLINE vec vsplat(float x) { return vdupq_n_f32(x); }
KS_INLINE vec vblend_part(vec x, vec rest, int n) {
    return vbslq_f32(vcltq_u32(vld1q_u32(LANE_BITS), vdupq_n_u32(1u << n)), x, rest);
}

KS_INLINE vec vadd(vec a, vec b) { return vaddq_f32(a, b); }
KS_INLINE vec vsub(vec a, vec b) { return vsubq_f32(a, b); }
KS_INLINE vec vmul(vec a, vec b) { return vmulq_f32(a, b); }
KS_INLINE vec vdiv(vec a, vec b) { return vdivq_f32(a, b); }
KS_INLINE vec vfma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
KS_INLINE vec vsqrt(vec x) { return vsqrtq_f32(x); }
KS_INLINE vec vmax(vec a, vec b) { return vmaxq_f32(a, b); }
KS_INLINE vec vmin(vec a, vec b) { return vminq_f32(a, b); }

KS_INLINE vec vif_less(vec a, vec b, vec yes, vec no) { return vbslq_f32(vcltq_f32(a, b), yes, no); }
KS_INLINE vec vif_at_most(vec a, vec b, vec yes, vec no) { return vbslq_f32(vcleq_f32(a, b), yes, no); }
KS_INLINE uint64_t vnonzero(vec x) {
    return vaddvq_u32(vbicq_u32(vld1q_u32(LANE_BITS), vceqq_f32(x, vdupq_n_f32(0))));
}

KS_INLINE vec vscale(vec x, vec n) {
    int32x4_t whole = vcvtq_s32_f32(n), half = vshrq_n_s32(whole, 1);
    return vmul(vmul(x, power_of_two(half)), power_of_two(vsubq_s32(whole, half)));
}
KS_INLINE vec vexponent(vec x) { return vsub(vcvtq_f32_u32(vshrq_n_u32(vreinterpretq_u32_f32(x), 23)), vsplat(127)); }
KS_INLINE vec vfrom_int(vec bits) { return vcvtq_f32_s32(vreinterpretq_s32_f32(bits)); }

KS_INLINE float vsum(vec x) { return vaddvq_f32(x); }
KS_INLINE float vlargest(vec x) { return vmaxvq_f32(x); }

KS_INLINE void vexchange(vec *a, vec *b, int span) {
    vec x = *a, y = *b;
    if (span == 1) {
        *a = vtrn1q_f32(x, y), *b = vtrn2q_f32(x, y);
    } else {
        *a = vcombine_f32(vget_low_f32(x), vget_low_f32(y)), *b = vcombine_f32(vget_high_f32(x), vget_high_f32(y));
    }
}
