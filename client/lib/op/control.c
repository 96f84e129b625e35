#include "client/lib/op/control.h"

#include "client/lib/op/call.h"
#include "client/lib/op/wait.h"
#include "client/lib/op/watch.h"
#include "common/proto_convert.h"

static bool check_code(tensord_status code, tensord_status least, struct error *error)
{
    return (code >= least && code <= TENSORD_UNAUTHENTICATED) ||
           error_set(error, STATUS_INVALID_ARGUMENT, "%d is not the code of a failure", (int)code);
}

static bool start_fail(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_fail_options *options = argument;
    Pb__Fail fail = PB__FAIL__INIT;
    fail.code = options->code;
    struct failure_text text;
    failure_text_init(&text, options->message, options->origin);
    fail.message = text.message;
    fail.origin = text.origin;
    fail.ttl_ns = api_duration(options->ttl_ns);
    fail.abort = (op->flags & TENSORD_PREFIX) != 0;
    Pb__Request request = REQUEST(FAIL, .fail = &fail);
    bool is_sent =
        check_code(options->code, TENSORD_CANCELLED, error) && request_send(op, &request, error);
    failure_text_release(&text);
    return is_sent;
}

tensord_status tensord_fail_at(const char *file, int line, const char *function,
                               tensord_client *client, const struct tensord_fail_options *options,
                               tensord_op **op, tensord_error **error_out)
{
    static const struct op_type type = {.name = "fail",
                                        .options_size = sizeof(struct tensord_fail_options),
                                        .flags = TENSORD_PREFIX,
                                        .is_awaited_by_close = true,
                                        .start = start_fail};
    return op_call(client, &type, (struct source_line){file, line, function}, options, op,
                   error_out);
}

static bool start_remove(tensord_op *op, const void *options, struct error *error)
{
    (void)options;
    Pb__Remove message = PB__REMOVE__INIT;
    if (op->flags & TENSORD_PREFIX)
        message.scope = PB__REMOVE__SCOPE__PREFIX;
    else if (op->flags & TENSORD_ALL_STEPS)
        message.scope = PB__REMOVE__SCOPE__NAME;
    Pb__Request request = REQUEST(REMOVE, .remove = &message);
    return request_send(op, &request, error);
}

const struct op_type remove_type = {
    .name = "remove",
    .options_size = sizeof(struct tensord_key_options),
    .flags = TENSORD_PREFIX | TENSORD_ALL_STEPS,
    .is_awaited_by_close = true,
    .start = start_remove,
};

tensord_status tensord_remove_at(const char *file, int line, const char *function,
                                 tensord_client *client, const struct tensord_key_options *options,
                                 tensord_op **op, tensord_error **error_out)
{
    return op_call(client, &remove_type, (struct source_line){file, line, function}, options, op,
                   error_out);
}

static bool start_promise(tensord_op *op, const void *options, struct error *error)
{
    (void)options;
    Pb__Promise promise = PB__PROMISE__INIT;
    Pb__Request request = REQUEST(PROMISE, .promise = &promise);
    op->hold = HOLD_UNTIL_FINISH;
    return request_send(op, &request, error);
}

const struct op_type promise_type = {
    .name = "promise",
    .options_size = sizeof(struct tensord_key_options),
    .flags = TENSORD_PREFIX,
    .name_is_prefix = true,
    .is_awaited_by_close = true,
    .start = start_promise,
};

tensord_status tensord_promise_at(const char *file, int line, const char *function,
                                  tensord_client *client, const struct tensord_key_options *options,
                                  tensord_op **op, tensord_error **error_out)
{
    if (op)
        return op_call(client, &promise_type, (struct source_line){file, line, function}, options,
                       op, error_out);
    struct error error;
    error_set(&error, STATUS_INVALID_ARGUMENT, "a promise needs `op`, to be finished with");
    return api_fail(&error, error_out);
}

struct finish_options {
    struct tensord_fail_options given;
    tensord_op *target;
};

