/* Sequentially consistent atomics, ways to wait, and a clock. Threads and semaphores come from Python's C API. */
#ifndef KS_THREADS_H
#define KS_THREADS_H

#include <stdint.h>

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#define NOMINMAX
#define NOGDI
#include <windows.h>
static inline void yield_core(void) { SwitchToThread(); }
static inline void sleep_briefly(void) { Sleep(1); }
static inline double clock_seconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}
#else
#include <sched.h>
#include <time.h>
static inline void yield_core(void) { sched_yield(); }
static inline void sleep_briefly(void) { struct timespec span = {0, 50000}; nanosleep(&span, 0); }
static inline double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
#endif

#if defined(_MSC_VER)
static inline int64_t shared_load(int64_t *p) { return ReadAcquire64(p); }
static inline int64_t shared_add(int64_t *p, int64_t n) { return InterlockedExchangeAdd64(p, n); }
static inline int64_t shared_swap(int64_t *p, int64_t n) { return InterlockedExchange64(p, n); }
static inline void spin_once(void) { YieldProcessor(); }
#else
static inline int64_t shared_load(int64_t *p) { return __atomic_load_n(p, __ATOMIC_SEQ_CST); }
static inline int64_t shared_add(int64_t *p, int64_t n) { return __atomic_fetch_add(p, n, __ATOMIC_SEQ_CST); }
static inline int64_t shared_swap(int64_t *p, int64_t n) { return __atomic_exchange_n(p, n, __ATOMIC_SEQ_CST); }
static inline void spin_once(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
#endif

#endif
