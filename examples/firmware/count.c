/* Prints the instructions that one prediction takes, once the self-test has passed. The model is linked in. */
#include <stdio.h>

#include "board.h"
#include "model.h"

static uint32_t arena[MODEL_ARENA_BYTES / sizeof(uint32_t)];
static int8_t input[MODEL_INPUT_SIZE], output[MODEL_OUTPUT_SIZE];

static void predict(void)
{
    model_predict_int8(input, output, arena);
}

int main(void)
{
    if (model_self_test(arena)) {
        puts("the self-test failed");
        return 1;
    }
    for (int i = 0; i < MODEL_INPUT_SIZE; i++)
        input[i] = (int8_t)(i * 37 % 256 - 128);
    printf("%lu %d\n", (unsigned long)board_count(predict), MODEL_ARENA_BYTES);
    return 0;
}
