typedef __m256i ivec;

#if defined(KS_DOT)
enum { BYTE_PANEL_VECTORS = 2, BYTE_ACCUMULATORS = 12, DOT_OFFSET = 0 };
#else
/* Splitting the operands into even and odd bytes takes four more registers. */
enum { BYTE_PANEL_VECTORS = 2, BYTE_ACCUMULATORS = 8, DOT_OFFSET = 0 };
#endif

KS_INLINE ivec iload(const void *p) { return _mm256_loadu_si256((const ivec *)p); }
KS_INLINE void istore(void *p, ivec x) { _mm256_storeu_si256((ivec *)p, x); }
KS_INLINE ivec isplat(int32_t x) { return _mm256_set1_epi32(x); }
KS_INLINE ivec iwiden(const uint8_t *p) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)p)); }
KS_INLINE ivec iwiden_signed(const int8_t *p) { return _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p)); }
KS_INLINE void inarrow(uint8_t *p, ivec x, int n) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    int64_t bytes = _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts));
    memcpy(p, &bytes, (size_t)n);
}
KS_INLINE vec ito_float(ivec x) { return _mm256_cvtepi32_ps(x); }
KS_INLINE ivec itruncate(vec x) { return _mm256_cvttps_epi32(x); }

KS_INLINE ivec iadd(ivec a, ivec b) { return _mm256_add_epi32(a, b); }
KS_INLINE ivec imul(ivec a, ivec b) { return _mm256_mullo_epi32(a, b); }
KS_INLINE ivec ihigh(ivec a, ivec b) {
    ivec even = _mm256_mul_epi32(a, b), odd = _mm256_mul_epi32(_mm256_srli_epi64(a, 32), _mm256_srli_epi64(b, 32));
    return _mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xaa);
}
KS_INLINE ivec ishift(ivec a, ivec counts) { return _mm256_srav_epi32(a, counts); }
KS_INLINE ivec imax(ivec a, ivec b) { return _mm256_max_epi32(a, b); }
KS_INLINE ivec imin(ivec a, ivec b) { return _mm256_min_epi32(a, b); }
KS_INLINE ivec iadd_product(ivec sum, ivec byte, ivec weight) { return iadd(sum, _mm256_madd_epi16(byte, weight)); }

KS_INLINE ivec ibroadcast(const uint8_t *p) { return isplat(four_bytes(p)); }
#if defined(KS_DOT)
KS_INLINE ivec idot(ivec sum, ivec a, ivec b) { return _mm256_dpbusd_avx_epi32(sum, a, b); }
#else
/* Through 16-bit operands, since the instruction that multiplies bytes saturates. */
KS_INLINE ivec idot(ivec sum, ivec a, ivec b) {
    ivec even = _mm256_madd_epi16(_mm256_and_si256(a, _mm256_set1_epi16(0xff)),
                                  _mm256_srai_epi16(_mm256_slli_epi16(b, 8), 8));
    return iadd(iadd(sum, even), _mm256_madd_epi16(_mm256_srli_epi16(a, 8), _mm256_srai_epi16(b, 8)));
}
#endif

KS_INLINE ivec ipick(ivec found, const uint8_t *table, ivec bytes, int first) {
    ivec index = _mm256_adds_epu8(_mm256_sub_epi8(bytes, _mm256_set1_epi8((char)first)), _mm256_set1_epi8(0x70));
    ivec sixteen = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(table + first)));
    return _mm256_or_si256(found, _mm256_shuffle_epi8(sixteen, index));
}
