#include "board.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define SYSTICK_CONTROL REGISTER(0xE000E010)
#define SYSTICK_RELOAD REGISTER(0xE000E014)
#define SYSTICK_VALUE REGISTER(0xE000E018)
#define COPROCESSOR_ACCESS REGISTER(0xE000ED88)

#define TOP_OF_RAM 0x20400000
#define MOST_TICKS 0xFFFFFF
#define LOOP_INSTRUCTIONS 2000000

void _start(void); /* newlib's, which prepares the C library and calls main */

static void reset(void)
{
    COPROCESSOR_ACCESS |= 0xF << 20; /* the FPU is off at first */
    __asm__ volatile("dsb\n\tisb");
    _start();
}

/* The processor reads its first stack pointer and instruction from address 0. */
__attribute__((section(".vectors"))) const struct {
    uint32_t stack;
    void (*reset)(void);
} board_vectors = {TOP_OF_RAM, reset};

static void known_loop(void)
{
    uint32_t turns = LOOP_INSTRUCTIONS / 2;
    __asm__ volatile("1: subs %0, %0, #1\n\tbne 1b" : "+r"(turns) : : "cc");
}

static uint32_t ticks(void (*work)(void))
{
    const uint32_t before = SYSTICK_VALUE;
    work();
    return (before - SYSTICK_VALUE) & MOST_TICKS; /* it counts down */
}

uint32_t board_count(void (*work)(void))
{
    SYSTICK_RELOAD = MOST_TICKS;
    SYSTICK_VALUE = 0;
    SYSTICK_CONTROL = 5; /* on, from the processor's clock */
    const uint32_t unit = ticks(known_loop);
    return (uint32_t)((uint64_t)ticks(work) * LOOP_INSTRUCTIONS / unit);
}
