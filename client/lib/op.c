#include "client/lib/op.h"

#include "client/lib/client.h"
#include "client/lib/receive.h"
#include "common/proto_convert.h"

#include <stdlib.h>
#include <unistd.h>

static const char *append_text(char **end, const char *text)
{
    const char *start = *end;
    *end = stpcpy(*end, text ? text : "") + 1;
    return start;
}

size_t op_key_size(const struct op_key *key)
{
    return bytes_of_string(key->peer).size + bytes_of_string(key->space).size +
           bytes_of_string(key->name).size + 3;
}

struct op_key op_key_copy(const struct op_key *key, char *text)
{
    struct op_key copy = *key;
    copy.peer = append_text(&text, key->peer);
    copy.space = append_text(&text, key->space);
    copy.name = append_text(&text, key->name);
    return copy;
}

tensord_op *op_new(tensord_client *client, const struct op_type *type, const struct op_key *key,
                   struct error *error)
{
    tensord_op *op = malloc(sizeof(*op) + op_key_size(key));
    if (!op) {
        error_no_memory(error);
        return NULL;
    }
    *op = (tensord_op){.client = client, .type = type, .result.step = key->step};
    op->key = op_key_copy(key, (char *)(op + 1));
    client->users++;
    return op;
}

void op_collect(tensord_op *op)
{
    if (op->is_owned || op->is_listed || op->events || op->chore || op->is_busy)
        return;
    layout_release(&op->layout);
    block_unref(op->block);
    reading_free(op->reading);
    tensord_error_free(op->error);
    free(op->reference);
    free(op->result_bytes);
    op->client->users--;
    free(op);
}

bool op_queue(tensord_op *op, Pb__Request *request, int fd, struct error *error)
{
    tensord_client *client = op->client;
    request->id = ++client->last_id;
    if (!stream_queue(&client->connection.stream, request, fd, error))
        return false;
    client->connection.unread++;
    ordered_insert(&client->ops, &op->node, (int64_t)client->connection.epoch, request->id);
    op->is_listed = true;
    op->is_answered = false;
    op->is_exposed = op->type->is_receive && op->layout.has_shared;
    client->unanswered += op->type->is_awaited_by_close;
    client->exposed += op->is_exposed;
    return true;
}

bool op_send(tensord_op *op, Pb__Request *request, struct error *error)
{
    if (!connection_ensure(op->client, error) || !layout_announce(&op->layout, error))
        return false;
    sites_announce(op->client, op->site.table);
    request->table = op->site.table;
    request->handle = op->site.handle;
    request->space = bytes_to_proto(bytes_of_string(op->key.space));
    request->name = bytes_to_proto(bytes_of_string(op->key.name));
    request->step = op->key.step;
    return op_queue(op, request, -1, error);
}

static void mark_answered(tensord_op *op)
{
    if (op->is_answered)
        return;
    op->is_answered = true;
    op->client->unanswered -= op->type->is_awaited_by_close;
    op->client->exposed -= op->is_exposed;
    op->is_exposed = false;
}

static void unlist(tensord_op *op)
{
    if (!op->is_listed)
        return;
    mark_answered(op);
    ordered_remove(&op->client->ops, &op->node);
    op->is_listed = op->is_standing = false;
}

static void add_event(tensord_op *op, tensord_event_kind kind)
{
    if (!(op->flags & TENSORD_NOTIFY) || op->is_abandoned || op->client->closed)
        return;
    if (!op->events)
        TAILQ_INSERT_TAIL(&op->client->events, op, event_links);
    op->events |= 1U << kind;
}

static void drop_events(tensord_op *op, unsigned events)
{
    if (op->events && !(op->events &= ~events))
        TAILQ_REMOVE(&op->client->events, op, event_links);
}

bool ops_take_event(tensord_client *client, struct tensord_event *event)
{
    tensord_op *op = TAILQ_FIRST(&client->events);
    if (!op)
        return false;
    tensord_event_kind kind = (tensord_event_kind)__builtin_ctz(op->events);
    *event = (struct tensord_event){op->tag, op->is_owned ? op : NULL, kind,
                                    tensord_error_status(op->error)};
    drop_events(op, 1U << kind);
    op_collect(op);
    return true;
}

