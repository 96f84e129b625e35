/* Gathering: open every source, plan, and read each one by reference. Every read holds its share
 * until all have arrived, so the gather counts as a reader of all its sources or of none.
 *
 * With hosts, a search finds and opens the sources, and replicas make up for reads that fail. */
#include "client/lib/flow/gpu_read.h"
#include "client/lib/flow/patching.h"
#include "client/lib/op/fence.h"
#include "client/lib/op/reference.h"
#include "client/lib/tensor/group.h"
#include "client/lib/tensor/plan.h"
#include "client/lib/tensor/reading.h"
#include "client/lib/tensor/receive.h"

#include <inttypes.h>
#include <stdlib.h>

enum gather_phase {
    GATHER_NEW,
    GATHER_OPENING,
    GATHER_OPENED,
    GATHER_PATCHING,
    GATHER_READING,
};

struct gather {
    struct flow flow;
    enum gather_phase phase;
    tensord_mode mode;
    tensord_op *opener;    /* the gather that has opened the sources, if this one has not */
    struct search *search; /* with hosts; the opener's, if there is one */
    struct source *sources;
    size_t replica; /* the one that is being read, if the sources are replicas */
    struct plan plan;
    struct parts *parts;
    struct patching *patching;
    int64_t reading_since;
    struct identity publications; /* those that are open, */
    struct identity lost;         /* and those that went before they could be read */
};

static struct gather *gather_of(const tensord_op *op)
{
    return op_details(op);
}

static bool reads_replicas(const struct gather *gather)
{
    return gather->search && !gather->search->atlas;
}

/* The source of this place in the plan. Of replicas, the plan has only one. */
static size_t source_at(const struct gather *gather, size_t planned)
{
    return reads_replicas(gather) ? gather->replica : planned;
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

static bool plan_sources(struct gather *gather, size_t count, struct error *error)
{
    struct plan *plan = &gather->plan;
    for (size_t i = 0; plan->sources && i < plan->source_count; i++)
        plan_source_release(&plan->sources[i]);
    free(plan->sources);
    plan->sources = calloc(count, sizeof(struct plan_source));
    plan->source_count = count;
    plan->choice_count = 0;
    return plan->sources || error_no_memory(error);
}

static struct plan_source plan_opened(const tensord_op *opened)
{
    const struct tensord_result *result = &opened->result;
    return (struct plan_source){.manifest = reading_of(opened)->manifest,
                                .tensor = result->dead || result->is_group ? NULL : result->tensor};
}

static bool describe_given(tensord_op *op, struct error *error)
{
    struct gather *gather = gather_of(op);
    const struct tensord_result *first = &gather->sources->opened->result;
    gather->publications = (struct identity){0};
    if (!plan_sources(gather, gather->plan.source_count, error))
        return false;
    for (size_t i = 0; i < gather->plan.source_count; i++) {
        const tensord_op *opened = gather->sources[i].opened;
        if (opened->result.dead != first->dead || opened->result.is_group != first->is_group)
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "the shards must all be groups, all tensors, or all dead");
        gather->plan.sources[i] = plan_opened(opened);
        const uint64_t words[] = {opened->key.boot, opened->key.publication};
        identity_add(&gather->publications, words, sizeof(words));
    }
    return !gather->plan.sources->tensor || gather->plan.source_count == 1 ||
           gather->plan.join_count || gather->plan.only_describes ||
           error_set(error, STATUS_INVALID_ARGUMENT, "give the dim along which the shards join");
}

static bool describe_found(tensord_op *op, struct error *error)
{
    struct gather *gather = gather_of(op);
    const struct search *search = gather->search;
    struct plan *plan = &gather->plan;
    gather->sources = search->sources;
    gather->replica = 0;
    op->contents = search->contents;
    op->result.source = search->sources->key.peer;
    op->result.run = search->atlas ? search->found.edition.run : NULL;
    op->result.ranks = search->found.edition.ranks;
    op->result.ranks_found = search->atlas ? search->found.ranks_found : 0;
    plan->atlas = search->atlas;
    plan->host_count = search->lookout.count;
    plan->rotation = random_number() >> 1;
    if (!plan_sources(gather, search->atlas ? search->count : 1, error))
        return false;
    for (size_t i = 0; search->atlas && i < search->count; i++)
        plan->sources[i] =
            (struct plan_source){.manifest = search->manifests[i], .host = search->sources[i].host};
    if (!search->atlas)
        plan->sources[0] = plan_opened(search->sources->opened);
    return true;
}

