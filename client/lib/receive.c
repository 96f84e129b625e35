#include "client/lib/receive.h"

#include "client/lib/client.h"
#include "client/lib/group.h"
#include "client/lib/mapping.h"
#include "client/lib/publish.h"
#include "client/lib/reference.h"
#include "client/lib/sizes.h"
#include "common/dtype.h"
#include "common/proto_convert.h"

#include <stdlib.h>

void reading_free(struct reading *reading)
{
    if (!reading)
        return;
    manifest_unref(reading->manifest);
    parts_free(reading->parts);
    free(reading);
}

static bool moves_bytes(tensord_mode mode)
{
    return mode == TENSORD_READ || mode == TENSORD_PEEK;
}

/* A reference to this daemon, or to an earlier one at its address, needs no link. */
static bool is_local(const tensord_op *op)
{
    const struct tensord_daemon_info *daemon = &op->client->connection.daemon;
    return op->key.publication &&
           (op->key.boot == daemon->boot || strcmp(op->key.peer, daemon->address) == 0);
}

bool receive_send(tensord_op *op, Pb__Receive *receive, struct error *error)
{
    if (!is_local(op))
        receive->peer = bytes_to_proto(bytes_of_string(op->key.peer));
    receive->boot = op->key.boot;
    receive->publication = op->key.publication;
    receive->fail_fast = (op->flags & TENSORD_FAIL_FAST) != 0;
    struct arena arena;
    arena_init(&arena, SIZE_MAX);
    Pb__Request request = REQUEST(RECEIVE, .receive = receive);
    bool ok = layout_to_proto(&op->layout, &arena, &receive->buffer, &receive->n_buffer, error) &&
              op_send(op, &request, error);
    arena_release(&arena);
    op->is_standing = ok && receive->confirm_later;
    return ok;
}

/* Makes an empty layout one new block, which it takes over. NULL is a failed allocation. */
static bool use_block(tensord_op *op, tensord_block *block, struct error *error)
{
    op->layout.stage = block;
    return block && layout_add_space(&op->layout, block->size, 1, error);
}

bool receive_into_new(tensord_op *op, uint64_t bytes, struct error *error)
{
    op->reading->is_new = true;
    return !bytes || use_block(op, memory_allocate(op->client, bytes, REFUSE_LATER, error), error);
}

bool receive_selected(tensord_op *op, Pb__Receive *receive, const struct tensord_range *selection,
                      size_t count, bool may_allocate, struct error *error)
{
    struct arena arena;
    uint64_t bytes;
    arena_init(&arena, SIZE_MAX);
    receive->has_selection = true;
    bool ok = selection_to_proto(selection, count, &arena, &receive->selection,
                                 &receive->n_selection, &bytes, error) &&
              (!may_allocate || receive_into_new(op, bytes, error)) &&
              receive_send(op, receive, error);
    arena_release(&arena);
    return ok;
}

/* A guess that cannot be allocated is no failure: the daemon will say what is needed. */
static void guess_buffer(tensord_op *op, uint64_t bytes)
{
    struct error ignored;
    if (!bytes) {
        op->reading->size_hash = sizes_hash(&op->key);
        bytes = sizes_recall(op->client, op->reading->size_hash);
    }
    op->reading->is_new = true;
    if (bytes)
        use_block(op, memory_allocate(op->client, bytes, REFUSE_NOW, &ignored), &ignored);
}

