#include "client/lib/tensor/group.h"

#include "client/lib/op/client.h"
#include "client/lib/tensor/cache.h"

#include <stdlib.h>

/* The publish may have come just before the deadline. */
#define FETCH_TIME_LEAST SECOND

static bool recall(tensord_op *op)
{
    struct reading *reading = reading_of(op);
    struct manifest *manifest =
        cache_recall_manifest(op->client->cache, &reading->mark, reading->meta.bytes);
    if (manifest)
        reading->manifest = manifest_ref(manifest);
    return manifest;
}

static bool check_mark(const struct reading *reading, struct error *error)
{
    return reading->mark.manifest_size <= MIN(reading->meta.bytes, MANIFEST_BYTES_MAX) ||
           error_set(error, STATUS_DATA_LOSS, "the group's manifest has an impossible size");
}

/* `head` has at least the bytes that the mark says. */
static bool parse(tensord_op *op, const uint8_t *head, struct error *error)
{
    struct reading *reading = reading_of(op);
    struct manifest *manifest = manifest_parse((struct bytes){head, reading->mark.manifest_size},
                                               reading->meta.bytes, error);
    if (!manifest) {
        if (error->status == STATUS_INVALID_ARGUMENT)
            error->status = STATUS_DATA_LOSS;
        return error_prefix(error, "cannot read the group's manifest");
    }
    if (manifest->mark.hash != reading->mark.hash) {
        manifest_unref(manifest);
        return error_set(error, STATUS_DATA_LOSS, "the group's manifest does not match its hash");
    }
    reading->manifest = manifest;
    cache_keep_manifest(op->client->cache, manifest_ref(manifest));
    return true;
}

/* This runs among the daemon's events, so it takes a block only if one is free. */
static bool fetch_manifest(tensord_op *op, struct error *error)
{
    struct reading *reading = reading_of(op);
    struct tensord_range head = {.length = reading->mark.manifest_size};
    if (op->state == OP_CANCELLING)
        return error_set(error, STATUS_CANCELLED, "the reader cancelled it");
    Pb__Receive receive = PB__RECEIVE__INIT;
    receive.mode = PB__MODE__MODE_PEEK;
    receive.can_allocate = true;
    if (reading->deadline)
        receive.timeout_ns =
            api_duration(MAX(reading->deadline - monotonic_now(), FETCH_TIME_LEAST));
    reading->is_fetching_manifest = true;
    tensord_block *block = memory_take(&op->client->memory, head.length, false);
    return (!block || reading_use_block(op, block, error)) &&
           reading_send_selection(op, &receive, &head, 1, error);
}

bool group_open(tensord_op *op, struct error *error)
{
    if (!check_mark(reading_of(op), error))
        return false;
    if (!recall(op))
        return fetch_manifest(op, error);
    op_end(op, NULL);
    return true;
}

bool group_accept_manifest(tensord_op *op, const Pb__Done *done, struct error *error)
{
    if (!op->layout.stage || done->bytes != reading_of(op)->mark.manifest_size)
        return error_set(error, STATUS_DATA_LOSS, "the group's manifest is cut short");
    if (!parse(op, op->layout.stage->data, error))
        return false;
    layout_release(&op->layout);
    op_end(op, NULL);
    return true;
}

static const uint8_t *received_head(const tensord_op *op)
{
    const struct tensord_result *result = &op->result;
    if (result->received != result->tensor->bytes)
        return NULL;
    if (result->mapped_count && result->mapped->length >= reading_of(op)->mark.manifest_size &&
        !result->mapped->indexes)
        return (const uint8_t *)result->mapped->base + result->mapped->offset;
    return result->tensor->data;
}

tensord_group *group_new(struct manifest *manifest, const struct op_key *key, struct error *error)
{
    tensord_group *group = malloc(sizeof(*group) + op_key_size(key));
    if (!group) {
        error_no_memory(error);
        return NULL;
    }
    group->manifest = manifest_ref(manifest);
    group->key = op_key_copy(key, (char *)(group + 1));
    return group;
}

static tensord_group *group_of(tensord_op *op, struct error *error)
{
    if (!op_has_ended(op) || op->error || !op->result.is_group) {
        error_set(error, STATUS_FAILED_PRECONDITION, "\"%s\" was not received as a group",
                  op->key.name);
        return NULL;
    }
    if (op->contents)
        return group_new(op->contents, &op->key, error);
    if (op->described_by)
        op = op->described_by;
    if (!reading_of(op)->manifest && !recall(op)) {
        const uint8_t *head = received_head(op);
        if (!head) {
            error_set(error, STATUS_FAILED_PRECONDITION,
                      "to list a group, open it, or receive it whole and in one piece");
            return NULL;
        }
        if (!check_mark(reading_of(op), error) || !parse(op, head, error))
            return NULL;
    }
    return group_new(reading_of(op)->manifest, &op->key, error);
}

tensord_status tensord_op_group(tensord_op *op, tensord_group **group, tensord_error **error_out)
{
    struct error error;
    *group = NULL;
    if (!client_is_inherited(op->client, &error) && client_lock(op->client)) {
        *group = group_of(op, &error);
        client_leave(op->client);
    }
    return *group ? TENSORD_OK : api_fail(&error, error_out);
}

bool group_check_readable(const tensord_group *group, struct error *error)
{
    return group->key.publication ||
           error_set(error, STATUS_FAILED_PRECONDITION,
                     "this group was received, not opened, so nothing more can be read from it");
}

size_t tensord_group_count(const tensord_group *group)
{
    return group->manifest->count;
}

const struct tensord_tensor *tensord_group_at(const tensord_group *group, size_t position)
{
    return position < group->manifest->count ? &group->manifest->tensors[position] : NULL;
}

const struct tensord_tensor *tensord_group_find(const tensord_group *group, const char *name)
{
    return manifest_find(group->manifest, name);
}

const void *tensord_group_metadata(const tensord_group *group, size_t *size)
{
    *size = group->manifest->notes.metadata.size;
    return group->manifest->notes.metadata.data;
}

const void *tensord_group_tree(const tensord_group *group, size_t *size)
{
    *size = group->manifest->notes.tree.size;
    return *size ? group->manifest->notes.tree.data : NULL;
}

bool tensord_group_shard(const tensord_group *group, size_t position, struct tensord_shard *shard)
{
    const struct manifest *manifest = group->manifest;
    if (!manifest->notes.ranks || position >= manifest->count)
        return false;
    *shard = manifest_shard(&manifest->tensors[position]);
    return true;
}

uint64_t tensord_group_hash(const tensord_group *group)
{
    return group->manifest->mark.hash;
}

void tensord_group_free(tensord_group *group)
{
    if (group)
        manifest_unref(group->manifest);
    free(group);
}
