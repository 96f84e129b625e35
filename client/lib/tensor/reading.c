#include "client/lib/tensor/reading.h"

#include "client/lib/op/request.h"
#include "common/dtype.h"
#include "common/proto_convert.h"

/* A reference to this daemon, or to an earlier one at its address, needs no link. */
static bool is_local(const tensord_op *op)
{
    const struct tensord_daemon_info *daemon = &op->client->connection.daemon;
    return op->key.publication &&
           (op->key.boot == daemon->boot || strcmp(op->key.peer, daemon->address) == 0);
}

/* Whether nothing that the daemon does after a cancel can use up a share. */
static bool can_be_given_up(const tensord_op *op, const Pb__Receive *receive)
{
    return op->hold ||
           (receive->mode != PB__MODE__MODE_READ && receive->mode != PB__MODE__MODE_DECLINE);
}

bool reading_send(tensord_op *op, Pb__Receive *receive, struct error *error)
{
    if (!is_local(op))
        receive->peer = bytes_to_proto(bytes_of_string(op->key.peer));
    receive->boot = op->key.boot;
    receive->publication = op->key.publication;
    receive->fail_fast = (op->flags & TENSORD_FAIL_FAST) != 0;
    receive->low_priority = (op->flags & TENSORD_LOW_PRIORITY) != 0;
    receive->wait_for_peer = (op->flags & TENSORD_WAIT_FOR_PEER) != 0;
    /* A blocking read confirms for itself, so that it can give up on a frozen daemon. */
    if (receive->mode == PB__MODE__MODE_READ && !op->hold && !(op->flags & TENSORD_ASYNC) &&
        !op->layout.has_shared)
        op->hold = HOLD_UNTIL_SUCCESS;
    receive->confirm_later = receive->mode == PB__MODE__MODE_READ && op->hold;
    receive->patient = ((op->flags | op_root(op)->flags) & TENSORD_PATIENT) != 0;
    receive->timed = (op->flags & TENSORD_TIMED) != 0;
    receive->confirm_lazily = (op->flags & TENSORD_CONFIRM_LAZILY) != 0;

    struct arena arena;
    arena_init(&arena, SIZE_MAX);
    Pb__Request request = REQUEST(RECEIVE, .receive = receive);
    bool ok = layout_to_proto(&op->layout, &arena, &receive->buffer, &receive->n_buffer, error) &&
              request_send(op, &request, error);
    arena_release(&arena);
    if (ok && can_be_given_up(op, receive))
        request_watch_deadline(op, receive->timeout_ns);
    return ok;
}

bool reading_use_block(tensord_op *op, tensord_block *block, struct error *error)
{
    op->layout.stage = block;
    return block && layout_add_space(&op->layout, block->size, 1, error);
}

bool reading_send_selection(tensord_op *op, Pb__Receive *receive,
                            const struct tensord_range *selection, size_t count,
                            struct error *error)
{
    struct arena arena;
    uint64_t bytes;
    arena_init(&arena, SIZE_MAX);
    receive->has_selection = true;
    bool ok = selection_to_proto(selection, count, &arena, &receive->selection,
                                 &receive->n_selection, &bytes, error);
    if (ok && bytes && reading_of(op)->is_new)
        ok = reading_use_block(op, allocate_for(op, bytes, BLOCK_FOR_REQUEST, error), error);
    ok = ok && reading_send(op, receive, error);
    arena_release(&arena);
    return ok;
}

static bool send_offer(tensord_op *op, struct error *error)
{
    struct arena arena;
    arena_init(&arena, SIZE_MAX);
    Pb__Offer offer = PB__OFFER__INIT;
    Pb__Request request = REQUEST(OFFER, .offer = &offer, .id = op_id(op));
    bool ok = request_announce(&op->layout, error) &&
              layout_to_proto(&op->layout, &arena, &offer.buffer, &offer.n_buffer, error) &&
              (connection_tell(&op->client->connection, &request, -1) || error_no_memory(error));
    arena_release(&arena);
    return ok;
}

static bool wants_offer(const tensord_op *op)
{
    return op->state == OP_ASKED && connection_is(&op->client->connection, op_epoch(op));
}

/* Allocating may let go of the lock, and the receive may end meanwhile. */
static void offer_buffer(tensord_op *op)
{
    struct error error;
    if (!wants_offer(op))
        return;
    tensord_block *block = allocate_for(op, reading_of(op)->needed, BLOCK_FOR_REQUEST, &error);
    if (!wants_offer(op)) {
        block_unref(block);
        return;
    }
    if (reading_use_block(op, block, &error) && send_offer(op, &error))
        return;
    layout_release(&op->layout);
    request_cancel(op, error.status, error.message);
}

void reading_on_need_buffer(tensord_op *op, const Pb__NeedBuffer *need)
{
    layout_release(&op->layout);
    reading_of(op)->is_new = true;
    reading_of(op)->needed = need->bytes;
    op_add_task(op, offer_buffer);
}

