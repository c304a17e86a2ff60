/* What the processor and the operating system support, and the floating-point control register. */
#ifndef KS_CPU_H
#define KS_CPU_H

#include <stdint.h>
#if defined(_MSC_VER)
#include <intrin.h>
#endif

#if defined(__x86_64__) || defined(_M_X64)
#include <xmmintrin.h>

#if defined(_MSC_VER)
static inline void ks_cpuid(int leaf, int sub, unsigned out[4]) { __cpuidex((int *)out, leaf, sub); }
static inline uint64_t ks_saved_registers(void) { return _xgetbv(0); }
#else
#include <cpuid.h>
static inline void ks_cpuid(int leaf, int sub, unsigned out[4]) { __cpuid_count(leaf, sub, out[0], out[1], out[2], out[3]); }
static inline uint64_t ks_saved_registers(void) {
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (uint64_t)high << 32 | low;
}
#endif

static inline int ks_supports(unsigned leaf1_ecx, unsigned leaf7_ebx, unsigned state) {
    unsigned r[4];
    ks_cpuid(0, 0, r);
    if (r[0] < 7) return 0;
    ks_cpuid(1, 0, r);
    leaf1_ecx |= 1u << 27; /* OSXSAVE: xgetbv may be run */
    if ((r[2] & leaf1_ecx) != leaf1_ecx || (ks_saved_registers() & state) != state) return 0;
    ks_cpuid(7, 0, r);
    return (r[1] & leaf7_ebx) == leaf7_ebx;
}

/* FMA, POPCNT and AVX; BMI1, AVX2 and BMI2; the system saves XMM and YMM. */
static inline int cpu_has_avx2(void) { return ks_supports(1u << 12 | 1u << 23 | 1u << 28, 1u << 3 | 1u << 5 | 1u << 8, 0x6); }
#if defined(__APPLE__)
/* macOS reports the masks and ZMM as saved only once a thread has used them, so the answer would depend on what ran
   before the import. Before 12.2 it can also lose the masks on a signal. */
static inline int cpu_has_avx512(void) { return 0; }
#else
/* F, DQ, CD, BW and VL; the system saves the masks and ZMM. */
static inline int cpu_has_avx512(void) {
    return cpu_has_avx2() && ks_supports(0, 1u << 16 | 1u << 17 | 1u << 28 | 1u << 30 | 1u << 31, 0xe6);
}
#endif
static inline int cpu_has_avx512vnni(void) {
    unsigned r[4];
    ks_cpuid(7, 0, r);
    return cpu_has_avx512() && r[2] >> 11 & 1;
}
static inline int cpu_has_avxvnni(void) {
    unsigned r[4], more[4];
    ks_cpuid(7, 0, r);
    ks_cpuid(7, 1, more);
    return cpu_has_avx2() && r[0] >= 1 && more[0] >> 4 & 1;
}
static inline int cpu_has_neon(void) { return 0; }
static inline int cpu_has_neondot(void) { return 0; }

/* Inlined into a short call, the two writes to MXCSR stall a Zen 5 for 50 ns at some load addresses; apart, they do not. */
#if defined(_MSC_VER)
#define KS_APART static __declspec(noinline)
#else
#define KS_APART static __attribute__((noinline, aligned(64), unused))
#endif

/* Round to nearest, exceptions masked, denormals flushed. The status flags in the low six bits stay as they are. */
KS_APART uint64_t enter_float_mode(void) {
    unsigned saved = _mm_getcsr();
    _mm_setcsr(0x9fc0 | (saved & 0x3f));
    return saved;
}
KS_APART void leave_float_mode(uint64_t saved) { _mm_setcsr((unsigned)saved); }

#else

static inline int cpu_has_avx2(void) { return 0; }
static inline int cpu_has_avx512(void) { return 0; }
static inline int cpu_has_avx512vnni(void) { return 0; }
static inline int cpu_has_avxvnni(void) { return 0; }

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
static inline int cpu_has_neondot(void) { return getauxval(AT_HWCAP) >> 20 & 1; } /* HWCAP_ASIMDDP */
#elif defined(__aarch64__) && defined(__APPLE__)
static inline int cpu_has_neondot(void) { return 1; } /* every Mac has it */
#else
static inline int cpu_has_neondot(void) { return 0; }
#endif

#if defined(__aarch64__) || defined(_M_ARM64)
static inline int cpu_has_neon(void) { return 1; }
#if defined(_MSC_VER)
#define KS_FPCR 0x5a20 /* ARM64_FPCR of winnt.h, which may not be included yet */
static inline uint64_t ks_float_mode(void) { return (uint64_t)_ReadStatusReg(KS_FPCR); }
static inline void leave_float_mode(uint64_t saved) { _WriteStatusReg(KS_FPCR, (__int64)saved); }
#else
static inline uint64_t ks_float_mode(void) { uint64_t mode; __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); return mode; }
static inline void leave_float_mode(uint64_t saved) { __asm__ volatile("msr fpcr, %0" : : "r"(saved) : "memory"); }
#endif
/* Round to nearest, no traps, denormals flushed. */
static inline uint64_t enter_float_mode(void) {
    uint64_t saved = ks_float_mode();
    leave_float_mode(1u << 24);
    return saved;
}
#else
static inline int cpu_has_neon(void) { return 0; }
static inline uint64_t enter_float_mode(void) { return 0; }
static inline void leave_float_mode(uint64_t saved) { (void)saved; }
#endif

#endif
#endif