static bool warn_of_ignored(tensord_op *op, struct error *error)
{
    const struct gather *gather = gather_of(op);
    for (size_t i = 0; i < gather->plan.source_count; i++) {
        const struct op_key *key = &gather->sources[i].key;
        if (!gather->plan.sources[i].is_ignored)
            continue;
        struct error note;
        error_set(&note, STATUS_OK,
                  "\"%s\" at %s is ignored, since earlier sources have all of its keys: give the "
                  "dim along which they join",
                  key->name, key->peer && *key->peer ? key->peer : "local");
        if (!op_keep_bytes(op, bytes_of_string(note.message), error))
            return false;
        op->result.warning = op->result_bytes;
        break;
    }
    return true;
}

static bool describe(tensord_op *op, struct error *error)
{
    struct gather *gather = gather_of(op);
    op->described_by = (gather->search ? gather->search->sources : gather->sources)->opened;
    op->result = op->described_by->result;
    if (!(gather->search ? describe_found : describe_given)(op, error))
        return false;
    parts_free(gather->parts);
    gather->parts = op->result.dead ? parts_new(error) : plan_describe(&gather->plan, error);
    return gather->parts && parts_pack_offsets(gather->parts, error) && warn_of_ignored(op, error);
}

static size_t next_replica(const struct search *search, size_t first)
{
    while (first < search->count && search->sources[first].is_lost)
        first++;
    return first;
}

/* What a replica can supply is not worth waiting for. */
static uint64_t flags_for_found(const struct gather *gather, const struct plan_source *planned)
{
    const struct search *search = gather->search;
    if (search->atlas)
        return planned->is_irreplaceable && !search->subscription ? 0 : TENSORD_FAIL_FAST;
    if (next_replica(search, gather->replica + 1) < search->count)
        return TENSORD_FAIL_FAST | TENSORD_NO_WAIT;
    return search->subscription ? TENSORD_FAIL_FAST : 0;
}

static bool read_source(tensord_op *op, size_t position, tensord_mode mode)
{
    static const struct tensord_range nothing;
    struct gather *gather = gather_of(op);
    struct plan_source *planned = &gather->plan.sources[position];
    const struct source *source = &gather->sources[source_at(gather, position)];
    bool is_wanted = planned->selection.count;
    bool takes_share = mode == TENSORD_READ && !source->is_kept;
    if (gather->search && (source->is_lost || !(is_wanted || takes_share)))
        return true;
    struct tensord_receive_options options = {
        .flags = (op->flags & (RECEIVE_TRAVEL_FLAGS | TENSORD_NO_WAIT)) | TENSORD_CONFIRM_LATER |
                 (gather->search ? flags_for_found(gather, planned) : 0),
        .mode = mode,
        .timeout_ns = flow_time_left(op),
        .selection = is_wanted ? planned->selection.items : &nothing,
        .selection_count = planned->selection.count,
        .ranges = planned->destination.items,
        .range_count = planned->destination.count,
    };
    tensord_op *read = flow_start(op, op->fence && is_wanted ? &gpu_read_type.op : &receive_type,
                                  &options, gather->search ? &source->key : &source->opened->key);
    plan_source_release(planned);
    if (read)
        read->tag = source_at(gather, position);
    return read;
}

static void read_sources(tensord_op *op, tensord_mode mode)
{
    struct gather *gather = gather_of(op);
    gather->phase = GATHER_READING;
    for (size_t i = 0; i < gather->plan.source_count; i++)
        if (gather->flow.failure || !read_source(op, i, mode))
            break;
}

