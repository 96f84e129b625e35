#include "client/lib/tensor/plan.h"

#include <inttypes.h>
#include <stdlib.h>

/* One source's tensor of some name. */
struct shard {
    const struct tensord_tensor *tensor;
    size_t source;
};

/* Where one part comes from. */
struct origin {
    const struct shard *shards; /* more than one only if they join */
    size_t count;
    size_t dim;             /* along which they do */
    const uint64_t *starts; /* of the part's slice of the joined tensor; NULL if it is whole */
};

/* All shards, by name and then by source. One source is searched itself, and needs no list. */
struct shard_list {
    const struct plan *plan;
    struct arena *arena;
    struct shard *shards;
    size_t count;
};

static const char *name_of(const struct tensord_tensor *tensor)
{
    return tensor->name ? tensor->name : "";
}

static size_t count_tensors(const struct plan_source *source)
{
    return source->manifest ? source->manifest->count : source->tensor != NULL;
}

static const struct tensord_tensor *tensor_at(const struct plan_source *source, size_t position)
{
    return source->manifest ? &source->manifest->tensors[position] : source->tensor;
}

static int compare_shards(const void *a, const void *b)
{
    const struct shard *first = a;
    const struct shard *second = b;
    int order = strcmp(name_of(first->tensor), name_of(second->tensor));
    return order ? order : (first->source > second->source) - (first->source < second->source);
}

static bool list_shards(struct shard_list *list, struct error *error)
{
    const struct plan *plan = list->plan;
    size_t total = 0;
    if (plan->source_count == 1)
        return true;
    for (size_t i = 0; i < plan->source_count; i++)
        total += count_tensors(&plan->sources[i]);
    list->shards = arena_allocate(list->arena, total * sizeof(struct shard));
    if (!list->shards)
        return error_no_memory(error);
    for (size_t i = 0; i < plan->source_count; i++)
        for (size_t j = 0; j < count_tensors(&plan->sources[i]); j++)
            list->shards[list->count++] = (struct shard){tensor_at(&plan->sources[i], j), i};
    qsort(list->shards, list->count, sizeof(struct shard), compare_shards);
    return true;
}

/* The first of the shards with this name, or NULL. A single source's is put in `only`. */
static const struct shard *find_first(const struct shard_list *list, const char *name,
                                      struct shard *only)
{
    if (!list->shards) {
        const struct plan_source *source = list->plan->sources;
        const struct tensord_tensor *unnamed = *name ? NULL : source->tensor;
        *only =
            (struct shard){source->manifest ? manifest_find(source->manifest, name) : unnamed, 0};
        return only->tensor ? only : NULL;
    }
    size_t low = 0;
    for (size_t high = list->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(name_of(list->shards[middle].tensor), name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    bool is_found = low < list->count && strcmp(name_of(list->shards[low].tensor), name) == 0;
    return is_found ? &list->shards[low] : NULL;
}

static int compare_joins(const void *a, const void *b)
{
    const char *first = ((const struct tensord_join *)a)->name;
    const char *second = ((const struct tensord_join *)b)->name;
    return first && second ? strcmp(first, second) : !second - !first;
}

void plan_sort_joins(struct tensord_join *joins, size_t count)
{
    if (count)
        qsort(joins, count, sizeof(*joins), compare_joins);
}

static const struct tensord_join *find_join(const struct plan *plan, const char *name)
{
    if (!plan->join_count)
        return NULL;
    const struct tensord_join *join = bsearch(&(struct tensord_join){.name = name}, plan->joins,
                                              plan->join_count, sizeof(*join), compare_joins);
    return join || plan->joins->name ? join : plan->joins;
}

static struct tensor_meta_text text_of(const struct tensord_tensor *tensor)
{
    struct tensor_meta meta;
    struct error ignored;
    tensor_meta_init(&meta, tensor->dtype, tensor->dims, tensor->rank, tensor->bytes, &ignored);
    return tensor_meta_text(&meta);
}

static bool fit_together(const struct tensord_tensor *first, const struct tensord_tensor *other,
                         size_t dim)
{
    bool fit = first->dtype == other->dtype && first->rank == other->rank;
    for (size_t i = 0; fit && i < first->rank; i++)
        fit = i == dim || first->dims[i] == other->dims[i];
    return fit;
}

/* Takes in the other shards of the origin's name, and makes `whole` the joined tensor. */
static bool join_shards(const struct shard_list *list, int64_t dim, struct origin *origin,
                        struct tensord_tensor *whole, uint64_t *dims, struct error *error)
{
    int64_t rank = whole->rank;
    if (dim < -rank || dim >= rank)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s has no dimension %" PRId64 " to join along", text_of(whole).text, dim);
    origin->dim = (size_t)(dim < 0 ? dim + rank : dim);
    memcpy(dims, whole->dims, whole->rank * sizeof(*dims));
    for (; list->shards && origin->shards + origin->count < list->shards + list->count;
         origin->count++) {
        const struct tensord_tensor *next = origin->shards[origin->count].tensor;
        if (strcmp(name_of(next), name_of(whole)) != 0)
            break;
        if (!tensord_dtype_bits(whole->dtype) || !fit_together(whole, next, origin->dim) ||
            __builtin_add_overflow(dims[origin->dim], next->dims[origin->dim], &dims[origin->dim]))
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "the shards do not join along %zu: %s and %s", origin->dim,
                             text_of(whole).text, text_of(next).text);
    }
    whole->dims = dims;
    return true;
}

static const uint64_t *keep_numbers(struct arena *arena, const uint64_t *numbers, size_t count)
{
    uint64_t *copy = arena_allocate(arena, count * sizeof(*copy));
    return copy ? memcpy(copy, numbers, count * sizeof(*copy)) : NULL;
}

/* For a part that is not simply one shard. */
static bool shape_part(struct arena *arena, const struct box *box, struct part *part,
                       struct origin *origin, struct error *error)
{
    struct tensord_tensor *tensor = &part->tensor;
    struct tensor_meta meta;
    if (!tensord_dtype_bits(tensor->dtype))
        return error_set(error, STATUS_INVALID_ARGUMENT, "a %s tensor cannot be sliced",
                         tensord_dtype_name(tensor->dtype));
    if (!tensor_meta_init(&meta, tensor->dtype, box->extents, tensor->rank, 0, error))
        return false;
    tensor->bytes = meta.bytes;
    tensor->dims = keep_numbers(arena, box->extents, tensor->rank);
    origin->starts = keep_numbers(arena, box->starts, tensor->rank);
    if (!tensor->dims || !origin->starts)
        return error_no_memory(error);
    for (size_t i = 0; origin->count > 1 && i < origin->dim; i++)
        part->needs_one_piece |= box->extents[i] > 1;

