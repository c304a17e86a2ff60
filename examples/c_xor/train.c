/* Learns XOR by backpropagation, in an arena whose size is known when this compiles. export.py writes the header. */
#include <stdio.h>

#define XOR_IMPLEMENTATION
#include "xor.h"

static const float inputs[4][XOR_INPUT_SIZE] = {{0, 0}, {0, 1}, {1, 0}, {1, 1}};
static const float targets[4][XOR_OUTPUT_SIZE] = {{0}, {1}, {1}, {0}};
static float arena[XOR_ARENA_BYTES / sizeof(float)];

int main(void)
{
    xor_init(arena);
    for (int epoch = 0; epoch <= 10000; epoch++) {
        float cost = 0;
        for (int i = 0; i < 4; i++)
            cost += xor_train_step(inputs[i], targets[i], 1.0f, arena) / 4;
        if (epoch % 2000 == 0)
            printf("epoch %5d: cost %.6f\n", epoch, cost);
    }
    for (int i = 0; i < 4; i++) {
        float output[XOR_OUTPUT_SIZE];
        xor_predict(inputs[i], output, arena);
        printf("%.0f xor %.0f = %.3f\n", inputs[i][0], inputs[i][1], output[0]);
    }
    return 0;
}