/* Plans the pieces that no read has brought yet, and reads them. */
static bool read_rest(tensord_op *op, tensord_mode mode, bool takes_deltas, struct error *error)
{
    struct gather *gather = gather_of(op);
    if (reads_replicas(gather)) {
        gather->replica = next_replica(gather->search, 0);
        if (gather->replica == gather->search->count)
            return error_set(error, STATUS_UNAVAILABLE, "no replica of \"%s\" is left",
                             op->key.name);
        op->result.source = gather->sources[gather->replica].key.peer;
    }
    for (size_t i = 0; gather->plan.atlas && i < gather->plan.source_count; i++)
        gather->plan.sources[i].is_lost = gather->sources[i].is_lost;
    patching_free(gather->patching);
    gather->patching = takes_deltas ? patching_new(op, gather->search, &gather->plan,
                                                   &gather->sources[source_at(gather, 0)])
                                    : NULL;
    if (!plan_assign(&gather->plan, gather->parts, error))
        return false;
    if (gather->patching)
        gather->phase = GATHER_PATCHING;
    else
        read_sources(op, mode);
    return true;
}

static void read_all(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    struct error error;
    gather->phase = GATHER_READING;
    gather->reading_since = monotonic_now();
    if (!describe(op, &error) ||
        (!gather->plan.only_describes &&
         !(parts_route(gather->parts, op->client, purpose_of_parts(op), &error) &&
           read_rest(op, gather->mode, gather->search, &error))))
        flow_fail(op, &error);
}

static bool is_read(const tensord_op *child)
{
    return op_is_flow(child) || reading_of(child)->mode != TENSORD_OPEN;
}

static bool may_start_over(const tensord_op *op, const tensord_error *error)
{
    const struct gather *gather = gather_of(op);
    tensord_status status = tensord_error_status(error);
    return op->flags & TENSORD_NEWEST && gather->phase == GATHER_READING && !gather->opener &&
           (status == TENSORD_NOT_FOUND || status == TENSORD_ABORTED) &&
           memcmp(&gather->lost, &gather->publications, sizeof(gather->lost)) != 0;
}

static void drop_reads(tensord_op *op, bool only_failed)
{
    tensord_op *child;
    tensord_op *next;
    TAILQ_FOREACH_SAFE (child, &op->children, siblings, next)
        if (is_read(child) && (child->error || !only_failed))
            flow_drop(child);
}

/* The other reads must be quiet first, since the new ones have the same destinations. */
static void start_over(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    tensord_op *child;
    TAILQ_FOREACH (child, &op->children, siblings)
        request_cancel(child, STATUS_CANCELLED, "another shard of this step has gone");
    if (gather->flow.running)
        return;
    drop_reads(op, false);
    gather->lost = gather->publications;
    open_all(op);
}

/* The first failure that no replica could make up for, or NULL. */
static const tensord_error *note_losses(tensord_op *op)
{
    const tensord_op *child;
    TAILQ_FOREACH (child, &op->children, siblings)
        if (child->error && !search_note_loss(gather_of(op)->search, child->tag, child->error))
            return child->error;
    return NULL;
}

/* Whether a plain receive that had come a moment later would still be waiting. */
static bool may_search_again(const tensord_op *op, tensord_status status)
{
    const struct gather *gather = gather_of(op);
    return !gather->opener && (gather->search->subscription || status == TENSORD_NOT_FOUND ||
                               (status == TENSORD_ABORTED && op->flags & TENSORD_NEWEST));
}

/* Takes over `cause`, the failure of a read, and puts what is missing for it in front. */
static void fail_for_gap(tensord_op *op, const struct error *gap, tensord_error *cause)
{
    struct error error;
    error_set(&error, (enum status)tensord_error_status(cause), "%s: %s", gap->message,
              tensord_error_message(cause));
    flow_fail_with(op, api_error_reword(cause, &error));
    tensord_error_free(cause);
}

/* A rank that stands in has had its share taken by its first read, so the second only peeks. */
static void fail_over(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    const tensord_error *fatal = note_losses(op);
    if (fatal)
        flow_fail_with(op, api_error_copy(fatal));
    if (fatal || gather->flow.running)
        return;
    tensord_error *cause = api_error_copy(gather->flow.failed_child->error);
    struct error gap;
    drop_reads(op, true);
    if (read_rest(op, reads_replicas(gather) ? gather->mode : TENSORD_PEEK, false, &gap)) {
        tensord_error_free(cause);
    } else if (gap.status == STATUS_UNAVAILABLE &&
               may_search_again(op, tensord_error_status(cause))) {
        tensord_error_free(cause);
        drop_reads(op, false);
        search_again(gather->search);
        gather->phase = GATHER_NEW;
    } else {
        fail_for_gap(op, &gap, cause);
    }
}

