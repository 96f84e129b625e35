/* Receiving a stream, one piece ahead of the caller. Each piece is looked at before it is read, and
 * is read by reference, so that a piece of another run is never even claimed. */
#include "client/lib/flow/broadcast.h"
#include "client/lib/flow/relay.h"
#include "client/lib/flow/stream.h"
#include "client/lib/tensor/receive.h"

/* For the last requests of a reader that has failed or is leaving. */
#define PARTING_TIMEOUT (2 * SECOND)

enum reader_phase {
    READER_IDLE,
    READER_LOOKING,
    READER_READING,
    READER_READY,     /* the piece waits for the caller */
    READER_INQUIRING, /* the piece has gone, and the producer may have said why */
    READER_LEFT,
};

struct stream_reader {
    struct stream stream;
    enum reader_phase phase;
    uint64_t position; /* of the piece in hand */
    uint64_t boot;     /* of the producer's daemon */
    tensord_op *look;
    tensord_op *marker;
    tensord_op *piece;
    tensord_error *suspicion; /* the failure, unless the producer has a better one */

    /* With hosts, each piece is a broadcast. */
    struct broadcast_request chain;
    uint64_t oldest_offered;
    uint64_t offered[2 * UNREAD_PIECES_MAX]; /* the pieces' publications, as a ring */
};

static struct stream_reader *reader_of(const tensord_op *op)
{
    return op_details(op);
}

static tensord_op *ask(tensord_op *op, const struct op_key *key, tensord_mode mode, uint64_t flags,
                       int64_t timeout)
{
    struct tensord_receive_options options = {
        .flags = (op->flags & RECEIVE_TRAVEL_FLAGS) | flags, .mode = mode, .timeout_ns = timeout};
    return flow_start(op, &receive_type, &options, key);
}

static tensord_op *ask_marker(tensord_op *op, tensord_mode mode, int64_t timeout)
{
    struct stream_name name;
    struct op_key key = stream_marker_key(op, reader_of(op)->position, &name);
    return ask(op, &key, mode, TENSORD_NEWEST | TENSORD_NO_WAIT, timeout);
}

/* The error that a marker's stat has brought, unless it only says that there is no marker. */
static const tensord_error *producers_error(const tensord_op *marker)
{
    if (!marker || !op_has_ended(marker) || !marker->error)
        return NULL;
    bool is_absent = tensord_error_status(marker->error) == TENSORD_NOT_FOUND &&
                     strstr(tensord_error_message(marker->error), marker->key.name);
    return is_absent ? NULL : marker->error;
}

/* The marker comes second: a failure before the piece is asked for is then seen there, and a later
 * one fails the request for the piece. */
static void look(tensord_op *op)
{
    struct stream_reader *reader = reader_of(op);
    struct stream_name name;
    struct op_key key = stream_piece_key(op, reader->position, &name);
    reader->phase = READER_LOOKING;
    reader->look =
        ask(op, &key, TENSORD_STAT, reader->position ? TENSORD_PATIENT : 0, reader->stream.timeout);
    if (reader->look && reader->stream.run)
        reader->marker = ask_marker(op, TENSORD_STAT, reader->stream.timeout);
}

/* Takes over `error`. */
static void suspect(tensord_op *op, tensord_error *error)
{
    struct stream_reader *reader = reader_of(op);
    tensord_status status = tensord_error_status(error);
    if (!reader->stream.run || (status != TENSORD_ABORTED && status != TENSORD_NOT_FOUND)) {
        flow_fail_with(op, error);
        return;
    }
    reader->suspicion = error;
    reader->phase = READER_INQUIRING;
    flow_drop(reader->marker);
    reader->marker = ask_marker(op, TENSORD_STAT, PARTING_TIMEOUT);
}

/* All zeros if the piece has none. */
static struct run_mark mark_of(const struct tensord_result *result)
{
    struct run_mark mark = {0};
    if (result->user_data_size >= sizeof(mark.magic) &&
        memcmp(result->user_data, RUN_MAGIC, sizeof(mark.magic)) == 0)
        memcpy(&mark, result->user_data, MIN(result->user_data_size, sizeof(mark)));
    return mark;
}

static void leave_running(tensord_op *child)
{
    if (!child)
        return;
    flow_of(child->parent)->running--;
    op_disown(child, OWNER_NOBODY);
    op_unref(child);
}

