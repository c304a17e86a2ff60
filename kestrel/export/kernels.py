"""The C that is written by hand. A header holds only the pieces that its steps call.

Here and in all generated text, `$` stands for the model's name and an underscore, and `@` for the same in capitals.
"""

import textwrap

from kestrel.export.fusion import TILE_COLUMNS, TILE_DEPTH

# An elementwise op with a formula in the op table needs no line here.
PRIMITIVES = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "power": "powf({0}, {1})",
    "greater": "{0} > {1} ? 1.0f : 0.0f",
    "equal": "{0} == {1} ? 1.0f : 0.0f",
    "keep": "{1} <= 0.0f ? 0.0f : {0}",
    "drop": "{1} > 0.0f ? 0.0f : {0}",
    **{op: op + "f({0})" for op in ("sqrt", "exp", "expm1", "log", "log1p", "erf")},
    "tanh": "$tanh({0})",
    "to_float": "(float){0}",
    "quantize": "$quantize({0}, {factor}, {offset})",
    "dequantize": "(float)({0} - {zero_point}) * {scale}",
    "lookup": "{table}[{0}]",
    "to_signed": "(int8_t)({0} - 128)",
    "to_unsigned": "(uint8_t)({0} + 128)",
    "widen": "{0}",
    "integer_add": (
        "$clamp(({0} * (int32_t){multipliers[0]} + {1} * (int32_t){multipliers[1]} + {offset}) >> {shift}, "
        "{low}, {high})"
    ),
    "requantize": "$clamp($rescale({0} + (uint32_t){1}, {2}, {3}, {zero_point}), {low}, {high})",
}

PRELUDE = """\
/* A step is never inlined: the arena holds values of several types in turn, and its accesses must stay in order. */
#if defined(__GNUC__)
#define @STEP static __attribute__((noinline))
#define @INLINE static inline __attribute__((always_inline))
#elif defined(_MSC_VER)
#define @STEP static __declspec(noinline)
#define @INLINE static __forceinline
#else
#define @STEP static
#define @INLINE static inline
#endif

#if defined(__GNUC__) || defined(_MSC_VER)
#define @RESTRICT __restrict
#elif defined(__cplusplus)
#define @RESTRICT
#else
#define @RESTRICT restrict
#endif

/* Sums stay in registers only if their loop is unrolled. GCC must vectorise a loop over lanes before it does that. */
#if defined(__GNUC__) && __GNUC__ >= 8 && !defined(__clang__)
#define @UNROLL _Pragma("GCC unroll 32")
#if defined(__SSE2__) || defined(__ARM_NEON)
#define @LANES _Pragma("GCC unroll 4")
#else
#define @LANES @UNROLL
#endif
#else
#define @UNROLL
#define @LANES
#endif
"""


FLOAT_PRELUDE = """\
#if defined(__FAST_MATH__) || defined(_M_FP_FAST) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "Fast maths loses NaNs and changes roundings. Compile the file that defines @IMPLEMENTATION with -fno-fast-math."
#endif

#include <math.h>

"""


def _tile_macro() -> str:
    """SXTB16 takes a word's bytes 0 and 2, and then 1 and 3, and those must meet neighbouring elements of a patch."""
    names = [[f"{column}{k}" for k in range(TILE_DEPTH)] for column in "abcd"[:TILE_COLUMNS]]
    listed = [name for column in names for name in column]
    reordered = [column[k + i] for k in range(0, TILE_DEPTH, 4) for column in names for i in (0, 2, 1, 3)]
    lines = textwrap.wrap(f"#define @TILE({', '.join(listed)})", 100) + textwrap.wrap(", ".join(reordered), 100)
    return " \\\n    ".join(lines)


