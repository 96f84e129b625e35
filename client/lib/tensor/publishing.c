#include "client/lib/tensor/publishing.h"

#include "client/lib/base/hash.h"
#include "client/lib/op/allocate.h"
#include "client/lib/op/call.h"
#include "client/lib/op/fence.h"
#include "client/lib/op/staging.h"
#include "client/lib/tensor/delta_publish.h"
#include "client/lib/tensor/gpu_loan.h"
#include "common/proto_convert.h"

bool publish_place(tensord_op *op, const struct tensord_item *item, uint64_t bytes,
                   struct error *error)
{
    bool is_copied = item->copy || !(op->flags & (TENSORD_LEND | TENSORD_HAND_OVER));
    uint64_t before = op->layout.bytes;
    enum placement placement =
        (is_copied ? PLACE_STAGED : PLACE_SHARED) | (op->fence ? PLACE_MAY_BE_GPU : 0);
    if (!layout_add(&op->layout, &op->client->memory, item->data, bytes, item->ranges,
                    item->range_count, placement, error))
        return false;
    if (op->layout.leaves_gpu && !(op->flags & TENSORD_LEND))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "GPU memory cannot be handed over: lend it, or publish a copy");
    return layout_check_size(op->layout.bytes - before, bytes, error);
}

/* `base` is set if the next step will be compared with this one. */
static bool take_snapshot(tensord_op *op, const struct publish_content *content,
                          Pb__Publish *publish, struct snapshot **base, struct error *error)
{
    if (!staging_take_snapshot(op, &op->layout, op->fence, error))
        return false;
    if (op->flags & TENSORD_DELTA && op->client->connection.features & LOCAL_FEATURE_ANNEX &&
        !(*base = snapshot_take(op, content->tensors, content->count, error)))
        return false;
    bool is_slow =
        (publish->has_checksum ? op->layout.bytes : op->layout.stage_bytes) > CLIENT_BRIEF_COPY;
    if (is_slow)
        client_unlock(op->client);
    if (!*base)
        layout_copy_in(&op->layout);
    if (publish->has_checksum && !op->layout.leaves_gpu)
        publish->checksum = layout_checksum(&op->layout);
    if (is_slow)
        client_relock(op->client);
    publish->annex_bytes = *base ? snapshot_add_annex(*base) : 0;
    return !op->layout.leaves_gpu || gpu_loan_begin(op, publish, error);
}

bool publish_send(tensord_op *op, const struct tensord_publish_options *options,
                  const struct publish_content *content, struct error *error)
{
    int64_t start = op->layout.stage_bytes ? monotonic_now() : 0;
    if ((op->fence && !fence_cover(op->fence, &op->layout, error)) || !allocate_stage(op, error))
        return false;
    Pb__Meta meta_message = meta_to_proto(content->meta);
    Pb__Publish publish = PB__PUBLISH__INIT;
    publish.meta = &meta_message;
    publish.readers = options->readers;
    publish.keep = (op->flags & TENSORD_KEEP) != 0;
    publish.ttl_ns = api_duration(options->ttl_ns);
    publish.user_data = bytes_to_proto(content->user_data);
    publish.has_checksum = (op->flags & TENSORD_CHECKSUM) != 0;
    publish.keep_last = options->keep_last;
    publish.unhurried = (op->flags & TENSORD_MORE) != 0;
    /* A push may be waiting for this one's release. */
    publish.snapshot = !(op->flags & TENSORD_LEND) && !options->max_unread;
    publish.tensors = op->flags & TENSORD_GROUP ? (uint32_t)options->item_count : 0;
    if (options->shard_ranks || op->type->submit)
        publish.member_of = (uint32_t)strlen(options->name);
    if ((publish.ranks = options->shard_ranks))
        publish.run = XXH3_64bits(options->run, strlen(options->run));
    publish.dies_with_client = (op->flags & OP_DIES_WITH_CLIENT) != 0;
    struct snapshot *base = NULL;
    if (!layout_refusal(&op->layout) && !take_snapshot(op, content, &publish, &base, error))
        return false;
    op->result.timing.snapshot_ns = start ? monotonic_now() - start : 0;
    publish.snapshot_ns = (uint64_t)op->result.timing.snapshot_ns;

    op->hold = HOLD_UNTIL_RELEASE;
    struct arena arena;
    arena_init(&arena, SIZE_MAX);
    Pb__Request request = REQUEST(PUBLISH, .publish = &publish);
    bool ok = (!layout_is_reachable(&op->layout) ||
               layout_to_proto(&op->layout, &arena, &publish.ranges, &publish.n_ranges, error)) &&
              (op->type->submit ? op->type->submit : request_send)(op, &request, error);
    arena_release(&arena);
    if (ok && base)
        snapshot_keep(base);
    else
        snapshot_free(base);
    if (ok && !(op->flags & TENSORD_LEND))
        op->client->snapshot_bytes += op->layout.bytes;
    return ok;
}
