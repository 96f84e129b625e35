/* Hands each query to its topic's handler, and has those that are short. */
#include "daemon/local/queries.h"

#include "common/text.h"
#include "daemon/local/saved.h"
#include "daemon/peer/peers.h"
#include "daemon/report/log.h"
#include "daemon/report/reports.h"

#include <inttypes.h>
#include <stdlib.h>

#define TOPIC_SHOWN 64

void client_reply_text(struct client *client, uint64_t id, char *json)
{
    struct error error;
    if (!json || strlen(json) > FRAME_MAX - KIB) {
        error_set(&error, STATUS_RESOURCE_EXHAUSTED, "there is no room for the answer");
        client_reply(client, id, &error);
    } else {
        Pb__Done done = PB__DONE__INIT;
        done.json = bytes_to_proto(bytes_of_string(json));
        client_reply_with(client, id, &done);
    }
    free(json);
}

char *answer_text(json_t *answer)
{
    char *text = answer ? json_dumps(answer, JSON_COMPACT | JSON_REAL_PRECISION(15)) : NULL;
    json_decref(answer);
    return text;
}

void client_reply_json(struct client *client, uint64_t id, json_t *answer)
{
    client_reply_text(client, id, answer_text(answer));
}

static bool is_word(ProtobufCBinaryData field, const char *word)
{
    return bytes_equal(bytes_from_proto(field), bytes_of_string(word));
}

static void answer_later(struct pending_reply *pending, json_t *answer, const struct error *error)
{
    if (error)
        client_reply(pending->client, pending->id, error);
    else
        client_reply_json(pending->client, pending->id, answer);
    pending_reply_free(pending);
}

static void on_peer_answer(void *argument, json_t *answer, const struct error *error)
{
    struct pending_reply *pending = argument;
    pending->client->peer_queries--;
    answer_later(pending, answer, error);
}

static bool ask_peer(struct client *client, const struct call *call, const Pb__Query *query,
                     struct error *error)
{
    const struct local_services *services = &client->local->services;
    const struct settings *settings = services->context->settings;
    int64_t timeout =
        query->timeout_ns ? (int64_t)MIN(query->timeout_ns, DURATION_MAX) : settings->timeouts.peer;
    struct pending_reply *pending =
        limit_check(client->peer_queries, settings->limits.peers, "peers", error)
            ? pending_reply_new(client, call->tag, query, error)
            : NULL;
    if (!pending || !(is_word(query->topic, "ping") ? peers_ping : peers_doctor)(
                        services->peers, bytes_from_proto(query->argument), timeout, on_peer_answer,
                        pending, error)) {
        pending_reply_free(pending);
        return false;
    }
    client->peer_queries++;
    return true;
}

static bool list_failures(struct client *client, const struct call *call, const Pb__Query *query,
                          struct error *error)
{
    (void)query;
    (void)error;
    const char *user = client->is_operator ? NULL : client->caller.user;
    client_reply_text(client, call->tag, reports_recent(client->local->services.reports, user));
    return true;
}

static bool check_operator(const struct client *client, const char *action, struct error *error)
{
    return client->is_operator || error_set(error, STATUS_PERMISSION_DENIED,
                                            "only root or the daemon's own user may %s", action);
}

static void on_cleared(struct caller *caller, uint64_t tag, uint64_t count,
                       const struct error *error)
{
    (void)error;
    client_reply_json(client_of(caller), tag, json_pack("{sI}", "removed", (json_int_t)count));
}

/* The user's name. A number stands for a uid, unless it is also a name. */
static struct bytes resolve_user(const struct local *local, struct bytes text)
{
    if (account_find(local->services.rv, text))
        return text;
    char given[16];
    snprintf(given, sizeof(given), "%.*s", BYTES_FORMAT(text));
    char *end;
    unsigned long uid = strtoul(given, &end, 10);
    if (given[0] < '0' || given[0] > '9' || (size_t)(end - given) != text.size)
        return text;
    const struct client *client;
    LIST_FOREACH (client, &local->all_clients, in_all)
        if (client->caller.account && client->identity.credentials.uid == uid)
            return client->caller.account->name;
    return text;
}

static bool clear_user(struct client *client, const struct call *call, const Pb__Query *query,
                       struct error *error)
{
    struct bytes user = resolve_user(client->local, bytes_from_proto(query->argument));
    if (user.size == 0 || user.size > TENSOR_SPACE_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT, "a user's name has 1 to %d bytes",
                         TENSOR_SPACE_MAX);
    if (!bytes_equal(user, client->caller.account->name)) {
        if (!check_operator(client, "clear another user's tensors", error))
            return false;
        log_info("%s (pid %" PRIu32 ") clears the tensors of %.*s", client->caller.user,
                 client->caller.pid, BYTES_FORMAT(user));
    }
    return rendezvous_clear_user(client->local->services.rv, call, user, on_cleared, error);
}

static bool drain(struct client *client, const struct call *call, const Pb__Query *query,
                  struct error *error)
{
    bool starts = query->argument.len == 0;
    if (!check_operator(client, "drain the daemon", error))
        return false;
    if (!starts && !is_word(query->argument, "cancel"))
        return error_set(error, STATUS_INVALID_ARGUMENT, "drain takes \"cancel\", or nothing");
    struct counters *counters = &client_context(client)->counters;
    if (counters->draining != starts)
        log_info("%s (pid %" PRIu32 ") %s", client->caller.user, client->caller.pid,
                 starts ? "drains the daemon: publishes are refused" : "cancels the drain");
    counters->draining = starts;

    struct accounts_total left = accounts_total(client->local->services.rv);
    client_reply_json(client, call->tag,
                      json_pack("{sb sI sI}", "draining", starts, "tensors",
                                (json_int_t)left.tensors, "bytes", (json_int_t)left.tensor_bytes));
    return true;
}

static bool upgrade(struct client *client, const struct call *call, const Pb__Query *query,
                    struct error *error)
{
    struct local *local = client->local;
    struct pending_reply *pending = check_operator(client, "upgrade the daemon", error)
                                        ? pending_reply_new(client, call->tag, query, error)
                                        : NULL;
    if (!pending || !local->services.start_upgrade(local->services.daemon, error)) {
        pending_reply_free(pending);
        return false;
    }
    local->upgrade_request = pending;
    return true;
}

void local_answer_upgrade(struct local *local, json_t *answer, const struct error *error)
{
    if (local->upgrade_request)
        answer_later(local->upgrade_request, answer, error);
    else
        json_decref(answer);
    local->upgrade_request = NULL;
}

bool client_query(struct client *client, const struct call *call, const Pb__Query *query,
                  struct error *error)
{
    static const struct {
        const char *topic;
        query_handler *handle;
    } topics[] = {
        {"status", query_status}, {"waits", query_waits},       {"failures", list_failures},
        {"list", query_list},     {"list_all", query_list_all}, {"namespaces", query_namespaces},
        {"ping", ask_peer},       {"doctor", ask_peer},         {"clear_user", clear_user},
        {"drain", drain},         {"upgrade", upgrade},
    };
    for (size_t i = 0; i < ARRAY_SIZE(topics); i++)
        if (is_word(query->topic, topics[i].topic))
            return topics[i].handle(client, call, query, error);
    return error_set(error, STATUS_UNIMPLEMENTED,
                     "the daemon does not know the topic \"%.*s\": upgrade the daemon",
                     BYTES_FORMAT(utf8_cut(bytes_from_proto(query->topic), TOPIC_SHOWN)));
}
