/* Classifies handwritten digits with an int8 network, and no floating point. digits.py writes the two headers. */
#include <stdio.h>

#include "board.h"
#include "images.h"

#define MODEL_IMPLEMENTATION
#define MODEL_NO_FLOAT
#include "model.h"

static uint32_t arena[MODEL_ARENA_BYTES / sizeof(uint32_t)];
static const int8_t *image;
static int digit;

static void classify(void)
{
    int8_t scores[MODEL_OUTPUT_SIZE];
    model_predict_int8(image, scores, arena);
    digit = 0;
    for (int i = 1; i < MODEL_OUTPUT_SIZE; i++)
        if (scores[i] > scores[digit])
            digit = i;
}

int main(void)
{
    if (model_self_test(arena)) {
        puts("the self-test failed");
        return 1;
    }
    int right = 0;
    printf("digits: ");
    for (int i = 0; i < IMAGE_COUNT; i++) {
        image = images[i];
        classify();
        putchar('0' + digit);
        right += digit == labels[i];
    }
    printf("\n%d of %d right\n", right, IMAGE_COUNT);
    printf("%lu instructions an image, in an arena of %d bytes\n", (unsigned long)board_count(classify),
           MODEL_ARENA_BYTES);
    return 0;
}
