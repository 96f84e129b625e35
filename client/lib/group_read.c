/* Turns the parts that a reader wants from a group into one selection and one layout. */
#include "client/lib/client.h"
#include "client/lib/group.h"
#include "client/lib/slice.h"

#include <inttypes.h>
#include <stdlib.h>

struct part {
    struct tensord_tensor tensor;
    bool is_new;
    uint64_t stage_offset;
    const struct part *twin; /* an earlier part with the same bytes: these do not move again */

    /* While the request is made: its ranges in the list. */
    bool is_in_pieces;
    size_t first_range;
    size_t range_count;
};

struct parts {
    size_t count;
    uint64_t *sliced_dims;
    struct part parts[];
};

void parts_free(struct parts *parts)
{
    if (parts)
        free(parts->sliced_dims);
    free(parts);
}

void parts_deliver(struct parts *parts, uint8_t *stage)
{
    for (struct part *part = parts->parts; part < parts->parts + parts->count; part++) {
        struct tensord_tensor *tensor = &part->tensor;
        if (part->is_new && tensor->bytes)
            tensor->data = stage + (part->twin ? part->twin : part)->stage_offset;
        else if (part->twin && tensor->data != part->twin->tensor.data)
            memmove(tensor->data, part->twin->tensor.data, tensor->bytes);
    }
}

const struct tensord_tensor *tensord_op_part(const tensord_op *op, size_t position)
{
    const struct parts *parts = tensord_op_result(op) && op->reading ? op->reading->parts : NULL;
    return parts && position < parts->count ? &parts->parts[position].tensor : NULL;
}

static bool plan_part(const struct manifest *manifest, const struct tensord_part *wanted,
                      struct part *part, uint64_t **spare_dims, struct range_array *ranges,
                      struct error *error)
{
    const struct tensord_tensor *whole = manifest_find(manifest, wanted->name);
    if (!whole)
        return error_set(error, STATUS_NOT_FOUND, "the group has no such tensor");
    *part = (struct part){.tensor = *whole,
                          .is_new = !wanted->data && !wanted->ranges,
                          .is_in_pieces = wanted->ranges,
                          .first_range = ranges->count};
    uint64_t *dims = *spare_dims;
    if (!slice_select(whole, wanted->slices, wanted->slice_count, ranges,
                      wanted->slice_count ? dims : NULL, &part->tensor.bytes, error))
        return false;
    if (wanted->slice_count) {
        part->tensor.dims = dims;
        *spare_dims += whole->rank;
    }
    part->range_count = ranges->count - part->first_range;
    part->tensor.data = wanted->data;
    return !wanted->data || wanted->bytes == part->tensor.bytes ||
           error_set(error, STATUS_INVALID_ARGUMENT,
                     "it has %" PRIu64 " bytes, and its destination %" PRIu64, part->tensor.bytes,
                     wanted->bytes);
}

static int compare_sources(const struct part *a, const struct part *b,
                           const struct range_array *ranges)
{
    if (a->is_new != b->is_new)
        return a->is_new - b->is_new;
    if (a->range_count != b->range_count)
        return a->range_count < b->range_count ? -1 : 1;
    return memcmp(ranges->items + a->first_range, ranges->items + b->first_range,
                  a->range_count * sizeof(*ranges->items));
}

static int compare_parts(const void *a, const void *b, void *ranges)
{
    const struct part *first = *(struct part *const *)a;
    const struct part *second = *(struct part *const *)b;
    int order = compare_sources(first, second, ranges);
    return order ? order : (first > second) - (first < second);
}

static bool find_twins(struct parts *parts, struct range_array *ranges, struct error *error)
{
    struct part **sorted = calloc(parts->count + 1, sizeof(struct part *));
    if (!sorted)
        return error_no_memory(error);
    size_t count = 0;
    for (size_t i = 0; i < parts->count; i++)
        if (parts->parts[i].range_count && !parts->parts[i].is_in_pieces)
            sorted[count++] = &parts->parts[i];
    qsort_r(sorted, count, sizeof(struct part *), compare_parts, ranges);
    for (size_t i = 1; i < count; i++)
        if (compare_sources(sorted[i - 1], sorted[i], ranges) == 0)
            sorted[i]->twin = sorted[i - 1]->twin ? sorted[i - 1]->twin : sorted[i - 1];
    free(sorted);
    return true;
}

