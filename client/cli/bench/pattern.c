#include "client/cli/bench/pattern.h"

#include <endian.h>
#include <stdlib.h>

#define WORD sizeof(uint64_t)

/* An odd factor keeps them distinct, and a large one changes every byte from word to word. */
static uint64_t word_at(uint64_t position)
{
    return htole64((position / WORD + 1) * 0x9E3779B97F4A7C15ULL);
}

void pattern_fill(uint8_t *data, uint64_t size)
{
    uint64_t at = 0;
    for (; at + WORD <= size; at += WORD)
        memcpy(data + at, &(uint64_t){word_at(at)}, WORD);
    memcpy(data + at, &(uint64_t){word_at(at)}, size - at);
}

static uint64_t difference_at(const uint8_t *data, uint64_t at, uint64_t position)
{
    uint64_t word;
    memcpy(&word, data + at, WORD);
    return word ^ word_at(position + at);
}

bool pattern_matches(const uint8_t *data, uint64_t size, uint64_t position, uint64_t stride)
{
    uint64_t whole = size - size % WORD;
    uint64_t difference = whole ? difference_at(data, whole - WORD, position) : 0;
    for (uint64_t at = 0; at < whole; at += stride)
        difference |= difference_at(data, at, position);
    return difference == 0 &&
           memcmp(data + whole, &(uint64_t){word_at(position + whole)}, size - whole) == 0;
}

uint32_t *pattern_order(uint32_t count, unsigned short seed)
{
    uint32_t *order = calloc(count, sizeof(*order));
    unsigned short state[3] = {seed};
    for (uint32_t i = 0; order && i < count; i++) {
        uint32_t other = (uint32_t)nrand48(state) % (i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}
