#include "client/lib/flow/flow.h"

#include "client/lib/op/fence.h"

static const struct flow_type *type_of(const tensord_op *op)
{
    return CONTAINER_OF(op->type, const struct flow_type, op);
}

static void drop_children(tensord_op *op)
{
    while (!TAILQ_EMPTY(&op->children))
        flow_drop(TAILQ_FIRST(&op->children));
}

static void wind_down(tensord_op *op)
{
    struct flow *flow = flow_of(op);
    if (op->state == OP_ASKED) {
        op_move(op, OP_CANCELLING);
        tensord_op *child;
        TAILQ_FOREACH (child, &op->children, siblings)
            request_cancel(child, STATUS_CANCELLED, tensord_error_message(flow->failure));
    }
    if (type_of(op)->clean_up)
        type_of(op)->clean_up(op);
    if (flow->running)
        return;
    tensord_error *failure = flow->failure;
    flow->failure = NULL;
    op_end(op, failure);
    drop_children(op);
}

static void step(tensord_op *op)
{
    if (op->state == OP_ASKED && !flow_of(op)->failure)
        type_of(op)->advance(op);
    if (op_is_pending(op) && flow_of(op)->failure)
        wind_down(op);
}

void flow_wake(tensord_op *op)
{
    if (op_is_pending(op))
        op_add_task(op, step);
}

static void add_timing(struct tensord_timing *all, const struct tensord_timing *one)
{
    all->snapshot_ns = MAX(all->snapshot_ns, one->snapshot_ns);
    all->publish_wait_ns = MAX(all->publish_wait_ns, one->publish_wait_ns);
    all->buffer_wait_ns = MAX(all->buffer_wait_ns, one->buffer_wait_ns);
    all->copy_ns += one->copy_ns;
}

void flow_on_child(tensord_op *op, tensord_op *child, tensord_event_kind kind)
{
    struct flow *flow = flow_of(op);
    if (kind == TENSORD_EVENT_DONE) {
        flow->running--;
        add_timing(&flow->timing, &child->result.timing);
        if (child->error && !flow->failed_child)
            flow->failed_child = child;
    }
    flow_wake(op);
}

void flow_on_stop(tensord_op *op, const struct error *why)
{
    flow_fail(op, why);
    flow_wake(op);
}

void flow_free(tensord_op *op)
{
    drop_children(op);
    if (type_of(op)->release)
        type_of(op)->release(op);
    tensord_error_free(flow_of(op)->failure);
    arena_release(&flow_of(op)->arena);
}

void flow_init(tensord_op *op, int64_t timeout)
{
    arena_init(&flow_of(op)->arena, SIZE_MAX);
    flow_of(op)->start = monotonic_now();
    flow_of(op)->deadline = timeout ? flow_of(op)->start + (int64_t)api_duration(timeout) : 0;
}

bool flow_begin(tensord_op *op, struct error *error)
{
    if (!request_connect(op, error))
        return false;
    op_begin(op, ++op->client->connection.last_id);
    flow_wake(op);
    op_run_task(op);
    return true;
}

int64_t flow_time_left(const tensord_op *op)
{
    int64_t deadline = flow_of(op)->deadline;
    return deadline ? MAX(deadline - monotonic_now(), 1) : 0;
}

bool flow_await_fence(tensord_op *op)
{
    struct flow *flow = flow_of(op);
    struct error error;
    if (op->fence && !fence_check(op->fence, false, &error))
        return flow_fail(op, &error);
    if (!op->fence || op->fence->has_passed || flow->failure)
        return !flow->failure;
    int64_t now = monotonic_now();
    if (!flow->fence_wait_start)
        flow->fence_wait_start = now;
    if (now < (flow->deadline ? flow->deadline
                              : flow->fence_wait_start + op->client->connection.default_timeout)) {
        op_set_timer(op, fence_next_check(flow->fence_wait_start), flow_wake);
        return false;
    }
    error_set(&error, STATUS_DEADLINE_EXCEEDED,
              "timed out waiting for the work that the caller's GPU stream had before this call");
    return flow_fail(op, &error);
}

bool flow_hold_memory(tensord_op *op, const struct tensord_range *ranges, size_t count,
                      struct error *error)
{
    return layout_add(&op->layout, &op->client->memory, NULL, 0, ranges, count,
                      PLACE_DESTINATION | PLACE_MAY_BE_GPU, error) &&
           fence_cover(op->fence, &op->layout, error);
}

bool flow_fail_with(tensord_op *op, tensord_error *error)
{
    if (flow_of(op)->failure)
        tensord_error_free(error);
    else
        flow_of(op)->failure = error;
    return false;
}

