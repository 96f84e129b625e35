/* Broadcast: the readers form a chain, and each passes every piece on as soon as it has it. So
 * every host, the source included, sends the size once. A reader whose predecessor fails peeks the
 * rest from the source, and the chain behind it carries on. At the end each counts as one reader.
 */
#include "client/lib/flow/broadcast.h"

#include "client/lib/flow/relay.h"
#include "client/lib/op/fence.h"
#include "client/lib/op/reference.h"
#include "client/lib/op/staging.h"
#include "client/lib/tensor/plan.h"
#include "client/lib/tensor/reading.h"
#include "client/lib/tensor/receive.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Every reader must cut the same pieces, those of other releases too. */
#define PIECES 32
#define PIECE_LEAST (256 * KIB)
#define PIECE_MOST (16 * MIB)

#define PIECES_IN_FLIGHT 4
#define DEFAULT_PATIENCE (10 * SECOND)

enum broadcast_phase {
    BROADCAST_NEW,
    BROADCAST_OPENING,
    BROADCAST_PREPARING,
    BROADCAST_JOINING, /* waits for the predecessor to appear */
    BROADCAST_MOVING,
    BROADCAST_TURNING, /* to the source, once the reads from the predecessor are quiet */
    BROADCAST_COUNTING,
};

struct moving_piece {
    tensord_op *read;
    tensord_block *block; /* NULL: it moves straight into the result */
};

/* Where some of the published bytes go. */
struct portion {
    uint64_t start; /* both rise as pieces arrive */
    uint64_t end;
    struct range_cursor target;
};

struct broadcast {
    struct flow flow;
    enum broadcast_phase phase;
    const char *predecessor; /* NULL: the source */
    bool has_successor;
    int64_t patience;
    struct relay relay;
    tensord_op *opened;
    tensord_op *awaited; /* the one request that the phase waits for */
    bool has_made_room;

    const struct tensord_part *wanted;
    size_t wanted_count;
    struct parts *parts;
    struct tensord_tensor tensor;
    struct tensord_range whole; /* without parts: op->block */
    struct portion *portions;   /* by start; those before `first_open` are filled */
    size_t portion_count;
    size_t first_open;

    uint64_t piece_size;
    uint64_t asked; /* in pieces */
    uint64_t arrived;
    struct moving_piece moving[PIECES_IN_FLIGHT];
};

static struct broadcast *broadcast_of(const tensord_op *op)
{
    return op_details(op);
}

static bool has_ended(const tensord_op *child)
{
    return !child || op_has_ended(child);
}

/* Offers that nobody takes must not fail this reader. Says whether there was anything to try. */
static bool make_room(tensord_op *op, const struct error *error)
{
    struct broadcast *broadcast = broadcast_of(op);
    if (error->status != STATUS_RESOURCE_EXHAUSTED || broadcast->has_made_room)
        return false;
    broadcast->has_made_room = true;
    broadcast->awaited = relay_clear_all(op, broadcast->relay.source);
    relay_stop(op, &broadcast->relay, error->message);
    return true;
}

static int compare_portions(const void *a, const void *b)
{
    uint64_t first = ((const struct portion *)a)->start;
    uint64_t second = ((const struct portion *)b)->start;
    return (first > second) - (first < second);
}

static bool prepare_parts(tensord_op *op, struct error *error)
{
    struct broadcast *broadcast = broadcast_of(op);
    struct plan_source source = {.manifest = reading_of(broadcast->opened)->manifest,
                                 .tensor = &broadcast->tensor};
    struct plan plan = {&source, 1, .wanted = broadcast->wanted,
                        .wanted_count = broadcast->wanted_count};
    parts_free(broadcast->parts);
    struct parts *parts = broadcast->parts = plan_describe(&plan, error);
    if (!parts || !parts_route(parts, op->client, purpose_for(op, BLOCK_FOR_CALLER), error))
        return false;
    for (const struct part *part = parts->items; part < parts->items + parts->count; part++) {
        struct portion portion = {
            part->tensor.offset, part->tensor.offset + part->tensor.bytes, {0}};
        if (part_target(part, &portion.target.range))
            broadcast->portions[broadcast->portion_count++] = portion;
    }
    qsort(broadcast->portions, broadcast->portion_count, sizeof(struct portion), compare_portions);
    return true;
}