static bool check_target(const tensord_op *target, enum status code, struct error *error)
{
    if (!connection_is(&target->client->connection, op_epoch(target)))
        return error_set(error, STATUS_UNAVAILABLE,
                         "tensord has restarted or dropped the connection since the %s",
                         target->type->name);
    bool is_held = target->hold == HOLD_UNTIL_FINISH || (target->hold == HOLD_UNTIL_UNMAP && code);
    return target->type->on_finish ||
           (is_held && (op_has_ended(target) || !target->type->is_receive)) ||
           error_set(error, STATUS_FAILED_PRECONDITION,
                     "there is no promise to keep, and no delivery to confirm");
}

static bool start_finish(tensord_op *op, const void *argument, struct error *error)
{
    const struct finish_options *options = argument;
    tensord_op *target = options->target;
    struct op_outcome outcome = {.code = (enum status)options->given.code,
                                 .message = options->given.message,
                                 .site = op->site,
                                 .origin = options->given.origin};
    op_wait_until_idle(target);
    if (!check_code(options->given.code, TENSORD_OK, error) || !request_connect(op, error) ||
        !check_target(target, outcome.code, error))
        return false;
    if (target->type->on_finish) {
        target->type->on_finish(target, &outcome);
        op_run_task(target);
    } else {
        op_settle(target, &outcome);
    }
    /* Requests start in order, so the answer to this empty one says that those above have. */
    Pb__Finish finish = PB__FINISH__INIT;
    Pb__Request request = REQUEST(FINISH, .finish = &finish);
    return request_send(op, &request, error);
}

tensord_status tensord_finish_at(const char *file, int line, const char *function,
                                 tensord_op *target,
                                 const struct tensord_fail_options *given_options, tensord_op **op,
                                 tensord_error **error_out)
{
    static const struct op_type type = {.name = "finish",
                                        .name_is_prefix = true,
                                        .is_awaited_by_close = true,
                                        .start = start_finish};
    struct finish_options options = {.target = target};
    struct error error;
    if (!op_read_options(&options.given, sizeof(options.given), given_options, op, &error))
        return api_fail(&error, error_out);
    return op_run(target->client, &type, (struct source_line){file, line, function}, &options,
                  &(struct op_key){0}, op, error_out);
}

static bool start_query(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_query_options *options = argument;
    Pb__Query query = PB__QUERY__INIT;
    query.topic = bytes_to_proto(bytes_of_string(options->topic));
    query.argument = bytes_to_proto(bytes_of_string(options->argument));
    query.timeout_ns = api_duration(options->timeout_ns);
    Pb__Request request = REQUEST(QUERY, .query = &query);
    bool is_local = !options->peer || !*options->peer || strcmp(options->peer, "local") == 0;
    Pb__Ask ask;
    if (watch_read_ask(options, &ask) ? !watch_ask(op, options, &ask, error)
        : is_local                    ? !request_send(op, &request, error)
                                      : !watch_ask_for_page(op, options, error))
        return false;
    request_watch_deadline(op, query.timeout_ns);
    return true;
}

static void on_answer(tensord_op *op, const Pb__Done *done)
{
    struct error error;
    if (done->code == STATUS_UNIMPLEMENTED &&
        !connection_require(&op->client->connection, LOCAL_FEATURE_MORE_TOPICS, "this query",
                            &error)) {
        op_fail(op, &error);
        return;
    }
    struct bytes json = bytes_from_proto(done->json.len ? done->json : done->user_data);
    if (!done->code && !op_keep_bytes(op, json, &error)) {
        op_fail(op, &error);
        return;
    }
    op->result.json = op->result.user_data = op->result_bytes;
    op->result.user_data_size = json.size;
    request_conclude(op, done);
}

tensord_status tensord_query(tensord_client *client, const struct tensord_query_options *options,
                             tensord_op **op, tensord_error **error_out)
{
    static const struct op_type type = {.name = "query",
                                        .options_size = sizeof(struct tensord_query_options),
                                        .name_is_prefix = true,
                                        .start = start_query,
                                        .on_done = on_answer};
    return op_call(client, &type, (struct source_line){0}, options, op, error_out);
}