/* A next reader that has turned to the source leaves its offers, which would outgrow the window. */
static void withdraw_offers(tensord_op *op, uint64_t oldest_unread)
{
    struct stream_reader *reader = reader_of(op);
    const struct tensord_broadcast_options *chain = &reader->chain.options;
    struct op_key source = reader->look->key;
    for (; reader->oldest_offered < MIN(oldest_unread, reader->position);
         reader->oldest_offered++) {
        source.publication = reader->offered[reader->oldest_offered % ARRAY_SIZE(reader->offered)];
        if (chain->position < chain->host_count)
            leave_running(relay_clear(op, &source, chain->position - 1));
    }
}

static tensord_op *read_by_chain(tensord_op *op, uint64_t oldest_unread)
{
    struct stream_reader *reader = reader_of(op);
    withdraw_offers(op, oldest_unread);
    reader->offered[reader->position % ARRAY_SIZE(reader->offered)] = reader->look->key.publication;
    return flow_start(op, &broadcast_type.op, &reader->chain, &reader->look->key);
}

static void read_piece(tensord_op *op)
{
    struct stream_reader *reader = reader_of(op);
    const struct tensord_result *seen = &reader->look->result;
    struct run_mark mark = mark_of(seen);
    struct error error;
    if (!reader->position) {
        reader->stream.run = mark.run;
        reader->boot = reader->look->key.boot;
    }
    if (mark.run != reader->stream.run || reader->look->key.boot != reader->boot) {
        error_set(&error, STATUS_ABORTED, "another run has taken over the stream \"%s\"",
                  op->key.name);
        suspect(op, api_error_of(&error));
        return;
    }
    if (!seen->dead && !seen->is_group) {
        error_set(&error, STATUS_INVALID_ARGUMENT, "\"%s\" is no piece of a stream",
                  reader->look->key.name);
        flow_fail(op, &error);
        return;
    }
    struct tensord_receive_options options = {
        .flags = (op->flags & RECEIVE_TRAVEL_FLAGS) | TENSORD_CONFIRM_LATER,
        .timeout_ns = reader->stream.timeout,
        .dtype = seen->dead ? 0 : TENSORD_UINT8,
        TENSORD_SHAPE(seen->tensor->bytes),
    };
    reader->phase = READER_READING;
    reader->piece = reader->chain.options.hosts && !seen->dead
                        ? read_by_chain(op, mark.oldest_unread)
                        : flow_start(op, &receive_type, &options, &reader->look->key);
    /* A reader counts only once its caller has the first piece. Until then another can take its
     * place. */
    if (reader->piece && (reader->position || seen->dead))
        reader->piece->hold = HOLD_UNTIL_SUCCESS;
}

/* The daemon makes no report of NOT_FOUND for a request that does not wait, and the producer's
 * stack is in the report. So that one code is asked for again. */
static void pass_on_error(tensord_op *op)
{
    struct stream_reader *reader = reader_of(op);
    tensord_op *marker = reader->marker;
    if (!(marker->flags & TENSORD_NO_WAIT) ||
        tensord_error_status(marker->error) != TENSORD_NOT_FOUND) {
        flow_fail_with(op, api_error_copy(marker->error));
        return;
    }
    reader->marker = ask(op, &marker->key, TENSORD_STAT, 0, PARTING_TIMEOUT);
    flow_drop(marker);
}

static void advance(tensord_op *op)
{
    struct stream_reader *reader = reader_of(op);
    if (reader->phase == READER_IDLE) {
        look(op);
    } else if (producers_error(reader->marker)) {
        pass_on_error(op);
    } else if (reader->stream.flow.running || reader->phase == READER_READY) {
        return;
    } else if (reader->phase == READER_INQUIRING) {
        flow_fail_with(op, api_error_copy(reader->suspicion));
    } else if (reader->phase == READER_LOOKING) {
        if (reader->look->error)
            suspect(op, api_error_copy(reader->look->error));
        else
            read_piece(op);
    } else if (reader->piece->error) {
        suspect(op, api_error_copy(reader->piece->error));
    } else if (reader->piece->result.dead) {
        flow_succeed(op);
    } else {
        /* Otherwise a relay that has gone would cost its patience for every piece. */
        reader->chain.skips_predecessor |= reader->piece->result.warning != NULL;
        reader->phase = READER_READY;
        stream_announce(op);
    }
}

