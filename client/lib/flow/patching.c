#include "client/lib/flow/patching.h"

#include "client/lib/memory/parallel.h"
#include "client/lib/op/staging.h"
#include "client/lib/tensor/patch.h"
#include "client/lib/tensor/receive.h"

#include <stdlib.h>

#define CHAIN_MAX 8
#define BATCHES_IN_FLIGHT 4
#define BATCH_TILES_MAX 1024
#define BATCH_BYTES MIB /* of packed tiles */

/* Checking a destination against its digests goes at about this many bytes a nanosecond, so over a
 * faster link the whole comes sooner. Only a large read shows a link's speed. */
#define CHECKING_SPEED 10
#define TELLING_READ (64 * MIB)

/* The delta of one step. */
struct link {
    struct op_key key;
    uint64_t annex;
    tensord_op *read; /* of its index */
    const struct tile_entry *entries;
    uint64_t *offsets; /* of the packed tiles, in the publication */
};

struct chain {
    struct patch patch;
    struct link links[CHAIN_MAX]; /* the newest first */
    size_t length;
    bool is_complete; /* it reaches the step that the reader holds */
    size_t next_tile;
};

struct batch {
    struct chain *chain; /* NULL: unused */
    struct batched_tile {
        struct patch_tile *tile;
        uint64_t positions[CHAIN_MAX]; /* in what each link's read has brought */
        uint64_t bytes;
        bool has_changed;
        uint8_t *copy; /* in the host's memory, for a tile that may be in a GPU's */
    } * tiles;
    size_t count;
    uint64_t tile_bytes;
    tensord_op *reads[CHAIN_MAX]; /* NULL where none of its tiles has changed */
    _Atomic size_t next;          /* the tiles from here to `end` are being applied */
    size_t end;
};

struct patching {
    tensord_op *op;
    struct plan *plan;
    const struct source *sources;
    int64_t held_step;
    struct arena arena;
    uint64_t fetched;
    struct batch batches[BATCHES_IN_FLIGHT];
    size_t count;
    struct chain *chains[]; /* by source; NULL for one that gives no delta */
};

void patching_free(struct patching *patching)
{
    if (!patching)
        return;
    for (size_t i = 0; i < patching->count; i++)
        if (patching->chains[i])
            patch_release(&patching->chains[i]->patch);
    arena_release(&patching->arena);
    free(patching);
}

static struct chain *chain_for(struct patching *patching, size_t position)
{
    const struct plan_source *planned = &patching->plan->sources[position];
    struct error ignored;
    struct chain *chain = patching->chains[position];
    if (chain || !(chain = arena_allocate(&patching->arena, sizeof(*chain))))
        return chain;
    *chain = (struct chain){.patch.map = planned->manifest
                                             ? delta_map_new(planned->manifest->tensors,
                                                             planned->manifest->count, &ignored)
                                             : delta_map_new(planned->tensor, 1, &ignored)};
    return patching->chains[position] = chain->patch.map ? chain : NULL;
}

static bool offers_delta(const tensord_op *op, const struct source *source)
{
    return source->has_annex && source->key.boot != op->client->connection.daemon.boot;
}

static bool divert(void *diverter, const struct plan_piece *piece)
{
    struct patching *patching = diverter;
    tensord_op *op = patching->op;
    const tensord_block *block =
        memory_block_at(&op->client->memory, (uintptr_t)range_piece(piece->part->ranges, 0), 1);
    bool is_only_a_stage = block && block->is_private;
    if (is_only_a_stage || !offers_delta(op, &patching->sources[piece->holder->source]))
        return false;
    struct chain *chain = chain_for(patching, piece->holder->source);
    return chain && patch_add(&chain->patch, piece, &patching->arena);
}

struct patching *patching_new(tensord_op *op, const struct search *search, struct plan *plan,
                              const struct source *sources)
{
    const tensord_subscription *subscription = search->subscription;
    const struct edition *held = &search->census->passed.edition;
    bool is_offered = false;
    for (size_t i = 0; i < plan->source_count; i++)
        is_offered |= offers_delta(op, &sources[i]);
    if (!is_offered || !subscription || subscription->outruns_deltas ||
        !search->census->has_passed || strcmp(held->run, search->found.edition.run) != 0)
        return NULL;
    struct patching *patching = calloc(1, sizeof(*patching) + plan->source_count * sizeof(void *));
    if (!patching)
        return NULL;
    *patching = (struct patching){op, plan, sources, held->step, .count = plan->source_count};
    arena_init(&patching->arena, SIZE_MAX);
    plan->divert = divert;
    plan->diverter = patching;
    return patching;
}