bool reading_accept(tensord_op *op, const Pb__Done *done, struct error *error)
{
    struct reading *reading = reading_of(op);
    struct tensor_meta *meta = &reading->meta;
    struct tensord_result *result = &op->result;
    if (!done->meta && (reading->mode == TENSORD_DECLINE || reading->mode == TENSORD_RENEW))
        *meta = (struct tensor_meta){0};
    else if (!meta_from_proto(done->meta, meta, error))
        return false;
    if (mode_moves_bytes(reading->mode) && done->bytes > op->layout.bytes)
        return error_set(error, STATUS_INTERNAL,
                         "tensord reports more bytes than the buffer holds");
    reading->tensor = (struct tensord_tensor){
        .dtype = meta->dtype, .rank = meta->rank, .dims = meta->dims, .bytes = meta->bytes};
    result->tensor = &reading->tensor;
    result->received = mode_moves_bytes(reading->mode) ? done->bytes : 0;
    result->dead = meta->dead;
    result->timing.snapshot_ns = (int64_t)done->snapshot_ns;
    result->timing.publish_wait_ns += (int64_t)done->publish_wait_ns;
    result->timing.buffer_wait_ns += (int64_t)done->buffer_wait_ns;
    result->timing.wire_ns += (int64_t)done->wire_ns;
    result->step = op->key.step = done->step;
    if (done->publication) {
        op->key.publication = done->publication;
        op->key.boot = done->boot;
    }

    struct bytes user_data = bytes_from_proto(done->user_data);
    result->is_group = meta->dtype == DTYPE_UINT8 && meta->rank == 1 && !meta->dead &&
                       group_mark_read(user_data, &reading->mark);
    if (result->is_group)
        user_data = (struct bytes){user_data.data + sizeof(reading->mark),
                                   user_data.size - sizeof(reading->mark)};
    if (user_data.size && !op_keep_bytes(op, user_data, error))
        return false;
    result->user_data = op->result_bytes;
    result->user_data_size = user_data.size;
    return true;
}

/* A result that is much smaller than its guess would keep the guess's whole region. */
static bool is_in_oversized_block(const tensord_op *op)
{
    const tensord_block *stage = op->layout.stage;
    return reading_of(op)->is_new && stage && op->result.received &&
           op->result.received < stage->region->least_extent && op->result.received < stage->size;
}

static tensord_block *move_to_smaller_block(tensord_op *op)
{
    struct error ignored;
    tensord_block *block = allocate_for(op, op->result.received, BLOCK_FOR_GUESS, &ignored);
    if (!block)
        return NULL;
    client_unlock(op->client);
    memcpy(block->data, op->layout.stage->data, block->size);
    client_relock(op->client);
    return block;
}

static void keep_new_block(tensord_op *op)
{
    if (is_in_oversized_block(op))
        op->block = move_to_smaller_block(op);
    if (!op->block) {
        op->block = block_ref(op->layout.stage);
        memory_shrink(op->block, op->result.received);
    }
    op->block->is_private = false;
}

static bool has_slow_copy(const tensord_op *op)
{
    return op->layout.has_copies && op->result.received > CLIENT_BRIEF_COPY;
}

static bool is_abandoned(tensord_op *op)
{
    return op->owner == OWNER_GONE || op_root(op)->owner == OWNER_GONE;
}

static bool put_in_place(tensord_op *op, struct error *error)
{
    struct reading *reading = reading_of(op);
    bool is_slow = has_slow_copy(op);
    if (is_slow)
        client_unlock(op->client);
    if (op->layout.has_copies)
        layout_copy_out(&op->layout, op->result.received);
    if (is_slow)
        client_relock(op->client);
    if (reading->parts) {
        if (!parts_finish(reading->parts, op, error))
            return false;
        parts_hand_over(reading->parts, op);
    } else if (op->result.received && mode_moves_bytes(reading->mode)) {
        if (reading->is_new)
            keep_new_block(op);
        reading->tensor.data = reading->is_new ? op->block->data : reading->data;
    }
    return true;
}

static void deliver(tensord_op *op)
{
    struct error error;
    int64_t start = op->layout.has_copies || reading_of(op)->parts ? monotonic_now() : 0;
    bool ok = is_abandoned(op) ? error_set(&error, STATUS_CANCELLED, "the reader gave up")
                               : put_in_place(op, &error);
    op->result.timing.copy_ns = start ? monotonic_now() - start : 0;
    layout_release(&op->layout);
    op_end(op, ok ? NULL : api_error_of(&error));
}

void reading_deliver(tensord_op *op)
{
    const struct parts *parts = reading_of(op)->parts;
    if (has_slow_copy(op) || (parts && parts->bytes_to_finish > CLIENT_BRIEF_COPY) ||
        is_in_oversized_block(op)) {
        op_clear_timer(op);
        op_move(op, OP_WORKING);
        op_add_task(op, deliver);
    } else {
        deliver(op);
    }
}
