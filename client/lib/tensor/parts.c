#include "client/lib/tensor/parts.h"

#include "client/lib/base/hash.h"
#include "client/lib/op/staging.h"
#include "client/lib/tensor/slice.h"

#include <inttypes.h>
#include <stdlib.h>

struct parts *parts_new(struct error *error)
{
    struct parts *parts = calloc(1, sizeof(*parts));
    if (parts)
        arena_init(&parts->arena, SIZE_MAX);
    else
        error_no_memory(error);
    return parts;
}

bool parts_reserve(struct parts *parts, size_t count, struct error *error)
{
    parts->items = count <= UINT32_MAX ? calloc(count + 1, sizeof(struct part)) : NULL;
    parts->count = count;
    return parts->items || error_no_memory(error);
}

void parts_free(struct parts *parts)
{
    if (!parts)
        return;
    block_unref(parts->block);
    block_unref(parts->scratch);
    arena_release(&parts->arena);
    free(parts->items);
    free(parts);
}

struct parts *parts_of_payload(tensord_op *op, const struct manifest *manifest, struct error *error)
{
    struct parts *parts = parts_new(error);
    if (!parts || !parts_reserve(parts, manifest->count, error) ||
        !(parts->block = allocate_for(op, manifest->payload_size, BLOCK_FOR_REQUEST, error))) {
        parts_free(parts);
        return NULL;
    }
    for (size_t i = 0; i < parts->count; i++) {
        struct tensord_tensor *tensor = &parts->items[i].tensor;
        *tensor = manifest->tensors[i];
        tensor->data = tensor->bytes ? parts->block->data + tensor->offset : NULL;
    }
    return parts;
}

void identity_add(struct identity *identity, const void *data, size_t size)
{
    XXH128_hash_t hash = XXH3_128bits_withSeed(data, size, identity->low);
    *identity = (struct identity){hash.low64, hash.high64 ^ identity->high * XXH_PRIME64_1};
}

static bool keep_indexes(struct parts *parts, struct tensord_range *range, struct error *error)
{
    size_t size = range->count * sizeof(*range->indexes);
    if (range->indexes != parts->last_indexed.indexes ||
        range->count != parts->last_indexed.count) {
        uint32_t *copy = arena_allocate(&parts->arena, size);
        if (!copy)
            return error_no_memory(error);
        parts->last_indexed = *range;
        parts->last_indexes = memcpy(copy, range->indexes, size);
        parts->last_indexes_identity = (struct identity){0};
        identity_add(&parts->last_indexes_identity, copy, size);
    }
    range->indexes = parts->last_indexes;
    return true;
}

bool part_set_destination(struct parts *parts, struct part *part, const struct tensord_part *wanted,
                          struct error *error)
{
    if (wanted->data && wanted->ranges)
        return error_set(error, STATUS_INVALID_ARGUMENT, "give either data or ranges, not both");
    if (!wanted->data && !wanted->ranges)
        return true;
    struct tensord_range whole = {wanted->data, .length = wanted->bytes};
    const struct tensord_range *given = wanted->ranges ? wanted->ranges : &whole;
    size_t count = wanted->ranges ? wanted->range_count : 1;
    struct tensord_range *ranges =
        count <= UINT32_MAX ? arena_allocate(&parts->arena, count * sizeof(*ranges)) : NULL;
    if (!ranges)
        return error_no_memory(error);
    part->ranges = ranges;
    part->tensor.data = wanted->data;
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        struct tensord_range *range = &ranges[part->range_count];
        struct span span;
        *range = given[i];
        if (!span_of(range, &span, error))
            return false;
        if (!span.bytes)
            continue;
        if (!range->base)
            return error_set(error, STATUS_INVALID_ARGUMENT, "the address of the data is NULL");
        if (__builtin_add_overflow(bytes, span.bytes, &bytes))
            return error_set(error, STATUS_OUT_OF_RANGE, "the ranges' sizes overflow");
        if (range->indexes && !keep_indexes(parts, range, error))
            return false;
        const uint64_t words[] = {(uintptr_t)range->base + range->offset, range->length,
                                  range->count,
                                  range->count > 1 || range->indexes ? range->stride : 0};
        identity_add(&part->place, words, sizeof(words));
        if (range->indexes)
            identity_add(&part->place, &parts->last_indexes_identity, sizeof(struct identity));
        part->range_count++;
    }
    return bytes == part->tensor.bytes ||
           error_set(error, STATUS_INVALID_ARGUMENT,
                     "it has %" PRIu64 " bytes, and its destination %" PRIu64, part->tensor.bytes,
                     bytes);
}

