/* Seeded numbers and bytes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

uint64_t next_random(uint64_t *state);

/* Bytes that depend on the seed and their position. */
void *fill_pattern(void *data, size_t size, uint64_t seed);
bool has_pattern(const void *data, size_t size, uint64_t seed);
