typedef int32x4_t ivec;

/* NEON multiplies signed bytes by signed bytes, so activations are taken 128 lower. */
#if defined(KS_DOT)
enum { BYTE_PANEL_VECTORS = 4, BYTE_ACCUMULATORS = 24, DOT_OFFSET = 128 };
#else
enum { BYTE_PANEL_VECTORS = 4, BYTE_ACCUMULATORS = 16, DOT_OFFSET = 128 };
#endif

KS_INLINE ivec iload(const void *p) { return vreinterpretq_s32_u8(vld1q_u8((const uint8_t *)p)); }
KS_INLINE void istore(void *p, ivec x) { vst1q_u8((uint8_t *)p, vreinterpretq_u8_s32(x)); }
KS_INLINE ivec isplat(int32_t x) { return vdupq_n_s32(x); }
KS_INLINE ivec iwiden(const uint8_t *p) {
    return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_s32(vdup_n_s32(four_bytes(p)))))));
}
KS_INLINE void inarrow(uint8_t *p, ivec x, int n) {
    int16x4_t shorts = vmovn_s32(x);
    int32_t bytes = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
    memcpy(p, &bytes, (size_t)n);
}
KS_INLINE vec ito_float(ivec x) { return vcvtq_f32_s32(x); }
KS_INLINE ivec itruncate(vec x) { return vcvtq_s32_f32(x); }

KS_INLINE ivec iadd(ivec a, ivec b) {
    return vreinterpretq_s32_u32(vaddq_u32(vreinterpretq_u32_s32(a), vreinterpretq_u32_s32(b)));
}
KS_INLINE ivec imul(ivec a, ivec b) { return vmulq_s32(a, b); }
KS_INLINE ivec ihigh(ivec a, ivec b) { return vshrq_n_s32(vqdmulhq_s32(a, b), 1); }
KS_INLINE ivec ishift(ivec a, ivec counts) { return vshlq_s32(a, vnegq_s32(counts)); }
KS_INLINE ivec imax(ivec a, ivec b) { return vmaxq_s32(a, b); }
KS_INLINE ivec imin(ivec a, ivec b) { return vminq_s32(a, b); }

KS_INLINE void istore_part(void *p, ivec x, int n) { memcpy(p, &x, (size_t)n); }
KS_INLINE ivec ibyte_max(ivec a, ivec b) {
    return vreinterpretq_s32_u8(vmaxq_u8(vreinterpretq_u8_s32(a), vreinterpretq_u8_s32(b)));
}
KS_INLINE ivec ibyte_min(ivec a, ivec b) {
    return vreinterpretq_s32_u8(vminq_u8(vreinterpretq_u8_s32(a), vreinterpretq_u8_s32(b)));
}
KS_INLINE void izip(ivec *x) {
    int8x16x2_t first = vzipq_s8(vreinterpretq_s8_s32(x[0]), vreinterpretq_s8_s32(x[1]));
    int8x16x2_t second = vzipq_s8(vreinterpretq_s8_s32(x[2]), vreinterpretq_s8_s32(x[3]));
    int16x8x2_t low = vzipq_s16(vreinterpretq_s16_s8(first.val[0]), vreinterpretq_s16_s8(second.val[0]));
    int16x8x2_t high = vzipq_s16(vreinterpretq_s16_s8(first.val[1]), vreinterpretq_s16_s8(second.val[1]));
    x[0] = vreinterpretq_s32_s16(low.val[0]), x[1] = vreinterpretq_s32_s16(low.val[1]);
    x[2] = vreinterpretq_s32_s16(high.val[0]), x[3] = vreinterpretq_s32_s16(high.val[1]);
}
KS_INLINE ivec ipack(const ivec *x) {
    int16x8_t low = vqmovn_high_s32(vqmovn_s32(x[0]), x[1]), high = vqmovn_high_s32(vqmovn_s32(x[2]), x[3]);
    return vreinterpretq_s32_u8(vqmovun_high_s16(vqmovun_s16(low), high));
}

KS_INLINE ivec ioffset(ivec bytes) { return vreinterpretq_s32_u8(veorq_u8(vreinterpretq_u8_s32(bytes), vdupq_n_u8(0x80))); }
#if defined(KS_DOT)
KS_INLINE ivec idot(ivec sum, ivec a, ivec b) { return vdotq_s32(sum, vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(b)); }
#else
/* The first pair of every four goes to the low half and the second to the high, so neighbours share a sum. */
KS_INLINE int8x16_t by_pairs(ivec x) {
    int16x8_t pairs = vreinterpretq_s16_s32(x);
    return vreinterpretq_s8_s16(vuzp1q_s16(pairs, vextq_s16(pairs, pairs, 1)));
}
KS_INLINE ivec idot(ivec sum, ivec a, ivec b) {
    int8x16_t x = by_pairs(a), y = by_pairs(b);
    return vpadalq_s16(vpadalq_s16(sum, vmull_s8(vget_low_s8(x), vget_low_s8(y))), vmull_high_s8(x, y));
}
#endif

KS_INLINE ivec ipick(ivec found, const uint8_t *table, ivec bytes, int first) {
    uint8x16_t index = vsubq_u8(vreinterpretq_u8_s32(bytes), vdupq_n_u8((uint8_t)first));
    return vreinterpretq_s32_u8(vqtbx1q_u8(vreinterpretq_u8_s32(found), vld1q_u8(table + first), index));
}
