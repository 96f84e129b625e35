/* If adapters can write the destination in place, this is one request. Otherwise, or if the daemon
 * hands that back, the bytes come through a window of pinned blocks: one request claims the share,
 * slices are peeked by reference, and each is copied to the GPU while the next ones arrive. Either
 * way the share is used only once all is on the GPU. */
#include "client/lib/flow/gpu_read.h"

#include "client/lib/op/direct.h"
#include "client/lib/op/fence.h"
#include "client/lib/op/staging.h"
#include "client/lib/tensor/group.h"
#include "client/lib/tensor/group_read.h"
#include "client/lib/tensor/receive.h"
#include "common/gpu_slices.h"

#include <inttypes.h>
#include <stdlib.h>

#define SLICE_LEAST MIB
#define SLICES_IN_FLIGHT 4

/* For all the reads of one call together. */
#define WINDOW_BYTES (SLICES_IN_FLIGHT * STAGING_SLICE_MAX)

/* Up to this, overlap would gain less than the round trip that finding the reference costs. */
#define ONE_REQUEST_MAX (2 * MIB)

enum gpu_read_phase {
    READ_NEW,
    READ_IN_PLACE,
    READ_LOOKING,
    READ_STAGING,
    READ_STARTING_OVER, /* once its requests have ended */
};

struct slice {
    tensord_op *read;
    tensord_block *block;
    uint64_t bytes;
};

struct gpu_read {
    struct flow flow;
    tensord_op *op;
    enum gpu_read_phase phase;
    bool has_tried_export;
    bool waits_for_window;
    LIST_ENTRY(gpu_read) in_line;

    struct tensord_receive_options wanted; /* with lists of its own, and no `data` */
    uint64_t room;
    uint64_t selected;
    struct tensord_range whole; /* the selection, if the caller has none */
    struct tensord_tensor tensor;
    struct parts *parts;

    tensord_op *look;
    tensord_op *claim; /* it holds the share, and describes the result */
    uint64_t lost_publication;

    struct range_cursor from;
    struct range_cursor to;
    uint64_t slice_bytes;
    uint64_t unasked;
    uint64_t received;
    size_t asked; /* in slices */
    size_t landed;
    struct slice slices[SLICES_IN_FLIGHT];
};

static struct gpu_read *read_of(const tensord_op *op)
{
    return op_details(op);
}

/* For a request that finds the tensor, and checks its type. */
static struct tensord_receive_options options_to_find(const tensord_op *op)
{
    const struct tensord_receive_options *wanted = &read_of(op)->wanted;
    return (struct tensord_receive_options){
        .flags = (op->flags & (RECEIVE_TRAVEL_FLAGS | TENSORD_NEWEST | TENSORD_NO_WAIT)) |
                 TENSORD_CONFIRM_LATER,
        .mode = wanted->mode,
        .timeout_ns = flow_time_left(op),
        .dtype = wanted->dtype,
        .rank = wanted->rank,
        .dims = wanted->dims,
        .selection = wanted->selection,
        .selection_count = wanted->selection_count,
    };
}

static bool window_has_room(tensord_op *op, uint64_t bytes)
{
    return op_root(op)->window_bytes + bytes <= WINDOW_BYTES;
}

static struct slice *add_slice(tensord_op *op, uint64_t bytes)
{
    struct gpu_read *read = read_of(op);
    struct slice *slice = &read->slices[read->asked++ % SLICES_IN_FLIGHT];
    struct error error;
    op_root(op)->window_bytes += bytes;
    slice->bytes = bytes;
    slice->block = staging_allocate(op->client, bytes, &error);
    if (!slice->block)
        flow_fail(op, &error);
    return read->flow.failure ? NULL : slice;
}

/* The reads of one gather take turns in its window. */
static void set_waiting(struct gpu_read *read, bool waits)
{
    if (waits && !read->waits_for_window)
        LIST_INSERT_HEAD(&op_root(read->op)->window_line, read, in_line);
    else if (!waits && read->waits_for_window)
        LIST_REMOVE(read, in_line);
    read->waits_for_window = waits;
}

static void wake_next_in_line(tensord_op *op)
{
    struct gpu_read *next = LIST_FIRST(&op_root(op)->window_line);
    if (next) {
        set_waiting(next, false);
        flow_wake(next->op);
    }
}

static void forget_oldest_slice(tensord_op *op)
{
    struct gpu_read *read = read_of(op);
    struct slice *slice = &read->slices[read->landed++ % SLICES_IN_FLIGHT];
    if (slice->read != read->claim)
        flow_drop(slice->read);
    block_unref(slice->block);
    op_root(op)->window_bytes -= slice->bytes;
    *slice = (struct slice){0};
    wake_next_in_line(op);
}