void patching_note_speed(tensord_subscription *subscription, uint64_t bytes, int64_t time)
{
    if (bytes >= TELLING_READ)
        subscription->outruns_deltas = bytes / CHECKING_SPEED > (uint64_t)time;
}

static tensord_op *peek(struct patching *patching, const struct link *link,
                        const struct tensord_range *selection, size_t count)
{
    struct tensord_receive_options options = {
        .flags = (patching->op->flags & RECEIVE_TRAVEL_FLAGS & ~TENSORD_WAIT_FOR_PEER) |
                 TENSORD_NO_WAIT | TENSORD_FAIL_FAST,
        .mode = TENSORD_PEEK,
        .timeout_ns = flow_time_left(patching->op),
        .selection = selection,
        .selection_count = count,
    };
    return flow_start(patching->op, &receive_type, &options, &link->key);
}

/* NULL if it has failed, or has found a step without a value. */
static const uint8_t *bytes_read(const tensord_op *read)
{
    return read && !read->error ? read->result.tensor->data : NULL;
}

static void ask_for_index(struct patching *patching, struct chain *chain, struct op_key key,
                          uint64_t annex)
{
    struct link *link = &chain->links[chain->length++];
    struct tensord_range index = {.offset = annex, .length = delta_index_bytes(chain->patch.map)};
    *link = (struct link){.key = key, .annex = annex};
    link->read = peek(patching, link, &index, 1);
}

static const struct delta_header *accept_index(struct patching *patching, struct chain *chain,
                                               struct link *link)
{
    const struct delta_map *map = chain->patch.map;
    const struct delta_header *header = (const void *)bytes_read(link->read);
    if (!header || header->version != DELTA_VERSION || header->shapes != map->shapes ||
        !(link->offsets = arena_allocate(&patching->arena, map->tile_count * sizeof(uint64_t))))
        return NULL;
    patching->fetched += link->read->result.received;
    link->entries = (const void *)(header + 1);
    uint64_t offset = link->annex + delta_index_bytes(map);
    for (uint64_t i = 0; i < map->tile_count; i++) {
        link->offsets[i] = offset;
        offset += link->entries[i].size == TILE_IS_WHOLE ? 0 : link->entries[i].size;
    }
    return header;
}

static void end_chain(struct chain *chain)
{
    chain->next_tile = chain->patch.count;
    for (size_t i = 0; i < chain->length; i++)
        chain->links[i].read = flow_drop(chain->links[i].read);
}

/* Each index names the step before it. */
static void follow_chain(struct patching *patching, struct chain *chain,
                         const struct source *source)
{
    if (!chain->length) {
        ask_for_index(patching, chain, source->key, source->bytes);
        return;
    }
    struct link *link = &chain->links[chain->length - 1];
    if (link->read && !op_has_ended(link->read))
        return;
    const struct delta_header *header = accept_index(patching, chain, link);
    chain->is_complete = header && header->base_step == patching->held_step;
    if (chain->is_complete)
        return;
    if (!header || !header->base_annex || chain->length == CHAIN_MAX) {
        end_chain(chain);
        return;
    }
    struct op_key earlier = {
        link->key.peer, link->key.space, link->key.name, header->base_step, 0, 0};
    ask_for_index(patching, chain, earlier, header->base_annex);
}

/* Gives the tile's size, or 0 if it is better read whole. */
static uint64_t worth_of(const struct chain *chain, const struct patch_tile *wanted)
{
    uint8_t *rows[TILE_ROWS_MAX];
    struct tile tile = {.rows = rows};
    uint64_t packed = 0;
    for (size_t i = 0; i < chain->length; i++)
        packed += chain->links[i].entries[wanted->number].size;
    bool pays = patch_locate(wanted, &tile) && packed <= tile.row_count * tile.row_bytes / 2;
    return pays ? tile.row_count * tile.row_bytes : 0;
}

