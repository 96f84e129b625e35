/* tensord_copy: a flow with no requests, which waits for its fence and then copies. */
#include "client/lib/flow/flow.h"
#include "client/lib/op/fence.h"
#include "client/lib/op/staging.h"

#include <inttypes.h>

struct local_copy {
    struct flow flow;
    struct range_cursor to;
    struct range_cursor from;
    uint64_t left;
};

/* A slice at a time, so that a cancel and other operations get their turn. */
static void advance(tensord_op *op)
{
    struct local_copy *copy = op_details(op);
    struct error error;
    uint64_t bytes = MIN(copy->left, 4 * STAGING_SLICE_MAX);
    if (!flow_await_fence(op))
        return;
    int64_t start = monotonic_now();
    if (!staging_copy(op, &copy->to, &copy->from, bytes, &error)) {
        flow_fail(op, &error);
        return;
    }
    copy->flow.timing.copy_ns += monotonic_now() - start;
    op->result.received += bytes;
    copy->left -= bytes;
    if (copy->left) {
        flow_wake(op);
        return;
    }
    layout_release(&op->layout);
    flow_succeed(op);
}

static bool keep_side(tensord_op *op, const struct tensord_range *ranges, size_t count,
                      struct range_cursor *cursor, uint64_t *bytes, struct error *error)
{
    if (count && !ranges)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the address of the ranges is NULL");
    cursor->range = ranges;
    return flow_keep_ranges(op, &cursor->range, &count, bytes, error) &&
           flow_hold_memory(op, cursor->range, count, error);
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_copy_options *options = argument;
    struct local_copy *copy = op_details(op);
    uint64_t room;
    flow_init(op, options->timeout_ns);
    op->flags |= TENSORD_GPU;
    if (!fence_attach(op, options->stream, options->fence, error) ||
        !keep_side(op, options->from, options->from_count, &copy->from, &copy->left, error) ||
        !keep_side(op, options->to, options->to_count, &copy->to, &room, error) ||
        !ranges_check_apart(options->to, options->to_count, error))
        return false;
    if (room != copy->left)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the source has %" PRIu64 " bytes, and the destination %" PRIu64,
                         copy->left, room);
    return flow_begin(op, error);
}

tensord_status tensord_copy(tensord_client *client,
                            const struct tensord_copy_options *given_options, tensord_op **op,
                            tensord_error **error_out)
{
    static const struct flow_type type = {
        .op = {.name = "copy",
               .flags = TENSORD_GPU,
               .details_size = sizeof(struct local_copy),
               .name_is_prefix = true,
               .start = start,
               FLOW_EVENTS},
        .advance = advance,
    };
    struct tensord_copy_options options;
    struct error error;
    if (!op_read_options(&options, sizeof(options), given_options, op, &error))
        return api_fail(&error, error_out);
    return op_run(client, &type.op, (struct source_line){0}, &options, &(struct op_key){0}, op,
                  error_out);
}
