/* Small things that every part needs. */
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/param.h> /* MIN, MAX */
#include <time.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

#define KIB 1024ULL
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)

/* Times and durations are int64_t nanoseconds. */
#define MICROSECOND 1000LL
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)
/* Longer durations are cut to this, so adding one to a time cannot overflow. */
#define DURATION_MAX (SECOND * 3600 * 24 * 365 * 10)

/* Checks our own bookkeeping in test builds. Never for input: a release build must not abort. */
#ifdef TENSORD_AUDIT
#define AUDIT(condition) assert(condition)
#else
#define AUDIT(condition) ((void)sizeof(!(condition)))
#endif

/* Borrowed bytes, with no terminator. */
struct bytes {
    const uint8_t *data;
    size_t size;
};

/* The arguments for "%.*s". */
#define BYTES_FORMAT(value) (int)(value).size, (value).size ? (const char *)(value).data : ""

static inline struct bytes bytes_of_string(const char *text)
{
    return (struct bytes){(const uint8_t *)text, text ? strlen(text) : 0};
}

static inline bool bytes_equal(struct bytes a, struct bytes b)
{
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

/* As memcmp, and a prefix comes before what extends it. */
static inline int bytes_compare(struct bytes a, struct bytes b)
{
    size_t common = MIN(a.size, b.size);
    int order = common ? memcmp(a.data, b.data, common) : 0;
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

static inline bool bytes_start_with(struct bytes whole, struct bytes prefix)
{
    return whole.size >= prefix.size &&
           bytes_equal((struct bytes){whole.data, prefix.size}, prefix);
}

/* For hot paths. A division takes up to 90 cycles, and most sizes are powers of two. */
static inline uint64_t quick_quotient(uint64_t dividend, uint64_t divisor)
{
    return divisor & (divisor - 1) ? dividend / divisor : dividend >> __builtin_ctzll(divisor);
}

static inline int64_t monotonic_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}