static bool prepare_whole(tensord_op *op, struct error *error)
{
    struct broadcast *broadcast = broadcast_of(op);
    uint64_t size = broadcast->tensor.bytes;
    if (!size)
        return true;
    op->block = allocate_for(op, size, BLOCK_FOR_CALLER, error);
    if (!op->block)
        return false;
    broadcast->tensor.data = op->block->data;
    broadcast->whole = (struct tensord_range){op->block->data, .length = size, .count = 1};
    broadcast->portions[broadcast->portion_count++] =
        (struct portion){0, size, {&broadcast->whole, 0}};
    return true;
}

static tensord_op *ask_predecessor(tensord_op *op, const char *item, int64_t patience,
                                   struct tensord_receive_options *options)
{
    struct broadcast *broadcast = broadcast_of(op);
    struct relay_name name;
    struct op_key key = relay_key(broadcast->relay.source, broadcast->relay.rank - 1, item, &name);
    key.peer = broadcast->predecessor;
    int64_t left = flow_time_left(op);
    options->timeout_ns =
        left ? MIN(patience, left / 2 + 1) : patience; /* the source needs time too */
    options->flags = op->flags & RECEIVE_TRAVEL_FLAGS;
    if (broadcast->phase != BROADCAST_JOINING || !(op->flags & TENSORD_WAIT_FOR_PEER))
        options->flags = (options->flags | TENSORD_FAIL_FAST) & ~(uint64_t)TENSORD_WAIT_FOR_PEER;
    return flow_start(op, &receive_type, options, &key);
}

static void prepare(tensord_op *op)
{
    struct broadcast *broadcast = broadcast_of(op);
    struct error error;
    bool has_parts = broadcast->wanted && !op->result.dead;
    if (!(has_parts ? prepare_parts : prepare_whole)(op, &error)) {
        if (!make_room(op, &error))
            flow_fail(op, &error);
        return;
    }
    broadcast->has_made_room = false;
    broadcast->phase = BROADCAST_JOINING;
    if (broadcast->has_successor)
        relay_begin(op, &broadcast->relay);
    if (broadcast->predecessor)
        broadcast->awaited = ask_predecessor(op, RELAY_JOINED, broadcast->patience,
                                             &(struct tensord_receive_options){0});
}

static void on_opened(tensord_op *op)
{
    struct broadcast *broadcast = broadcast_of(op);
    op->described_by = broadcast->opened;
    op->result = broadcast->opened->result;
    broadcast->tensor = *op->result.tensor;
    op->result.tensor = &broadcast->tensor;
    broadcast->relay.source = &broadcast->opened->key;
    uint64_t share = roundup(broadcast->tensor.bytes / PIECES, GROUP_ALIGNMENT);
    broadcast->piece_size = MIN(MAX(share, PIECE_LEAST), PIECE_MOST);
    broadcast->phase = BROADCAST_PREPARING;
}

static void turn_to_source(tensord_op *op, const tensord_error *why)
{
    struct broadcast *broadcast = broadcast_of(op);
    struct error warning;
    error_set(&warning, STATUS_OK, "reading from the source, as the relay %s failed: %s: %s",
              broadcast->predecessor, tensord_status_name(tensord_error_status(why)),
              tensord_error_message(why));
    op_keep_bytes(op, bytes_of_string(warning.message), &warning);
    op->result.warning = op->result_bytes;
    broadcast->predecessor = NULL;
    broadcast->phase = BROADCAST_TURNING;
    for (size_t i = 0; i < PIECES_IN_FLIGHT; i++)
        if (broadcast->moving[i].read)
            request_cancel(broadcast->moving[i].read, STATUS_CANCELLED, "the relay has failed");
}

static void forget_piece(struct moving_piece *piece)
{
    flow_drop(piece->read);
    block_unref(piece->block);
    *piece = (struct moving_piece){0};
}

