/* Only this file is built with -mavx2, which also chooses xxHash's form. */
#include "client/lib/memory/scan.h"

#ifdef __AVX2__
#include "client/lib/base/hash.h"

#include <immintrin.h>

static uint64_t equal_bytes(const uint8_t *a, const uint8_t *b)
{
    return (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256((const void *)a),
                                                            _mm256_loadu_si256((const void *)b)));
}

static void compare(const uint8_t *a, const uint8_t *b, size_t lines, uint64_t *masks)
{
    for (size_t i = 0; i < lines; i++, a += SCAN_LINE, b += SCAN_LINE)
        masks[i] = ~(equal_bytes(a, b) | equal_bytes(a + 32, b + 32) << 32);
}

static uint64_t hash(const uint8_t *data, size_t size)
{
    return XXH3_64bits(data, size);
}

const struct scanner avx2_scanner = {compare, hash};
#endif