_DOT = r"""/* Four columns' sums over a patch. A tile holds eight weights of each column. `depth` is a multiple of 8. */
#if defined(__GNUC__) && defined(__ARM_FEATURE_DSP) && defined(__thumb2__) && !defined(__ARM_BIG_ENDIAN)
#define @ALIGNED __attribute__((aligned(4)))
/* In the order that SXTB16 unpacks them. */
TILE_MACRO
#define @COLUMN(sum, w) \
    "sxtb16 %[even], %[" w "]\n\t" \
    "sxtb16 %[" w "], %[" w "], ror #8\n\t" \
    "smlad %[" sum "], %[even], %[x0], %[" sum "]\n\t" \
    "smlad %[" sum "], %[" w "], %[x1], %[" sum "]\n\t"
#define @HALF_TILE \
    "ldrd %[x0], %[x1], [%[patch]], #8\n\t" \
    "ldrd %[w0], %[w1], [%[tiles]], #8\n\t" @COLUMN("a", "w0") @COLUMN("b", "w1") \
    "ldrd %[w0], %[w1], [%[tiles]], #8\n\t" @COLUMN("c", "w0") @COLUMN("d", "w1")

@INLINE void $dot(uint32_t *sums, const int16_t *patch, const int8_t *tiles, ptrdiff_t depth)
{
    uint32_t a = 0, b = 0, c = 0, d = 0, x0, x1, w0, w1, even;
    /* Unless it is volatile, GCC may move it out of a loop in which only the patch's contents change. */
    __asm__ __volatile__(
            "1:\n\t" @HALF_TILE @HALF_TILE "subs %[depth], %[depth], #8\n\tbne 1b"
            : [a] "+r"(a), [b] "+r"(b), [c] "+r"(c), [d] "+r"(d), [patch] "+r"(patch), [tiles] "+r"(tiles),
              [depth] "+r"(depth), [x0] "=&r"(x0), [x1] "=&r"(x1), [w0] "=&r"(w0), [w1] "=&r"(w1), [even] "=&r"(even)
            :
            : "cc", "memory");
    sums[0] = a, sums[1] = b, sums[2] = c, sums[3] = d;
}
#else
#define @ALIGNED
#define @TILE(...) __VA_ARGS__

static void $dot(uint32_t *@RESTRICT sums, const int16_t *patch, const int8_t *tiles, ptrdiff_t depth)
{
#if defined(__SSE2__) || defined(__ARM_NEON)
    uint32_t lanes[32] = {0};
    for (ptrdiff_t k = 0; k < depth; k += 8) {
        int16_t repeated[32];
        @UNROLL for (int j = 0; j < 4; j++)
            for (int i = 0; i < 8; i++)
                repeated[8 * j + i] = patch[k + i];
        @LANES for (int i = 0; i < 32; i++)
            lanes[i] += (uint32_t)(int16_t)(repeated[i] * tiles[4 * k + i]); /* 255 * -128 fits */
    }
    for (int j = 0; j < 4; j++) {
        sums[j] = 0;
        for (int i = 0; i < 8; i++)
            sums[j] += lanes[8 * j + i];
    }
#else
    uint32_t a = 0, b = 0, c = 0, d = 0;
    for (const int16_t *end = patch + depth; patch != end; patch += 8, tiles += 32)
        for (int i = 0; i < 8; i++) {
            a += (uint32_t)(patch[i] * tiles[i]);
            b += (uint32_t)(patch[i] * tiles[i + 8]);
            c += (uint32_t)(patch[i] * tiles[i + 16]);
            d += (uint32_t)(patch[i] * tiles[i + 24]);
        }
    sums[0] = a, sums[1] = b, sums[2] = c, sums[3] = d;
#endif
}
#endif
""".replace("TILE_MACRO", _tile_macro())

