#include "client/lib/tensor/plan.h"

#include <inttypes.h>
#include <stdlib.h>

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

static struct shard shard_of(const struct tensord_tensor *tensor, size_t source)
{
    return (struct shard){tensor, tensor ? tensor->dims : NULL, NULL, source};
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
    if (plan->source_count == 1 || plan->atlas)
        return true;
    for (size_t i = 0; i < plan->source_count; i++)
        total += count_tensors(&plan->sources[i]);
    list->shards = arena_allocate(list->arena, total * sizeof(struct shard));
    if (!list->shards)
        return error_no_memory(error);
    for (size_t i = 0; i < plan->source_count; i++)
        for (size_t j = 0; j < count_tensors(&plan->sources[i]); j++)
            list->shards[list->count++] = shard_of(tensor_at(&plan->sources[i], j), i);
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
        *only = shard_of(source->manifest ? manifest_find(source->manifest, name) : unnamed, 0);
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

static bool fit_together(const struct tensord_tensor *first, const struct tensord_tensor *other,
                         size_t dim)
{
    bool fit = first->dtype == other->dtype && first->rank == other->rank;
    for (size_t i = 0; fit && i < first->rank; i++)
        fit = i == dim || first->dims[i] == other->dims[i];
    return fit;
}

static uint64_t *new_numbers(struct arena *arena, const uint64_t *numbers, size_t count)
{
    uint64_t *copy = arena_allocate(arena, count * sizeof(*copy));
    for (size_t i = 0; copy && i < count; i++)
        copy[i] = numbers ? numbers[i] : 0;
    return copy;
}

/* Lays the shards end to end, and makes `whole`, which is the first of them, the joined tensor. */
static bool join_shards(struct arena *arena, int64_t given_dim, struct shard *shards, size_t count,
                        struct tensord_tensor *whole, struct error *error)
{
    int64_t rank = whole->rank;
    if (given_dim < -rank || given_dim >= rank)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s has no dimension %" PRId64 " to join along", tensor_text(whole).text,
                         given_dim);
    size_t dim = (size_t)(given_dim < 0 ? given_dim + rank : given_dim);
    uint64_t *dims = new_numbers(arena, whole->dims, whole->rank);
    for (size_t i = 1; dims && i < count; i++) {
        const struct tensord_tensor *next = shards[i].tensor;
        uint64_t *offset = new_numbers(arena, NULL, whole->rank);
        if (!offset)
            return error_no_memory(error);
        offset[dim] = dims[dim];
        shards[i].offset = offset;
        if (!tensord_dtype_bits(whole->dtype) || !fit_together(whole, next, dim) ||
            __builtin_add_overflow(dims[dim], next->dims[dim], &dims[dim]))
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "the shards do not join along %zu: %s and %s", dim,
                             tensor_text(whole).text, tensor_text(next).text);
    }
    struct tensor_meta meta;
    if (!dims)
        return error_no_memory(error);
    if (!tensor_meta_init(&meta, whole->dtype, dims, whole->rank, whole->bytes, error))
        return false;
    whole->dims = dims;
    whole->bytes = meta.bytes;
    return true;
}

static size_t count_namesakes(const struct shard_list *list, const struct shard *first)
{
    size_t count = 1;
    while (list->shards && first + count < list->shards + list->count &&
           strcmp(name_of(first[count].tensor), name_of(first->tensor)) == 0)
        count++;
    return count;
}

static bool refuse_name(struct error *error)
{
    return error_set(error, STATUS_NOT_FOUND, "the group has no such tensor");
}

static bool tile_by_joins(const struct shard_list *list, const char *name, struct origin *origin,
                          struct error *error)
{
    struct shard only;
    const struct shard *first = find_first(list, name, &only);
    if (!first)
        return refuse_name(error);
    const struct tensord_join *join = find_join(list->plan, name);
    size_t count = join ? count_namesakes(list, first) : 1;
    struct tiling *tiling = arena_allocate(list->arena, sizeof(*tiling) + count * sizeof(*first));
    if (!tiling)
        return error_no_memory(error);
    struct shard *shards = memcpy(tiling + 1, first, count * sizeof(*first));
    tiling->whole = *first->tensor;
    origin->tiling = tiling;
    return (!join || join_shards(list->arena, join->dim, shards, count, &tiling->whole, error)) &&
           tiling_make(tiling, shards, count, list->arena, error);
}

