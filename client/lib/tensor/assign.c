/* A piece is what one cell of a tensor has of one box of a part. This walks each part's pieces,
 * chooses a source for each, and adds it to that source's request. */
#include "client/lib/base/api.h"
#include "client/lib/tensor/plan.h"

#include <inttypes.h>
#include <stdlib.h>

struct walk {
    const struct part *part;
    size_t turns[TENSOR_DIMS_MAX]; /* the present stretch along each dimension */
    size_t next_cell;

    /* The present piece. */
    const struct cell *cell;
    uint64_t bounds[2 * TENSOR_DIMS_MAX]; /* in the whole tensor */
    struct box in_part;
};

static void begin_walk(struct walk *walk, const struct part *part)
{
    walk->part = part;
    walk->next_cell = 0;
    memset(walk->turns, 0, part->tensor.rank * sizeof(*walk->turns));
}

static bool cut_piece(struct walk *walk)
{
    const struct origin *origin = walk->part->origin;
    const uint64_t *cell = walk->cell->bounds;
    for (size_t i = 0; i < walk->part->tensor.rank; i++) {
        struct stretch stretch = origin->axes ? origin->axes[i].stretches[walk->turns[i]]
                                              : (struct stretch){0, 0, walk->part->tensor.dims[i]};
        uint64_t start = stretch.in_whole;
        uint64_t stop = start + stretch.length;
        if (cell && (start = MAX(start, cell[2 * i])) >= (stop = MIN(stop, cell[2 * i + 1])))
            return false;
        walk->bounds[2 * i] = start;
        walk->bounds[2 * i + 1] = stop;
        walk->in_part.starts[i] = stretch.in_part + start - stretch.in_whole;
        walk->in_part.extents[i] = stop - start;
    }
    return true;
}

static bool turn_to_next_box(struct walk *walk)
{
    const struct axis *axes = walk->part->origin->axes;
    for (size_t i = walk->part->tensor.rank; axes && i--;) {
        if (++walk->turns[i] < axes[i].count)
            return true;
        walk->turns[i] = 0;
    }
    return false;
}

/* The part must not be empty. */
static bool next_piece(struct walk *walk)
{
    const struct tiling *tiling = walk->part->origin->tiling;
    do {
        while (walk->next_cell < tiling->cell_count) {
            walk->cell = &tiling->cells[walk->next_cell++];
            if (!cut_piece(walk))
                continue;
            size_t ahead = walk->next_cell + SHARDS_AHEAD;
            if (ahead < tiling->cell_count && tiling->cells[ahead].holder_count)
                shard_prefetch(tiling->cells[ahead].holders);
            return true;
        }
        walk->next_cell = 0;
    } while (turn_to_next_box(walk));
    return false;
}

bool part_is_sequential(const struct part *part)
{
    struct walk walk;
    begin_walk(&walk, part);
    for (uint64_t passed = 0; next_piece(&walk);) {
        const struct box *box = &walk.in_part;
        uint64_t first = 0;
        uint64_t last = 0;
        uint64_t elements = 1;
        for (size_t i = 0; i < part->tensor.rank; i++) {
            first = first * part->tensor.dims[i] + box->starts[i];
            last = last * part->tensor.dims[i] + box->starts[i] + box->extents[i] - 1;
            elements *= box->extents[i];
        }
        if (first != passed || last != passed + elements - 1 ||
            elements * tensord_dtype_bits(part->tensor.dtype) % 8)
            return false;
        passed += elements;
    }
    return true;
}

