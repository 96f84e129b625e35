#include "client/lib/flow/stream.h"

#include "client/lib/op/wait.h"

#include <inttypes.h>
#include <stdio.h>

static const struct stream_type *type_of(const tensord_op *op)
{
    return CONTAINER_OF(op->type, const struct stream_type, flow.op);
}

static struct op_key key_in_folder(const tensord_op *op, uint64_t number, struct stream_name *name,
                                   int folder_size)
{
    struct op_key key = op->key;
    if (number != STREAM_FOLDER)
        snprintf(name->text + folder_size, sizeof(name->text) - (size_t)folder_size, "%" PRIu64,
                 number);
    key.name = name->text;
    return key;
}

struct op_key stream_piece_key(const tensord_op *op, uint64_t number, struct stream_name *name)
{
    return key_in_folder(op, number, name,
                         snprintf(name->text, sizeof(name->text), "%s/", op->key.name));
}

struct op_key stream_marker_key(const tensord_op *op, uint64_t number, struct stream_name *name)
{
    int size =
        snprintf(name->text, sizeof(name->text), "tensord/stream/%" PRIx64 "/", stream_of(op)->run);
    struct op_key key = key_in_folder(op, number, name, size);
    key.step = 0;
    return key;
}

tensord_status stream_run(tensord_client *client, const struct stream_type *type,
                          struct source_line caller,
                          const struct tensord_stream_options *given_options, tensord_op **op,
                          tensord_error **error_out)
{
    struct tensord_stream_options options;
    struct error error;
    if (!op_read_options(&options, sizeof(options), given_options, op, &error) ||
        (!op &&
         !error_set(&error, STATUS_INVALID_ARGUMENT, "a stream needs `stream`, to be used with")))
        return api_fail(&error, error_out);
    options.flags |= TENSORD_ASYNC;
    struct op_key key = {type->flow.op.is_receive ? options.peer : NULL,
                         options.space,
                         options.name,
                         options.step,
                         0,
                         0};
    return op_run(client, &type->flow.op, caller, &options, &key, op, error_out);
}

static bool is_ready(const tensord_op *op)
{
    return op_has_ended(op) || (!flow_of(op)->failure && type_of(op)->is_ready(op));
}

static bool is_over(const tensord_client *client, const struct wait *wait)
{
    (void)client;
    return is_ready(wait->op);
}

static tensord_wait_result wait_until_ready(struct wait *wait, int64_t timeout)
{
    tensord_op *op = wait->op;
    struct stream *stream = stream_of(op);
    connection_refresh(&op->client->connection);
    stream->wanted = wait->amount;
    stream->is_awaited = true;
    stream->owes_event = false;
    if (op->state == OP_ASKED && type_of(op)->before_waiting)
        type_of(op)->before_waiting(op);
    tensord_wait_result result = client_wait(op->client, wait, timeout);
    stream->is_awaited = stream->owes_event = result != TENSORD_READY;
    return result;
}

tensord_status stream_await(tensord_op *op, uint64_t bytes, tensord_error **error_out)
{
    wait_until_ready(&(struct wait){.is_over = is_over, .op = op, .amount = bytes},
                     TENSORD_FOREVER);
    if (op->error && error_out)
        *error_out = api_error_copy(op->error);
    return tensord_error_status(op->error);
}

void stream_announce(tensord_op *op)
{
    struct stream *stream = stream_of(op);
    if (stream->owes_event && !op_has_ended(op) && is_ready(op)) {
        stream->is_awaited = stream->owes_event = false;
        op_add_event(op, TENSORD_EVENT_READY);
    }
}

tensord_wait_result tensord_stream_wait(tensord_op *op, uint64_t bytes, int64_t timeout)
{
    tensord_client *client = op->client;
    if (!op->type->is_stream || !client_lock(client))
        return TENSORD_READY;
    struct wait wait = {.is_over = is_over,
                        .op = op,
                        .amount = bytes,
                        .is_interruptible = true,
                        .skips_tasks = client->thread && timeout <= 0};
    tensord_wait_result result = wait_until_ready(&wait, timeout);
    client_leave(client);
    return result;
}
