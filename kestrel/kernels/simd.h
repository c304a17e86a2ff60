/* The vector vocabulary for the instruction set that the build names. simd.pxd says what each word means. */
#ifndef KS_SIMD_H
#define KS_SIMD_H

#include <stdint.h>

/* Kernels take their tile sizes as arguments and are called with literals, so they must be inlined to unroll. */
#undef CYTHON_INLINE
#if defined(_MSC_VER)
#include <intrin.h>
#define CYTHON_INLINE __forceinline
#else
#define CYTHON_INLINE inline __attribute__((always_inline))
#endif
#define KS_INLINE static CYTHON_INLINE

#if defined(KS_AVX512)
#include "simd_avx512.h"
#elif defined(KS_AVX2)
#include "simd_avx2.h"
#elif defined(KS_NEON)
#include "simd_neon.h"
#else
#include "simd_scalar.h"
#endif

#if defined(_MSC_VER)
KS_INLINE int lowest_bit(uint64_t bits) { unsigned long i; _BitScanForward64(&i, bits); return (int)i; }
#if defined(_M_X64)
KS_INLINE void prefetch(const void *p) { _mm_prefetch((const char *)p, _MM_HINT_T0); }
KS_INLINE void prefetch_far(const void *p) { _mm_prefetch((const char *)p, _MM_HINT_T1); }
#else
KS_INLINE void prefetch(const void *p) { __prefetch(p); }
KS_INLINE void prefetch_far(const void *p) { __prefetch(p); }
#endif
#else
KS_INLINE int lowest_bit(uint64_t bits) { return __builtin_ctzll(bits); }
KS_INLINE void prefetch(const void *p) { __builtin_prefetch(p, 0, 3); }
KS_INLINE void prefetch_far(const void *p) { __builtin_prefetch(p, 0, 2); }
#endif

#endif