static bool start_tensor(tensord_op *op, const struct tensord_receive_options *options,
                         Pb__Receive *receive, struct error *error)
{
    bool has_destination = options->data || options->ranges;
    if (has_destination && !moves_bytes(options->mode))
        return error_set(error, STATUS_INVALID_ARGUMENT, "only a read or a peek has a destination");
    if (options->data && !options->bytes && !options->dtype)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a destination needs its size: set bytes, or dtype and dims");

    struct tensor_meta expected = {0};
    Pb__Meta expected_message;
    if (options->dtype) {
        struct tensord_item item = {
            .dtype = options->dtype, .rank = options->rank, .dims = options->dims};
        if (!publish_describe(&item, &expected, error))
            return false;
        expected_message = meta_to_proto(&expected);
        receive->expected = &expected_message;
    }

    bool allocates = !has_destination && moves_bytes(options->mode);
    uint64_t room = options->bytes || options->selection ? options->bytes : expected.bytes;
    receive->can_allocate = allocates || (op->flags & TENSORD_MAY_ALLOCATE);
    op->reading->data = options->data;
    if (has_destination &&
        !(layout_add(&op->layout, op->client, options->data, room, options->ranges,
                     options->range_count, PLACE_DESTINATION, error) &&
          layout_allocate(&op->layout, op->client, error)))
        return false;
    if (allocates && !options->selection)
        guess_buffer(op, expected.bytes);
    bool ok = options->selection ? receive_selected(op, receive, options->selection,
                                                    options->selection_count, allocates, error)
                                 : receive_send(op, receive, error);
    receive->expected = NULL;
    return ok;
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_receive_options *options = argument;
    if ((unsigned)options->mode > TENSORD_OPEN)
        return error_set(error, STATUS_INVALID_ARGUMENT, "there is no mode %d", (int)options->mode);
    struct reading *reading = op->reading = malloc(sizeof(*reading));
    if (!reading)
        return error_no_memory(error);
    memset(reading, 0, offsetof(struct reading, meta));
    reading->mode = options->mode;

    Pb__Receive receive = PB__RECEIVE__INIT;
    receive.mode = options->mode == TENSORD_OPEN ? PB__MODE__MODE_STAT : (Pb__Mode)options->mode;
    receive.timeout_ns = api_duration(options->timeout_ns);
    receive.ttl_ns = api_duration(options->ttl_ns);
    receive.newest = (op->flags & TENSORD_NEWEST) && !op->key.publication;
    receive.no_wait = (op->flags & TENSORD_NO_WAIT) != 0;
    receive.confirm_later = (op->flags & TENSORD_CONFIRM_LATER) && options->mode == TENSORD_READ;
    receive.checksum = (op->flags & TENSORD_CHECKSUM) != 0;
    if (options->mode == TENSORD_OPEN && receive.timeout_ns)
        reading->deadline = monotonic_now() + (int64_t)receive.timeout_ns;
    if (options->parts && !(options->group && moves_bytes(options->mode)))
        return error_set(error, STATUS_INVALID_ARGUMENT, "parts are read from an opened group");
    if (options->group && moves_bytes(options->mode))
        return group_start_read(op, options, &receive, error);
    return start_tensor(op, options, &receive, error);
}

static bool send_offer(tensord_op *op, struct error *error)
{
    struct arena arena;
    arena_init(&arena, SIZE_MAX);
    Pb__Offer offer = PB__OFFER__INIT;
    Pb__Request request = REQUEST(OFFER, .offer = &offer, .id = op_id(op));
    bool ok = layout_announce(&op->layout, error) &&
              layout_to_proto(&op->layout, &arena, &offer.buffer, &offer.n_buffer, error) &&
              (connection_tell(op->client, &request, -1) || error_no_memory(error));
    arena_release(&arena);
    return ok;
}

static bool wants_offer(const tensord_op *op)
{
    return !op->is_answered && !op->is_cancelled && connection_is(op->client, op_epoch(op));
}

/* Allocating may let go of the lock, and the receive may end meanwhile. */
static void offer_buffer(tensord_op *op)
{
    struct error error;
    if (!wants_offer(op))
        return;
    tensord_block *block = memory_allocate(op->client, op->reading->needed, REFUSE_LATER, &error);
    if (!wants_offer(op)) {
        block_unref(block);
        return;
    }
    if (use_block(op, block, &error) && send_offer(op, &error))
        return;
    layout_release(&op->layout);
    op->is_cancelled = true;
    connection_finish(op->client, op_id(op), error.status, error.message);
}

static void on_need_buffer(tensord_op *op, const Pb__NeedBuffer *need)
{
    layout_release(&op->layout);
    op->reading->is_new = true;
    op->reading->needed = need->bytes;
    op_add_chore(op, offer_buffer);
}

static void deliver(tensord_op *op)
{
    struct reading *reading = op->reading;
    struct layout *layout = &op->layout;
    bool is_slow =
        op->result.received > CLIENT_BRIEF_COPY && (layout->has_copies || reading->parts);
    if (!op->is_abandoned) {
        if (is_slow)
            client_unlock(op->client);
        if (layout->has_copies)
            layout_copy_out(layout, op->result.received);
        if (reading->parts)
            parts_deliver(reading->parts, layout->stage ? layout->stage->data : NULL);
        if (is_slow)
            client_relock(op->client);
    }
    if (reading->is_new && layout->stage && op->result.received) {
        op->block = block_ref(layout->stage);
        if (!reading->parts)
            memory_shrink(op->block, op->result.received);
    }
    if (op->result.received && !reading->parts)
        reading->tensor.data = reading->is_new ? op->block->data : reading->data;
    layout_release(layout);
    op_end(op, NULL);
}