void ops_drop_events(tensord_client *client)
{
    struct tensord_event event;
    while (ops_take_event(client, &event))
        continue;
}

void op_end(tensord_op *op, tensord_error *error)
{
    if (op->has_ended) {
        tensord_error_free(error);
        return;
    }
    op->error = error;
    op->has_ended = true;
    add_event(op, TENSORD_EVENT_DONE);
}

void op_fail(tensord_op *op, const struct error *error)
{
    op_end(op, api_error_of(error));
}

tensord_error *op_error_of(const Pb__Done *done)
{
    return done->code
               ? api_error_new(status_of_failure(done->code), bytes_from_proto(done->message),
                               bytes_from_proto(done->report), bytes_from_proto(done->json))
               : NULL;
}

void op_conclude(tensord_op *op, const Pb__Done *done)
{

    op->result.count = done->count;
    op_end(op, op_error_of(done));
    layout_release(&op->layout);
}

bool op_keep_bytes(tensord_op *op, struct bytes bytes, struct error *error)
{
    free(op->result_bytes);
    op->result_bytes = calloc(1, bytes.size + 1);
    if (!op->result_bytes)
        return error_no_memory(error);
    if (bytes.size)
        memcpy(op->result_bytes, bytes.data, bytes.size);
    return true;
}

bool op_has_ended(const tensord_client *client, const tensord_op *op)
{
    (void)client;
    return op->has_ended;
}

void op_add_chore(tensord_op *op, void (*chore)(tensord_op *op))
{
    if (!op->chore)
        TAILQ_INSERT_TAIL(&op->client->chores, op, chore_links);
    op->chore = chore;
}

void op_do_chore(tensord_op *op)
{
    void (*chore)(tensord_op * op) = op->chore;
    TAILQ_REMOVE(&op->client->chores, op, chore_links);
    op->chore = NULL;
    op->is_busy = true;
    op->client->busy++;
    chore(op);
    op->client->busy--;
    op->is_busy = false;
    op_collect(op);
}

void op_cancel(tensord_op *op, const char *why)
{
    if (!op->type->is_receive || op->has_ended || op->is_cancelled)
        return;
    op->is_cancelled = true;
    if (op->is_listed && !op->is_answered && connection_is(op->client, op_epoch(op)))
        connection_finish(op->client, op_id(op), STATUS_CANCELLED, why);
}

void op_stand_down(tensord_op *op)
{
    op->is_standing = false;
    if (op->is_answered)
        unlist(op);
}

static void give_up(tensord_op *op, const char *why)
{
    op_cancel(op, why);
    /* A promise is given up even before its answer: requests start in order. */
    if (op->is_standing && (op->is_answered || !op->type->is_receive) &&
        connection_is(op->client, op_epoch(op))) {
        connection_finish(op->client, op_id(op),
                          op->type->is_receive ? STATUS_CANCELLED : STATUS_ABORTED, why);
        op_stand_down(op);
    }
}

static bool is_not_busy(const tensord_client *client, const tensord_op *op)
{
    (void)client;
    return !op->is_busy;
}

void op_abandon(tensord_op *op)
{
    op->is_abandoned = true;
    drop_events(op, ~0U);
    give_up(op, op->type->is_receive ? "the reader gave up" : "the producer gave up its promise");
    /* Another thread may be copying into the caller's memory. */
    if (op->is_busy)
        client_wait(op->client, &(struct wait){.is_over = is_not_busy, .op = op, .is_nested = true},
                    TENSORD_FOREVER);
    op->is_owned = false;
    op_collect(op);
}

static void release(tensord_op *op, tensord_release reason)
{
    unlist(op);
    layout_release(&op->layout);
    if (op->release)
        return;
    op->release = op->error && reason != TENSORD_RELEASE_UNKNOWN ? TENSORD_RELEASE_FAILED : reason;
    if (!op->error && (op->flags & TENSORD_LEND))
        add_event(op, TENSORD_EVENT_RELEASED);
}

