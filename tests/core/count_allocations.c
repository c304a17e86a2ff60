/* Preloaded into Python, this counts every thread's calls to glibc's allocator and to mmap. */
#define _GNU_SOURCE
#include <errno.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

long allocations;

static void *counted(void *block) {
    __atomic_fetch_add(&allocations, 1, __ATOMIC_RELAXED);
    return block;
}

void *malloc(size_t size) { return counted(__libc_malloc(size)); }
void *calloc(size_t count, size_t size) { return counted(__libc_calloc(count, size)); }
void *realloc(void *block, size_t size) { return counted(__libc_realloc(block, size)); }
void *memalign(size_t alignment, size_t size) { return counted(__libc_memalign(alignment, size)); }
void *aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }
int posix_memalign(void **block, size_t alignment, size_t size) {
    return (*block = memalign(alignment, size)) ? 0 : ENOMEM;
}
void *mmap64(void *at, size_t size, int protection, int flags, int file, off_t offset) {
    return counted((void *)syscall(SYS_mmap, at, size, protection, flags, file, offset));
}
void *mmap(void *, size_t, int, int, int, off_t) __attribute__((alias("mmap64")));