static void finish_turning(struct broadcast *broadcast)
{
    for (size_t i = 0; i < PIECES_IN_FLIGHT; i++)
        if (!has_ended(broadcast->moving[i].read))
            return;
    for (size_t i = 0; i < PIECES_IN_FLIGHT; i++)
        forget_piece(&broadcast->moving[i]);
    broadcast->asked = broadcast->arrived;
    broadcast->phase = BROADCAST_MOVING;
}

static bool ask_for_piece(tensord_op *op)
{
    struct broadcast *broadcast = broadcast_of(op);
    struct moving_piece *piece = &broadcast->moving[broadcast->asked % PIECES_IN_FLIGHT];
    uint64_t start = broadcast->asked * broadcast->piece_size;
    uint64_t size = MIN(broadcast->piece_size, broadcast->tensor.bytes - start);
    struct error error;
    if ((broadcast->relay.promise || !op->block) &&
        !(piece->block = allocate_for(op, size, BLOCK_FOR_CALLER, &error))) {
        if (!make_room(op, &error) && broadcast->asked == broadcast->arrived)
            flow_fail(op, &error);
        return false;
    }
    struct tensord_receive_options options = {
        .data = piece->block ? piece->block->data : op->block->data + start, .bytes = size};
    if (broadcast->predecessor) {
        char item[24];
        snprintf(item, sizeof(item), "%" PRIu64, start);
        options.dtype = TENSORD_UINT8;
        options.rank = 1;
        options.dims = &size;
        /* Each waits longer than the one before it, so one stall sends one reader to the source. */
        int64_t turns = (int64_t)broadcast->relay.rank + 1;
        piece->read = ask_predecessor(
            op, item, MIN(broadcast->patience, DURATION_MAX / turns) * turns, &options);
    } else {
        options.flags = op->flags & RECEIVE_TRAVEL_FLAGS;
        options.mode = TENSORD_PEEK;
        options.timeout_ns = flow_time_left(op);
        options.selection = &(struct tensord_range){.offset = start, .length = size};
        options.selection_count = 1;
        piece->read = flow_start(op, &receive_type, &options, broadcast->relay.source);
    }
    broadcast->asked++;
    return piece->read;
}

/* Needs no lock. With `data` NULL the bytes are in place already. `copier` may be NULL. */
static void distribute(struct broadcast *broadcast, uint64_t start, uint64_t end, uint8_t *data,
                       struct copier *copier)
{
    struct portion *portion = broadcast->portions + broadcast->first_open;
    struct portion *last = broadcast->portions + broadcast->portion_count;
    for (; portion < last && portion->start < end; portion++) {
        uint64_t bytes = MIN(portion->end, end) - portion->start;
        struct tensord_range from = {data, portion->start - start, bytes, 1, 0, NULL};
        if (copier)
            copier_add_next(copier, &portion->target, data + from.offset, bytes);
        else if (data)
            range_cursor_copy(&portion->target, &(struct range_cursor){&from, 0}, bytes);
        else
            range_cursor_take(&portion->target, bytes);
        portion->start += bytes;
    }
    for (portion = broadcast->portions + broadcast->first_open;
         portion < last && portion->start == portion->end; portion++)
        broadcast->first_open++;
}

static bool place_piece(tensord_op *op, uint64_t start, uint64_t end, const tensord_block *block)
{
    struct copier copier;
    struct error error;
    if (op->fence && block) {
        staging_begin(op, &copier, block, OUT_OF_BLOCK);
        distribute(broadcast_of(op), start, end, block->data, &copier);
        return staging_finish(op, &copier, &error) || flow_fail(op, &error);
    }
    client_unlock(op->client);
    distribute(broadcast_of(op), start, end, block ? block->data : NULL, NULL);
    client_relock(op->client);
    return true;
}

