typedef __m512i ivec;

enum { BYTE_PANEL_VECTORS = 4, BYTE_ACCUMULATORS = 24, DOT_OFFSET = 0 };

KS_INLINE ivec iload(const void *p) { return _mm512_loadu_si512(p); }
KS_INLINE void istore(void *p, ivec x) { _mm512_storeu_si512(p, x); }
KS_INLINE ivec isplat(int32_t x) { return _mm512_set1_epi32(x); }
KS_INLINE ivec iwiden(const uint8_t *p) { return _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)p)); }
KS_INLINE void inarrow(uint8_t *p, ivec x, int n) {
    __m128i bytes = _mm512_cvtepi32_epi8(x);
    if (n == 16) _mm_storeu_si128((__m128i *)p, bytes);
    else _mm_mask_storeu_epi8(p, first_lanes(n), bytes);
}
KS_INLINE vec ito_float(ivec x) { return _mm512_cvtepi32_ps(x); }
KS_INLINE ivec itruncate(vec x) { return _mm512_cvttps_epi32(x); }

KS_INLINE ivec iadd(ivec a, ivec b) { return _mm512_add_epi32(a, b); }
KS_INLINE ivec imul(ivec a, ivec b) { return _mm512_mullo_epi32(a, b); }
KS_INLINE ivec ihigh(ivec a, ivec b) {
    ivec even = _mm512_mul_epi32(a, b), odd = _mm512_mul_epi32(_mm512_srli_epi64(a, 32), _mm512_srli_epi64(b, 32));
    return _mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB);
}
KS_INLINE ivec ishift(ivec a, ivec counts) { return _mm512_srav_epi32(a, counts); }
KS_INLINE ivec imax(ivec a, ivec b) { return _mm512_max_epi32(a, b); }
KS_INLINE ivec imin(ivec a, ivec b) { return _mm512_min_epi32(a, b); }

KS_INLINE void istore_part(void *p, ivec x, int n) { _mm512_mask_storeu_epi8(p, ~0ull >> (64 - n), x); }
KS_INLINE ivec ibyte_max(ivec a, ivec b) { return _mm512_max_epu8(a, b); }
KS_INLINE ivec ibyte_min(ivec a, ivec b) { return _mm512_min_epu8(a, b); }
KS_INLINE void izip(ivec *x) {
    ivec low01 = _mm512_unpacklo_epi8(x[0], x[1]), high01 = _mm512_unpackhi_epi8(x[0], x[1]);
    ivec low23 = _mm512_unpacklo_epi8(x[2], x[3]), high23 = _mm512_unpackhi_epi8(x[2], x[3]);
    x[0] = _mm512_unpacklo_epi16(low01, low23), x[1] = _mm512_unpackhi_epi16(low01, low23);
    x[2] = _mm512_unpacklo_epi16(high01, high23), x[3] = _mm512_unpackhi_epi16(high01, high23);
}
KS_INLINE ivec ipack(const ivec *x) {
    return _mm512_packus_epi16(_mm512_packs_epi32(x[0], x[1]), _mm512_packs_epi32(x[2], x[3]));
}

KS_INLINE ivec ioffset(ivec bytes) { return bytes; }
KS_INLINE ivec idot(ivec sum, ivec a, ivec b) { return _mm512_dpbusd_epi32(sum, a, b); }

KS_INLINE ivec ipick(ivec found, const uint8_t *table, ivec bytes, int first) {
    ivec index = _mm512_adds_epu8(_mm512_sub_epi8(bytes, _mm512_set1_epi8((char)first)), _mm512_set1_epi8(0x70));
    ivec sixteen = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)(table + first)));
    return _mm512_or_si512(found, _mm512_shuffle_epi8(sixteen, index));
}
