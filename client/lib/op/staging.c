#include "client/lib/op/staging.h"

#include "client/lib/op/fence.h"
#include "common/proto_convert.h"

#define ROUNDED_FROM (64 * KIB)

/* A shorter run in a block goes together with its neighbours, through a block of our own. */
#define OWN_COPY_LEAST MIB

tensord_block *staging_allocate(tensord_client *client, uint64_t bytes, struct error *error)
{
    uint64_t size = bytes > ROUNDED_FROM ? UINT64_C(2) << (63 - __builtin_clzll(bytes - 1)) : bytes;
    return allocate_block(client, size, BLOCK_FOR_CALLER | BLOCK_FOR_GPU, error);
}

void staging_tell_daemon(tensord_client *client, Pb__GpuNote__Reason reason, const struct gpu *gpu,
                         const char *text)
{
    struct connection *connection = &client->connection;
    Pb__GpuNote note = PB__GPU_NOTE__INIT;
    note.reason = reason;
    note.gpu = bytes_to_proto(bytes_of_string(gpu ? gpu->device.pci_address : NULL));
    note.text = bytes_to_proto(bytes_of_string(text));
    if (connection->socket >= 0 && connection->features & LOCAL_FEATURE_GPU)
        connection_tell(connection, &REQUEST(GPU_NOTE, .gpu_note = &note), -1);
}

void staging_begin(tensord_op *op, struct copier *copier, const tensord_block *block,
                   enum copy_direction direction)
{
    copier_begin(copier, block, direction);
    client_unlock(op->client);
}

bool staging_finish(tensord_op *op, struct copier *copier, struct error *error)
{
    const struct gpu *gpu = copier->gpu;
    bool ok = copier_finish(copier, error);
    client_relock(op->client);
    tensord_op *root = op_root(op);
    if (ok && copier->slowdown.status && !root->slowdown) {
        root->slowdown = strdup(copier->slowdown.message);
        staging_tell_daemon(op->client, PB__GPU_NOTE__REASON__FAILED_PIN, gpu,
                            copier->slowdown.message);
    }
    return ok;
}

bool staging_move(tensord_op *op, const tensord_block *block, uint8_t *in_block,
                  enum copy_direction direction, struct range_cursor *cursor, uint64_t bytes,
                  struct error *error)
{
    struct copier copier;
    staging_begin(op, &copier, block, direction);
    copier_add_next(&copier, cursor, in_block, bytes);
    return staging_finish(op, &copier, error);
}

/* If the cursor's next bytes are a long run in a block that can be pinned: passes them, and gives a
 * reference to that. */
static tensord_block *take_pinnable(tensord_client *client, struct range_cursor *cursor,
                                    uint64_t limit, struct tensord_range *run)
{
    struct range_cursor moved = *cursor;
    *run = range_cursor_take(&moved, MIN(limit, cursor->range->length));
    tensord_block *block =
        pool_find(&client->memory.gpu_pool, (uintptr_t)range_piece(run, 0), run->length);
    if (!block || run->length < MIN(limit, OWN_COPY_LEAST))
        return NULL;
    *cursor = moved;
    return block_ref(block);
}

static bool copy_some(tensord_op *op, struct range_cursor *to, struct range_cursor *from,
                      uint64_t *bytes, struct error *error)
{
    struct tensord_range run;
    tensord_block *block;
    bool ok;
    if ((block = take_pinnable(op->client, from, *bytes, &run))) {
        ok = staging_move(op, block, range_piece(&run, 0), OUT_OF_BLOCK, to, run.length, error);
    } else if ((block = take_pinnable(op->client, to, *bytes, &run))) {
        ok = staging_move(op, block, range_piece(&run, 0), INTO_BLOCK, from, run.length, error);
    } else {
        run.length = MIN(*bytes, STAGING_SLICE_MAX);
        ok = (block = staging_allocate(op->client, run.length, error)) &&
             staging_move(op, block, block->data, INTO_BLOCK, from, run.length, error) &&
             staging_move(op, block, block->data, OUT_OF_BLOCK, to, run.length, error);
    }
    block_unref(block);
    *bytes -= run.length;
    return ok;
}

bool staging_copy(tensord_op *op, struct range_cursor *to, struct range_cursor *from,
                  uint64_t bytes, struct error *error)
{
    while (bytes)
        if (!copy_some(op, to, from, &bytes, error))
            return false;
    return true;
}

bool staging_compare(tensord_op *op, struct range_cursor *first, struct range_cursor *second,
                     uint64_t bytes, bool *are_equal, struct error *error)
{
    uint64_t half = MIN(bytes, STAGING_SLICE_MAX / 2);
    tensord_block *block = staging_allocate(op->client, 2 * half, error);
    bool ok = block;
    *are_equal = true;
    for (uint64_t size; ok && *are_equal && (size = MIN(bytes, half)); bytes -= size) {
        struct copier copier;
        staging_begin(op, &copier, block, INTO_BLOCK);
        copier_add_next(&copier, first, block->data, size);
        copier_add_next(&copier, second, block->data + half, size);
        *are_equal =
            copier_finish(&copier, error) && memcmp(block->data, block->data + half, size) == 0;
        ok = staging_finish(op, &copier, error);
    }
    block_unref(block);
    return ok;
}

bool staging_take_snapshot(tensord_op *op, const struct layout *layout, tensord_fence *fence,
                           struct error *error)
{
    if (!layout->stages_gpu)
        return true;
    if (!fence_check(fence, true, error))
        return false;
    struct copier copier;
    staging_begin(op, &copier, layout->stage, INTO_BLOCK);
    for (const struct segment *segment = layout->segments;
         segment < layout->segments + layout->count; segment++)
        if (segment->gpu && !segment->block)
            copier_add_range(&copier, segment->gpu, &segment->range,
                             layout->stage->data + segment->stage_offset);
    return staging_finish(op, &copier, error);
}