static int compare_identities(const struct identity *a, const struct identity *b)
{
    if (a->low != b->low)
        return a->low < b->low ? -1 : 1;
    return (a->high > b->high) - (a->high < b->high);
}

static const struct identity *identity_at(const struct part *part, size_t field)
{
    return (const void *)((const char *)part + field);
}

static int compare_parts(const void *a, const void *b, void *field)
{
    const struct part *first = *(struct part *const *)a;
    const struct part *second = *(struct part *const *)b;
    int order = compare_identities(identity_at(first, *(size_t *)field),
                                   identity_at(second, *(size_t *)field));
    return order ? order : (first > second) - (first < second);
}

/* Among the chosen parts, makes the first with each identity the twin of the others that have it.
 */
static bool find_twins(struct parts *parts, bool (*is_chosen)(const struct part *part),
                       size_t field, struct error *error)
{
    struct part **sorted = calloc(parts->count + 1, sizeof(struct part *));
    if (!sorted)
        return error_no_memory(error);
    size_t count = 0;
    for (struct part *part = parts->items; part < parts->items + parts->count; part++)
        if (part->tensor.bytes && is_chosen(part))
            sorted[count++] = part;
    qsort_r(sorted, count, sizeof(struct part *), compare_parts, &field);
    for (size_t i = 1, first = 0; i < count; i++) {
        if (compare_identities(identity_at(sorted[first], field), identity_at(sorted[i], field)))
            first = i;
        else
            sorted[i]->twin = sorted[first];
    }
    free(sorted);
    return true;
}

static bool is_any(const struct part *part)
{
    return part;
}

static bool is_new(const struct part *part)
{
    return !part->ranges;
}

static bool has_destination(const struct part *part)
{
    return part->ranges;
}

static bool is_direct(const struct part *part)
{
    return part->route == ROUTE_DIRECT;
}

static uint64_t reserve(uint64_t *end, uint64_t bytes)
{
    uint64_t start = roundup(*end, GROUP_ALIGNMENT);
    *end = MIN(start + bytes, INT64_MAX); /* no host has that much, so it is refused later */
    return start;
}

bool parts_pack_offsets(struct parts *parts, struct error *error)
{
    if (!find_twins(parts, is_any, offsetof(struct part, source), error))
        return false;
    uint64_t end = 0;
    for (struct part *part = parts->items; part < parts->items + parts->count; part++) {
        part->tensor.offset =
            part->twin ? part->twin->tensor.offset : reserve(&end, part->tensor.bytes);
        part->twin = NULL;
    }
    return true;
}

bool part_is_in_pieces(const struct part *part)
{
    return part->range_count > 1 || part->ranges->count > 1 || part->ranges->indexes;
}

static bool choose_routes(struct parts *parts, struct error *error)
{
    struct part *end = parts->items + parts->count;
    if (!find_twins(parts, has_destination, offsetof(struct part, place), error) ||
        !find_twins(parts, is_new, offsetof(struct part, source), error))
        return false;
    for (struct part *part = parts->items; part < end; part++) {
        if (part->twin)
            part->route =
                compare_identities(&part->source, &part->twin->source) ? ROUTE_COMPARE : ROUTE_NONE;
        else if (part->tensor.bytes)
            part->route = is_new(part) ? ROUTE_NEW : ROUTE_DIRECT;
    }
    if (!find_twins(parts, is_direct, offsetof(struct part, source), error))
        return false;
    for (struct part *part = parts->items; part < end; part++) {
        if (is_direct(part) && part->twin)
            part->route = ROUTE_COPY;
        else if (is_direct(part) && part->needs_one_piece)
            part->route = ROUTE_SCATTER;
    }
    return true;
}

static bool check_apart(const struct parts *parts, struct error *error)
{
    struct range_array all = {0};
    bool ok = true;
    for (const struct part *part = parts->items; part < parts->items + parts->count; part++) {
        if (part->route == ROUTE_NONE || part->route == ROUTE_COMPARE)
            continue;
        for (size_t i = 0; ok && i < part->range_count; i++)
            ok = range_array_append(&all, part->ranges[i], error);
    }
    ok = ok && ranges_check_apart(all.items, all.count, error);
    free(all.items);
    return ok;
}