static bool tile_by_atlas(const struct plan *plan, const char *name, struct origin *origin,
                          struct error *error)
{
    const struct atlas_entry *entry = atlas_find(plan->atlas, name);
    if (!entry)
        return refuse_name(error);
    origin->tiling = &entry->tiling;
    return plan->only_describes || atlas_check_agreement(plan->atlas, entry, error);
}

/* The picks of one part. */
struct picks {
    const struct tensord_pick *first;
    size_t count;
};

static bool apply_pick(struct arena *arena, const struct tensord_pick *pick,
                       const struct tensord_tensor *whole, struct axis *axis, struct error *error)
{
    struct stretch *stretches = arena_allocate(arena, pick->count * sizeof(*stretches));
    if (!stretches)
        return error_no_memory(error);
    *axis = (struct axis){stretches, 0};
    for (size_t i = 0; i < pick->count; i++) {
        uint64_t index = pick->indexes[i];
        if (index >= whole->dims[pick->dim])
            return error_set(error, STATUS_OUT_OF_RANGE,
                             "%" PRIu64 " is not within dimension %" PRIu64 ", of size %" PRIu64,
                             index, pick->dim, whole->dims[pick->dim]);
        if (i && index == pick->indexes[i - 1] + 1)
            stretches[axis->count - 1].length++;
        else
            stretches[axis->count++] = (struct stretch){index, i, 1};
    }
    return true;
}

static bool check_pick(const struct tensord_pick *pick, const struct tensord_part *wanted,
                       uint32_t rank, uint64_t *picked, struct error *error)
{
    if (pick->dim >= rank)
        return error_set(error, STATUS_OUT_OF_RANGE,
                         "a tensor of rank %" PRIu32 " has no dimension %" PRIu64, rank, pick->dim);
    bool is_taken = *picked >> pick->dim & 1;
    for (size_t i = 0; i < wanted->slice_count; i++)
        is_taken |= wanted->slices[i].dim == pick->dim;
    *picked |= UINT64_C(1) << pick->dim;
    return !is_taken || error_set(error, STATUS_INVALID_ARGUMENT,
                                  "dimension %" PRIu64 " is sliced twice", pick->dim);
}

/* Fills the origin's axes, and changes the box's extents to the part's. */
static bool make_axes(struct arena *arena, const struct tensord_part *wanted, struct picks picks,
                      struct box *box, struct origin *origin, struct error *error)
{
    const struct tensord_tensor *whole = &origin->tiling->whole;
    struct stretch *stretches = arena_allocate(arena, whole->rank * sizeof(*stretches));
    origin->axes = arena_allocate(arena, whole->rank * sizeof(*origin->axes));
    if (!stretches || !origin->axes)
        return error_no_memory(error);
    for (size_t i = 0; i < whole->rank; i++) {
        stretches[i] = (struct stretch){box->starts[i], 0, box->extents[i]};
        origin->axes[i] = (struct axis){&stretches[i], 1};
    }
    uint64_t picked = 0;
    for (size_t i = 0; i < picks.count; i++) {
        const struct tensord_pick *pick = &picks.first[i];
        if (!check_pick(pick, wanted, whole->rank, &picked, error) ||
            !apply_pick(arena, pick, whole, &origin->axes[pick->dim], error))
            return false;
        box->extents[pick->dim] = pick->count;
    }
    return true;
}

/* For a part that is not the whole tensor. */
static bool shape_part(struct arena *arena, const struct box *box, struct part *part,
                       struct error *error)
{
    struct tensord_tensor *tensor = &part->tensor;
    struct tensor_meta meta;
    if (!tensord_dtype_bits(tensor->dtype))
        return error_set(error, STATUS_INVALID_ARGUMENT, "a %s tensor cannot be sliced",
                         tensord_dtype_name(tensor->dtype));
    if (!tensor_meta_init(&meta, tensor->dtype, box->extents, tensor->rank, 0, error))
        return false;
    identity_add(&part->source, &tensor->dtype, sizeof(tensor->dtype));
    identity_add(&part->source, tensor->dims, tensor->rank * sizeof(uint64_t));
    for (size_t i = 0; i < tensor->rank; i++) {
        const struct axis *axis = &part->origin->axes[i];
        identity_add(&part->source, axis->stretches, axis->count * sizeof(struct stretch));
    }
    tensor->bytes = meta.bytes;
    tensor->dims = new_numbers(arena, box->extents, tensor->rank);
    return tensor->dims || error_no_memory(error);
}