static bool take_piece(tensord_op *op)
{
    struct broadcast *broadcast = broadcast_of(op);
    struct moving_piece *piece = &broadcast->moving[broadcast->arrived % PIECES_IN_FLIGHT];
    uint64_t start = broadcast->arrived * broadcast->piece_size;
    uint64_t end = MIN(start + broadcast->piece_size, broadcast->tensor.bytes);
    if (!piece->read || !op_has_ended(piece->read))
        return false;
    if (piece->read->error || piece->read->result.received != end - start) {
        tensord_error *why = piece->read->error
                                 ? api_error_copy(piece->read->error)
                                 : tensord_error_new(TENSORD_DATA_LOSS, "a piece has no value");
        if (!broadcast->predecessor)
            return flow_fail_with(op, why);
        turn_to_source(op, why);
        tensord_error_free(why);
        return false;
    }
    if (!flow_await_fence(op))
        return false;
    if (piece->block)
        relay_offer(op, &broadcast->relay, start, piece->block);
    if (!place_piece(op, start, end, piece->block))
        return false;
    forget_piece(piece);
    broadcast->arrived++;
    return true;
}

static void count_as_reader(tensord_op *op)
{
    struct broadcast *broadcast = broadcast_of(op);
    struct error error;
    relay_end(&broadcast->relay, NULL);
    if (broadcast->parts && !parts_finish(broadcast->parts, op, &error)) {
        flow_fail(op, &error);
        return;
    }
    struct tensord_receive_options options = {
        .flags = TENSORD_CONFIRM_LATER | TENSORD_NO_WAIT | TENSORD_FAIL_FAST,
        .timeout_ns = flow_time_left(op),
        .selection = &(struct tensord_range){0},
    };
    broadcast->phase = BROADCAST_COUNTING;
    flow_start(op, &receive_type, &options, broadcast->relay.source);
}

static void move_pieces(tensord_op *op)
{
    struct broadcast *broadcast = broadcast_of(op);
    uint64_t count = howmany(broadcast->tensor.bytes, broadcast->piece_size);
    do {
        while (!broadcast->flow.failure && !broadcast->awaited &&
               broadcast->asked < MIN(count, broadcast->arrived + PIECES_IN_FLIGHT) &&
               ask_for_piece(op))
            continue;
    } while (!broadcast->flow.failure && take_piece(op));
    if (broadcast->arrived == count && !broadcast->flow.failure)
        count_as_reader(op);
    else if (broadcast->phase == BROADCAST_TURNING)
        flow_wake(op);
}

/* The bytes are here, whatever the source said to being counted. */
static void deliver(tensord_op *op)
{
    struct broadcast *broadcast = broadcast_of(op);
    op->result.received = broadcast->tensor.bytes;
    if (broadcast->parts)
        parts_hand_over(broadcast->parts, op);
    else if (op->block)
        op->block->is_private = false;
    flow_succeed(op);
}

static void advance(tensord_op *op)
{
    struct broadcast *broadcast = broadcast_of(op);
    if (broadcast->phase == BROADCAST_NEW) {
        struct tensord_receive_options options = {.flags = op->flags & RECEIVE_TRAVEL_FLAGS,
                                                  .mode = TENSORD_OPEN,
                                                  .timeout_ns = flow_time_left(op)};
        broadcast->opened = flow_start(op, &receive_type, &options, &op->key);
        broadcast->phase = BROADCAST_OPENING;
        return;
    }
    relay_review(op, &broadcast->relay);
    if (!has_ended(broadcast->opened) || !has_ended(broadcast->awaited))
        return;
    if (broadcast->opened->error) {
        flow_fail_with(op, api_error_copy(broadcast->opened->error));
        return;
    }
    if (broadcast->phase == BROADCAST_JOINING && broadcast->awaited->error)
        turn_to_source(op, broadcast->awaited->error);
    broadcast->awaited = flow_drop(broadcast->awaited);

    if (broadcast->phase == BROADCAST_OPENING)
        on_opened(op);
    if (broadcast->phase == BROADCAST_PREPARING)
        prepare(op);
    if (broadcast->phase == BROADCAST_JOINING && !broadcast->awaited)
        broadcast->phase = BROADCAST_MOVING;
    if (broadcast->phase == BROADCAST_TURNING)
        finish_turning(broadcast);
    if (broadcast->phase == BROADCAST_MOVING)
        move_pieces(op);
    if (broadcast->phase == BROADCAST_COUNTING && !broadcast->flow.running)
        deliver(op);
}

static void clean_up(tensord_op *op)
{
    relay_end(&broadcast_of(op)->relay, flow_of(op)->failure);
}

