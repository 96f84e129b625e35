/* Passes over memory with the widest vectors that the processor has. Any thread, with no lock. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define SCAN_LINE 64 /* bytes for each mask */

struct scanner {
    /* Gives each of `lines` a mask, with a bit for each byte that differs. */
    void (*compare)(const uint8_t *a, const uint8_t *b, size_t lines, uint64_t *masks);
    uint64_t (*hash)(const uint8_t *data, size_t size); /* XXH3 */
};

const struct scanner *scanner_best(void);

extern const struct scanner plain_scanner;
extern const struct scanner avx2_scanner; /* only on x86-64 */

/* The mask of at most one line. */
uint64_t scan_bytes(const uint8_t *a, const uint8_t *b, size_t size);
