/* What all operations look like from outside: starting one, and asking how it ended. */
#include "client/lib/client.h"
#include "client/lib/reference.h"

#include <inttypes.h>

#define FLAGS_ASYNC (TENSORD_ASYNC | TENSORD_NOTIFY | TENSORD_MORE)

/* How much TENSORD_MORE holds back. The daemon works on one batch while the next is made. */
#define BATCH_BYTES (16 * KIB)

static bool check(const struct op_type *type, const struct tensord_key_options *common,
                  const struct op_key *key, struct error *error)
{
    uint64_t unknown = common->flags & ~(type->flags | FLAGS_ASYNC);
    if (unknown)
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s does not take the flags %#" PRIx64,
                         type->name, unknown);
    struct tensor_key checked = {bytes_of_string(key->space), bytes_of_string(key->name), 0};
    return tensor_key_check(&checked, type->name_is_prefix || (common->flags & TENSORD_PREFIX),
                            error);
}

static tensord_op *start(tensord_client *client, const struct op_type *type, struct caller caller,
                         const void *options, const struct op_key *given, struct error *error)
{
    struct tensord_key_options common;
    memcpy(&common, options, sizeof(common));
    struct op_key key = {.space = common.space, .name = common.name, .step = common.step};
    if (given)
        key = *given;
    if (!key.space)
        key.space = client->space;
    tensord_op *op = check(type, &common, &key, error) ? op_new(client, type, &key, error) : NULL;
    if (!op)
        return NULL;
    op->flags = common.flags;
    op->tag = common.tag;
    op->site = common.site.table ? common.site : sites_of_caller(client, caller, type->name);
    op->is_owned = true;
    if (type->start(op, options, error))
        return op;
    op->is_owned = false;
    op_collect(op);
    return NULL;
}

tensord_status op_run(tensord_client *client, const struct op_type *type, struct caller caller,
                      const void *options, const struct op_key *key, tensord_op **result,
                      tensord_error **error_out)
{
    struct error error;
    if (!client_enter(client, &error))
        return api_fail(&error, error_out);
    tensord_op *op = start(client, type, caller, options, key, &error);
    if (!op) {
        client_leave(client);
        return api_fail(&error, error_out);
    }

    tensord_status status = TENSORD_OK;
    bool is_async = op->flags & FLAGS_ASYNC;
    bool can_hold_back = op->flags & TENSORD_MORE;
    if (!is_async) {
        client_wait(client, &(struct wait){.is_over = op_has_ended, .op = op}, TENSORD_FOREVER);
        status = tensord_op_status(op, error_out);
    }
    /* Before the lock is let go again: another thread may collect its event at once. */
    if (result && status == TENSORD_OK) {
        *result = op;
    } else {
        op->is_owned = false;
        op_collect(op);
    }
    if (is_async && (!can_hold_back || stream_unsent(&client->connection.stream) >= BATCH_BYTES))
        client_send(client);
    client_leave(client);
    return status;
}

bool op_read_options(void *ours, size_t size, const void *theirs, tensord_op **result,
                     struct error *error)
{
    if (result)
        *result = NULL;
    return api_read_options(ours, size, theirs, error);
}

tensord_status op_call(tensord_client *client, const struct op_type *type, struct caller caller,
                       const void *given, tensord_op **result, tensord_error **error_out)
{
    union {
        struct tensord_publish_options publish;
        struct tensord_fail_options fail;
        struct tensord_query_options query;
    } options;
    struct error error;
    if (!op_read_options(&options, type->options_size, given, result, &error))
        return api_fail(&error, error_out);
    return op_run(client, type, caller, &options, NULL, result, error_out);
}

bool tensord_op_done(const tensord_op *op)
{
    return op->has_ended || client_is_inherited(op->client, NULL);
}

tensord_status tensord_op_status(const tensord_op *op, tensord_error **error_out)
{
    if (!op->has_ended) {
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
    return op->has_ended && !op->error ? &op->result : NULL;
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
    if (!tensord_op_result(op) || !op->key.publication || !client_lock(op->client))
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

void tensord_cancel(tensord_op *op)
{
    if (!op || !client_lock(op->client))
        return;
    op_cancel(op, "the reader cancelled it");
    client_leave(op->client);
}

void tensord_op_free(tensord_op *op)
{
    tensord_client *client = op ? op->client : NULL;
    if (!client_lock(client))
        return;
    op_abandon(op);
    client_leave(client);
}
