#include "client/lib/publish.h"

#include "client/lib/client.h"
#include "client/lib/manifest.h"
#include "common/dtype.h"
#include "common/proto_convert.h"

#include <inttypes.h>

bool publish_describe(const struct tensord_item *item, struct tensor_meta *meta,
                      struct error *error)
{
    if (item->rank && !item->dims)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the rank is %" PRIu32 " but dims is NULL",
                         item->rank);
    if (!tensor_meta_init(meta, item->dtype, item->dims, item->rank, item->bytes, error))
        return false;
    if (item->bytes)
        meta->bytes = item->bytes;
    return tensor_meta_check(meta, error);
}

bool publish_place(tensord_op *op, const struct tensord_item *item, uint64_t bytes,
                   struct error *error)
{
    bool is_copied = item->copy || !(op->flags & (TENSORD_LEND | TENSORD_HAND_OVER));
    uint64_t before = op->layout.bytes;
    if (!layout_add(&op->layout, op->client, item->data, bytes, item->ranges, item->range_count,
                    is_copied ? PLACE_STAGED : PLACE_SHARED, error))
        return false;
    return op->layout.bytes - before == bytes ||
           error_set(error, STATUS_INVALID_ARGUMENT,
                     "the ranges hold %" PRIu64 " bytes, and the tensor has %" PRIu64,
                     op->layout.bytes - before, bytes);
}

bool publish_send(tensord_op *op, const struct tensord_publish_options *options,
                  const struct tensor_meta *meta, struct bytes user_data, struct error *error)
{
    if (!layout_allocate(&op->layout, op->client, error))
        return false;
    Pb__Meta meta_message = meta_to_proto(meta);
    Pb__Publish publish = PB__PUBLISH__INIT;
    publish.meta = &meta_message;
    publish.readers = options->readers;
    publish.keep = (op->flags & TENSORD_KEEP) != 0;
    publish.ttl_ns = api_duration(options->ttl_ns);
    publish.user_data = bytes_to_proto(user_data);
    publish.has_checksum = (op->flags & TENSORD_CHECKSUM) != 0;
    publish.keep_last = options->keep_last;
    publish.unhurried = (op->flags & TENSORD_MORE) != 0;
    publish.snapshot = !(op->flags & TENSORD_LEND);

    bool is_slow =
        (publish.has_checksum ? op->layout.bytes : op->layout.stage_bytes) > CLIENT_BRIEF_COPY;
    if (is_slow)
        client_unlock(op->client);
    layout_copy_in(&op->layout);
    if (publish.has_checksum)
        publish.checksum = layout_checksum(&op->layout);
    if (is_slow)
        client_relock(op->client);

    struct arena arena;
    arena_init(&arena, SIZE_MAX);
    Pb__Request request = REQUEST(PUBLISH, .publish = &publish);
    bool ok = layout_to_proto(&op->layout, &arena, &publish.ranges, &publish.n_ranges, error) &&
              op_send(op, &request, error);
    arena_release(&arena);
    return ok;
}

static bool check(const struct tensord_publish_options *options, struct error *error)
{
    uint64_t flags = options->flags;
    size_t room = TENSOR_USER_DATA_MAX - (flags & TENSORD_GROUP ? sizeof(struct group_mark) : 0);
    if (options->user_data_size > room)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the user data has %zu bytes; the limit is %zu", options->user_data_size,
                         room);
    if (options->user_data_size && !options->user_data)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the address of the user data is NULL");
    if ((flags & TENSORD_KEEP) && options->readers)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a tensor is either kept or for a number of readers");
    if ((flags & TENSORD_GROUP) && (flags & TENSORD_DEAD))
        return error_set(error, STATUS_INVALID_ARGUMENT, "a group cannot be dead");
    if (!(flags & TENSORD_GROUP) && options->items)
        return error_set(error, STATUS_INVALID_ARGUMENT, "items need the flag TENSORD_GROUP");
    return true;
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_publish_options *options = argument;
    if (!check(options, error))
        return false;
    if (op->flags & TENSORD_GROUP)
        return publish_group(op, options, error);

    struct tensord_item item = {
        .dtype = options->dtype,
        .rank = options->rank,
        .dims = options->dims,
        .data = options->data,
        .ranges = options->ranges,
        .range_count = options->range_count,
        .bytes = options->bytes,
    };
    struct tensor_meta meta;
    bool is_dead = op->flags & TENSORD_DEAD;
    if (is_dead && !item.dtype)
        item.dtype = TENSORD_FLOAT32;
    if (!publish_describe(&item, &meta, error))
        return false;
    if (is_dead) {
        meta.dead = true;
        meta.bytes = 0;
    }
    return (is_dead || publish_place(op, &item, meta.bytes, error)) &&
           publish_send(op, options, &meta,
                        (struct bytes){options->user_data, options->user_data_size}, error);
}

static void on_done(tensord_op *op, const Pb__Done *done)
{
    if (done->code) {
        op_conclude(op, done);
        return;
    }
    op->key.boot = op->client->connection.daemon.boot;
    op->key.publication = done->publication;
    op_end(op, NULL);
}

tensord_status tensord_publish_at(const char *file, int line, const char *function,
                                  tensord_client *client,
                                  const struct tensord_publish_options *options, tensord_op **op,
                                  tensord_error **error_out)
{
    static const struct op_type type = {
        .name = "publish",
        .options_size = sizeof(struct tensord_publish_options),
        .flags = TENSORD_CHECKSUM | TENSORD_LEND | TENSORD_HAND_OVER | TENSORD_KEEP | TENSORD_DEAD |
                 TENSORD_GROUP,
        .is_publish = true,
        .is_awaited_by_close = true,
        .start = start,
        .on_done = on_done,
    };
    return op_call(client, &type, (struct caller){file, line, function}, options, op, error_out);
}
