/* Gathering: open every source, plan, and read each one by reference. Every read holds its share
 * until all have arrived, so the gather counts as a reader of all its sources or of none. */
#include "client/lib/flow/flow.h"
#include "client/lib/op/reference.h"
#include "client/lib/tensor/plan.h"
#include "client/lib/tensor/reading.h"
#include "client/lib/tensor/receive.h"

#include <inttypes.h>
#include <stdlib.h>

enum gather_phase {
    GATHER_NEW,
    GATHER_OPENING,
    GATHER_OPENED,
    GATHER_READING,
};

struct source {
    struct op_key key;
    tensord_op *opened;
};

struct gather {
    struct flow flow;
    enum gather_phase phase;
    tensord_mode mode;
    tensord_op *opener; /* the gather that has opened the sources, if this one has not */
    struct source *sources;
    struct plan plan;
    struct parts *parts;
    struct identity publications; /* those that are open, */
    struct identity lost;         /* and those that went before they could be read */
};

static struct gather *gather_of(const tensord_op *op)
{
    return op_details(op);
}

static bool open_source(tensord_op *op, struct source *source, int64_t step)
{
    struct tensord_receive_options options = {
        .flags = op->flags & (RECEIVE_TRAVEL_FLAGS | TENSORD_NEWEST | TENSORD_NO_WAIT),
        .mode = TENSORD_OPEN,
        .timeout_ns = flow_time_left(op),
    };
    struct op_key key = source->key;
    key.step = step;
    flow_drop(source->opened);
    source->opened = flow_start(op, &receive_type, &options, &key);
    return source->opened;
}

static void open_all(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    gather->phase = GATHER_OPENING;
    for (size_t i = 0; i < gather->plan.source_count; i++)
        if (!open_source(op, &gather->sources[i], gather->sources[i].key.step))
            return;
}

/* With TENSORD_NEWEST, the sources that lag behind are asked again until all are at one step. */
static bool agree_on_step(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    struct source *end = gather->sources + gather->plan.source_count;
    int64_t highest = INT64_MIN;
    if (!(op->flags & TENSORD_NEWEST))
        return true;
    for (struct source *source = gather->sources; source < end; source++)
        highest = MAX(highest, source->opened->key.step);
    for (struct source *source = gather->sources; source < end; source++) {
        struct error error;
        if (source->opened->key.step == highest)
            continue;
        if (source->key.publication) {
            error_set(&error, STATUS_FAILED_PRECONDITION,
                      "one source is at step %" PRId64 ", and a reference names step %" PRId64,
                      highest, source->key.step);
            return flow_fail(op, &error);
        }
        if (!open_source(op, source, highest))
            return false;
    }
    return !gather->flow.running;
}

static bool describe(tensord_op *op, struct error *error)
{
    struct gather *gather = gather_of(op);
    const struct tensord_result *first = &gather->sources->opened->result;
    gather->publications = (struct identity){0};
    for (size_t i = 0; i < gather->plan.source_count; i++) {
        const tensord_op *opened = gather->sources[i].opened;
        if (opened->result.dead != first->dead || opened->result.is_group != first->is_group)
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "the shards must all be groups, all tensors, or all dead");
        gather->plan.sources[i] = (struct plan_source){
            .manifest = reading_of(opened)->manifest,
            .tensor = first->dead || first->is_group ? NULL : opened->result.tensor,
        };
        const uint64_t words[] = {opened->key.boot, opened->key.publication};
        identity_add(&gather->publications, words, sizeof(words));
    }
    if (gather->plan.sources->tensor && gather->plan.source_count > 1 && !gather->plan.join_count &&
        gather->mode != TENSORD_OPEN)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "give the dim along which the shards join");
    op->described_by = gather->sources->opened;
    op->result = *first;
    parts_free(gather->parts);
    gather->parts = first->dead ? parts_new(error) : plan_describe(&gather->plan, error);
    return gather->parts && parts_pack_offsets(gather->parts, error);
}

