/* How a transfer that is staged through host memory is cut into slices, at either end. */
#pragma once

#include <stdint.h>

/* The first slice's trip and the last one's copy overlap nothing, so there should be many. */
#define GPU_SLICES_LEAST 16

/* `least` times a power of two, because memory of equal sizes is reused. */
static inline uint64_t gpu_slice_size(uint64_t bytes, uint64_t least, uint64_t most)
{
    uint64_t size = least;
    while (size < most && 2 * size <= bytes / GPU_SLICES_LEAST)
        size *= 2;
    return size;
}
