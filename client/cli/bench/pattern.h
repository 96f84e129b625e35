/* An endless run of 64-bit words, no two alike, so that a byte in the wrong place is seen. */
#pragma once

#include "common/util.h"

/* Writes the first `size` bytes of it. */
void pattern_fill(uint8_t *data, uint64_t size);

/* Compares with the pattern from `position`, which is a multiple of 8: one word in every `stride`
 * bytes, and the end. A stride of 8 compares everything. */
bool pattern_matches(const uint8_t *data, uint64_t size, uint64_t position, uint64_t stride);

/* The numbers below `count`, shuffled the same way on every host. NULL without memory. */
uint32_t *pattern_order(uint32_t count, unsigned short seed);
