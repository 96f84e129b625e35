/* Moves bytes between the caller's memory and a stage. */
#include "client/lib/base/hash.h"
#include "client/lib/memory/layout.h"
#include "client/lib/memory/parallel.h"
#include "client/lib/memory/spans.h"

#include <stdatomic.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define CHUNK_BYTES MIB
#define UNCACHED_FROM (16 * MIB) /* a copy this large would only empty the cache */
#define CACHE_LINE ((size_t)64)
#define PAGE_BYTES (4 * KIB)
#define PAGES_AT_ONCE_BYTES (4 * PAGE_BYTES)

struct copy_job {
    const struct layout *layout;
    uint64_t end; /* in the stage */
    bool is_inward;
    _Atomic uint64_t next;
};

#ifdef __SSE2__
/* A store that passes the cache by saves reading the destination first. */
static inline void stream_line(uint8_t *to, const uint8_t *from, size_t prefetch_distance)
{
    const __m128i *source = (const void *)from;
    __m128i *target = (void *)to;
    __builtin_prefetch(from + prefetch_distance, 0, 2);
    __m128i a = _mm_loadu_si128(source);
    __m128i b = _mm_loadu_si128(source + 1);
    __m128i c = _mm_loadu_si128(source + 2);
    __m128i d = _mm_loadu_si128(source + 3);
    _mm_stream_si128(target, a);
    _mm_stream_si128(target + 1, b);
    _mm_stream_si128(target + 2, c);
    _mm_stream_si128(target + 3, d);
}

/* Intel's processors prefetch within a page, so several pages at once keep more reads in flight. On
 * AMD's this is four times slower than one page at a time, if both buffers are aligned alike. */
static void stream_pages(uint8_t *to, const uint8_t *from)
{
    for (size_t column = 0; column < PAGE_BYTES; column += 2 * CACHE_LINE) {
        for (size_t at = column; at < PAGES_AT_ONCE_BYTES; at += PAGE_BYTES) {
            stream_line(to + at, from + at, PAGES_AT_ONCE_BYTES);
            stream_line(to + at + CACHE_LINE, from + at + CACHE_LINE, PAGES_AT_ONCE_BYTES);
        }
    }
}
#endif

static void copy_uncached(uint8_t *to, const uint8_t *from, size_t size)
{
    size_t at = 0;
#ifdef __SSE2__
    if (size >= KIB) {
        at = -(uintptr_t)to % CACHE_LINE;
        memcpy(to, from, at);
        bool interleaves = __builtin_cpu_is("intel");
        for (; interleaves && at + PAGES_AT_ONCE_BYTES <= size; at += PAGES_AT_ONCE_BYTES)
            stream_pages(to + at, from + at);
        for (; at + CACHE_LINE <= size; at += CACHE_LINE)
            stream_line(to + at, from + at, KIB);
    }
#endif
    memcpy(to + at, from + at, size - at);
}

/* Copies the part of a staged segment that lies between two offsets of the stage. */
static void copy_segment(const struct copy_job *job, const struct segment *segment, uint64_t start,
                         uint64_t end)
{
    uint8_t *stage = job->layout->stage->data;
    if (!segment->range.base) {
        if (job->is_inward)
            memset(stage + start, 0, end - start);
        return;
    }
    uint64_t length = segment->range.length;
    uint64_t number = (start - segment->stage_offset) / length;
    uint64_t inside = (start - segment->stage_offset) % length;
    for (; start < end; number++, inside = 0) {
        uint8_t *piece = range_piece(&segment->range, number) + inside;
        size_t size = MIN(length - inside, end - start);
        uint8_t *to = job->is_inward ? stage + start : piece;
        const uint8_t *from = job->is_inward ? piece : stage + start;
        if (job->end >= UNCACHED_FROM)
            copy_uncached(to, from, size);
        else
            memcpy(to, from, size);
        start += size;
    }
}

static void copy_chunk(const struct copy_job *job, uint64_t start, uint64_t end)
{
    const struct segment *segments = job->layout->segments;
    size_t at = 0;
    for (size_t high = job->layout->count; high - at > 1;) {
        size_t middle = at + (high - at) / 2;
        if (segments[middle].stage_offset <= start)
            at = middle;
        else
            high = middle;
    }
    for (; at < job->layout->count && segments[at].stage_offset < end; at++) {
        uint64_t from = MAX(start, segments[at].stage_offset);
        uint64_t to = MIN(end, segments[at].stage_offset + segment_bytes(&segments[at]));
        if (!segments[at].block && !segments[at].gpu && from < to)
            copy_segment(job, &segments[at], from, to);
    }
}

static void *work(void *argument)
{
    struct copy_job *job = argument;
    for (uint64_t start; (start = atomic_fetch_add(&job->next, CHUNK_BYTES)) < job->end;)
        copy_chunk(job, start, MIN(start + CHUNK_BYTES, job->end));
#ifdef __SSE2__
    _mm_sfence();
#endif
    return NULL;
}

static void run(struct copy_job *job)
{
    if (job->end <= CHUNK_BYTES)
        copy_chunk(job, 0, job->end);
    else
        run_in_parallel(job->end, work, job);
}

void layout_copy_part_in(const struct layout *layout, uint64_t start, uint64_t end)
{
    copy_chunk(&(struct copy_job){.layout = layout, .is_inward = true}, start, end);
}

void layout_copy_in(const struct layout *layout)
{
    run(&(struct copy_job){layout, layout->stage_bytes, true, 0});
}

void layout_copy_out(const struct layout *layout, uint64_t bytes)
{
    uint64_t end = 0;
    for (size_t i = 0; i < layout->count && bytes; i++) {
        const struct segment *segment = &layout->segments[i];
        uint64_t filled = MIN(bytes, segment_bytes(segment));
        if (!segment->block && segment->range.base)
            end = segment->stage_offset + filled;
        bytes -= filled;
    }
    run(&(struct copy_job){layout, end, false, 0});
}

uint64_t layout_checksum(const struct layout *layout)
{
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_64bits_reset(&state);
    for (size_t i = 0; i < layout->count; i++) {
        const struct segment *segment = &layout->segments[i];
        if (!segment->block)
            XXH3_64bits_update(&state, layout->stage->data + segment->stage_offset,
                               segment_bytes(segment));
        for (uint64_t piece = 0; segment->block && piece < segment->range.count; piece++)
            XXH3_64bits_update(&state, range_piece(&segment->range, piece), segment->range.length);
    }
    return XXH3_64bits_digest(&state);
}