static void on_done(tensord_op *op, const Pb__Done *done)
{
    mark_answered(op);
    if (done->code || !(op->type->is_publish || op->is_standing))
        unlist(op);
    (op->type->on_done ? op->type->on_done : op_conclude)(op, done);
    if (done->code && op->type->is_publish)
        release(op, TENSORD_RELEASE_FAILED);
}

static tensord_release release_of(Pb__Released__Reason reason)
{
    return (unsigned)reason <= PB__RELEASED__REASON__STOPPED
               ? (tensord_release)(TENSORD_RELEASE_READ + reason)
               : TENSORD_RELEASE_DROPPED;
}

void ops_dispatch(tensord_client *client, const Pb__Event *event)
{
    struct stream *stream = &client->connection.stream;
    tensord_op *op = ORDERED_OWNER(
        ordered_find(&client->ops, (int64_t)client->connection.epoch, event->id), tensord_op, node);
    bool is_open = op && !op->is_answered;
    if (event->kind_case == PB__EVENT__KIND_DONE) {
        size_t left =
            stream->incoming_count - MIN(stream->incoming_count, event->done->descriptors);
        if (is_open)
            on_done(op, event->done);
        while (stream->incoming_count > left)
            close(stream_take_descriptor(stream));
    } else if (event->kind_case == PB__EVENT__KIND_NEED_BUFFER) {
        if (is_open && op->type->on_need_buffer)
            op->type->on_need_buffer(op, event->need_buffer);
    } else if (event->kind_case == PB__EVENT__KIND_RELEASED) {
        if (op && !is_open && op->type->is_publish)
            release(op, release_of(event->released->reason));
    }
    if (op)
        op_collect(op);
}

/* The daemon may use this memory for as long as it lives, and will never say when it is done. */
static void retire_memory(tensord_op *op)
{
    for (size_t i = 0; i < op->layout.count; i++) {
        tensord_block *block = op->layout.segments[i].block;
        memory_retire((block ? block : op->layout.stage)->region);
    }
}

static void lose(tensord_op *op, enum loss loss)
{
    const struct connection *connection = &op->client->connection;
    struct error error;
    if (loss == LOSS_CLOSED)
        error_set(&error, STATUS_CANCELLED, "the client was closed");
    else
        error_set(&error, STATUS_UNAVAILABLE, "tensord at %s has %s%s", connection->daemon.socket,
                  *connection->farewell ? "closed the connection: "
                                        : "stopped, or closed the connection",
                  connection->farewell);
    /* A stage is nobody else's, so only its reuse has to wait for the daemon's end. */
    bool must_wait = loss == LOSS_SOCKET;
    if (!op->is_answered && !(must_wait && op->layout.has_shared))
        op_fail(op, &error);
    if (must_wait && op->layout.count && !(op->type->is_receive && op->is_answered))
        return;
    if (loss == LOSS_DISCONNECTED)
        retire_memory(op);
    if (op->type->is_publish) {
        bool may_be_read = op->layout.count && loss != LOSS_GONE;
        release(op, may_be_read ? TENSORD_RELEASE_UNKNOWN : TENSORD_RELEASE_STOPPED);
    } else if (!op->is_answered) {
        layout_release(&op->layout);
    }
    unlist(op);
    op_collect(op);
}

void ops_lose(tensord_client *client, uint64_t epoch, enum loss loss)
{
    struct ordered_node *node = ordered_at_or_after(&client->ops, (int64_t)epoch, 0);
    while (node && node->major == (int64_t)epoch) {
        tensord_op *op = CONTAINER_OF(node, tensord_op, node);
        node = ordered_next(node);
        lose(op, loss);
    }
}

void ops_give_up(tensord_client *client)
{
    for (struct ordered_node *node = ordered_first(&client->ops); node;) {
        tensord_op *op = CONTAINER_OF(node, tensord_op, node);
        node = ordered_next(node);
        give_up(op, op->type->is_receive ? "the reader closed its connection"
                                         : "the producer closed its connection");
        op_collect(op);
    }
}