static void choose_tiles(struct batch *batch)
{
    struct chain *chain = batch->chain;
    uint64_t ends[CHAIN_MAX] = {0};
    batch->count = batch->tile_bytes = 0;
    for (uint64_t bytes = 0; chain->next_tile < chain->patch.count && bytes < BATCH_BYTES &&
                             batch->count < BATCH_TILES_MAX;) {
        struct patch_tile *tile = &chain->patch.tiles[chain->next_tile++];
        uint64_t worth = worth_of(chain, tile);
        if (!worth)
            continue;
        struct batched_tile *batched = &batch->tiles[batch->count++];
        *batched = (struct batched_tile){.tile = tile, .bytes = worth};
        batch->tile_bytes += worth;
        for (size_t i = 0; i < chain->length; i++) {
            batched->positions[i] = ends[i];
            batched->has_changed |= chain->links[i].entries[tile->number].size != 0;
            ends[i] += chain->links[i].entries[tile->number].size;
            bytes += chain->links[i].entries[tile->number].size;
        }
    }
}

static void start_batch(struct patching *patching, struct batch *batch, struct chain *chain)
{
    struct error error;
    if (!batch->tiles && !(batch->tiles = arena_allocate(
                               &patching->arena, BATCH_TILES_MAX * sizeof(*batch->tiles)))) {
        error_no_memory(&error);
        flow_fail(patching->op, &error);
        return;
    }
    batch->chain = chain;
    choose_tiles(batch);
    for (size_t i = 0; i < chain->length; i++) {
        const struct link *link = &chain->links[i];
        struct tensord_range selection[BATCH_TILES_MAX];
        size_t count = 0;
        for (size_t j = 0; j < batch->count; j++) {
            uint64_t number = batch->tiles[j].tile->number;
            if (link->entries[number].size)
                selection[count++] = (struct tensord_range){.offset = link->offsets[number],
                                                            .length = link->entries[number].size};
        }
        batch->reads[i] = count ? peek(patching, link, selection, count) : NULL;
    }
}

static bool apply_tile(struct tile_codec *codec, const struct batch *batch,
                       const struct batched_tile *batched)
{
    const struct chain *chain = batch->chain;
    uint64_t number = batched->tile->number;
    uint8_t *rows[TILE_ROWS_MAX];
    struct tile tile = {.rows = rows};
    patch_locate(batched->tile, &tile);
    for (size_t row = 0; batched->copy && row < tile.row_count; row++)
        rows[row] = batched->copy + row * tile.row_bytes;
    for (size_t i = chain->length; i--;) {
        const uint8_t *data = bytes_read(batch->reads[i]);
        size_t size = chain->links[i].entries[number].size;
        if (size &&
            !(data && tile_apply(codec, &tile, (struct bytes){data + batched->positions[i], size})))
            return false;
    }
    return tile_digest(codec, &tile) == chain->links->entries[number].digest;
}

static void *apply_tiles(void *argument)
{
    struct batch *batch = argument;
    struct tile_codec *codec = tile_codec_new(scanner_best());
    for (size_t start;
         codec && (start = atomic_fetch_add(&batch->next, STRIPS_USUALLY_MAX)) < batch->end;)
        for (size_t i = start; i < MIN(start + STRIPS_USUALLY_MAX, batch->end); i++)
            batch->tiles[i].tile->is_done = apply_tile(codec, batch, &batch->tiles[i]);
    tile_codec_free(codec);
    return NULL;
}

static void apply_some(tensord_op *op, struct batch *batch, size_t first, size_t end,
                       uint64_t bytes)
{
    batch->next = first;
    batch->end = end;
    client_unlock(op->client);
    run_in_parallel(bytes, apply_tiles, batch);
    client_relock(op->client);
}

/* Only those that have changed, and now have the right digest, go back. */
static bool copy_tiles(tensord_op *op, const struct batched_tile *first,
                       const struct batched_tile *end, const tensord_block *block,
                       enum copy_direction direction, struct error *error)
{
    struct copier copier;
    staging_begin(op, &copier, block, direction);
    for (const struct batched_tile *batched = first; batched < end; batched++) {
        uint8_t *rows[TILE_ROWS_MAX];
        struct tile tile = {.rows = rows};
        if (direction == OUT_OF_BLOCK && !(batched->has_changed && batched->tile->is_done))
            continue;
        patch_locate(batched->tile, &tile);
        struct gpu *gpu = copier_find(&copier, rows[0], tile.row_bytes);
        for (size_t row = 0; row < tile.row_count; row++)
            copier_add(&copier, gpu, rows[row], batched->copy + row * tile.row_bytes,
                       tile.row_bytes);
    }
    return staging_finish(op, &copier, error);
}

