/* What callers ask of an operation that they have started. */
#include "client/lib/op/reference.h"
#include "client/lib/op/request.h"
#include "client/lib/op/thread.h"
#include "client/lib/op/wait.h"

bool tensord_op_done(const tensord_op *op)
{
    return op_has_ended(op) || client_is_inherited(op->client, NULL);
}

tensord_status tensord_op_status(const tensord_op *op, tensord_error **error_out)
{
    if (!op_has_ended(op)) {
        struct error error;
        if (!client_is_inherited(op->client, &error))
            error_set(&error, STATUS_FAILED_PRECONDITION, "the operation has not ended");
        return api_fail(&error, error_out);
    }
    if (op->error && error_out)
        *error_out = api_error_copy(op->error);
    return tensord_error_status(op->error);
}

const struct tensord_result *tensord_op_result(const tensord_op *op)
{
    return op_has_ended(op) && !op->error ? &op->result : NULL;
}

tensord_block *tensord_op_block(const tensord_op *op)
{
    return tensord_op_result(op) ? op->block : NULL;
}

tensord_release tensord_op_release(const tensord_op *op)
{
    tensord_release release = op->release;
    return !release && client_is_inherited(op->client, NULL) ? TENSORD_RELEASE_UNKNOWN : release;
}

const char *tensord_op_reference(tensord_op *op)
{
    if (!tensord_op_result(op))
        return NULL;
    if (op->described_by)
        op = op->described_by;
    if (!op->key.publication || !client_lock(op->client))
        return NULL;
    const struct tensord_daemon_info *daemon = &op->client->connection.daemon;
    struct op_key key = op->key;
    if (!*key.peer || strcmp(key.peer, "local") == 0)
        key.peer = daemon->address;
    if (!*key.space)
        key.space = daemon->user;
    if (!op->reference)
        op->reference = reference_format(&key);
    const char *reference = op->reference;
    client_leave(op->client);
    return reference;
}

void tensord_confirm(tensord_op *op)
{
    if (!client_lock(op->client))
        return;
    if (op->hold == HOLD_UNTIL_FINISH && op->type->is_receive) {
        struct connection *connection = &op->client->connection;
        bool can_wait =
            op->counts_at_close && !connection->must_flush && thread_flushes_soon(op->client);
        if (op_has_ended(op))
            op_settle(op, &(struct op_outcome){.code = STATUS_OK});
        else
            op->hold = HOLD_UNTIL_SUCCESS;
        connection->must_flush &= !can_wait;
    }
    client_leave(op->client);
}

bool tensord_hold(tensord_op *op)
{
    if (!client_lock(op->client))
        return false;
    if (op->hold == HOLD_UNTIL_SUCCESS && op->flags & TENSORD_CONFIRM_LATER)
        op->hold = HOLD_UNTIL_FINISH;
    bool is_held = op->hold == HOLD_UNTIL_FINISH;
    client_leave(op->client);
    return is_held;
}

/* A flow tells its other end now, since the caller may never call the library again. */
static void wind_down(tensord_op *op)
{
    if (op_is_flow(op))
        op_run_task(op);
}

void tensord_cancel(tensord_op *op)
{
    if (!op || !client_lock(op->client))
        return;
    request_cancel(op, STATUS_CANCELLED,
                   op->type->is_receive ? "the reader cancelled it" : "the producer cancelled it");
    wind_down(op);
    client_leave(op->client);
}

void tensord_op_free(tensord_op *op)
{
    tensord_client *client = op ? op->client : NULL;
    if (!client_lock(client))
        return;
    op->owner = OWNER_GONE;
    op_drop_events(op);
    request_give_up(op, op->type->is_receive || op_is_flow(op) ? "gave up" : "gave up its promise");
    op_wait_until_idle(op); /* another thread may be copying into the caller's memory */
    wind_down(op);
    /* No allocator of ours would keep GPU memory from reuse meanwhile. */
    if (op->exposes_gpu && !op_has_ended(op))
        client_wait(client, &(struct wait){.is_over = wait_op_has_ended, .op = op},
                    TENSORD_FOREVER);
    op_unref(op);
    client_leave(client);
}
