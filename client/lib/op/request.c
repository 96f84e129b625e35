#include "client/lib/op/request.h"

#include "client/lib/op/thread.h"
#include "common/proto_convert.h"

#include <stdio.h>

static tensord_client *client_of(struct connection *connection)
{
    return CONTAINER_OF(connection, tensord_client, connection);
}

bool request_connect(tensord_op *op, struct error *error)
{
    tensord_client *client = op->client;
    /* A flow that a close has cancelled may still have to tell the other end. */
    if (client->state == CLIENT_CLOSING && op->parent && client->connection.socket >= 0)
        return true;
    return client_is_open(client, error) && connection_ensure(&client->connection, error);
}

bool request_queue(tensord_op *op, Pb__Request *request, int fd, struct error *error)
{
    if (!connection_ask(&op->client->connection, request, fd, error))
        return false;
    op->exposes_memory = op->type->is_receive && op->layout.has_shared;
    op_begin(op, request->id);
    return true;
}

bool request_send(tensord_op *op, Pb__Request *request, struct error *error)
{
    if (!request_connect(op, error) || !request_announce(&op->layout, error))
        return false;
    sites_announce(&op->client->sites, &op->client->connection, op->site.table);
    request->table = op->site.table;
    request->handle = op->site.handle;
    request->space = bytes_to_proto(bytes_of_string(op->key.space));
    request->name = bytes_to_proto(bytes_of_string(op->key.name));
    request->step = op->key.step;
    return request_queue(op, request, -1, error);
}

static void on_attached(tensord_op *op, const Pb__Done *done)
{
    if (done->code) {
        op->block->region->epoch = 0;
        memory_retire(op->block->region);
    }
    request_conclude(op, done);
}

tensord_op *request_attach(struct region *region, struct error *error)
{
    static const struct op_type type = {.name = "attach", .on_done = on_attached};
    tensord_client *client = client_of(region->whole.memory->connection);
    tensord_op *op = op_new(client, &type, &(struct op_key){0}, error);
    Pb__Attach attach = PB__ATTACH__INIT;
    attach.region = region->number;
    attach.kind = region->gpu != NULL;
    attach.gpu =
        bytes_to_proto(bytes_of_string(region->gpu ? region->gpu->device.pci_address : NULL));
    Pb__Request request = REQUEST(ATTACH, .attach = &attach);
    if (!op || !request_queue(op, &request, region->fd, error)) {
        op_unref(op);
        return NULL;
    }
    op->block = block_ref(&region->whole);
    region->epoch = client->connection.epoch;
    return op;
}

bool request_announce(const struct layout *layout, struct error *error)
{
    for (size_t i = 0; layout_is_reachable(layout) && i < layout->count; i++) {
        struct region *region = layout_region(layout, i);
        /* A refused region was never filled, so it must stay refused. */
        if (region->refusal || connection_is(region->whole.memory->connection, region->epoch))
            continue;
        tensord_op *op = request_attach(region, error);
        if (!op)
            return false;
        op_unref(op);
    }
    return true;
}

/* A cancel that waits in the socket gives back a held share, whatever the daemon does when it
 * thaws. But it cannot take back a plain read, or keep the caller's blocks quiet. */
static void check_daemon(tensord_op *op)
{
    struct connection *connection = &op->client->connection;
    if (!connection_is_frozen(connection)) {
        connection_probe(connection);
        op_set_timer(op, monotonic_now() + CONNECTION_PATIENCE, check_daemon);
        return;
    }
    struct error error;
    error_set(&error, op->state == OP_CANCELLING ? STATUS_CANCELLED : STATUS_DEADLINE_EXCEEDED,
              "tensord at %s does not answer", connection->daemon.socket);
    if (op->state == OP_ASKED)
        connection_finish(connection, op_id(op),
                          &(struct op_outcome){.code = error.status, .message = error.message});
    op->hold = HOLD_NONE;
    op_end_in(op, OP_DRAINING, api_error_of(&error));
}

