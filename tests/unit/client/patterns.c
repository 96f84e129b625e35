#include "tests/unit/client/patterns.h"

#include <stdlib.h>
#include <string.h>

uint64_t next_random(uint64_t *state)
{
    *state = *state * 6364136223846793005ULL + 1442695040888963407ULL;
    return *state >> 24;
}

static uint64_t pattern_word(size_t position, uint64_t seed)
{
    return (position + (seed << 32) + seed + 1) * 0x9e3779b97f4a7c15ULL;
}

void *fill_pattern(void *data, size_t size, uint64_t seed)
{
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = pattern_word(at, seed);
        if (size - at >= 8)
            memcpy((uint8_t *)data + at, &word, 8);
        else
            memcpy((uint8_t *)data + at, &word, size - at);
    }
    return data;
}

bool has_pattern(const void *data, size_t size, uint64_t seed)
{
    void *expected = fill_pattern(malloc(size + 1), size, seed);
    bool is_equal = !size || memcmp(data, expected, size) == 0;
    free(expected);
    return is_equal;
}