/* A producer of release 0.1.0 may publish that piece only much later, so nothing waits for this. */
static void decline_piece(tensord_op *op)
{
    struct stream_name name;
    struct op_key key = stream_piece_key(op, reader_of(op)->position, &name);
    leave_running(ask(op, &key, TENSORD_DECLINE, 0, reader_of(op)->stream.timeout));
}

/* A piece that is still on its way has been cancelled by now, and so will not count. */
static void leave(tensord_op *op)
{
    struct stream_reader *reader = reader_of(op);
    const tensord_op *piece = reader->piece;
    bool has_piece = piece && op_has_ended(piece) && !piece->error;
    bool producer_has_failed = reader->phase == READER_INQUIRING || producers_error(reader->marker);
    if (reader->phase == READER_LEFT)
        return;
    reader->phase = READER_LEFT;
    if (!reader->position || producer_has_failed || (has_piece && piece->result.dead))
        return;
    reader->position += has_piece;
    if (reader->stream.run)
        ask_marker(op, TENSORD_DECLINE, PARTING_TIMEOUT);
    else if (tensord_error_status(flow_of(op)->failure) == TENSORD_CANCELLED)
        decline_piece(op);
}

static void release(tensord_op *op)
{
    tensord_error_free(reader_of(op)->suspicion);
}

static bool is_ready(const tensord_op *op)
{
    return reader_of(op)->phase == READER_READY;
}

static bool join_chain(tensord_op *op, const struct tensord_stream_options *options,
                       struct error *error)
{
    struct tensord_broadcast_options *chain = &reader_of(op)->chain.options;
    *chain = (struct tensord_broadcast_options){
        .flags = (op->flags & RECEIVE_TRAVEL_FLAGS) | TENSORD_CONFIRM_LATER,
        .hosts = options->hosts,
        .host_count = options->host_count,
        .position = options->position,
        .timeout_ns = options->timeout_ns,
        .patience_ns = options->patience_ns,
    };
    size_t rank;
    if (!broadcast_find_rank(op, chain, &rank, error) ||
        !flow_keep_array(op, (void *)&chain->hosts, chain->host_count, sizeof(char *), error))
        return false;
    chain->position = rank + 1;
    for (size_t i = 0; i < chain->host_count; i++)
        if (!flow_keep_text(op, (const char **)&chain->hosts[i], error))
            return false;
    return true;
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_stream_options *options = argument;
    flow_init(op, 0);
    stream_of(op)->timeout = options->timeout_ns;
    return receive_check_features(op, error) &&
           (!options->hosts || join_chain(op, options, error)) && flow_begin(op, error);
}

static const struct stream_type type = {
    .flow = {.op = {.name = "receive_stream",
                    .flags = RECEIVE_TRAVEL_FLAGS,
                    .details_size = sizeof(struct stream_reader),
                    .is_receive = true,
                    .is_stream = true,
                    .start = start,
                    FLOW_EVENTS},
             .advance = advance,
             .clean_up = leave,
             .release = release},
    .is_ready = is_ready,
};

tensord_status tensord_receive_stream_at(const char *file, int line, const char *function,
                                         tensord_client *client,
                                         const struct tensord_stream_options *options,
                                         tensord_op **stream, tensord_error **error_out)
{
    return stream_run(client, &type, (struct source_line){file, line, function}, options, stream,
                      error_out);
}

static tensord_op *hand_over(tensord_op *op)
{
    struct stream_reader *reader = reader_of(op);
    tensord_op *piece = reader->piece;
    op_settle(piece, &(struct op_outcome){.code = STATUS_OK});
    op_disown(piece, OWNER_CALLER);
    reader->piece = NULL;
    reader->look = flow_drop(reader->look);
    reader->marker = flow_drop(reader->marker);
    reader->position++;
    reader->phase = READER_IDLE;
    flow_wake(op);
    op_run_task(op);
    return piece;
}

tensord_status tensord_stream_read(tensord_op *op, tensord_op **piece, tensord_error **error_out)
{
    struct error error;
    *piece = NULL;
    if ((op->type != &type.flow.op &&
         !error_set(&error, STATUS_INVALID_ARGUMENT, "this is no stream that is being received")) ||
        !client_enter(op->client, &error))
        return api_fail(&error, error_out);
    tensord_status status = stream_await(op, 0, error_out);
    if (!op_has_ended(op))
        *piece = hand_over(op);
    client_leave(op->client);
    return status;
}