void request_watch_deadline(tensord_op *op, uint64_t timeout)
{
    const struct connection *connection = &op->client->connection;
    int64_t left = (timeout ? (int64_t)timeout : connection->default_timeout) + connection->grace;
    if (!op->exposes_memory)
        op_set_timer(op, monotonic_now() + left, check_daemon);
}

static tensord_error *error_of(const tensord_op *op, const Pb__Done *done)
{
    /* The daemon remembers only its last refusal, and calls an earlier one's region unknown. */
    if (done->code == STATUS_INVALID_ARGUMENT && layout_refusal(&op->layout))
        return api_error_copy(layout_refusal(&op->layout));
    return api_error_new(status_of_failure(done->code), bytes_from_proto(done->message),
                         bytes_from_proto(done->report), bytes_from_proto(done->json));
}

void request_conclude(tensord_op *op, const Pb__Done *done)
{
    op->result.count = done->count;
    if (!done->code) {
        op_end(op, NULL);
    } else if (op->hold == HOLD_UNTIL_RELEASE) {
        op_end_in(op, OP_DRAINING, error_of(op, done));
        op_release(op, TENSORD_RELEASE_FAILED);
    } else {
        op_end_in(op, OP_DONE, error_of(op, done));
        layout_release(&op->layout);
    }
}

void request_cancel(tensord_op *op, enum status code, const char *why)
{
    struct connection *connection = &op->client->connection;
    if (op->state != OP_ASKED)
        return;
    if (op_is_flow(op) || op->type->on_cancel) {
        struct error error;
        error_set(&error, code, "%s", why);
        (op_is_flow(op) ? op->type->on_stop : op->type->on_cancel)(op, &error);
    } else if (op->type->is_receive) {
        op_move(op, OP_CANCELLING);
        if (connection_is(connection, op_epoch(op)))
            connection_finish(connection, op_id(op),
                              &(struct op_outcome){.code = code, .message = why});
        if (op->on_timer)
            op_set_timer(op, MIN(op->timer.major, monotonic_now() + CONNECTION_PATIENCE),
                         check_daemon);
    }
}

void request_give_up(tensord_op *op, const char *how)
{
    bool is_reader = op->type->is_receive;
    enum status code = is_reader ? STATUS_CANCELLED : STATUS_ABORTED;
    if (op->state == OP_DONE || (op->hold == HOLD_UNTIL_RELEASE && !op->type->on_cancel))
        return;
    char why[64];
    snprintf(why, sizeof(why), "the %s %s", is_reader ? "reader" : "producer", how);
    request_cancel(op, STATUS_CANCELLED, why);
    if (op->state == OP_STANDING && op->hold == HOLD_UNTIL_UNMAP)
        op_move(op, OP_DONE);
    /* A promise is broken even before its answer, since requests start in order. A result that is
     * still being delivered to its owner is delivered, and confirmed. */
    else if (op_is_pending(op) ? !is_reader && !op_is_flow(op)
                               : op->hold != HOLD_UNTIL_SUCCESS || op->owner == OWNER_GONE)
        op_settle(op, &(struct op_outcome){.code = code, .message = why});
}

/* Visits the operations of one epoch. Each visit may end any of them. */
static tensord_op *next_op(tensord_client *client, uint64_t epoch, uint64_t *id)
{
    struct ordered_node *node = ordered_at_or_after(&client->ops, (int64_t)epoch, *id + 1);
    if (!node || node->major != (int64_t)epoch)
        return NULL;
    *id = node->minor;
    return op_ref(CONTAINER_OF(node, tensord_op, node));
}

void requests_give_up(tensord_client *client, const char *how)
{
    uint64_t id = 0;
    for (tensord_op *op; (op = next_op(client, client->connection.epoch, &id)); op_unref(op))
        if (!op->parent)
            request_give_up(op, how);
}