static bool place_part(tensord_op *op, const struct tensord_part *wanted, struct part *part,
                       struct error *error)
{
    struct layout *layout = &op->layout;
    uint64_t bytes = part->tensor.bytes;
    uint64_t before = layout->bytes;
    if (part->is_new) {
        op->reading->is_new = true;
        part->stage_offset = roundup(layout->stage_bytes, GROUP_ALIGNMENT);
        return layout_add_space(layout, bytes, GROUP_ALIGNMENT, error);
    }
    return layout_add(layout, op->client, wanted->data, bytes, wanted->ranges, wanted->range_count,
                      PLACE_DESTINATION, error) &&
           (layout->bytes - before == bytes ||
            error_set(error, STATUS_INVALID_ARGUMENT,
                      "it has %" PRIu64 " bytes, and its destination %" PRIu64, bytes,
                      layout->bytes - before));
}

/* Leaves in `ranges` the selection: those of the parts that move. */
static bool plan_parts(tensord_op *op, const struct tensord_part *wanted,
                       struct range_array *ranges, struct error *error)
{
    struct parts *parts = op->reading->parts;
    size_t sliced = 0;
    for (size_t i = 0; i < parts->count; i++)
        sliced += wanted[i].slice_count != 0;
    uint64_t *spare_dims = parts->sliced_dims =
        reallocarray(NULL, sliced + 1, TENSOR_DIMS_MAX * sizeof(uint64_t));
    if (!spare_dims)
        return error_no_memory(error);
    for (size_t i = 0; i < parts->count; i++)
        if (!plan_part(op->reading->manifest, &wanted[i], &parts->parts[i], &spare_dims, ranges,
                       error))
            return error_prefix(error, "\"%s\"", wanted[i].name ? wanted[i].name : "");
    if (!find_twins(parts, ranges, error))
        return false;

    ranges->count = 0;
    for (size_t i = 0; i < parts->count; i++) {
        struct part *part = &parts->parts[i];
        if (part->twin)
            continue;
        if (!place_part(op, &wanted[i], part, error))
            return error_prefix(error, "\"%s\"", wanted[i].name);
        for (size_t j = 0; j < part->range_count; j++)
            ranges->items[ranges->count++] = ranges->items[part->first_range + j];
    }
    return true;
}

/* The payload is laid out for use already, so it moves in one piece, manifest and all. */
static bool read_all(tensord_op *op, Pb__Receive *receive, struct error *error)
{
    struct reading *reading = op->reading;
    for (size_t i = 0; i < reading->parts->count; i++) {
        const struct tensord_tensor *tensor = &reading->manifest->tensors[i];
        reading->parts->parts[i] =
            (struct part){.tensor = *tensor, .is_new = true, .stage_offset = tensor->offset};
    }
    return receive_into_new(op, reading->manifest->payload_size, error) &&
           receive_send(op, receive, error);
}

bool group_start_read(tensord_op *op, const struct tensord_receive_options *options,
                      Pb__Receive *receive, struct error *error)
{
    struct reading *reading = op->reading;
    if (options->data || options->ranges || options->selection)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a read from a group has its destinations and slices in its parts");
    reading->manifest = manifest_ref(options->group->manifest);
    size_t count = options->parts ? options->part_count : reading->manifest->count;
    reading->parts =
        count <= UINT32_MAX ? calloc(1, sizeof(struct parts) + count * sizeof(struct part)) : NULL;
    if (!reading->parts)
        return error_no_memory(error);
    op->result.count = reading->parts->count = count;
    if (!options->parts)
        return read_all(op, receive, error);

    struct range_array ranges = {0};
    bool ok = plan_parts(op, options->parts, &ranges, error) &&
              layout_allocate(&op->layout, op->client, error) &&
              receive_selected(op, receive, ranges.items, ranges.count, false, error);
    free(ranges.items);
    return ok;
}