static uint64_t bytes_of_piece(const struct walk *walk)
{
    const struct tensord_tensor *tensor = &walk->part->tensor;
    unsigned bits = tensord_dtype_bits(tensor->dtype);
    uint64_t elements = 1;
    for (size_t i = 0; i < tensor->rank; i++)
        elements *= walk->in_part.extents[i];
    return bits ? elements / 8 * bits + (elements % 8 * bits + 7) / 8 : tensor->bytes;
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

/* With no `destination`, it only passes the bytes. */
static bool place_next(struct range_cursor *target, uint64_t bytes, struct range_array *destination,
                       struct error *error)
{
    while (bytes) {
        struct tensord_range range = range_cursor_take(target, bytes);
        if (destination && !range_array_append(destination, range, error))
            return false;
        bytes -= range.count * range.length;
    }
    return true;
}

struct assignment {
    struct plan *plan;
    uint64_t *loads; /* the bytes that each host is asked for; NULL without an atlas */
    size_t pieces;   /* so far */
};

static void explain_gap(const struct plan *plan, const struct walk *walk, struct error *error)
{
    const struct cell *cell = walk->cell;
    struct bounds_text box = bounds_text(walk->bounds, walk->part->tensor.rank);
    if (cell->holder_count)
        error_set(error, STATUS_UNAVAILABLE, "%s is at rank %" PRIu32 "%s", box.text,
                  plan->sources[cell->holders->source].manifest->notes.rank,
                  cell->holder_count > 1 ? ", and its replicas are lost too" : " alone");
    else
        error_set(error, STATUS_FAILED_PRECONDITION, "no rank of %" PRIu32 " has published %s",
                  plan->sources->manifest->notes.ranks, box.text);
}

/* The holder on the least loaded host. */
static const struct shard *choose_holder(const struct assignment *assignment,
                                         const struct walk *walk, struct error *error)
{
    const struct cell *cell = walk->cell;
    struct plan_source *sources = assignment->plan->sources;
    const struct shard *best = NULL;
    bool has_other_host = false;
    for (size_t i = 0; i < cell->holder_count; i++) {
        const struct shard *holder =
            &cell->holders[(assignment->plan->rotation + i) % cell->holder_count];
        size_t host = sources[holder->source].host;
        if (sources[holder->source].is_lost)
            continue;
        has_other_host |= best && host != sources[best->source].host;
        if (!best || assignment->loads[host] < assignment->loads[sources[best->source].host])
            best = holder;
    }
    if (!best) {
        explain_gap(assignment->plan, walk, error);
        return NULL;
    }
    assignment->loads[sources[best->source].host] += bytes_of_piece(walk);
    sources[best->source].is_irreplaceable |= !has_other_host;
    return best;
}

/* Sets `holder` to NULL for a piece that an earlier call gave to a source that still stands. */
static bool find_holder(struct assignment *assignment, const struct walk *walk,
                        const struct shard **holder, struct error *error)
{
    struct plan *plan = assignment->plan;
    size_t piece = assignment->pieces++;
    *holder = assignment->loads ? NULL : walk->cell->holders;
    if (*holder || (piece < plan->choice_count && !plan->sources[plan->choices[piece]].is_lost))
        return true;
    if (!array_reserve(&plan->choices, &plan->choice_capacity, piece + 1, sizeof(*plan->choices),
                       error) ||
        !(*holder = choose_holder(assignment, walk, error)))
        return false;
    plan->choices[piece] = (uint32_t)(*holder)->source;
    plan->choice_count = MAX(plan->choice_count, piece + 1);
    return true;
}

/* Sets `is_diverted` in place of adding it. */
static bool select_piece(const struct plan *plan, const struct walk *walk,
                         const struct shard *holder, bool *is_diverted, struct error *error)
{
    struct box box;
    uint64_t bytes;
    for (size_t i = 0; i < holder->tensor->rank; i++) {
        box.starts[i] = walk->bounds[2 * i] - (holder->offset ? holder->offset[i] : 0);
        box.extents[i] = walk->in_part.extents[i];
    }
    *is_diverted =
        plan->divert && walk->part->route == ROUTE_DIRECT &&
        plan->divert(plan->diverter, &(struct plan_piece){walk->part, holder, &box, &walk->in_part,
                                                          bytes_of_piece(walk)});
    return *is_diverted || box_select(holder->tensor, &box,
                                      &plan->sources[holder->source].selection, &bytes, error);
}

static bool assign_part(struct assignment *assignment, const struct part *part, struct error *error)
{
    const struct tensord_range *target;
    if (!part_target(part, &target))
        return true;
    bool is_in_pieces = part->route == ROUTE_DIRECT && part_is_in_pieces(part);
    struct range_cursor cursor = {target, 0};
    struct walk walk;
    for (begin_walk(&walk, part); next_piece(&walk);) {
        const struct shard *holder;
        if (!find_holder(assignment, &walk, &holder, error))
            return false;
        bool is_diverted = false;
        if (holder && !select_piece(assignment->plan, &walk, holder, &is_diverted, error))
            return false;
        struct range_array *destination =
            holder && !is_diverted ? &assignment->plan->sources[holder->source].destination : NULL;
        if (is_in_pieces
                ? !place_next(&cursor, bytes_of_piece(&walk), destination, error)
                : destination && !place_box(part, target, &walk.in_part, destination, error))
            return false;
    }
    return true;
}

bool plan_assign(struct plan *plan, const struct parts *parts, struct error *error)
{
    struct assignment assignment = {plan, NULL, 0};
    if (plan->atlas && !(assignment.loads = calloc(plan->host_count, sizeof(uint64_t))))
        return error_no_memory(error);
    bool ok = true;
    for (size_t i = 0; ok && i < parts->count; i++)
        ok = assign_part(&assignment, &parts->items[i], error) ||
             plan_name_error(parts->items[i].tensor.name, error);
    free(assignment.loads);
    return ok;
}

void plan_source_release(struct plan_source *source)
{
    free(source->selection.items);
    free(source->destination.items);
    source->selection = source->destination = (struct range_array){0};
    source->is_irreplaceable = false;
}
