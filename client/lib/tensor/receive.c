#include "client/lib/tensor/receive.h"

#include "client/lib/op/call.h"
#include "client/lib/op/direct.h"
#include "client/lib/op/fence.h"
#include "client/lib/tensor/cache.h"
#include "client/lib/tensor/group.h"
#include "client/lib/tensor/group_read.h"
#include "client/lib/tensor/item.h"
#include "common/proto_convert.h"

/* Offers a block before the daemon asks for one: of the size that the caller expects, or else of
 * the size that the name had last time. If none can be had, the daemon will say what is needed. */
static void guess_buffer(tensord_op *op, uint64_t bytes)
{
    tensord_client *client = op->client;
    struct error ignored;
    if (!bytes) {
        reading_of(op)->name_hash = cache_hash_name(&op->key);
        bytes = cache_recall_size(client->cache, reading_of(op)->name_hash);
        if (!bytes || !memory_may_guess(&client->memory, bytes))
            return;
    }
    if (reading_use_block(op, allocate_for(op, bytes, BLOCK_FOR_GUESS, &ignored), &ignored))
        memory_set_guess(op->layout.stage, true);
}

static bool add_destination(tensord_op *op, const struct tensord_receive_options *options,
                            uint64_t room, struct error *error)
{
    if ((options->ranges && !ranges_check_apart(options->ranges, options->range_count, error)) ||
        !layout_add(&op->layout, &op->client->memory, options->data, room, options->ranges,
                    options->range_count,
                    PLACE_DESTINATION | (op->flags & OP_INTO_GPU ? PLACE_MAY_BE_GPU : 0), error))
        return false;
    if (op->flags & OP_INTO_GPU)
        direct_inherit(op);
    return allocate_stage(op, error);
}

bool receive_expectation(const struct tensord_receive_options *options,
                         struct tensor_meta *expected, uint64_t *room, struct error *error)
{
    struct tensord_item item = {
        .dtype = options->dtype, .rank = options->rank, .dims = options->dims};
    expected->bytes = 0;
    if (options->data && !options->bytes && !options->dtype)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a destination needs its size: set bytes, or dtype and dims");
    if (options->dtype && !item_describe(&item, expected, error))
        return false;
    *room = options->bytes || options->selection ? options->bytes : expected->bytes;
    return true;
}

static bool start_tensor(tensord_op *op, const struct tensord_receive_options *options,
                         Pb__Receive *receive, struct error *error)
{
    bool has_destination = options->data || options->ranges;
    if (has_destination && !mode_moves_bytes(options->mode))
        return error_set(error, STATUS_INVALID_ARGUMENT, "only a read or a peek has a destination");

    struct tensor_meta expected;
    Pb__Meta expected_message;
    uint64_t room = 0;
    if (!receive_expectation(options, &expected, &room, error))
        return false;
    if (options->dtype) {
        expected_message = meta_to_proto(&expected);
        receive->expected = &expected_message;
    }

    bool allocates = !has_destination && mode_moves_bytes(options->mode);
    receive->can_allocate = allocates || (op->flags & TENSORD_MAY_ALLOCATE);
    reading_of(op)->data = options->data;
    reading_of(op)->is_new = allocates;
    if (has_destination && !add_destination(op, options, room, error))
        return false;
    if (allocates && !options->selection)
        guess_buffer(op, expected.bytes);
    bool ok = options->selection ? reading_send_selection(op, receive, options->selection,
                                                          options->selection_count, error)
                                 : reading_send(op, receive, error);
    receive->expected = NULL;
    return ok;
}

