/* The questions that clients ask, answered in JSON. docs/cli.md has the fields. */
#include "common/dtype.h"
#include "common/json.h"
#include "common/proto_convert.h"
#include "common/text.h"
#include "daemon/local/client.h"
#include "daemon/peer/peers.h"
#include "daemon/rendezvous/inspect.h"
#include "daemon/report/reports.h"

#include <inttypes.h>
#include <stdlib.h>

#define TOPIC_SHOWN 64
#define KEYS_PER_PAGE 1000
#define WAITS_SHOWN 1000 /* of each kind */

static json_t *json_of_seconds(int64_t duration)
{
    int64_t milliseconds = MAX(duration, 0) / MILLISECOND;
    return json_real((double)milliseconds / 1000);
}

static void set(json_t *object, const char *field, json_t *value)
{
    json_object_set_new(object, field, value);
}

static json_t *json_of_key(const struct tensor_key *key, const char *name_field)
{
    return json_pack("{so so sI}", "namespace", json_of_bytes(key->space), name_field,
                     json_of_bytes(key->name), "step", (json_int_t)key->step);
}

static void set_process(json_t *object, const struct caller *caller)
{
    set(object, "process", json_of_string(caller->process));
    set(object, "pid", json_integer(caller->pid));
    set(object, "user", json_of_string(caller->user));
}

static void set_tensor(json_t *object, const struct listed_key *item)
{
    json_t *shape = json_array();
    for (size_t i = 0; i < item->meta->rank; i++)
        json_array_append_new(shape, json_integer((json_int_t)item->meta->dims[i]));
    set(object, "dtype", json_string(dtype_by_id(item->meta->dtype)->name));
    set(object, "shape", shape);
    set(object, "dead", json_boolean(item->meta->dead));
    set(object, "bytes", json_integer((json_int_t)item->meta->bytes));
    set(object, "readers", item->keep ? json_null() : json_integer(item->readers_left));
    set(object, "claimed", json_integer(item->claims));
    set(object, "publication", json_integer((json_int_t)item->publication));
}

struct page {
    json_t *tensors;
    struct tensor_key last;
    bool has_more;
};

static bool add_key(void *argument, const struct listed_key *item)
{
    struct page *page = argument;
    /* A page ends between keys: the cursor cannot point between two entries of one. */
    if (json_array_size(page->tensors) >= KEYS_PER_PAGE &&
        (item->key.step != page->last.step || !bytes_equal(item->key.name, page->last.name))) {
        page->has_more = true;
        return false;
    }
    json_t *object = json_of_key(&item->key, "name");
    set(object, "state", json_string(item->meta ? "published" : "failed"));
    if (item->meta) {
        set_tensor(object, item);
    } else {
        set(object, "code", json_string(status_name(item->status)));
        set(object, "message", json_of_string(item->message));
        set(object, "prefix", json_boolean(item->is_prefix));
    }
    set(object, "ttl_s", json_of_seconds(item->time_left));
    set_process(object, item->site->caller);
    json_array_append_new(page->tensors, object);
    page->last = item->key;
    return true;
}

/* A cursor is "STEP:NAME". */
static bool parse_cursor(struct bytes cursor, struct tensor_key *after, struct error *error)
{
    char digits[24];
    snprintf(digits, sizeof(digits), "%.*s", BYTES_FORMAT(cursor));
    char *end;
    after->step = strtoll(digits, &end, 10);
    if (*end != ':')
        return error_set(error, STATUS_INVALID_ARGUMENT, "that is not the \"next\" of a list");
    size_t used = (size_t)(end - digits) + 1;
    after->name = (struct bytes){cursor.data + used, cursor.size - used};
    return true;
}

static json_t *list_keys(struct client *client, const struct call *call, struct bytes cursor,
                         struct error *error)
{
    struct tensor_key after = {0};
    if (cursor.size && !parse_cursor(cursor, &after, error))
        return NULL;
    struct page page = {.tensors = json_array()};
    if (!rendezvous_list(client->local->services.rv, call, cursor.size ? &after : NULL, add_key,
                         &page, error)) {
        json_decref(page.tensors);
        return NULL;
    }
    json_t *next = page.has_more ? json_sprintf("%" PRId64 ":%.*s", page.last.step,
                                                BYTES_FORMAT(page.last.name))
                                 : json_null();
    return json_pack("{so so}", "tensors", page.tensors, "next", next);
}

struct waits {
    const char *user; /* NULL: everyone's */
    json_t *lists[WAIT_PROMISE + 1];
    json_int_t omitted;
};