static void clean_up(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    if (gather->search && !gather->opener) {
        lookout_stop(&gather->search->lookout);
        search_end(gather->search);
    }
}

static void on_confirm(tensord_op *op)
{
    if (gather_of(op)->search)
        search_confirm(gather_of(op)->search);
}

static void deliver(tensord_op *op)
{
    struct parts *parts = gather_of(op)->parts;
    struct error error;
    if (parts->bytes_to_finish && !flow_await_fence(op))
        return;
    if (!parts_finish(parts, op, &error)) {
        flow_fail(op, &error);
        return;
    }
    tensord_op *child;
    TAILQ_FOREACH (child, &op->children, siblings)
        op->result.received += is_read(child) ? child->result.received : 0;
    parts_hand_over(parts, op);
    clean_up(op);
    if (gather_of(op)->mode == TENSORD_PEEK && !gather_of(op)->opener)
        on_confirm(op);
    if (gather_of(op)->search && gather_of(op)->search->subscription && !gather_of(op)->patching)
        patching_note_speed(gather_of(op)->search->subscription, op->result.received,
                            monotonic_now() - gather_of(op)->reading_since);
    flow_succeed(op);
}

static void open_given(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    const tensord_op *failed = gather->flow.failed_child;
    if (failed && may_start_over(op, failed->error))
        start_over(op);
    else if (failed)
        flow_fail_with(op, api_error_copy(failed->error));
    else if (gather->phase == GATHER_NEW)
        open_all(op);
    else if (gather->phase == GATHER_OPENING && !gather->flow.running && agree_on_step(op))
        gather->phase = GATHER_OPENED;
}

static void open_found(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    if (gather->phase == GATHER_READING && gather->flow.failed_child)
        fail_over(op);
    if (gather->phase == GATHER_NEW && search_advance(gather->search))
        gather->phase = GATHER_OPENED;
}

static void advance(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    (gather->search ? open_found : open_given)(op);
    if (gather->phase == GATHER_OPENED && !gather->flow.failure)
        read_all(op);
    if (gather->phase == GATHER_PATCHING && patching_advance(gather->patching))
        read_sources(op, gather->mode);
    if (gather->phase == GATHER_READING && !gather->flow.running && !gather->flow.failed_child &&
        !gather->flow.failure)
        deliver(op);
}

static bool on_news(tensord_op *op, size_t host, Pb__News *news, struct error *error)
{
    return search_take_news(gather_of(op)->search, host, news, error);
}

static void release(tensord_op *op)
{
    struct gather *gather = gather_of(op);
    for (size_t i = 0; gather->plan.sources && i < gather->plan.source_count; i++)
        plan_source_release(&gather->plan.sources[i]);
    free(gather->plan.sources);
    free(gather->plan.choices);
    parts_free(gather->parts);
    patching_free(gather->patching);
    if (gather->search && !gather->opener)
        search_release(gather->search);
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
    gather->search = gather_of(opener)->search;
    gather->plan.source_count = gather_of(opener)->plan.source_count;
    gather->plan.joins = gather_of(opener)->plan.joins;
    gather->plan.join_count = gather_of(opener)->plan.join_count;
    gather->phase = GATHER_OPENED;
    return true;
}

static bool start_search(tensord_op *op, const struct tensord_gather_options *options,
                         struct error *error)
{
    struct gather *gather = gather_of(op);
    gather->search = arena_allocate(&gather->flow.arena, sizeof(struct search));
    return gather->search ? search_init(memset(gather->search, 0, sizeof(struct search)), op,
                                        options, on_news, error)
                          : error_no_memory(error);
}

