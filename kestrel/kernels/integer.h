/* The integer vocabulary, on top of the float one. integer_simd.pxd says what each word means. */
#ifndef KS_INTEGER_H
#define KS_INTEGER_H

#include <string.h>

#include "simd.h"

KS_INLINE int32_t four_bytes(const void *p) { int32_t bytes; memcpy(&bytes, p, 4); return bytes; }

#if defined(KS_AVX512)
#include "integer_avx512.h"
#elif defined(KS_AVX2)
#include "integer_avx2.h"
#elif defined(KS_NEON)
#include "integer_neon.h"
#else
#include "integer_scalar.h"
#endif

#endif