static bool read_source(tensord_op *op, const struct source *source, struct plan_source *planned)
{
    static const struct tensord_range nothing;
    bool is_wanted = planned->selection.count;
    struct tensord_receive_options options = {
        .flags = (op->flags & (RECEIVE_TRAVEL_FLAGS | TENSORD_NO_WAIT)) | TENSORD_CONFIRM_LATER,
        .mode = gather_of(op)->mode,
        .timeout_ns = flow_time_left(op),
        .selection = is_wanted ? planned->selection.items : &nothing,
        .selection_count = planned->selection.count,
        .ranges = planned->destination.items,
        .range_count = planned->destination.count,
    };
    bool ok = flow_start(op, &receive_type, &options, &source->opened->key);
    plan_source_release(planned);
    return ok;
}

static void read_all(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    struct error error;
    if (!describe(op, &error) ||
        (gather->mode != TENSORD_OPEN &&
         !(parts_route(gather->parts, op->client, BLOCK_FOR_REQUEST, &error) &&
           plan_assign(&gather->plan, gather->parts, &error)))) {
        flow_fail(op, &error);
        return;
    }
    gather->phase = GATHER_READING;
    for (size_t i = 0; gather->mode != TENSORD_OPEN && i < gather->plan.source_count; i++)
        if (gather->flow.failure || !read_source(op, &gather->sources[i], &gather->plan.sources[i]))
            return;
}

static bool is_read(const tensord_op *child)
{
    return reading_of(child)->mode != TENSORD_OPEN;
}

static bool may_start_over(const tensord_op *op, const tensord_error *error)
{
    const struct gather *gather = gather_of(op);
    tensord_status status = tensord_error_status(error);
    return op->flags & TENSORD_NEWEST && gather->phase == GATHER_READING && !gather->opener &&
           (status == TENSORD_NOT_FOUND || status == TENSORD_ABORTED) &&
           memcmp(&gather->lost, &gather->publications, sizeof(gather->lost)) != 0;
}

/* The other reads must be quiet first, since the new ones have the same destinations. */
static void start_over(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    tensord_op *child;
    tensord_op *next;
    TAILQ_FOREACH (child, &op->children, siblings)
        request_cancel(child, STATUS_CANCELLED, "another shard of this step has gone");
    if (gather->flow.running)
        return;
    TAILQ_FOREACH_SAFE (child, &op->children, siblings, next)
        if (is_read(child))
            flow_drop(child);
    gather->lost = gather->publications;
    open_all(op);
}

static void deliver(tensord_op *op)
{
    struct parts *parts = gather_of(op)->parts;
    struct error error;
    if (!parts_finish(parts, op->client, &error)) {
        flow_fail(op, &error);
        return;
    }
    tensord_op *child;
    TAILQ_FOREACH (child, &op->children, siblings)
        op->result.received += is_read(child) ? child->result.received : 0;
    parts_hand_over(parts, op);
    flow_succeed(op);
}

static void advance(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    const tensord_op *failed = gather->flow.failed_child;
    if (failed) {
        if (may_start_over(op, failed->error))
            start_over(op);
        else
            flow_fail_with(op, api_error_copy(failed->error));
        return;
    }
    if (gather->phase == GATHER_NEW)
        open_all(op);
    else if (gather->phase == GATHER_OPENING && !gather->flow.running && agree_on_step(op))
        gather->phase = GATHER_OPENED;
    if (gather->phase == GATHER_OPENED)
        read_all(op);
    if (gather->phase == GATHER_READING && !gather->flow.running && !gather->flow.failed_child &&
        !gather->flow.failure)
        deliver(op);
}

static void release(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    for (size_t i = 0; gather->plan.sources && i < gather->plan.source_count; i++)
        plan_source_release(&gather->plan.sources[i]);
    free(gather->plan.sources);
    parts_free(gather->parts);
    op_unref(gather->opener);
}

static bool keep_source(tensord_op *op, const struct tensord_source *given, struct source *source,
                        struct error *error)
{
    struct tensord_reference reference;
    *source = (struct source){.key = op->key};
    source->key.peer = given->peer;
    if (given->name)
        source->key.name = given->name;
    if (given->reference) {
        if (!reference_parse(given->reference, &reference, error))
            return false;
        source->key = reference_key(&reference);
    }
    return flow_keep_key(op, &source->key, error);
}