static bool keep_picks(tensord_op *op, const struct tensord_gather_options *options,
                       struct error *error)
{
    struct tensord_pick *picks = (struct tensord_pick *)options->picks;
    size_t count = picks ? options->pick_count : 0;
    if (!flow_keep_array(op, &picks, count, sizeof(*picks), error))
        return false;
    for (size_t i = 0; i < count; i++) {
        if (picks[i].count && !picks[i].indexes)
            return error_set(error, STATUS_INVALID_ARGUMENT, "pick %zu has no indexes", i);
        if (!flow_keep_array(op, &picks[i].indexes, picks[i].count, sizeof(uint64_t), error))
            return false;
    }
    gather_of(op)->plan.picks = picks;
    gather_of(op)->plan.pick_count = count;
    return true;
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_gather_options *options = argument;
    struct gather *gather = gather_of(op);
    flow_init(op, options->timeout_ns);
    gather->mode = options->mode;
    gather->plan.only_describes = !mode_moves_bytes(options->mode);
    op->flags |= options->subscription ? TENSORD_PATIENT : 0;
    bool has_hosts = !options->opened && (options->hosts || options->subscription);
    if (gather->plan.only_describes && options->mode != TENSORD_OPEN &&
        !(options->mode == TENSORD_STAT && has_hosts))
        return error_set(error, STATUS_INVALID_ARGUMENT, "a gather reads, peeks or opens");
    if (options->mode == TENSORD_READ)
        op->hold = op->flags & TENSORD_CONFIRM_LATER ? HOLD_UNTIL_FINISH : HOLD_UNTIL_SUCCESS;
    if (!(options->opened ? borrow_sources(op, options->opened, error)
                          : (has_hosts ? start_search : keep_sources)(op, options, error)))
        return false;
    gather->plan.wanted = options->parts;
    gather->plan.wanted_count = options->part_count;
    return keep_picks(op, options, error) &&
           fence_attach_for_parts(op, options->stream, options->fence, options->parts,
                                  options->part_count, error) &&
           flow_keep_parts(op, &gather->plan.wanted, options->part_count, error) &&
           receive_check_features(op, error) && flow_begin(op, error);
}

static const struct flow_type gather_type = {
    .op = {.name = "gather",
           .flags = RECEIVE_TRAVEL_FLAGS | TENSORD_NEWEST | TENSORD_NO_WAIT | TENSORD_CONFIRM_LATER,
           .details_size = sizeof(struct gather),
           .name_is_prefix = true, /* each source may have its own */
           .is_receive = true,
           .start = start,
           .on_confirm = on_confirm,
           FLOW_EVENTS},
    .advance = advance,
    .clean_up = clean_up,
    .release = release,
};

tensord_status tensord_gather_at(const char *file, int line, const char *function,
                                 tensord_client *client,
                                 const struct tensord_gather_options *given_options,
                                 tensord_op **op, tensord_error **error_out)
{
    struct tensord_gather_options options;
    struct error error;
    if (!op_read_options(&options, sizeof(options), given_options, op, &error) ||
        !receive_check_handle(options.flags & TENSORD_CONFIRM_LATER, op, &error))
        return api_fail(&error, error_out);
    struct op_key key = {.space = options.space, .name = options.name, .step = options.step};
    if (options.opened)
        key = options.opened->key;
    else if (options.subscription)
        key = (struct op_key){.space = options.subscription->space,
                              .name = options.subscription->name};
    return op_run(client, &gather_type.op, (struct source_line){file, line, function}, &options,
                  &key, op, error_out);
}

tensord_status tensord_op_source_group(tensord_op *op, size_t position, tensord_group **group,
                                       tensord_error **error_out)
{
    const struct gather *gather = gather_of(op);
    struct error error;
    *group = NULL;
    if (op->type != &gather_type.op || !tensord_op_result(op) || !op->result.is_group)
        error_set(&error, STATUS_FAILED_PRECONDITION, "this is no gather that has found groups");
    else if (position >= gather->plan.source_count)
        error_set(&error, STATUS_OUT_OF_RANGE, "the gather has only %zu sources",
                  gather->plan.source_count);
    else
        *group = group_new((struct manifest *)gather->plan.sources[position].manifest,
                           gather->search ? &gather->sources[source_at(gather, position)].key
                                          : &gather->sources[position].opened->key,
                           &error);
    return *group ? TENSORD_OK : api_fail(&error, error_out);
}
