#include "client/lib/op/op.h"

#include "client/lib/op/fence.h"

#include <stdlib.h>

tensord_op *op_new(tensord_client *client, const struct op_type *type, const struct op_key *key,
                   struct error *error)
{
    tensord_op *op = malloc(sizeof(*op) + type->details_size + op_key_size(key));
    if (!op) {
        error_no_memory(error);
        return NULL;
    }
    *op = (tensord_op){.client = client, .type = type, .references = 1, .result.step = key->step};
    memset(op_details(op), 0, type->details_size);
    op->key = op_key_copy(key, (char *)op_details(op) + type->details_size);
    TAILQ_INIT(&op->children);
    client->users++;
    return op;
}

tensord_op *op_ref(tensord_op *op)
{
    op->references++;
    return op;
}

static void end_loan(tensord_op *op)
{
    tensord_op *loan = op->loan;
    if (!loan)
        return;
    op->loan = loan->lender = NULL;
    op_clear_timer(loan);
    op_unref(loan);
}

void op_unref(tensord_op *op)
{
    if (!op || --op->references)
        return;
    op_clear_timer(op);
    if (op->type->free_details)
        op->type->free_details(op);
    layout_release(&op->layout);
    block_unref(op->block);
    if (op->fence || op->slowdown) {
        end_loan(op);
        fence_unref(op->fence);
        free(op->slowdown);
    }
    tensord_error_free(op->error);
    free(op->reference);
    free(op->result_bytes);
    op->client->users--;
    free(op);
}

static bool is_listed(enum op_state state)
{
    return state != OP_NEW && state != OP_DONE;
}

static void count(tensord_op *op, int change)
{
    tensord_client *client = op->client;
    if (op_is_pending(op)) {
        client->awaited += change * op->type->is_awaited_by_close;
        client->exposed += change * op->exposes_memory;
    }
    if (op->flags & TENSORD_NOTIFY && is_listed(op->state) &&
        (!op_has_ended(op) || op->flags & TENSORD_LEND))
        client->notifying += change;
}

void op_move(tensord_op *op, enum op_state state)
{
    bool was_listed = is_listed(op->state);
    count(op, -1);
    atomic_store_explicit(&op->state, state, memory_order_release);
    count(op, +1);
    if (was_listed && state == OP_DONE) {
        op->hold = HOLD_NONE;
        ordered_remove(&op->client->ops, &op->node);
        op_unref(op);
    }
}

void op_begin(tensord_op *op, uint64_t id)
{
    tensord_client *client = op->client;
    if (is_listed(op->state))
        ordered_remove(&client->ops, &op->node);
    else
        op_ref(op);
    ordered_insert(&client->ops, &op->node, (int64_t)client->connection.epoch, id);
    op_move(op, OP_ASKED);
}

static void tell(tensord_op *op, tensord_event_kind kind)
{
    if (op->parent)
        op->parent->type->on_child(op->parent, op, kind);
    else
        op_add_event(op, kind);
}

void op_end_in(tensord_op *op, enum op_state state, tensord_error *error)
{
    AUDIT(!op_has_ended(op));
    op_clear_timer(op);
    op->error = error;
    if (!op->result.warning)
        op->result.warning = op->slowdown;
    op_move(op_ref(op), state);
    tell(op, TENSORD_EVENT_DONE);
    op_unref(op);
}

void op_end(tensord_op *op, tensord_error *error)
{
    if (error || op->hold == HOLD_UNTIL_SUCCESS)
        op_settle(op, &(struct op_outcome){.code = (enum status)tensord_error_status(error),
                                           .message = tensord_error_message(error)});
    op_end_in(op, op->hold && !error ? OP_STANDING : OP_DONE, error);
}

void op_fail(tensord_op *op, const struct error *error)
{
    op_end(op, api_error_of(error));
}