static void on_done(tensord_op *op, const Pb__Done *done)
{
    if (op_is_pending(op)) {
        (op->type->on_done ? op->type->on_done : request_conclude)(op, done);
    } else if (op->state == OP_DRAINING) {
        layout_release(&op->layout);
        op_move(op, OP_DONE);
    }
}

static tensord_release release_of(Pb__Released__Reason reason)
{
    return (unsigned)reason <= PB__RELEASED__REASON__STOPPED
               ? (tensord_release)(TENSORD_RELEASE_READ + reason)
               : TENSORD_RELEASE_DROPPED;
}

void request_on_event(struct connection *connection, const Pb__Event *event)
{
    tensord_client *client = client_of(connection);
    if (event->kind_case == PB__EVENT__KIND_TRIM)
        memory_trim(&client->memory);
    if (event->kind_case == PB__EVENT__KIND_HINT)
        thread_add_hint(client, bytes_from_proto(event->hint->text));
    tensord_op *op = ORDERED_OWNER(
        ordered_find(&client->ops, (int64_t)connection->epoch, event->id), tensord_op, node);
    if (!op || op_is_flow(op))
        return;
    op_ref(op);
    if (event->kind_case == PB__EVENT__KIND_DONE)
        on_done(op, event->done);
    else if (event->kind_case == PB__EVENT__KIND_NEED_BUFFER && op->state == OP_ASKED &&
             op->type->on_need_buffer)
        op->type->on_need_buffer(op, event->need_buffer);
    else if (event->kind_case == PB__EVENT__KIND_FETCH && op->loan)
        op->loan->type->on_fetch(op->loan, event->fetch);
    else if (event->kind_case == PB__EVENT__KIND_RELEASED && op->state == OP_STANDING &&
             op->hold == HOLD_UNTIL_RELEASE)
        op_release(op, release_of(event->released->reason));
    op_unref(op);
}

static void describe_loss(const struct connection *connection, enum connection_loss loss,
                          struct error *error)
{
    if (loss == LOSS_CLOSED)
        error_set(error, STATUS_CANCELLED, "the client was closed");
    else
        error_set(error, STATUS_UNAVAILABLE, "tensord at %s has %s%s", connection->daemon.socket,
                  *connection->farewell ? "closed the connection: "
                                        : "stopped, or closed the connection",
                  connection->farewell);
}

static void lose_request(tensord_op *op, enum connection_loss loss, const struct error *error)
{
    bool has_memory = op->layout.count && layout_is_reachable(&op->layout);
    bool may_touch_memory = loss == LOSS_SOCKET && has_memory;
    if (op->state == OP_WORKING)
        return;
    /* Only the caller's own blocks keep it from failing at once. Nobody else sees a stage, so that
     * just stays out of the pool until the daemon has ended. */
    if (op_is_pending(op) && !(may_touch_memory && op->layout.has_shared))
        op_end_in(op, OP_DRAINING, api_error_of(error));
    op_clear_timer(op);
    if (may_touch_memory)
        return;
    /* A daemon that lives on may use this memory for ever, and will never say when it is done. */
    for (size_t i = 0; loss == LOSS_DISCONNECTED && i < op->layout.count; i++)
        memory_retire(layout_region(&op->layout, i));
    if (op->hold == HOLD_UNTIL_RELEASE) {
        bool may_be_read = has_memory && loss != LOSS_GONE;
        op_release(op, may_be_read ? TENSORD_RELEASE_UNKNOWN : TENSORD_RELEASE_STOPPED);
    } else {
        layout_release(&op->layout);
        op_move(op, OP_DONE);
    }
}

void request_on_loss(struct connection *connection, uint64_t epoch, enum connection_loss loss)
{
    struct error error;
    describe_loss(connection, loss, &error);
    uint64_t id = 0;
    for (tensord_op *op; (op = next_op(client_of(connection), epoch, &id)); op_unref(op)) {
        if (!op_is_flow(op))
            lose_request(op, loss, &error);
        else if (op_has_ended(op))
            op_move(op, OP_DONE);
        else
            request_cancel(op, error.status, error.message);
    }
}