bool receive_check_features(tensord_op *op, struct error *error)
{
    const struct connection *connection = &op->client->connection;
    return request_connect(op, error) &&
           (!(op->flags & TENSORD_LOW_PRIORITY) ||
            connection_require(connection, LOCAL_FEATURE_PRIORITY, "priorities", error)) &&
           (!(op->flags & TENSORD_WAIT_FOR_PEER) ||
            connection_require(connection, LOCAL_FEATURE_WAIT_FOR_PEER, "waiting for a peer",
                               error));
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_receive_options *options = argument;
    if ((unsigned)options->mode > TENSORD_OPEN)
        return error_set(error, STATUS_INVALID_ARGUMENT, "there is no mode %d", (int)options->mode);
    if (!fence_check_flag(op, options->stream, options->fence, error) ||
        !receive_check_features(op, error))
        return false;
    struct reading *reading = reading_of(op);
    reading->mode = options->mode;
    if (options->mode == TENSORD_MAP)
        op->hold = HOLD_UNTIL_UNMAP;
    else if (options->mode == TENSORD_READ && op->flags & TENSORD_CONFIRM_LATER)
        op->hold = HOLD_UNTIL_FINISH;

    Pb__Receive receive = PB__RECEIVE__INIT;
    receive.mode = options->mode == TENSORD_OPEN ? PB__MODE__MODE_STAT : (Pb__Mode)options->mode;
    receive.timeout_ns = api_duration(options->timeout_ns);
    receive.ttl_ns = api_duration(options->ttl_ns);
    receive.newest = (op->flags & TENSORD_NEWEST) && !op->key.publication;
    receive.no_wait = (op->flags & TENSORD_NO_WAIT) != 0;
    receive.checksum = (op->flags & TENSORD_CHECKSUM) != 0;
    if (options->mode == TENSORD_OPEN && receive.timeout_ns)
        reading->deadline = monotonic_now() + (int64_t)receive.timeout_ns;
    if (options->parts && !(options->group && mode_moves_bytes(options->mode)))
        return error_set(error, STATUS_INVALID_ARGUMENT, "parts are read from an opened group");
    if (options->group && mode_moves_bytes(options->mode))
        return group_start_read(op, options, &receive, error);
    return start_tensor(op, options, &receive, error);
}

static bool map(tensord_op *op, const Pb__Done *done, struct error *error)
{
    struct memory *memory = &op->client->memory;
    tensord_block *block = mapping_open(&memory->mappings, op_id(op), done, &op->result, error);
    if (!block)
        return false;
    block->memory = memory;
    op->block = block_ref(block);
    reading_of(op)->tensor.data = block->data;
    return true;
}

static bool accept_done(tensord_op *op, const Pb__Done *done, struct error *error)
{
    struct reading *reading = reading_of(op);
    /* The cancel crossed this answer, and has given the share back. */
    if (op->hold && op->state == OP_CANCELLING)
        return error_set(error, STATUS_CANCELLED, "the reader cancelled it");
    op->counts_at_close = done->counts_at_close;
    if (reading->is_fetching_manifest)
        return group_accept_manifest(op, done, error);
    if (!reading_accept(op, done, error))
        return false;
    if (reading->mode == TENSORD_OPEN && op->result.is_group)
        return group_open(op, error);
    if (reading->mode == TENSORD_MAP && !map(op, done, error))
        return false;
    if (reading->name_hash && !op->result.dead)
        cache_keep_size(op->client->cache, reading->name_hash, op->result.received);
    reading_deliver(op);
    return true;
}

static void on_done(tensord_op *op, const Pb__Done *done)
{
    struct error error;
    if (done->code) {
        reading_of(op)->wants_staging = done->wants_staging;
        request_conclude(op, done);
    } else if (!accept_done(op, done, &error)) {
        layout_release(&op->layout);
        op_fail(op, &error);
    }
}

static void free_reading(tensord_op *op)
{
    manifest_unref(reading_of(op)->manifest);
    parts_free(reading_of(op)->parts);
}

const struct op_type receive_type = {
    .name = "receive",
    .flags = RECEIVE_FLAGS,
    .details_size = sizeof(struct reading),
    .is_receive = true,
    .is_awaited_by_close = true,
    .start = start,
    .free_details = free_reading,
    .on_done = on_done,
    .on_need_buffer = reading_on_need_buffer,
};

bool receive_check_handle(bool holds_share, tensord_op **op, struct error *error)
{
    return op || !holds_share ||
           error_set(error, STATUS_INVALID_ARGUMENT, "a receive that holds its share needs `op`");
}