/* A delta is applied and checked by the host, so the old tiles cross the GPU's bus first. That is
 * still much faster than a network that deltas are worth it on. */
static bool apply_through_stage(tensord_op *op, struct batch *batch, struct error *error)
{
    tensord_block *block = staging_allocate(op->client, STAGING_SLICE_MAX, error);
    bool ok = block;
    for (size_t first = 0, end = 0; ok && first < batch->count; first = end) {
        uint64_t filled = 0;
        for (; end < batch->count && filled + batch->tiles[end].bytes <= block->size; end++) {
            batch->tiles[end].copy = block->data + filled;
            filled += roundup(batch->tiles[end].bytes, BLOCK_ALIGNMENT);
        }
        ok = copy_tiles(op, batch->tiles + first, batch->tiles + end, block, INTO_BLOCK, error);
        if (ok)
            apply_some(op, batch, first, end, filled);
        ok = ok &&
             copy_tiles(op, batch->tiles + first, batch->tiles + end, block, OUT_OF_BLOCK, error);
    }
    block_unref(block);
    return ok;
}

static bool has_arrived(const struct batch *batch)
{
    for (size_t i = 0; batch->chain && i < batch->chain->length; i++)
        if (batch->reads[i] && !op_has_ended(batch->reads[i]))
            return false;
    return batch->chain;
}

static void finish_batch(struct patching *patching, struct batch *batch)
{
    tensord_op *op = patching->op;
    struct chain *chain = batch->chain;
    int64_t start = monotonic_now();
    struct error error;
    if (!op->fence)
        apply_some(op, batch, 0, batch->count, batch->tile_bytes);
    else if (!apply_through_stage(op, batch, &error))
        flow_fail(op, &error);
    flow_of(op)->timing.copy_ns += monotonic_now() - start;
    for (size_t i = 0; i < chain->length; i++) {
        if (batch->reads[i] && !bytes_read(batch->reads[i]))
            chain->next_tile = chain->patch.count;
        patching->fetched += batch->reads[i] ? batch->reads[i]->result.received : 0;
        flow_drop(batch->reads[i]);
    }
    batch->chain = NULL;
}

/* False if it has nothing more to ask for. */
static bool advance_chain(struct patching *patching, size_t position)
{
    struct chain *chain = patching->chains[position];
    if (!chain || chain->next_tile == chain->patch.count)
        return false;
    if (!chain->is_complete)
        follow_chain(patching, chain, &patching->sources[position]);
    for (struct batch *batch = patching->batches; batch < patching->batches + BATCHES_IN_FLIGHT;
         batch++)
        if (!batch->chain && chain->is_complete && chain->next_tile < chain->patch.count)
            start_batch(patching, batch, chain);
    return chain->next_tile < chain->patch.count;
}

static bool leave_rest(struct patching *patching)
{
    tensord_op *op = patching->op;
    struct error error;
    uint64_t taken = 0;
    uint64_t moved = patching->fetched;
    for (size_t i = 0; i < patching->count; i++) {
        struct chain *chain = patching->chains[i];
        if (!chain)
            continue;
        end_chain(chain);
        taken += chain->patch.bytes;
        if (!patch_select_rest(&chain->patch, &patching->plan->sources[i], &moved, &error))
            return flow_fail(op, &error);
    }
    op->result.received = patching->fetched;
    op->result.saved = taken - MIN(moved, taken);
    connection_finish(&op->client->connection, 0,
                      &(struct op_outcome){.saved_bytes = op->result.saved});
    return true;
}

bool patching_advance(struct patching *patching)
{
    tensord_op *op = patching->op;
    bool is_busy = false;
    patching->plan->divert = NULL;
    for (size_t i = 0; i < patching->count && !flow_of(op)->failure; i++)
        is_busy |= advance_chain(patching, i);
    for (struct batch *batch = patching->batches; batch < patching->batches + BATCHES_IN_FLIGHT;
         batch++) {
        is_busy |= batch->chain != NULL;
        if (flow_of(op)->failure || !has_arrived(batch))
            continue;
        if (!flow_await_fence(op))
            return false;
        /* One in each turn, so that the next is asked for meanwhile. */
        connection_flush(&op->client->connection);
        finish_batch(patching, batch);
        flow_wake(op);
        return false;
    }
    return !is_busy && !flow_of(op)->failure && leave_rest(patching);
}
