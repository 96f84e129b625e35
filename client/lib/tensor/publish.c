#include "client/lib/tensor/publish.h"

#include "client/lib/op/call.h"
#include "client/lib/op/fence.h"
#include "client/lib/op/watch.h"
#include "client/lib/tensor/delta_publish.h"
#include "client/lib/tensor/gpu_loan.h"
#include "client/lib/tensor/item.h"
#include "client/lib/tensor/manifest.h"
#include "client/lib/tensor/member.h"
#include "client/lib/tensor/publish_group.h"
#include "client/lib/tensor/publishing.h"

#include <inttypes.h>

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
    if ((flags & TENSORD_DELTA) && (flags & TENSORD_LEND))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a delta is made from snapshots, so it cannot be lent");
    if ((flags & TENSORD_GROUP) && (flags & TENSORD_DEAD))
        return error_set(error, STATUS_INVALID_ARGUMENT, "a group cannot be dead");
    if (!(flags & TENSORD_GROUP) && (options->items || options->tree_size || options->shard_ranks))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "trees, shards and items need the flag TENSORD_GROUP");
    return true;
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_publish_options *options = argument;
    if (!check(options, error) || (options->shard_ranks && !watch_require(op, "shards", error)) ||
        !fence_attach(op, options->stream, options->fence, error))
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
    if (!item_describe(&item, &meta, error))
        return false;
    if (is_dead) {
        meta.dead = true;
        meta.bytes = 0;
    }
    struct tensord_tensor tensor = {
        .dtype = meta.dtype, .rank = meta.rank, .dims = meta.dims, .bytes = meta.bytes};
    struct publish_content content = {
        &meta, {options->user_data, options->user_data_size}, &tensor, 1};
    return (is_dead || publish_place(op, &item, meta.bytes, error)) &&
           publish_send(op, options, &content, error);
}

static void warn_of_eviction(tensord_op *op)
{
    struct error note;
    error_set(&note, STATUS_OK,
              "keep_last has dropped \"%s\" step %" PRId64 " at once, because higher steps are "
              "there: after a rollback, drop the name's steps first",
              op->key.name, op->key.step);
    if (op_keep_bytes(op, bytes_of_string(note.message), &note))
        op->result.warning = op->result_bytes;
}

static void on_done(tensord_op *op, const Pb__Done *done)
{
    if (done->is_evicted)
        warn_of_eviction(op);
    op->key.boot = op->client->connection.daemon.boot;
    op->key.publication = done->publication;
    request_conclude(op, done);
    if (op->loan)
        gpu_loan_wake(op->loan);
}

static void on_release(tensord_op *op)
{
    if (op->flags & TENSORD_DELTA)
        snapshot_forget(op);
}

const struct op_type publish_type = {
    .name = "publish",
    .flags = TENSORD_CHECKSUM | TENSORD_LEND | TENSORD_HAND_OVER | TENSORD_KEEP | TENSORD_DEAD |
             TENSORD_GROUP | TENSORD_DELTA | TENSORD_GPU,
    .is_awaited_by_close = true,
    .start = start,
    .on_done = on_done,
    .on_release = on_release,
};

/* For a rank's group, puts its own name in the key. */
static bool name_key(const struct tensord_publish_options *options, struct op_key *key,
                     struct member_name *member, struct error *error)
{
    if (options->max_unread || options->timeout_ns)
        return error_set(error, STATUS_INVALID_ARGUMENT, "only a push waits for room");
    if (!options->shard_ranks)
        return !(options->shards || options->shard_rank || options->run) ||
               error_set(error, STATUS_INVALID_ARGUMENT, "shards need the count of ranks");
    if (options->shard_ranks > TENSORD_RANKS_MAX || options->shard_rank >= options->shard_ranks)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "there is no rank %" PRIu32 " of %" PRIu32
                         ": ranks count from 0, and there may be up to %d",
                         options->shard_rank, options->shard_ranks, TENSORD_RANKS_MAX);
    key->name = member->text;
    return member_name_of_shard(options->name, options->run, options->shard_rank, member, error);
}

tensord_status tensord_publish_at(const char *file, int line, const char *function,
                                  tensord_client *client,
                                  const struct tensord_publish_options *given_options,
                                  tensord_op **op, tensord_error **error_out)
{
    struct tensord_publish_options options;
    struct member_name member;
    struct error error;
    if (!op_read_options(&options, sizeof(options), given_options, op, &error))
        return api_fail(&error, error_out);
    struct op_key key = {.space = options.space, .name = options.name, .step = options.step};
    if (!name_key(&options, &key, &member, &error))
        return api_fail(&error, error_out);
    return op_run(client, &publish_type, (struct source_line){file, line, function}, &options, &key,
                  op, error_out);
}
