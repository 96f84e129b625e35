/* stat, decline and renew: what a reader can do without taking the bytes. */
#include "client/cli/commands.h"
#include "client/cli/gather.h"
#include "client/cli/output.h"
#include "client/cli/session.h"
#include "common/text.h"

static const struct flag wait_flag = {"wait", NULL, "wait for the publish; --timeout implies it",
                                      0};

static bool prepare(struct session *session, void *state, struct error *error)
{
    struct tensord_receive_options *options = state;
    options->ttl_ns = session->settings.ttl;
    if (!flag_is_set(session->call, &wait_flag) &&
        !flag_is_set(session->call, &wait_for_peer_flag) && !session->settings.timeout)
        options->flags |= TENSORD_NO_WAIT | TENSORD_FAIL_FAST;
    return session_parse_source(session, session->call->arguments[0], options, error);
}

static json_t *list_group(const tensord_group *group)
{
    json_t *tensors = json_array();
    for (size_t i = 0; i < tensord_group_count(group); i++) {
        const struct tensord_tensor *tensor = tensord_group_at(group, i);
        struct tensor_meta meta = meta_of_tensor(tensor);
        json_array_append_new(tensors,
                              json_pack("{so ss? so sI}", "name", json_of_string(tensor->name),
                                        "dtype", tensord_dtype_name(meta.dtype), "shape",
                                        json_of_shape(&meta), "bytes", (json_int_t)meta.bytes));
    }
    return tensors;
}

static bool add_contents(json_t *summary, tensord_op *op, struct error *error)
{
    const struct tensord_result *result = tensord_op_result(op);
    json_object_set_new(summary, "user_data",
                        json_of_bytes((struct bytes){result->user_data, result->user_data_size}));
    if (result->ranks)
        json_object_update_new(summary, json_pack("{so si si}", "run", json_of_string(result->run),
                                                  "ranks", (int)result->ranks, "ranks_found",
                                                  (int)result->ranks_found));
    if (!result->is_group)
        return true;
    tensord_group *group;
    tensord_error *failure;
    if (tensord_op_group(op, &group, &failure) != TENSORD_OK)
        return adopt_failure(failure, error);
    json_object_set_new(summary, "tensors", list_group(group));
    tensord_group_free(group);
    return true;
}

static void print_summary(const json_t *summary)
{
    const json_t *tensors = json_object_get(summary, "tensors");
    print_line(stdout, "\"%s\" step %lld: %s, %s", member_text(summary, "name"),
               member_integer(summary, "step"), tensors ? "a group" : member_meta(summary).text,
               member_size(summary, "bytes").text);
    if (member_integer(summary, "ranks"))
        print_line(stdout, "shards: %lld of %lld ranks of run \"%s\" are on this host",
                   member_integer(summary, "ranks_found"), member_integer(summary, "ranks"),
                   member_text(summary, "run"));
    else
        print_line(stdout, "reference: %s", member_text(summary, "reference"));
    if (*member_text(summary, "user_data"))
        print_line(stdout, "user data: %s", member_text(summary, "user_data"));
    size_t i;
    json_t *tensor;
    json_array_foreach (tensors, i, tensor)
        print_line(stdout, "  %s  %s", member_text(tensor, "name"), member_meta(tensor).text);
}

static bool ask(struct session *session, void *state, struct error *error)
{
    struct tensord_receive_options *options = state;
    if (!session_receive(session, options, error) &&
        !(options->mode == TENSORD_OPEN && is_in_shards(error) &&
          gather_stat_shards(session, options, error)))
        return false;
    if (options->mode != TENSORD_OPEN)
        return true;

    json_t *summary = session_describe_result(session, options);
    bool is_done = summary ? add_contents(summary, session->op, error) : error_no_memory(error);
    if (is_done && flag_is_set(session->call, &json_flag))
        return print_json(summary, error);
    if (is_done)
        print_summary(summary);
    json_decref(summary);
    return is_done;
}

static enum exit_code run(const struct invocation *call, struct error *error)
{
    tensord_mode mode = call->command == &decline_command ? TENSORD_DECLINE
                        : call->command == &renew_command ? TENSORD_RENEW
                                                          : TENSORD_OPEN;
    return session_run(call, prepare, ask, TENSORD_OPTIONS(receive, .mode = mode), error);
}

const struct command stat_command = {
    .name = "stat",
    .arguments = "(PEER NAME | REFERENCE)",
    .least_arguments = 1,
    .most_arguments = 2,
    .summary = "Show a tensor's dtype and shape, or a group's contents, without reading it",
    .flags = FLAGS(&step_flag, &newest_flag, &wait_flag, &wait_for_peer_flag, &timeout_flag,
                   &namespace_flag, &json_flag),
    .run = run,
};

const struct command decline_command = {
    .name = "decline",
    .arguments = "(PEER NAME | REFERENCE)",
    .least_arguments = 1,
    .most_arguments = 2,
    .summary = "Give up one reader's share unread",
    .flags = FLAGS(&step_flag, &wait_flag, &timeout_flag, &namespace_flag),
    .run = run,
};

const struct command renew_command = {
    .name = "renew",
    .arguments = "(PEER NAME | REFERENCE)",
    .least_arguments = 1,
    .most_arguments = 2,
    .summary = "Set a tensor's time to live anew",
    .flags = FLAGS(&step_flag, &ttl_flag, &wait_flag, &timeout_flag, &namespace_flag),
    .run = run,
};