static bool uses_scratch(const struct part *part)
{
    return part->route == ROUTE_SCATTER || part->route == ROUTE_COMPARE;
}

bool parts_route(struct parts *parts, tensord_client *client, enum block_purpose purpose,
                 struct error *error)
{
    if (!choose_routes(parts, error) || !check_apart(parts, error))
        return false;
    struct part *end = parts->items + parts->count;
    uint64_t new_bytes = 0;
    uint64_t scratch_bytes = 0;
    for (struct part *part = parts->items; part < end; part++) {
        uint64_t bytes = part->tensor.bytes;
        if (part->route == ROUTE_NEW || uses_scratch(part))
            part->space = (struct tensord_range){
                NULL, reserve(uses_scratch(part) ? &scratch_bytes : &new_bytes, bytes), bytes, 1, 0,
                NULL};
        parts->has_comparisons |= part->route == ROUTE_COMPARE;
        parts->bytes_to_finish += uses_scratch(part) || part->route == ROUTE_COPY ? bytes : 0;
    }
    if ((new_bytes && !(parts->block = allocate_block(client, new_bytes, purpose, error))) ||
        (scratch_bytes &&
         !(parts->scratch = allocate_block(client, scratch_bytes, purpose, error))))
        return false;
    for (struct part *part = parts->items; part < end; part++) {
        if (uses_scratch(part)) {
            part->space.base = parts->scratch->data;
        } else if (part->route == ROUTE_NEW) {
            part->space.base = parts->block->data;
            part->tensor.data = parts->block->data + part->space.offset;
        } else if (is_new(part) && part->twin) {
            part->tensor.data = part->twin->tensor.data;
        }
    }
    return true;
}

size_t part_target(const struct part *part, const struct tensord_range **ranges)
{
    *ranges = is_direct(part) ? part->ranges : &part->space;
    return is_direct(part) ? part->range_count : part->space.count;
}

static bool finish_part(const struct part *part, tensord_op *op, struct error *error)
{
    struct range_cursor own = {part->ranges, 0};
    struct range_cursor other = {part->route == ROUTE_COPY ? part->twin->ranges : &part->space, 0};
    uint64_t bytes = part->tensor.bytes;
    bool are_equal = true;
    if (part->route != ROUTE_COMPARE && op->fence)
        return staging_copy(op, &own, &other, bytes, error);
    if (part->route != ROUTE_COMPARE)
        range_cursor_copy(&own, &other, bytes);
    else if (!op->fence)
        are_equal = range_cursor_equal(&own, &other, bytes);
    else if (!staging_compare(op, &own, &other, bytes, &are_equal, error))
        return false;
    return are_equal || error_set(error, STATUS_INVALID_ARGUMENT,
                                  "\"%s\" and \"%s\" are tied to one destination, but they differ",
                                  part->twin->tensor.name, part->tensor.name);
}

bool parts_finish(const struct parts *parts, tensord_op *op, struct error *error)
{
    /* Staging lets go of the lock by itself. */
    bool is_slow = parts->bytes_to_finish > CLIENT_BRIEF_COPY && !op->fence;
    bool ok = true;
    if (is_slow)
        client_unlock(op->client);
    /* A twin comes before the parts that name it, so it is in place by their turn. */
    for (size_t i = 0; ok && parts->bytes_to_finish && i < parts->count; i++)
        if (uses_scratch(&parts->items[i]) || parts->items[i].route == ROUTE_COPY)
            ok = finish_part(&parts->items[i], op, error);
    if (is_slow)
        client_relock(op->client);
    return ok;
}

void parts_hand_over(struct parts *parts, tensord_op *op)
{
    block_unref(parts->scratch);
    parts->scratch = NULL;
    op->parts = parts;
    op->result.count = parts->count;
    if (parts->block) {
        parts->block->is_private = false;
        op->block = block_ref(parts->block);
    }
}

const struct tensord_tensor *tensord_op_part(const tensord_op *op, size_t position)
{
    const struct parts *parts = op_has_ended(op) && !op->error ? op->parts : NULL;
    return parts && position < parts->count ? &parts->items[position].tensor : NULL;
}