    const uint64_t words[] = {tensor->dtype, origin->dim};
    size_t size = tensor->rank * sizeof(uint64_t);
    identity_add(&part->source, words, sizeof(words));
    identity_add(&part->source, box->starts, size);
    identity_add(&part->source, box->extents, size);
    for (size_t i = 0; i < origin->count; i++)
        identity_add(&part->source, origin->shards[i].tensor->dims, size);
    return true;
}

static bool describe_part(const struct shard_list *list, const struct tensord_part *wanted,
                          struct part *part, struct error *error)
{
    const char *name = wanted->name ? wanted->name : "";
    struct origin *origin = arena_allocate(list->arena, sizeof(*origin) + sizeof(struct shard));
    if (!origin)
        return error_no_memory(error);
    *origin = (struct origin){find_first(list, name, (struct shard *)(origin + 1)), .count = 1};
    if (!origin->shards)
        return error_set(error, STATUS_NOT_FOUND, "the group has no such tensor");
    part->origin = origin;
    part->tensor = *origin->shards->tensor;
    part->tensor.name = name_of(&part->tensor);

    struct tensord_tensor whole = part->tensor;
    uint64_t dims[TENSOR_DIMS_MAX];
    struct box box;
    const struct tensord_join *join = find_join(list->plan, name);
    if ((join && !join_shards(list, join->dim, origin, &whole, dims, error)) ||
        !slice_box(&whole, wanted->slices, wanted->slice_count, &box, error))
        return false;
    for (const struct shard *shard = origin->shards; shard < origin->shards + origin->count;
         shard++) {
        const uint64_t words[] = {shard->source, shard->tensor->offset, shard->tensor->bytes};
        identity_add(&part->source, words, sizeof(words));
    }
    bool is_one_shard = origin->count == 1;
    for (size_t i = 0; i < whole.rank; i++)
        is_one_shard &= box.extents[i] == whole.dims[i];
    return is_one_shard || shape_part(list->arena, &box, part, origin, error);
}

static bool name_error(const char *name, struct error *error)
{
    return name && *name ? error_prefix(error, "\"%s\"", name) : false;
}

static bool describe_wanted(const struct shard_list *list, struct parts *parts, struct error *error)
{
    const struct tensord_part *wanted = list->plan->wanted;
    for (size_t i = 0; i < parts->count; i++)
        if (!describe_part(list, &wanted[i], &parts->items[i], error) ||
            !part_set_destination(parts, &parts->items[i], &wanted[i], error))
            return name_error(wanted[i].name, error);
    return true;
}

/* In the order in which the names first appear. */
static bool describe_all(const struct shard_list *list, struct parts *parts, struct error *error)
{
    const struct plan *plan = list->plan;
    parts->count = 0;
    for (size_t i = 0; i < plan->source_count; i++) {
        for (size_t j = 0; j < count_tensors(&plan->sources[i]); j++) {
            struct tensord_part wanted = {.name = name_of(tensor_at(&plan->sources[i], j))};
            struct shard only;
            if (find_first(list, wanted.name, &only)->source == i &&
                !describe_part(list, &wanted, &parts->items[parts->count++], error))
                return name_error(wanted.name, error);
        }
    }
    return true;
}

static size_t count_names(const struct shard_list *list)
{
    size_t count = list->shards ? 0 : count_tensors(list->plan->sources);
    for (size_t i = 0; i < list->count; i++)
        count +=
            !i || strcmp(name_of(list->shards[i - 1].tensor), name_of(list->shards[i].tensor)) != 0;
    return count;
}

static bool check_joins(const struct shard_list *list, struct error *error)
{
    const struct plan *plan = list->plan;
    struct shard only;
    for (const struct tensord_join *join = plan->joins; join < plan->joins + plan->join_count;
         join++)
        if (join->name && !find_first(list, join->name, &only))
            return error_set(error, STATUS_NOT_FOUND, "there is no tensor \"%s\" to join",
                             join->name);
    return true;
}

struct parts *plan_describe(const struct plan *plan, struct error *error)
{
    struct parts *parts = parts_new(error);
    if (!parts)
        return NULL;
    struct shard_list list = {plan, &parts->arena, NULL, 0};
    if (list_shards(&list, error) && (!plan->join_count || check_joins(&list, error)) &&
        parts_reserve(parts, plan->wanted ? plan->wanted_count : count_names(&list), error) &&
        (plan->wanted ? describe_wanted : describe_all)(&list, parts, error))
        return parts;
    parts_free(parts);
    return NULL;
}

/* Adds the place of a box of the part, whose `target` is one piece. */
static bool place_box(const struct part *part, const struct tensord_range *target,
                      const struct box *box, struct range_array *destination, struct error *error)
{
    struct tensord_tensor placed = part->tensor;
    size_t first = destination->count;
    uint64_t bytes;
    placed.offset = target->offset;
    if (!box_select(&placed, box, destination, &bytes, error))
        return false;
    for (size_t i = first; i < destination->count; i++)
        destination->items[i].base = target->base;
    return true;
}

static bool place_next(struct range_cursor *target, uint64_t bytes, struct range_array *destination,
                       struct error *error)
{
    while (bytes) {
        struct tensord_range range = range_cursor_take(target, bytes);
        if (!range_array_append(destination, range, error))
            return false;
        bytes -= range.count * range.length;
    }
    return true;
}

static bool assign_part(const struct plan *plan, const struct part *part, struct error *error)
{
    const struct origin *origin = part->origin;
    const struct tensord_range *target;
    if (!part_target(part, &target))
        return true;
    struct box from;
    struct box to;
    for (size_t i = 0; i < part->tensor.rank; i++) {
        from.starts[i] = origin->starts ? origin->starts[i] : 0;
        to.starts[i] = 0;
        from.extents[i] = to.extents[i] = part->tensor.dims[i];
    }
    struct range_cursor cursor = {target, 0};
    size_t dim = origin->dim;
    uint64_t shard_end = 0;
    for (const struct shard *shard = origin->shards; shard < origin->shards + origin->count;
         shard++) {
        if (origin->count > 1) {
            uint64_t shard_start = shard_end;
            shard_end += shard->tensor->dims[dim];
            uint64_t start = MAX(origin->starts[dim], shard_start);
            uint64_t stop = MIN(origin->starts[dim] + part->tensor.dims[dim], shard_end);
            if (start >= stop)
                continue;
            from.starts[dim] = start - shard_start;
            to.starts[dim] = start - origin->starts[dim];
            from.extents[dim] = to.extents[dim] = stop - start;
        }
        /* Unless the shards interleave in the part, each fills the next bytes of the target. */
        struct plan_source *source = &plan->sources[shard->source];
        uint64_t bytes;
        if (!box_select(shard->tensor, &from, &source->selection, &bytes, error) ||
            !(part->needs_one_piece ? place_box(part, target, &to, &source->destination, error)
                                    : place_next(&cursor, bytes, &source->destination, error)))
            return false;
    }
    return true;
}

bool plan_assign(const struct plan *plan, const struct parts *parts, struct error *error)
{
    for (const struct part *part = parts->items; part < parts->items + parts->count; part++)
        if (!assign_part(plan, part, error))
            return name_error(part->tensor.name, error);
    return true;
}

void plan_source_release(struct plan_source *source)
{
    free(source->selection.items);
    free(source->destination.items);
    source->selection = source->destination = (struct range_array){0};
}