static void forget_slices(tensord_op *op)
{
    while (read_of(op)->landed < read_of(op)->asked)
        forget_oldest_slice(op);
}

static void ask_for_slice(tensord_op *op, struct slice *slice)
{
    struct gpu_read *read = read_of(op);
    struct range_array selection = {0};
    struct error error;
    for (uint64_t left = slice->bytes; left && !read->flow.failure;) {
        struct tensord_range range = range_cursor_take(&read->from, left);
        left -= range.count * range.length;
        if (!range_array_append(&selection, range, &error))
            flow_fail(op, &error);
    }
    struct tensord_receive_options options = {
        .flags = op->flags & (RECEIVE_TRAVEL_FLAGS | TENSORD_NO_WAIT),
        .mode = TENSORD_PEEK,
        .timeout_ns = flow_time_left(op),
        .data = slice->block->data,
        .bytes = slice->bytes,
        .selection = selection.items,
        .selection_count = selection.count,
    };
    if (!read->flow.failure)
        slice->read = flow_start(op, &receive_type, &options, &read->claim->key);
    free(selection.items);
}

static void fill_window(tensord_op *op)
{
    struct gpu_read *read = read_of(op);
    while (read->unasked && read->asked - read->landed < SLICES_IN_FLIGHT && !read->flow.failure) {
        uint64_t bytes = MIN(read->unasked, read->slice_bytes);
        set_waiting(read, !window_has_room(op, bytes));
        if (read->waits_for_window)
            return;
        read->unasked -= bytes;
        struct slice *slice = add_slice(op, bytes);
        if (slice)
            ask_for_slice(op, slice);
    }
    wake_next_in_line(op);
}

static void begin_staging(struct gpu_read *read)
{
    read->phase = READ_STAGING;
    read->to = (struct range_cursor){read->wanted.ranges, 0};
    read->received = read->unasked = 0;
}

/* `key` is a reference. */
static void claim_and_slice(tensord_op *op, const struct op_key *key, uint64_t bytes)
{
    struct gpu_read *read = read_of(op);
    struct tensord_receive_options options = options_to_find(op);
    begin_staging(read);
    read->whole = (struct tensord_range){.length = bytes, .count = 1};
    read->from = (struct range_cursor){options.selection ? options.selection : &read->whole, 0};
    read->unasked = bytes;
    read->slice_bytes = gpu_slice_size(bytes, SLICE_LEAST, STAGING_SLICE_MAX);
    options.selection = &read->whole;
    options.selection_count = 0;
    read->claim = flow_start(op, &receive_type, &options, key);
}

static void read_through_window(tensord_op *op)
{
    struct gpu_read *read = read_of(op);
    struct tensord_receive_options options = options_to_find(op);
    uint64_t most = options.selection ? read->selected : read->room;
    if (most && most <= ONE_REQUEST_MAX && window_has_room(op, most)) {
        begin_staging(read);
        struct slice *slice = add_slice(op, most);
        if (!slice)
            return;
        options.data = slice->block->data;
        options.bytes = most;
        read->claim = slice->read = flow_start(op, &receive_type, &options, &op->key);
    } else if (options.selection && op->key.publication) {
        claim_and_slice(op, &op->key, most);
    } else {
        options.mode = TENSORD_STAT;
        options.selection = NULL;
        read->phase = READ_LOOKING;
        read->look = flow_start(op, &receive_type, &options, &op->key);
    }
}

static bool check_room(const struct gpu_read *read, uint64_t bytes, struct error *error)
{
    return bytes <= read->room ||
           error_set(error, STATUS_INVALID_ARGUMENT,
                     "size mismatch: the read needs %" PRIu64 " bytes, but the buffer has %" PRIu64,
                     bytes, read->room);
}

static void on_looked(tensord_op *op)
{
    struct gpu_read *read = read_of(op);
    const struct tensord_result *seen = &read->look->result;
    uint64_t bytes = seen->dead ? 0 : read->wanted.selection ? read->selected : seen->tensor->bytes;
    struct error error;
    if (check_room(read, bytes, &error))
        claim_and_slice(op, &read->look->key, bytes);
    else
        flow_fail(op, &error);
}

static void choose_way(tensord_op *op)
{
    struct gpu_read *read = read_of(op);
    struct error error;
    if (!read->has_tried_export && !direct_export(op, &error))
        flow_fail(op, &error);
    read->has_tried_export = true;
    if (read->flow.failure)
        return;
    if (!layout_is_reachable(&op->layout)) {
        read_through_window(op);
        return;
    }
    if (op->layout.leaves_gpu && !flow_await_fence(op))
        return;
    struct tensord_receive_options options = options_to_find(op);
    options.flags |= op->layout.leaves_gpu ? OP_INTO_GPU : 0;
    options.ranges = read->wanted.ranges;
    options.range_count = read->wanted.range_count;
    op_root(op)->exposes_gpu |= op->layout.leaves_gpu;
    read->phase = READ_IN_PLACE;
    read->claim = flow_start(op, &receive_type, &options, &op->key);
}