static bool describe_part(const struct shard_list *list, const struct tensord_part *wanted,
                          struct picks picks, struct part *part, struct error *error)
{
    const char *name = wanted->name ? wanted->name : "";
    struct origin *origin = arena_allocate(list->arena, sizeof(*origin));
    if (!origin)
        return error_no_memory(error);
    *origin = (struct origin){0};
    if (!(list->plan->atlas ? tile_by_atlas(list->plan, name, origin, error)
                            : tile_by_joins(list, name, origin, error)))
        return false;
    const struct tensord_tensor *whole = &origin->tiling->whole;
    *part = (struct part){.tensor = *whole, .origin = origin, .source = origin->tiling->identity};
    part->tensor.name = name_of(whole);
    identity_add(&part->source, &whole->bytes, sizeof(whole->bytes));

    struct box box;
    if (!slice_box(whole, wanted->slices, wanted->slice_count, &box, error))
        return false;
    bool is_whole = !picks.count;
    for (size_t i = 0; i < whole->rank; i++)
        is_whole &= box.extents[i] == whole->dims[i];
    return is_whole || (make_axes(list->arena, wanted, picks, &box, origin, error) &&
                        shape_part(list->arena, &box, part, error));
}

static bool describe_wanted(const struct shard_list *list, struct parts *parts, struct error *error)
{
    const struct plan *plan = list->plan;
    size_t next_pick = 0;
    for (size_t i = 0; i < parts->count; i++) {
        struct part *part = &parts->items[i];
        struct picks picks = {plan->picks ? plan->picks + next_pick : NULL, 0};
        for (; plan->picks && next_pick < plan->pick_count && plan->picks[next_pick].part == i;
             next_pick++)
            picks.count++;
        if (!describe_part(list, &plan->wanted[i], picks, part, error) ||
            !part_set_destination(parts, part, &plan->wanted[i], error))
            return plan_name_error(plan->wanted[i].name, error);
        part->needs_one_piece =
            part->range_count && part_is_in_pieces(part) && !part_is_sequential(part);
    }
    return next_pick == plan->pick_count ||
           error_set(error, STATUS_INVALID_ARGUMENT, "pick %zu names no part, or is out of order",
                     next_pick);
}

static bool describe_whole(const struct shard_list *list, const char *name, struct parts *parts,
                           struct error *error)
{
    return describe_part(list, &(struct tensord_part){.name = name}, (struct picks){0},
                         &parts->items[parts->count++], error) ||
           plan_name_error(name, error);
}

/* In the order in which the names first appear. */
static bool describe_all(const struct shard_list *list, struct parts *parts, struct error *error)
{
    const struct plan *plan = list->plan;
    parts->count = 0;
    if (plan->pick_count)
        return error_set(error, STATUS_INVALID_ARGUMENT, "picks need parts");
    for (size_t i = 0; plan->atlas && i < plan->atlas->count; i++)
        if (!describe_whole(list, plan->atlas->entries[i].tiling.whole.name, parts, error))
            return false;
    for (size_t i = 0; !plan->atlas && i < plan->source_count; i++) {
        for (size_t j = 0; j < count_tensors(&plan->sources[i]); j++) {
            const struct tensord_tensor *tensor = tensor_at(&plan->sources[i], j);
            struct shard only;
            const struct shard *first = find_first(list, name_of(tensor), &only);
            if (first->tensor == tensor && first->source == i &&
                !describe_whole(list, name_of(tensor), parts, error))
                return false;
        }
    }
    return true;
}

static void find_ignored(const struct shard_list *list)
{
    const struct plan *plan = list->plan;
    for (size_t i = 0; list->shards && i < plan->source_count; i++)
        plan->sources[i].is_ignored = count_tensors(&plan->sources[i]) != 0;
    for (size_t i = 0; i < list->count; i++) {
        const char *name = name_of(list->shards[i].tensor);
        if (!i || strcmp(name_of(list->shards[i - 1].tensor), name) != 0 || find_join(plan, name))
            plan->sources[list->shards[i].source].is_ignored = false;
    }
}

static size_t count_names(const struct shard_list *list)
{
    if (list->plan->atlas)
        return list->plan->atlas->count;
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
        (plan->wanted ? describe_wanted : describe_all)(&list, parts, error)) {
        find_ignored(&list);
        return parts;
    }
    parts_free(parts);
    return NULL;
}
