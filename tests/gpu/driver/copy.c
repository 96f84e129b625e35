/* Copies: checked when they are queued, and read and written when they run. */
#include <sys/mman.h>

#include "tests/gpu/driver/driver.h"

bool range_is_whole(const struct block *first, cuda_address at, size_t size, int device)
{
    if (first->type == MAPPED)
        return mappings_cover(at, size, 1u << device);
    return size <= first->size - block_offset(first, at);
}

/* The bytes behind an address. Cuts *size to as many as lie together. */
static char *bytes_at(cuda_address at, size_t *size)
{
    struct block *block = block_at(at);
    char *bytes = (char *)(uintptr_t)at;
    if (block) {
        size_t offset = block_offset(block, at);
        bytes = block->bytes + offset;
        if (*size > block->size - offset)
            *size = block->size - offset;
    }
    size_t into_page = (uintptr_t)bytes % PAGE;
    if ((!block || block->type == REGISTERED) &&
        msync(bytes - into_page, into_page + *size, MS_ASYNC))
        broken("a queued copy uses the %zu bytes at %p, which are not mapped", *size, bytes);
    return bytes;
}

/* A piece without a source is filled with `value`. */
static void write_piece(struct piece piece, unsigned char value)
{
    if (piece.from)
        exports_merge(piece.from, piece.bytes);
    exports_merge(piece.to, piece.bytes);
    for (size_t done = 0, size; done < piece.bytes; done += size) {
        size = piece.bytes - done;
        char *to = bytes_at(piece.to + done, &size);
        char *from = piece.from ? bytes_at(piece.from + done, &size) : NULL;
        if (!from)
            memset(to, value, size);
        else if (overlap((uintptr_t)to, size, (uintptr_t)from, size))
            broken("a copy from %#llx to %#llx overlaps itself", piece.from, piece.to);
        else
            memcpy(to, from, size);
    }
    exports_merge(piece.to, piece.bytes);
}

void range_read(void *to, cuda_address from, size_t size)
{
    write_piece((struct piece){(uintptr_t)to, from, size}, 0);
}

void pieces_copy(struct piece *pieces, size_t count)
{
    for (; count; count--) {
        struct piece *chosen = &pieces[random_below(count)];
        write_piece(*chosen, 0);
        *chosen = pieces[count - 1];
    }
}

static void run_copy(struct work *work)
{
    pieces_copy(work->pieces, work->count);
}

static void run_memset(struct work *work)
{
    write_piece(work->pieces[0], work->value);
}

/* What the two ends of a copy turned out to be. */
struct ends {
    bool unpinned, ours, foreign;
};

static int check_end(cuda_address at, size_t size, struct ends *ends)
{
    struct context *context = current_context();
    struct block *block = block_at(at);
    if (!block) {
        if (!at || addresses_are_ours(at))
            return NV_ERROR_INVALID_VALUE;
        EACH (block, pin, BLOCK)
            if (block_is_host(pin) && overlap(pin->base, pin->size, at, size))
                broken("the %zu bytes at %#llx run over the start of a pin", size, at);
        ends->unpinned = true;
    } else if (block_is_host(block)) {
        if (!range_is_whole(block, at, size, context->device))
            broken("the %zu bytes at %#llx run over the end of a pin", size, at);
        ends->unpinned |= !pin_serves(block, context);
    } else {
        if (!range_is_whole(block, at, size, block->device))
            return NV_ERROR_INVALID_VALUE;
        bool ours = block->type == MAPPED ? block->device == context->device
                                          : block->object.context == context;
        *(ours ? &ends->ours : &ends->foreign) = true;
    }
    return CUDA_OK;
}

static int check_piece(struct piece piece, bool *unpinned)
{
    struct ends ends = {0};
    if (!piece.bytes)
        return CUDA_OK;
    TRY(check_end(piece.to, piece.bytes, &ends));
    TRY(check_end(piece.from, piece.bytes, &ends));
    *unpinned |= ends.unpinned;
    return ends.foreign && !ends.ours ? NV_ERROR_INVALID_CONTEXT : CUDA_OK;
}

static int queue_copies(struct stream *stream, const cuda_address *to, const cuda_address *from,
                        const size_t *sizes, size_t count)
{
    bool unpinned = false;
    for (size_t i = 0; i < count; i++)
        TRY(check_piece((struct piece){to[i], from[i], sizes[i]}, &unpinned));
    struct work *work = work_new(run_copy, count);
    for (size_t i = 0; i < count; i++) {
        work->pieces[i] = (struct piece){to[i], from[i], sizes[i]};
        COUNT(copied_bytes, sizes[i]);
    }
    COUNT(copies, count);
    struct context *context = stream->object.context;
    struct mark end = work_queue(stream, work);
    if (unpinned) {
        COUNT(unpinned_copies, 1);
        COUNT(synchronising_calls, 1);
        work_wait(end);
    }
    return context->fault;
}

int cuMemcpyAsync(cuda_address to, cuda_address from, size_t size, void *stream)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *target;
    TRY(stream_for_work(stream, &target));
    return queue_copies(target, &to, &from, &size, 1);
}

int cuMemcpyBatchAsync_v2(cuda_address *to, cuda_address *from, size_t *sizes, size_t count,
                          struct cuda_copy_attributes *attributes, size_t *firsts,
                          size_t attribute_count, void *stream)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *target;
    if (profile & NO_BATCH)
        return NV_ERROR_NOT_SUPPORTED;
    TRY(stream_for_work(stream, &target));
    if (target->legacy || !attribute_count || firsts[0])
        return NV_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < attribute_count; i++)
        if (attributes[i].source_order != NV_MEMCPY_SRC_ACCESS_ORDER_STREAM || firsts[i] >= count ||
            (i && firsts[i] <= firsts[i - 1]))
            return NV_ERROR_INVALID_VALUE;
    return queue_copies(target, to, from, sizes, count);
}

int cuMemsetD8Async(cuda_address to, unsigned char value, size_t size, void *stream)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *target;
    struct ends ends = {0};
    TRY(stream_for_work(stream, &target));
    TRY(check_end(to, size, &ends));
    if (ends.unpinned || ends.foreign)
        return NV_ERROR_INVALID_VALUE;
    struct work *work = work_new(run_memset, 1);
    work->pieces[0] = (struct piece){.to = to, .bytes = size};
    work->value = value;
    work_queue(target, work);
    return CUDA_OK;
}
