#include "client/lib/op/watch.h"

#include "client/lib/op/request.h"
#include "common/proto_convert.h"

#include <stdlib.h>

bool watch_require(tensord_op *op, const char *what, struct error *error)
{
    return request_connect(op, error) &&
           connection_require(&op->client->connection, LOCAL_FEATURE_WATCH, what, error);
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct watch_options *options = argument;
    uint8_t question[64]; /* a Watch has only a few numbers */
    Pb__Receive receive = PB__RECEIVE__INIT;
    receive.peer = bytes_to_proto(bytes_of_string(op->key.peer));
    receive.mode = PB__MODE__MODE_WATCH;
    receive.timeout_ns = DURATION_MAX;
    receive.newest = (op->flags & TENSORD_NEWEST) != 0;
    receive.no_wait = (op->flags & TENSORD_NO_WAIT) != 0;
    receive.fail_fast = (op->flags & TENSORD_FAIL_FAST) != 0;
    receive.wait_for_peer = (op->flags & TENSORD_WAIT_FOR_PEER) != 0;
    receive.patient = (op_root(op)->flags & TENSORD_PATIENT) != 0;
    receive.question =
        (ProtobufCBinaryData){pb__watch__pack(options->question, question), question};
    Pb__Request request = REQUEST(RECEIVE, .receive = &receive);
    return request_send(op, &request, error);
}

static void on_done(tensord_op *op, const Pb__Done *done)
{
    struct error error;
    if (!done->code && !op_keep_bytes(op, bytes_from_proto(done->user_data), &error)) {
        op_fail(op, &error);
        return;
    }
    op->key.boot = done->boot;
    op->result.timing.publish_wait_ns = (int64_t)done->publish_wait_ns;
    op->result.user_data = op->result_bytes;
    op->result.user_data_size = done->user_data.len;
    request_conclude(op, done);
}

const struct op_type watch_type = {
    .name = "watch",
    .flags = TENSORD_NEWEST | TENSORD_NO_WAIT | TENSORD_FAIL_FAST | TENSORD_WAIT_FOR_PEER,
    .is_receive = true,
    .start = start,
    .on_done = on_done,
};

bool watch_read_ask(const struct tensord_query_options *options, Pb__Ask *ask)
{
    static const char *const topics[] = {[PB__ASK__TOPIC__WAITS] = "own_waits",
                                         [PB__ASK__TOPIC__TRACE_START] = "trace_start",
                                         [PB__ASK__TOPIC__TRACE_TAKE] = "trace_take"};
    pb__ask__init(ask);
    char *rest;
    ask->trace = strtoull(options->argument ? options->argument : "", &rest, 10);
    ask->duration_ns = strtoull(rest, NULL, 10);
    for (; options->topic && (size_t)ask->topic < ARRAY_SIZE(topics); ask->topic++)
        if (strcmp(options->topic, topics[ask->topic]) == 0)
            return true;
    return false;
}

bool watch_ask(tensord_op *op, const struct tensord_query_options *options, const Pb__Ask *ask,
               struct error *error)
{
    uint8_t question[64]; /* an Ask has only a few numbers */
    Pb__Receive receive = PB__RECEIVE__INIT;
    receive.peer = bytes_to_proto(bytes_of_string(options->peer));
    receive.mode = PB__MODE__MODE_ASK;
    receive.timeout_ns = api_duration(options->timeout_ns);
    receive.fail_fast = true;
    receive.question = (ProtobufCBinaryData){pb__ask__pack(ask, question), question};
    Pb__Request request = REQUEST(RECEIVE, .receive = &receive);
    return request_connect(op, error) &&
           connection_require(&op->client->connection, LOCAL_FEATURE_INSIGHT,
                              "traces and other hosts' waits", error) &&
           request_send(op, &request, error);
}

bool watch_ask_for_page(tensord_op *op, const struct tensord_query_options *options,
                        struct error *error)
{
    if (!options->topic || strcmp(options->topic, "list") != 0)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "only the queries \"list\" and \"own_waits\" take a peer");
    Pb__Receive receive = PB__RECEIVE__INIT;
    receive.peer = bytes_to_proto(bytes_of_string(options->peer));
    receive.mode = PB__MODE__MODE_LIST;
    receive.timeout_ns = api_duration(options->timeout_ns);
    receive.question = bytes_to_proto(bytes_of_string(options->argument));
    Pb__Request request = REQUEST(RECEIVE, .receive = &receive);
    return watch_require(op, "listing a peer", error) && request_send(op, &request, error);
}