static void release(tensord_op *op)
{
    struct broadcast *broadcast = broadcast_of(op);
    for (size_t i = 0; i < PIECES_IN_FLIGHT; i++)
        block_unref(broadcast->moving[i].block);
    byte_queue_release(&broadcast->relay.offers);
    parts_free(broadcast->parts);
    free(broadcast->portions);
}

bool broadcast_find_rank(const tensord_op *op, const struct tensord_broadcast_options *options,
                         size_t *rank, struct error *error)
{
    const struct tensord_daemon_info *daemon = &op->client->connection.daemon;
    size_t count = options->hosts ? options->host_count : 0;
    *rank = options->position - 1;
    for (size_t i = count; i--;) {
        if (!options->hosts[i])
            return error_set(error, STATUS_INVALID_ARGUMENT, "host %zu is NULL", i);
        if (!options->position && (strcmp(options->hosts[i], daemon->address) == 0 ||
                                   strcmp(options->hosts[i], daemon->host) == 0))
            *rank = i;
    }
    return *rank < count || error_set(error, STATUS_INVALID_ARGUMENT,
                                      "%s is not among the %zu hosts: give its position, or rank",
                                      daemon->address, count);
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct broadcast_request *request = argument;
    const struct tensord_broadcast_options *options = &request->options;
    struct broadcast *broadcast = broadcast_of(op);
    size_t rank;
    flow_init(op, options->timeout_ns);
    if (!receive_check_features(op, error) || !broadcast_find_rank(op, options, &rank, error))
        return false;
    op->hold = op->flags & TENSORD_CONFIRM_LATER ? HOLD_UNTIL_FINISH : HOLD_UNTIL_SUCCESS;
    broadcast->predecessor = rank && !request->skips_predecessor ? options->hosts[rank - 1] : NULL;
    broadcast->has_successor = rank + 1 < options->host_count;
    broadcast->patience =
        options->patience_ns ? (int64_t)api_duration(options->patience_ns) : DEFAULT_PATIENCE;
    broadcast->relay = (struct relay){.rank = rank, .ttl = 2 * broadcast->patience};
    broadcast->wanted = options->parts;
    broadcast->wanted_count = options->parts ? options->part_count : 0;
    for (size_t i = 0; i < broadcast->wanted_count; i++)
        if (options->parts[i].slice_count)
            return error_set(error, STATUS_INVALID_ARGUMENT, "a broadcast cannot slice its parts");
    broadcast->portions = calloc(broadcast->wanted_count + 1, sizeof(struct portion));
    return (broadcast->portions || error_no_memory(error)) &&
           fence_attach_for_parts(op, options->stream, options->fence, options->parts,
                                  broadcast->wanted_count, error) &&
           flow_keep_text(op, &broadcast->predecessor, error) &&
           flow_keep_parts(op, &broadcast->wanted, broadcast->wanted_count, error) &&
           flow_begin(op, error);
}

const struct flow_type broadcast_type = {
    .op = {.name = "receive_broadcast",
           .flags = RECEIVE_TRAVEL_FLAGS | TENSORD_CONFIRM_LATER,
           .details_size = sizeof(struct broadcast),
           .is_receive = true,
           .start = start,
           FLOW_EVENTS},
    .advance = advance,
    .clean_up = clean_up,
    .release = release,
};

tensord_status tensord_receive_broadcast_at(const char *file, int line, const char *function,
                                            tensord_client *client,
                                            const struct tensord_broadcast_options *given_options,
                                            tensord_op **op, tensord_error **error_out)
{
    struct broadcast_request request = {0};
    struct tensord_broadcast_options *options = &request.options;
    struct tensord_reference reference;
    struct error error;
    if (!op_read_options(options, sizeof(*options), given_options, op, &error) ||
        !receive_check_handle(options->flags & TENSORD_CONFIRM_LATER, op, &error) ||
        (options->reference && !reference_parse(options->reference, &reference, &error)))
        return api_fail(&error, error_out);
    struct op_key key = {options->peer, options->space, options->name, options->step, 0, 0};
    if (options->reference)
        key = reference_key(&reference);
    return op_run(client, &broadcast_type.op, (struct source_line){file, line, function}, &request,
                  &key, op, error_out);
}