bool flow_fail(tensord_op *op, const struct error *error)
{
    return flow_fail_with(op, api_error_of(error));
}

void flow_succeed(tensord_op *op)
{
    struct tensord_timing *timing = &op->result.timing;
    *timing = flow_of(op)->timing;
    int64_t rest = monotonic_now() - flow_of(op)->start - timing->publish_wait_ns -
                   timing->buffer_wait_ns - timing->copy_ns;
    timing->wire_ns = MAX(rest, 0);
    if (!flow_of(op)->failure)
        op_end(op, NULL);
}

tensord_op *flow_start(tensord_op *op, const struct op_type *type, const void *options,
                       const struct op_key *key)
{
    struct error error;
    /* After a restart of the daemon, its promises and shares would be missing. */
    if (!connection_is(&op->client->connection, op_epoch(op))) {
        error_set(&error, STATUS_UNAVAILABLE, "the connection to tensord has ended");
        flow_fail(op, &error);
        return NULL;
    }
    tensord_op *child = op_spawn(op, type, options, key, &error);
    if (child)
        flow_of(op)->running++;
    else
        flow_fail(op, &error);
    return child;
}

tensord_op *flow_drop(tensord_op *child)
{
    if (!child)
        return NULL;
    struct flow *flow = flow_of(child->parent);
    flow->running -= !op_has_ended(child);
    if (flow->failed_child == child)
        flow->failed_child = NULL;
    op_disown(child, OWNER_GONE);
    request_give_up(child, "gave up");
    op_unref(child);
    return NULL;
}

bool flow_keep_array(tensord_op *op, void *array, size_t count, size_t item_size,
                     struct error *error)
{
    const void *original;
    memcpy(&original, array, sizeof(original));
    if (!original)
        return true;
    void *copy =
        count <= UINT32_MAX ? arena_allocate(&flow_of(op)->arena, count * item_size) : NULL;
    if (!copy)
        return error_no_memory(error);
    memcpy(copy, original, count * item_size);
    memcpy(array, &copy, sizeof(copy));
    return true;
}

bool flow_keep_text(tensord_op *op, const char **text, struct error *error)
{
    return flow_keep_array(op, text, bytes_of_string(*text).size + 1, 1, error);
}

bool flow_keep_key(tensord_op *op, struct op_key *key, struct error *error)
{
    return flow_keep_text(op, &key->peer, error) && flow_keep_text(op, &key->space, error) &&
           flow_keep_text(op, &key->name, error);
}

bool flow_keep_parts(tensord_op *op, const struct tensord_part **parts, size_t count,
                     struct error *error)
{
    if (!flow_keep_array(op, parts, count, sizeof(**parts), error))
        return false;
    /* The buffers of a paged cache share one index list, and so do their copies. */
    struct tensord_range last = {0};
    const uint32_t *last_copy = NULL;
    for (size_t i = 0; *parts && i < count; i++) {
        struct tensord_part *part = (struct tensord_part *)&(*parts)[i];
        if (!flow_keep_text(op, &part->name, error) ||
            !flow_keep_array(op, &part->slices, part->slice_count, sizeof(*part->slices), error) ||
            !flow_keep_array(op, &part->ranges, part->range_count, sizeof(*part->ranges), error))
            return false;
        for (size_t j = 0; part->ranges && j < part->range_count; j++) {
            struct tensord_range *range = (struct tensord_range *)&part->ranges[j];
            if (range->indexes != last.indexes || range->count != last.count) {
                last = *range;
                last_copy = range->indexes;
                if (!flow_keep_array(op, &last_copy, range->count, sizeof(*last_copy), error))
                    return false;
            }
            range->indexes = last_copy;
        }
    }
    return true;
}

bool flow_keep_ranges(tensord_op *op, const struct tensord_range **ranges, size_t *count,
                      uint64_t *bytes, struct error *error)
{
    const struct tensord_part *part =
        &(struct tensord_part){.ranges = *ranges, .range_count = *count};
    if (!flow_keep_parts(op, &part, 1, error))
        return false;
    struct tensord_range *kept = (struct tensord_range *)part->ranges;
    *ranges = kept;
    *count = *bytes = 0;
    for (size_t i = 0; i < part->range_count; i++) {
        struct span span;
        if (!span_of(&kept[i], &span, error))
            return false;
        if (__builtin_add_overflow(*bytes, span.bytes, bytes))
            return error_set(error, STATUS_OUT_OF_RANGE, "the ranges' sizes overflow");
        if (span.bytes)
            kept[(*count)++] = kept[i];
    }
    return true;
}