static void deliver(tensord_op *op)
{
    struct gpu_read *read = read_of(op);
    struct error error;
    if (read->parts && read->parts->bytes_to_finish && !flow_await_fence(op))
        return;
    if (read->parts && !parts_finish(read->parts, op, &error)) {
        flow_fail(op, &error);
        return;
    }
    void *data = read->tensor.data;
    /* Nothing may look for a manifest there. */
    reading_of(read->claim)->tensor.data = NULL;
    op->described_by = read->claim;
    op->result = read->claim->result;
    read->tensor = *op->result.tensor;
    read->tensor.data = read->received ? data : NULL;
    op->result.tensor = &read->tensor;
    op->result.received = read->received;
    if (read->parts)
        parts_hand_over(read->parts, op);
    layout_release(&op->layout);
    flow_succeed(op);
}

static void finish_in_place(tensord_op *op)
{
    struct gpu_read *read = read_of(op);
    struct error error;
    if (op->layout.leaves_gpu && !direct_flush(op, &error)) {
        flow_fail(op, &error);
        return;
    }
    read->received = read->claim->result.received;
    deliver(op);
}

static void land_oldest_slice(tensord_op *op, const struct slice *slice)
{
    struct gpu_read *read = read_of(op);
    const struct tensord_result *result = &slice->read->result;
    struct error error;
    int64_t start = monotonic_now();
    bool is_whole = result->received == slice->bytes || slice->read == read->claim || result->dead;
    if (!(is_whole || error_set(&error, STATUS_DATA_LOSS, "a slice has come cut short")) ||
        !staging_move(op, slice->block, slice->block->data, OUT_OF_BLOCK, &read->to,
                      result->received, &error)) {
        flow_fail(op, &error);
        return;
    }
    read->flow.timing.copy_ns += monotonic_now() - start;
    read->received += result->received;
    forget_oldest_slice(op);
}

/* The claim comes first, so that nothing is written for a tensor that another reader gets. */
static void move_slices(tensord_op *op)
{
    struct gpu_read *read = read_of(op);
    fill_window(op);
    const struct slice *oldest = &read->slices[read->landed % SLICES_IN_FLIGHT];
    if (read->flow.failure || read->flow.failed_child || !op_has_ended(read->claim))
        return;
    if (read->landed == read->asked && !read->unasked) {
        deliver(op);
    } else if (oldest->read && op_has_ended(oldest->read) && flow_await_fence(op)) {
        land_oldest_slice(op, oldest);
        flow_wake(op);
    }
}

/* It was dropped, or died with its lender, which would abort a plain receive in its middle too. */
static bool has_lost_its_share(const struct gpu_read *read, const tensord_op *failed)
{
    return read->claim && read->claim->state == OP_STANDING &&
           tensord_error_status(failed->error) == TENSORD_NOT_FOUND;
}

static void fail_as_aborted(tensord_op *op, const tensord_op *failed)
{
    struct error error;
    error_set(&error, STATUS_ABORTED, "\"%s\" has gone while it was being read: %s", op->key.name,
              tensord_error_message(failed->error));
    flow_fail_with(op, api_error_reword(failed->error, &error));
}

/* Another reader has taken what the look found, or it was evicted. A plain receive that had come a
 * moment later would wait for the next. */
static bool may_start_over(const tensord_op *op, const tensord_op *failed)
{
    const struct gpu_read *read = read_of(op);
    return read->look && failed != read->look && !op->key.publication &&
           tensord_error_status(failed->error) == TENSORD_NOT_FOUND &&
           read->look->key.publication != read->lost_publication &&
           (op->flags & TENSORD_NEWEST || !has_lost_its_share(read, failed));
}

static void start_over(tensord_op *op)
{
    struct gpu_read *read = read_of(op);
    tensord_op *child;
    read->phase = READ_STARTING_OVER;
    TAILQ_FOREACH (child, &op->children, siblings)
        request_cancel(child, STATUS_CANCELLED, "the tensor has gone");
    if (read->flow.running)
        return;
    read->lost_publication = read->look->key.publication;
    forget_slices(op);
    read->claim = flow_drop(read->claim);
    read->look = flow_drop(read->look);
    read_through_window(op);
}