KERNELS = {
    "dot": _DOT,
    "clamp": """\
@INLINE uint8_t $clamp(int32_t level, int32_t low, int32_t high)
{
    level = level < low ? low : level;
    return (uint8_t)(level > high ? high : level);
}
""",
    "rescale": """\
/* zero_point + sum * multiplier / 2^(33 + shift), with halves rounded up. */
@INLINE int32_t $rescale(uint32_t sum, int32_t multiplier, int shift, int32_t zero_point)
{
    const int32_t high = (int32_t)(((int64_t)(int32_t)sum * multiplier) >> 32);
    return ((high >> shift) + 2 * zero_point + 1) >> 1;
}
""",
    "quantize": """\
/* A NaN becomes 0. */
@INLINE uint8_t $quantize(float x, float factor, float offset)
{
    volatile float scaled = x * factor; /* rounded here: a fused multiply-add would give other levels */
    const float level = scaled + offset;
    return (uint8_t)(level > 0.0f ? (level < 255.0f ? level : 255.0f) : 0.0f);
}
""",
    "tanh": """\
/* A rational function within a few rounding steps of tanh, and several times as fast as libm's. A NaN stays one. */
@INLINE float $tanh(float x)
{
    x = x < -9.5f ? -9.5f : x > 9.5f ? 9.5f : x;
    const float t = x * x;
    const float p = 1.0f + t * (0.133797114f + t * (0.00349402673f + t * (2.05833526e-05f + t * 1.33188977e-08f)));
    const float q = 1.0f + t * (0.467130266f + t * (0.0258710435f + t * (0.000328308001f + t * 7.76194708e-07f)));
    const float y = x * p / q;
    return y < -1.0f ? -1.0f : y > 1.0f ? 1.0f : y;
}
""",
    "larger": """\
/* A NaN wins. */
@INLINE float $larger(float a, float b)
{
    return b > a || b != b ? b : a;
}
""",
    "argmax": """\
/* The first largest element, or the first NaN. */
static void $argmax(int32_t *out, const float *x, ptrdiff_t count)
{
    ptrdiff_t best = 0;
    for (ptrdiff_t i = 1; i < count && x[best] == x[best]; i++)
        if (!(x[i] <= x[best]))
            best = i;
    *out = (int32_t)best;
}
""",
    "softmax": """\
static void $softmax(float *out, const float *x, ptrdiff_t count)
{
    float largest = x[0], total = 0.0f, lost = 0.0f;
    for (ptrdiff_t i = 1; i < count; i++)
        largest = $larger(largest, x[i]);
    for (ptrdiff_t i = 0; i < count; i++) {
        out[i] = expf(x[i] - largest);
        $accumulate(&total, &lost, out[i]);
    }
    for (ptrdiff_t i = 0; i < count; i++)
        out[i] /= total;
}
""",
    "log_softmax": """\
static void $log_softmax(float *out, const float *x, ptrdiff_t count)
{
    float largest = x[0], total = 0.0f, lost = 0.0f;
    for (ptrdiff_t i = 1; i < count; i++)
        largest = $larger(largest, x[i]);
    for (ptrdiff_t i = 0; i < count; i++)
        $accumulate(&total, &lost, expf(x[i] - largest));
    total = logf(total);
    for (ptrdiff_t i = 0; i < count; i++)
        out[i] = x[i] - largest - total;
}
""",
    "accumulate": """\
/* Kahan's summation, whose error does not grow with the number of terms. */
@INLINE void $accumulate(float *total, float *lost, float x)
{
    const float term = x - *lost, next = *total + term;
    *lost = next - next == 0.0f ? (next - *total) - term : 0.0f; /* an infinity stays one */
    *total = next;
}
""",
    "integer_softmax": """\
/* powers[d] is the exponential of a level that lies d below the largest, and `one` the level of a certainty. */
static void $integer_softmax(uint8_t *out, const uint8_t *x, ptrdiff_t count, const int32_t *powers, uint32_t one)
{
    uint8_t largest = 0;
    uint32_t total = 0;
    for (ptrdiff_t i = 0; i < count; i++)
        largest = x[i] > largest ? x[i] : largest;
    for (ptrdiff_t i = 0; i < count; i++)
        total += (uint32_t)powers[largest - x[i]];
    for (ptrdiff_t i = 0; i < count; i++)
        out[i] = $clamp((int32_t)(((uint32_t)powers[largest - x[i]] * one + total / 2) / total), 0, 255);
}
""",
    "close": """\
static int $close(float got, float expected, float tolerance)
{
    return got == expected || fabsf(got - expected) <= tolerance || (got != got && expected != expected);
}
""",
}
