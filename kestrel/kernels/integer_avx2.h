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

KS_INLINE void istore_part(void *p, ivec x, int n) { memcpy(p, &x, (size_t)n); }
KS_INLINE ivec ibyte_max(ivec a, ivec b) { return _mm256_max_epu8(a, b); }
KS_INLINE ivec ibyte_min(ivec a, ivec b) { return _mm256_min_epu8(a, b); }
KS_INLINE void izip(ivec *x) {
    ivec low01 = _mm256_unpacklo_epi8(x[0], x[1]), high01 = _mm256_unpackhi_epi8(x[0], x[1]);
    ivec low23 = _mm256_unpacklo_epi8(x[2], x[3]), high23 = _mm256_unpackhi_epi8(x[2], x[3]);
    x[0] = _mm256_unpacklo_epi16(low01, low23), x[1] = _mm256_unpackhi_epi16(low01, low23);
    x[2] = _mm256_unpacklo_epi16(high01, high23), x[3] = _mm256_unpackhi_epi16(high01, high23);
}
KS_INLINE ivec ipack(const ivec *x) {
    return _mm256_packus_epi16(_mm256_packs_epi32(x[0], x[1]), _mm256_packs_epi32(x[2], x[3]));
}

KS_INLINE ivec ioffset(ivec bytes) { return bytes; }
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