static bool keep_sources(tensord_op *op, const struct tensord_gather_options *options,
                         struct error *error)
{
    struct gather *gather = gather_of(op);
    size_t count = gather->plan.source_count = options->source_count;
    if (!options->sources || !count || count > UINT32_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT, "a gather needs at least one source");
    gather->sources = arena_allocate(&gather->flow.arena, count * sizeof(struct source));
    if (!gather->sources)
        return error_no_memory(error);
    for (size_t i = 0; i < count; i++)
        if (!keep_source(op, &options->sources[i], &gather->sources[i], error))
            return false;

    struct tensord_join *joins = (struct tensord_join *)options->joins;
    gather->plan.join_count = joins ? options->join_count : 0;
    if (!flow_keep_array(op, &joins, gather->plan.join_count, sizeof(*joins), error))
        return false;
    for (size_t i = 0; i < gather->plan.join_count; i++)
        if (!flow_keep_text(op, &joins[i].name, error))
            return false;
    plan_sort_joins(joins, gather->plan.join_count);
    gather->plan.joins = joins;
    return true;
}

static bool borrow_sources(tensord_op *op, tensord_op *opener, struct error *error)
{
    struct gather *gather = gather_of(op);
    if (opener->type != op->type || opener->client != op->client || !op_has_ended(opener) ||
        opener->error || gather_of(opener)->mode != TENSORD_OPEN)
        return error_set(
            error, STATUS_FAILED_PRECONDITION,
            "`opened` must be this client's gather with TENSORD_OPEN, and have succeeded");
    gather->opener = op_ref(opener);
    gather->sources = gather_of(opener)->sources;
    gather->plan = gather_of(opener)->plan;
    gather->plan.sources = NULL;
    gather->phase = GATHER_OPENED;
    return true;
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_gather_options *options = argument;
    struct gather *gather = gather_of(op);
    flow_init(op, options->timeout_ns);
    gather->mode = options->mode;
    if (!mode_moves_bytes(options->mode) && options->mode != TENSORD_OPEN)
        return error_set(error, STATUS_INVALID_ARGUMENT, "a gather reads, peeks or opens");
    if (options->mode == TENSORD_READ)
        op->hold = op->flags & TENSORD_CONFIRM_LATER ? HOLD_UNTIL_FINISH : HOLD_UNTIL_SUCCESS;
    if (!(options->opened ? borrow_sources(op, options->opened, error)
                          : keep_sources(op, options, error)))
        return false;
    gather->plan.wanted = options->parts;
    gather->plan.wanted_count = options->part_count;
    gather->plan.sources = calloc(gather->plan.source_count, sizeof(struct plan_source));
    return (gather->plan.sources || error_no_memory(error)) &&
           flow_keep_parts(op, &gather->plan.wanted, options->part_count, error) &&
           receive_check_features(op, error) && flow_begin(op, error);
}

tensord_status tensord_gather_at(const char *file, int line, const char *function,
                                 tensord_client *client,
                                 const struct tensord_gather_options *given_options,
                                 tensord_op **op, tensord_error **error_out)
{
    static const struct flow_type type = {
        .op = {.name = "gather",
               .flags =
                   RECEIVE_TRAVEL_FLAGS | TENSORD_NEWEST | TENSORD_NO_WAIT | TENSORD_CONFIRM_LATER,
               .details_size = sizeof(struct gather),
               .name_is_prefix = true, /* each source may have its own */
               .is_receive = true,
               .start = start,
               FLOW_EVENTS},
        .advance = advance,
        .release = release,
    };
    struct tensord_gather_options options;
    struct error error;
    if (!op_read_options(&options, sizeof(options), given_options, op, &error) ||
        !receive_check_handle(options.flags & TENSORD_CONFIRM_LATER, op, &error))
        return api_fail(&error, error_out);
    return op_run(client, &type.op, (struct source_line){file, line, function}, &options, NULL, op,
                  error_out);
}
