#include "client/lib/tensor/publish_group.h"

#include "client/lib/op/client.h"
#include "client/lib/tensor/cache.h"
#include "client/lib/tensor/item.h"
#include "client/lib/tensor/publishing.h"
#include "common/dtype.h"

#include <stdlib.h>

struct group_plan {
    const struct tensord_item *items;
    size_t count;
    struct tensord_tensor *tensors; /* `data` is set where it could be tied */
    size_t *owners;                 /* for each, the first item with the same bytes */
    uint8_t *manifest;
    size_t manifest_size;
    uint64_t payload_size;
};

static bool describe(struct group_plan *plan, struct error *error)
{
    for (size_t i = 0; i < plan->count; i++) {
        const struct tensord_item *item = &plan->items[i];
        struct tensor_meta meta;
        if (!item->name || strlen(item->name) > UINT16_MAX)
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "item %zu needs a name, of at most %d bytes", i, UINT16_MAX);
        if (!item_describe(item, &meta, error))
            return error_prefix(error, "\"%s\"", item->name);
        plan->tensors[i] = (struct tensord_tensor){
            item->name, item->dtype, item->rank, item->dims, meta.bytes, (void *)item->data, 0};
    }
    return true;
}

static int compare_memory(const struct tensord_tensor *a, const struct tensord_tensor *b)
{
    if (a->data != b->data)
        return (uintptr_t)a->data < (uintptr_t)b->data ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int compare_positions(const void *a, const void *b, void *context)
{
    const struct tensord_tensor *tensors = context;
    size_t first = *(const size_t *)a;
    size_t second = *(const size_t *)b;
    int order = compare_memory(&tensors[first], &tensors[second]);
    return order ? order : (first > second) - (first < second);
}

static void find_ties(struct group_plan *plan, size_t *sorted)
{
    for (size_t i = 0; i < plan->count; i++)
        sorted[i] = i;
    qsort_r(sorted, plan->count, sizeof(*sorted), compare_positions, plan->tensors);
    for (size_t i = 0; i < plan->count; i++) {
        const struct tensord_tensor *tensor = &plan->tensors[sorted[i]];
        bool is_tied = i && tensor->data && tensor->bytes &&
                       compare_memory(tensor, &plan->tensors[sorted[i - 1]]) == 0;
        plan->owners[sorted[i]] = is_tied ? plan->owners[sorted[i - 1]] : sorted[i];
    }
}

static bool assign_offsets(struct group_plan *plan, struct error *error)
{
    uint64_t end = plan->manifest_size;
    for (size_t i = 0; i < plan->count; i++) {
        struct tensord_tensor *tensor = &plan->tensors[i];
        if (plan->owners[i] != i) {
            tensor->offset = plan->tensors[plan->owners[i]].offset;
            continue;
        }
        tensor->offset = roundup(end, GROUP_ALIGNMENT);
        if (__builtin_add_overflow(tensor->offset, tensor->bytes, &end) || end > INT64_MAX)
            return error_set(error, STATUS_INVALID_ARGUMENT, "the group is too large");
    }
    plan->payload_size = end;
    return true;
}

/* What no reader would accept, such as one name twice, is refused here. */
static bool write_manifest(struct group_plan *plan, tensord_client *client,
                           const struct tensord_publish_options *options, struct group_mark *mark,
                           struct error *error)
{
    struct manifest_draft draft = {
        plan->tensors,
        options->shards,
        plan->count,
        {.metadata = {options->metadata, options->metadata_size},
         .tree = {options->tree, options->tree_size},
         .rank = options->shard_rank,
         .ranks = options->shard_ranks,
         .run = options->run},
    };
    plan->manifest_size = manifest_size(&draft);
    if (MAX(plan->manifest_size, MAX(options->metadata_size, options->tree_size)) >
        MANIFEST_BYTES_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a group's names, shapes, tree and metadata may take at most %llu bytes",
                         MANIFEST_BYTES_MAX);
    if (!assign_offsets(plan, error))
        return false;
    plan->manifest = malloc(plan->manifest_size);
    if (!plan->manifest)
        return error_no_memory(error);
    manifest_write(&draft, plan->manifest);
    struct bytes written = {plan->manifest, plan->manifest_size};
    *mark = group_mark_of(written);
    if (cache_recall_manifest(client->cache, mark, plan->payload_size))
        return true;
    struct manifest *manifest = manifest_parse(written, plan->payload_size, error);
    if (manifest)
        cache_keep_manifest(client->cache, manifest);
    else if (error->status == STATUS_DATA_LOSS)
        error->status = STATUS_INVALID_ARGUMENT;
    return manifest;
}

static bool place(tensord_op *op, const struct group_plan *plan, struct error *error)
{
    struct tensord_item head = {.data = plan->manifest, .copy = true};
    if (!publish_place(op, &head, plan->manifest_size, error))
        return false;
    for (size_t i = 0; i < plan->count; i++) {
        const struct tensord_tensor *tensor = &plan->tensors[i];
        if (plan->owners[i] == i &&
            !(layout_add_space(&op->layout, tensor->offset - op->layout.bytes, 1, error) &&
              publish_place(op, &plan->items[i], tensor->bytes, error)))
            return error_prefix(error, "\"%s\"", tensor->name);
    }
    return true;
}

static bool publish_plan(tensord_op *op, const struct tensord_publish_options *options,
                         struct group_plan *plan, struct error *error)
{
    struct {
        struct group_mark mark;
        uint8_t callers[TENSOR_USER_DATA_MAX - sizeof(struct group_mark)];
    } user_data;
    struct tensor_meta meta;
    if (!describe(plan, error))
        return false;
    find_ties(plan, plan->owners + plan->count);
    if (options->user_data_size)
        memcpy(user_data.callers, options->user_data, options->user_data_size);
    struct bytes marked = {(uint8_t *)&user_data, sizeof(user_data.mark) + options->user_data_size};
    return write_manifest(plan, op->client, options, &user_data.mark, error) &&
           place(op, plan, error) &&
           tensor_meta_init(&meta, DTYPE_UINT8, &plan->payload_size, 1, 0, error) &&
           publish_send(op, options,
                        &(struct publish_content){&meta, marked, plan->tensors, plan->count},
                        error);
}

bool publish_group(tensord_op *op, const struct tensord_publish_options *options,
                   struct error *error)
{
    if ((options->item_count && !options->items) ||
        (options->metadata_size && !options->metadata) || (options->tree_size && !options->tree))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the address of the items, the tree or the metadata is NULL");
    struct group_plan plan = {
        .items = options->items,
        .count = options->item_count,
        .tensors = calloc(options->item_count + 1, sizeof(*plan.tensors)),
        .owners = calloc(options->item_count + 1, 2 * sizeof(*plan.owners)),
    };
    bool ok = plan.tensors && plan.owners ? publish_plan(op, options, &plan, error)
                                          : error_no_memory(error);
    free(plan.tensors);
    free(plan.owners);
    free(plan.manifest);
    return ok;
}
