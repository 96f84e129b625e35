#include "client/lib/flow/piece.h"

#include "client/lib/base/hash.h"
#include "client/lib/op/fence.h"
#include "client/lib/op/staging.h"

#include <stdlib.h>

struct piece_entry {
    struct ordered_node node;
    tensord_block *block;
    uint64_t dims[]; /* and then the name */
};

struct stream_piece *piece_new(struct error *error)
{
    struct stream_piece *piece = calloc(1, sizeof(*piece));
    if (piece)
        arena_init(&piece->arena, SIZE_MAX);
    else
        error_no_memory(error);
    return piece;
}

void piece_free(struct stream_piece *piece)
{
    if (!piece)
        return;
    for (struct ordered_node *node = ordered_first(&piece->names); node; node = ordered_next(node))
        block_unref(CONTAINER_OF(node, struct piece_entry, node)->block);
    arena_release(&piece->arena);
    free(piece->items);
    free(piece);
}

static uint64_t hash_of(const char *name)
{
    return XXH3_64bits(name, strlen(name));
}

/* Two names with one hash only make a piece end early. */
bool piece_has_name(struct stream_piece *piece, const char *name)
{
    return ordered_find(&piece->names, 0, hash_of(name));
}

static tensord_block *take_snapshot(tensord_op *op, struct layout *layout, tensord_fence *fence,
                                    struct error *error)
{
    tensord_client *client = op->client;
    enum block_purpose purpose = BLOCK_FOR_CALLER | (layout->stages_gpu ? BLOCK_FOR_GPU : 0);
    if ((fence && !fence_cover(fence, layout, error)) ||
        !(layout->stage = allocate_block(client, layout->bytes, purpose, error)) ||
        !staging_take_snapshot(op, layout, fence, error))
        return NULL;
    bool is_slow = layout->bytes > CLIENT_BRIEF_COPY;
    if (is_slow)
        client_unlock(client);
    layout_copy_in(layout);
    if (is_slow)
        client_relock(client);
    return block_ref(layout->stage);
}

tensord_block *piece_store(tensord_op *op, const struct tensord_item *item, uint64_t bytes,
                           bool hands_over, tensord_fence *fence, const void **data,
                           struct error *error)
{
    struct layout layout = {0};
    tensord_block *block = NULL;
    hands_over &= bytes && !item->copy;
    if (hands_over && item->ranges) {
        error_set(error, STATUS_INVALID_ARGUMENT, "only a tensor in one piece can be handed over");
        return NULL;
    }
    if (layout_add(&layout, &op->client->memory, item->data, bytes, item->ranges, item->range_count,
                   hands_over ? PLACE_SHARED : PLACE_STAGED | (fence ? PLACE_MAY_BE_GPU : 0),
                   error) &&
        layout_check_size(layout.bytes, bytes, error))
        block = hands_over ? block_ref(layout.segments->block)
                           : take_snapshot(op, &layout, fence, error);
    if (block)
        *data = hands_over ? item->data : block->data;
    layout_release(&layout);
    return block;
}

bool piece_add(struct stream_piece *piece, const struct tensord_item *item,
               const struct tensor_meta *meta, tensord_block *block, const void *data,
               struct error *error)
{
    size_t dims_size = meta->rank * sizeof(*meta->dims);
    size_t name_size = strlen(item->name) + 1;
    struct piece_entry *entry =
        arena_allocate(&piece->arena, sizeof(*entry) + dims_size + name_size);
    if (!entry ||
        !array_reserve(&piece->items, &piece->capacity, piece->count + 1, sizeof(*item), error)) {
        block_unref(block);
        return error_no_memory(error);
    }
    entry->block = block;
    ordered_insert(&piece->names, &entry->node, 0, hash_of(item->name));
    piece->items[piece->count++] = (struct tensord_item){
        .name = memcpy(mempcpy(entry->dims, meta->dims, dims_size), item->name, name_size),
        .dtype = meta->dtype,
        .rank = meta->rank,
        .dims = entry->dims,
        .data = data,
        .bytes = meta->bytes,
    };
    piece->bytes += meta->bytes;
    return true;
}