static void on_failure(tensord_op *op, const tensord_op *failed)
{
    struct gpu_read *read = read_of(op);
    if (read->phase == READ_IN_PLACE && reading_of(failed)->wants_staging) {
        read->claim = flow_drop(read->claim);
        read_through_window(op);
    } else if (read->phase == READ_STARTING_OVER || may_start_over(op, failed)) {
        start_over(op);
    } else if (has_lost_its_share(read, failed)) {
        fail_as_aborted(op, failed);
    } else {
        flow_fail_with(op, api_error_copy(failed->error));
    }
}

static void advance(tensord_op *op)
{
    struct gpu_read *read = read_of(op);
    if (read->flow.failed_child)
        on_failure(op, read->flow.failed_child);
    else if (read->phase == READ_NEW)
        choose_way(op);
    else if (read->phase == READ_IN_PLACE && !read->flow.running)
        finish_in_place(op);
    else if (read->phase == READ_LOOKING && !read->flow.running)
        on_looked(op);
    if (read->phase == READ_STAGING && !read->flow.failure && !read->flow.failed_child)
        move_slices(op);
}

static void clean_up(tensord_op *op)
{
    set_waiting(read_of(op), false);
    if (read_of(op)->flow.running)
        return;
    forget_slices(op);
    layout_release(&op->layout);
    wake_next_in_line(op);
}

static void release(tensord_op *op)
{
    parts_free(read_of(op)->parts);
    manifest_unref(op->contents);
}

/* For a list that is given, but empty. */
static const struct tensord_range nothing;

static bool keep_lists(tensord_op *op, struct error *error)
{
    struct gpu_read *read = read_of(op);
    struct tensord_receive_options *wanted = &read->wanted;
    if (!wanted->ranges)
        wanted->ranges = &nothing;
    return flow_keep_ranges(op, &wanted->ranges, &wanted->range_count, &read->room, error) &&
           flow_hold_memory(op, wanted->ranges, wanted->range_count, error) &&
           (!wanted->selection ||
            (flow_keep_ranges(op, &wanted->selection, &wanted->selection_count, &read->selected,
                              error) &&
             check_room(read, read->selected, error)));
}

static bool keep_parts(tensord_op *op, const struct tensord_receive_options *options,
                       struct error *error)
{
    struct gpu_read *read = read_of(op);
    struct plan_source source = {.manifest = op->contents = manifest_ref(options->group->manifest)};
    bool ok = fence_attach_for_parts(op, options->stream, options->fence, options->parts,
                                     options->part_count, error) &&
              group_plan_read(op, options, &source, &read->parts, error);
    read->wanted = (struct tensord_receive_options){
        .mode = options->mode,
        .ranges = source.destination.items,
        .range_count = source.destination.count,
        .selection = source.selection.count ? source.selection.items : &nothing,
        .selection_count = source.selection.count,
    };
    ok = ok && keep_lists(op, error);
    plan_source_release(&source);
    return ok;
}

static bool keep_tensor(tensord_op *op, const struct tensord_receive_options *options,
                        struct error *error)
{
    struct gpu_read *read = read_of(op);
    struct tensord_range flat = {options->data, .length = options->bytes};
    if (options->parts)
        return error_set(error, STATUS_INVALID_ARGUMENT, "parts are read from an opened group");
    if (options->data && options->ranges)
        return error_set(error, STATUS_INVALID_ARGUMENT, "give either data or ranges, not both");
    struct tensor_meta expected;
    if (!receive_expectation(options, &expected, &flat.length, error))
        return false;
    read->wanted = *options;
    read->tensor.data = options->data;
    if (options->data) {
        read->wanted.ranges = &flat;
        read->wanted.range_count = 1;
    }
    return (op->parent || !options->ranges ||
            ranges_check_apart(options->ranges, options->range_count, error)) &&
           flow_keep_array(op, &read->wanted.dims, options->dtype ? options->rank : 0,
                           sizeof(uint64_t), error) &&
           fence_attach(op, options->stream, options->fence, error) && keep_lists(op, error);
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_receive_options *options = argument;
    flow_init(op, options->timeout_ns);
    read_of(op)->op = op;
    if (op->flags & TENSORD_MAY_ALLOCATE)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "no new block can stand in for a destination in GPU memory");
    if (options->mode == TENSORD_READ)
        op->hold = op->flags & TENSORD_CONFIRM_LATER ? HOLD_UNTIL_FINISH : HOLD_UNTIL_SUCCESS;
    return (options->group ? keep_parts : keep_tensor)(op, options, error) &&
           receive_check_features(op, error) && flow_begin(op, error);
}

const struct flow_type gpu_read_type = {
    .op = {.name = "receive",
           .flags = RECEIVE_FLAGS,
           .details_size = sizeof(struct gpu_read),
           .is_receive = true,
           .start = start,
           FLOW_EVENTS},
    .advance = advance,
    .clean_up = clean_up,
    .release = release,
};
