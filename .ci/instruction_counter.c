/* A qemu plugin for aarch64 programs. It counts the first thread's instructions, and each time the program calls
   getppid it writes the count so far to the file that INSTRUCTION_COUNT_FILE names.
   Debian ships no qemu-plugin.h, so this declares the parts of version 1 of the interface (qemu 6 to 8) that it uses. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

typedef uint64_t word;
struct block;
void qemu_plugin_register_vcpu_tb_trans_cb(word id, void (*)(word, struct block *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct block *, void (*)(unsigned, void *), int flags, void *data);
void qemu_plugin_register_vcpu_syscall_ret_cb(word id, void (*)(word, unsigned, int64_t, int64_t));
size_t qemu_plugin_tb_n_insns(const struct block *);

int qemu_plugin_version = 1;

enum { GETPPID = 173 };
static uint64_t count;

static void executed(unsigned thread, void *length) {
    if (thread == 0) count += (uintptr_t)length;
}

static void translated(word id, struct block *block) {
    qemu_plugin_register_vcpu_tb_exec_cb(block, executed, 0, (void *)qemu_plugin_tb_n_insns(block));
}

static void returned(word id, unsigned thread, int64_t call, int64_t result) {
    if (call != GETPPID) return;
    FILE *file = fopen(getenv("INSTRUCTION_COUNT_FILE"), "w");
    if (!file) abort();
    fprintf(file, "%" PRIu64, count);
    fclose(file);
}

int qemu_plugin_install(word id, const void *info, int argc, char **argv) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
    qemu_plugin_register_vcpu_syscall_ret_cb(id, returned);
    return 0;
}
