/* Arm's MPS2 board with a Cortex-M4, as QEMU emulates it. */
#include <stdint.h>

/* The instructions that one call of `work` takes, to about 40. True only under QEMU's `-icount shift=0`. */
uint32_t board_count(void (*work)(void));