static bool read_result(tensord_op *op, const Pb__Done *done, struct error *error)
{
    struct reading *reading = op->reading;
    struct tensor_meta *meta = &reading->meta;
    struct tensord_result *result = &op->result;
    if (!done->meta && (reading->mode == TENSORD_DECLINE || reading->mode == TENSORD_RENEW))
        *meta = (struct tensor_meta){0};
    else if (!meta_from_proto(done->meta, meta, error))
        return false;
    if (moves_bytes(reading->mode) && done->bytes > op->layout.bytes)
        return error_set(error, STATUS_INTERNAL,
                         "tensord reports more bytes than the buffer holds");
    reading->tensor = (struct tensord_tensor){
        .dtype = meta->dtype, .rank = meta->rank, .dims = meta->dims, .bytes = meta->bytes};
    result->tensor = &reading->tensor;
    result->received = moves_bytes(reading->mode) ? done->bytes : 0;
    result->dead = meta->dead;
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

/* Ends the operation, or leaves that to a chore. */
static bool accept_done(tensord_op *op, const Pb__Done *done, struct error *error)
{
    struct reading *reading = op->reading;
    bool holds_share = reading->mode == TENSORD_MAP ||
                       (reading->mode == TENSORD_READ && (op->flags & TENSORD_CONFIRM_LATER));
    /* The cancel crossed this answer, and has given the share back. */
    if (holds_share && op->is_cancelled)
        return error_set(error, STATUS_CANCELLED, "the reader cancelled it");
    if (reading->is_fetching_manifest)
        return group_accept_manifest(op, done, error);
    if (!read_result(op, done, error))
        return false;
    if (reading->mode == TENSORD_OPEN && op->result.is_group)
        return group_open(op, error);
    if (reading->mode == TENSORD_MAP && !mapping_open(op, done, error))
        return false;
    if (reading->size_hash && !op->result.dead)
        sizes_remember(op->client, reading->size_hash, op->result.received);
    if (op->result.received > CLIENT_BRIEF_COPY && (op->layout.has_copies || reading->parts))
        op_add_chore(op, deliver);
    else
        deliver(op);
    return true;
}

static void on_done(tensord_op *op, const Pb__Done *done)
{
    struct error error;
    if (done->code) {
        op_conclude(op, done);
    } else if (!accept_done(op, done, &error)) {
        if (op->is_standing || op->reading->mode == TENSORD_MAP)
            connection_finish(op->client, op_id(op), error.status, error.message);
        op_stand_down(op);
        layout_release(&op->layout);
        op_fail(op, &error);
    }
}

static bool check_handle(const struct tensord_receive_options *options, tensord_op **op,
                         struct error *error)
{
    return op || !(options->mode == TENSORD_MAP || (options->flags & TENSORD_CONFIRM_LATER)) ||
           error_set(error, STATUS_INVALID_ARGUMENT, "a receive that holds its share needs `op`");
}

tensord_status tensord_receive_at(const char *file, int line, const char *function,
                                  tensord_client *client,
                                  const struct tensord_receive_options *given_options,
                                  tensord_op **op, tensord_error **error_out)
{
    static const struct op_type type = {
        .name = "receive",
        .flags = TENSORD_CHECKSUM | TENSORD_NEWEST | TENSORD_NO_WAIT | TENSORD_FAIL_FAST |
                 TENSORD_CONFIRM_LATER | TENSORD_MAY_ALLOCATE,
        .is_receive = true,
        .is_awaited_by_close = true,
        .start = start,
        .on_done = on_done,
        .on_need_buffer = on_need_buffer,
    };
    struct tensord_receive_options options;
    struct tensord_reference reference;
    struct error error;
    if (!op_read_options(&options, sizeof(options), given_options, op, &error) ||
        !check_handle(&options, op, &error) ||
        (options.reference && !reference_parse(options.reference, &reference, &error)) ||
        (options.group && !group_check_readable(options.group, &error)))
        return api_fail(&error, error_out);

    struct op_key key = {options.peer, options.space, options.name, options.step, 0, 0};
    if (options.group)
        key = options.group->key;
    else if (options.reference)
        key = (struct op_key){reference.address, reference.space, reference.name,
                              reference.step,    reference.boot,  reference.publication};
    return op_run(client, &type, (struct caller){file, line, function}, &options, &key, op,
                  error_out);
}