void op_release(tensord_op *op, tensord_release reason)
{
    tensord_client *client = op->client;
    if ((op->late_release = op->is_being_read ? reason : TENSORD_NOT_RELEASED))
        return;
    end_loan(op);
    if (!(op->flags & TENSORD_LEND)) {
        client->snapshot_bytes -= op->layout.bytes;
        client->expects_releases |= reason == TENSORD_RELEASE_READ;
    }
    layout_release(&op->layout);
    op->release = op->error && reason != TENSORD_RELEASE_UNKNOWN ? TENSORD_RELEASE_FAILED : reason;
    if (!op->error && (op->parent || op->flags & TENSORD_LEND))
        tell(op, TENSORD_EVENT_RELEASED);
    if (op->type->on_release)
        op->type->on_release(op);
    op_move(op, OP_DONE);
}

void op_settle(tensord_op *op, const struct op_outcome *outcome)
{
    tensord_client *client = op->client;
    if (op->hold == HOLD_NONE || op->hold == HOLD_UNTIL_RELEASE)
        return;
    op->hold = HOLD_NONE;
    if (op->type->on_confirm && outcome->code == STATUS_OK)
        op->type->on_confirm(op);
    tensord_op *child;
    TAILQ_FOREACH (child, &op->children, siblings)
        op_settle(child, outcome);
    if (!op_is_flow(op) && connection_is(&client->connection, op_epoch(op))) {
        sites_announce(&client->sites, &client->connection, outcome->site.table);
        struct op_outcome own = *outcome;
        own.copy_time = op->result.timing.copy_ns;
        connection_finish(&client->connection, op_id(op), &own);
    }
    if (op->state == OP_STANDING)
        op_move(op, OP_DONE);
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

void op_add_task(tensord_op *op, op_task *task)
{
    if (!op->task) {
        TAILQ_INSERT_TAIL(&op->client->tasks, op, task_links);
        op_ref(op);
    }
    op->task = task;
}

void op_run_task(tensord_op *op)
{
    tensord_op *root = op_root(op);
    op_task *task = op->task;
    if (!task || root->is_busy)
        return;
    TAILQ_REMOVE(&op->client->tasks, op, task_links);
    op->task = NULL;
    op_ref(root)->is_busy = true;
    op->client->busy++;
    task(op);
    op->client->busy--;
    root->is_busy = false;
    op_unref(op);
    op_unref(root);
}

void op_set_timer(tensord_op *op, int64_t time, op_task *on_timer)
{
    op_clear_timer(op);
    op->on_timer = on_timer;
    ordered_insert(&op->client->timers, &op->timer, time, (uintptr_t)op);
}

void op_clear_timer(tensord_op *op)
{
    if (op->on_timer)
        ordered_remove(&op->client->timers, &op->timer);
    op->on_timer = NULL;
}

void op_add_event(tensord_op *op, tensord_event_kind kind)
{
    if (!(op->flags & TENSORD_NOTIFY) || op->owner == OWNER_GONE)
        return;
    if (!op->events) {
        TAILQ_INSERT_TAIL(&op->client->events, op, event_links);
        op_ref(op);
    }
    op->events |= 1U << kind;
}

void op_start_notifying(tensord_op *op)
{
    if (op->flags & TENSORD_NOTIFY)
        return;
    count(op, -1);
    op->flags |= TENSORD_NOTIFY;
    count(op, +1);
    if (op_has_ended(op))
        op_add_event(op, TENSORD_EVENT_DONE);
    if (op->release && !op->error && op->flags & TENSORD_LEND)
        op_add_event(op, TENSORD_EVENT_RELEASED);
}

void op_drop_events(tensord_op *op)
{
    if (!op->events)
        return;
    op->events = 0;
    TAILQ_REMOVE(&op->client->events, op, event_links);
    op_unref(op);
}

size_t ops_take_events(tensord_client *client, struct tensord_event *events, size_t capacity)
{
    size_t taken = 0;
    tensord_op *op;
    tensord_op *next;
    TAILQ_FOREACH_SAFE (op, &client->events, event_links, next) {
        if (taken == capacity)
            break;
        tensord_event_kind kind = (tensord_event_kind)__builtin_ctz(op->events);
        events[taken++] = (struct tensord_event){op->tag, op->owner == OWNER_CALLER ? op : NULL,
                                                 kind, tensord_error_status(op->error)};
        if (op->events == 1U << kind)
            op_drop_events(op);
        else
            op->events &= ~(1U << kind);
    }
    return taken;
}
