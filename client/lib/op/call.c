#include "client/lib/op/call.h"

#include "client/lib/op/wait.h"
#include "common/tensor.h"

#include <inttypes.h>

#define FLAGS_ASYNC (TENSORD_ASYNC | TENSORD_NOTIFY | TENSORD_MORE)

/* How much TENSORD_MORE holds back. The daemon works on one batch while the next is made. */
#define BATCH_BYTES (16 * KIB)

static bool check(const struct op_type *type, uint64_t flags, const struct op_key *key,
                  struct error *error)
{
    uint64_t unknown = flags & ~(type->flags | FLAGS_ASYNC);
    if (unknown)
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s does not take the flags %#" PRIx64,
                         type->name, unknown);
    struct tensor_key checked = {bytes_of_string(key->space), bytes_of_string(key->name), 0};
    return tensor_key_check(&checked, type->name_is_prefix || (flags & TENSORD_PREFIX), error);
}

static tensord_op *start(tensord_client *client, const struct op_type *type,
                         struct source_line caller, const void *options, const struct op_key *given,
                         struct error *error)
{
    struct tensord_key_options common;
    memcpy(&common, options, sizeof(common));
    struct op_key key = {.space = common.space, .name = common.name, .step = common.step};
    if (given)
        key = *given;
    if (!key.space)
        key.space = client->space;
    tensord_op *op =
        check(type, common.flags, &key, error) ? op_new(client, type, &key, error) : NULL;
    if (!op)
        return NULL;
    op->flags = common.flags | (common.flags & FLAGS_ASYNC ? TENSORD_ASYNC : 0);
    op->tag = common.tag;
    op->site =
        common.site.table ? common.site : sites_of_caller(&client->sites, caller, type->name);
    op->owner = OWNER_CALLER;
    connection_refresh(&client->connection);
    if (type->start(op, options, error))
        return op;
    op_unref(op);
    return NULL;
}

tensord_status op_run(tensord_client *client, const struct op_type *type, struct source_line caller,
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
    bool is_async = op->flags & TENSORD_ASYNC;
    bool can_hold_back = op->flags & TENSORD_MORE;
    if (!is_async) {
        client_wait(client, &(struct wait){.is_over = wait_op_has_ended, .op = op},
                    TENSORD_FOREVER);
        status = tensord_error_status(op->error);
        if (status && error_out)
            *error_out = api_error_copy(op->error);
    }
    /* Before the lock is let go again: another thread may collect its event at once. */
    if (result && status == TENSORD_OK) {
        *result = op;
    } else {
        op->owner = OWNER_NOBODY;
        op_unref(op);
    }
    if (is_async && (!can_hold_back || frames_unsent(&client->connection.frames) >= BATCH_BYTES))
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

tensord_status op_call(tensord_client *client, const struct op_type *type,
                       struct source_line caller, const void *given, tensord_op **result,
                       tensord_error **error_out)
{
    union {
        struct tensord_fail_options fail;
        struct tensord_query_options query;
    } options;
    struct error error;
    if (!op_read_options(&options, type->options_size, given, result, &error))
        return api_fail(&error, error_out);
    return op_run(client, type, caller, &options, NULL, result, error_out);
}

tensord_op *op_spawn(tensord_op *flow, const struct op_type *type, const void *options,
                     const struct op_key *key, struct error *error)
{
    struct tensord_key_options common;
    memcpy(&common, options, sizeof(common));
    tensord_op *op = check(type, common.flags & ~(OP_DIES_WITH_CLIENT | OP_INTO_GPU), key, error)
                         ? op_new(flow->client, type, key, error)
                         : NULL;
    if (!op)
        return NULL;
    op->flags = common.flags | TENSORD_ASYNC;
    op->site = flow->site;
    op->owner = OWNER_FLOW;
    op->parent = flow;
    if (!type->start(op, options, error)) {
        op_unref(op);
        return NULL;
    }
    TAILQ_INSERT_TAIL(&flow->children, op, siblings);
    flow->client->connection.must_flush = true;
    return op;
}

void op_disown(tensord_op *child, enum op_owner owner)
{
    TAILQ_REMOVE(&child->parent->children, child, siblings);
    child->parent = NULL;
    child->owner = owner;
}
