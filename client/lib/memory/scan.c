#include "client/lib/memory/scan.h"

#include "client/lib/base/hash.h"

#include <string.h>

#ifdef __aarch64__
#include <arm_neon.h>
#endif

uint64_t scan_bytes(const uint8_t *a, const uint8_t *b, size_t size)
{
    uint64_t mask = 0;
    for (size_t i = 0; i < size; i++)
        mask |= (uint64_t)(a[i] != b[i]) << i;
    return mask;
}

static void compare_plainly(const uint8_t *a, const uint8_t *b, size_t lines, uint64_t *masks)
{
    for (size_t i = 0; i < lines; i++, a += SCAN_LINE, b += SCAN_LINE)
        masks[i] = memcmp(a, b, SCAN_LINE) ? scan_bytes(a, b, SCAN_LINE) : 0;
}

static uint64_t hash(const uint8_t *data, size_t size)
{
    return XXH3_64bits(data, size);
}

const struct scanner plain_scanner = {compare_plainly, hash};

#ifdef __aarch64__
/* NEON cannot gather a vector's top bits. So each byte gets its own bit, and neighbours are added.
 */
static void compare_with_neon(const uint8_t *a, const uint8_t *b, size_t lines, uint64_t *masks)
{
    const uint8x16_t bits = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    for (size_t i = 0; i < lines; i++) {
        uint8x16_t parts[4];
        for (size_t j = 0; j < 4; j++, a += 16, b += 16)
            parts[j] = vbicq_u8(bits, vceqq_u8(vld1q_u8(a), vld1q_u8(b)));
        uint8x16_t sums = vpaddq_u8(vpaddq_u8(parts[0], parts[1]), vpaddq_u8(parts[2], parts[3]));
        masks[i] = vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
    }
}
#endif

const struct scanner *scanner_best(void)
{
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx2") ? &avx2_scanner : &plain_scanner;
#elif defined(__aarch64__)
    static const struct scanner neon_scanner = {compare_with_neon, hash};
    return &neon_scanner;
#else
    return &plain_scanner;
#endif
}