static void add_wait(void *argument, const struct listed_wait *item)
{
    struct waits *waits = argument;
    if (waits->user && strcmp(waits->user, item->user) != 0)
        return;
    if (json_array_size(waits->lists[item->kind]) >= WAITS_SHOWN) {
        waits->omitted++;
        return;
    }
    json_t *object = json_of_key(&item->key, item->kind == WAIT_PROMISE ? "prefix" : "name");
    set(object, "user", json_of_string(item->user));
    set(object, "waited_s", json_of_seconds(item->waited));
    if (item->peer) {
        set(object, "peer", json_of_string(item->peer));
        set(object, "phase", json_string(item->phase));
    }
    if (item->kind == WAIT_RECEIVE)
        set(object, "deadline_s", json_of_seconds(item->time_left));
    if (item->site) {
        char *line = site_line(item->site);
        set_process(object, item->site->caller);
        set(object, "line", json_of_string(line));
        free(line);
    }
    json_array_append_new(waits->lists[item->kind], object);
}

static json_t *list_waits(struct local *local, const char *user)
{
    struct waits waits = {.user = user, .lists = {json_array(), json_array(), json_array()}};
    struct client *client;
    LIST_FOREACH (client, &local->clients, link)
        rendezvous_visit_caller(local->services.rv, &client->caller, add_wait, &waits);
    rendezvous_visit_serves(local->services.rv, add_wait, &waits);
    return json_pack("{so so so sI}", "receives", waits.lists[WAIT_RECEIVE], "parked",
                     waits.lists[WAIT_SERVE], "promises", waits.lists[WAIT_PROMISE], "omitted",
                     waits.omitted);
}

json_t *local_describe_clients(struct local *local, const char *user)
{
    json_t *list = json_array();
    const struct client *client;
    LIST_FOREACH (client, &local->clients, link) {
        if (!client->has_greeted || (user && strcmp(user, client->caller.user) != 0))
            continue;
        json_t *object = json_pack("{sI sI sI}", "regions", (json_int_t)client->region_count,
                                   "memory_bytes", (json_int_t)client->region_bytes, "receives",
                                   (json_int_t)client->caller.receive_count);
        set_process(object, &client->caller);
        json_array_append_new(list, object);
    }
    return list;
}

/* Takes the JSON text, which is NULL only without memory. */
static void reply_text(struct client *client, uint64_t id, char *text)
{
    struct error error;
    if (!text || strlen(text) > FRAME_MAX - KIB) {
        error_set(&error, STATUS_RESOURCE_EXHAUSTED, "there is no room for the answer");
        client_reply(client, id, &error);
    } else {
        Pb__Done done = PB__DONE__INIT;
        done.json = bytes_to_proto(bytes_of_string(text));
        client_reply_with(client, id, &done);
    }
    free(text);
}

/* Takes the answer. */
static void reply_json(struct client *client, uint64_t id, json_t *answer)
{
    reply_text(client, id, json_dumps(answer, JSON_COMPACT | JSON_REAL_PRECISION(15)));
    json_decref(answer);
}

static void on_peer_answer(void *argument, json_t *answer, const struct error *error)
{
    struct pending_reply *pending = argument;
    pending->client->peer_queries--;
    if (error)
        client_reply(pending->client, pending->id, error);
    else
        reply_json(pending->client, pending->id, answer);
    pending_reply_free(pending);
}

static bool ask_peer(struct client *client, uint64_t id, const Pb__Query *query, bool is_ping,
                     struct error *error)
{
    const struct local_services *services = &client->local->services;
    const struct settings *settings = services->context->settings;
    int64_t timeout =
        query->timeout_ns ? (int64_t)MIN(query->timeout_ns, DURATION_MAX) : settings->timeouts.peer;
    struct pending_reply *pending =
        limit_check(client->peer_queries, settings->limits.peers, "peers", error)
            ? pending_reply_new(client, id, error)
            : NULL;
    if (!pending ||
        !(is_ping ? peers_ping : peers_doctor)(services->peers, bytes_from_proto(query->argument),
                                               timeout, on_peer_answer, pending, error)) {
        pending_reply_free(pending);
        return false;
    }
    client->peer_queries++;
    return true;
}

static bool is_topic(const Pb__Query *query, const char *topic)
{
    return bytes_equal(bytes_from_proto(query->topic), bytes_of_string(topic));
}

bool client_query(struct client *client, const struct call *call, const Pb__Query *query,
                  struct error *error)
{
    const struct local_services *services = &client->local->services;
    const char *user = client_visible_user(client);
    if (is_topic(query, "ping") || is_topic(query, "doctor"))
        return ask_peer(client, call->tag, query, is_topic(query, "ping"), error);
    if (is_topic(query, "failures")) {
        reply_text(client, call->tag, reports_recent(services->reports, user));
        return true;
    }

    json_t *answer = NULL;
    error_no_memory(error);
    if (is_topic(query, "status"))
        answer = services->status(services->daemon, user);
    else if (is_topic(query, "waits"))
        answer = list_waits(client->local, user);
    else if (is_topic(query, "list"))
        answer = list_keys(client, call, bytes_from_proto(query->argument), error);
    else
        error_set(error, STATUS_UNIMPLEMENTED,
                  "the daemon does not know the topic \"%.*s\": upgrade the daemon",
                  BYTES_FORMAT(utf8_cut(bytes_from_proto(query->topic), TOPIC_SHOWN)));
    if (answer)
        reply_json(client, call->tag, answer);
    return answer != NULL;
}
