/* "status" and "waits", which may have thousands of rows. The loop only copies the facts, and for a
 * long answer a worker turns them into JSON. */
#include "common/json_members.h"
#include "daemon/local/queries.h"
#include "daemon/local/recorder.h"
#include "daemon/rendezvous/inspect.h"

#include <inttypes.h>
#include <stdlib.h>

#define WAITS_SHOWN 1000 /* of each kind */
#define WAITS_TOLD 200   /* to `waits --peers`, for which the loop makes the JSON itself */
#define ROWS_ON_THE_LOOP 100

struct activity_row {
    struct activity_row *next;
    const char *process; /* NULL for a serve */
    uint32_t pid;
    const char *user;

    /* A client. */
    uint64_t regions;
    uint64_t memory_bytes;
    uint64_t receives;

    /* Or a wait, without its site. */
    bool is_wait;
    struct listed_wait wait;
    const char *line;
    const char *suspect; /* or NULL */
    uint32_t suspect_pid;
};

struct activity {
    struct job job;
    struct pending_reply *pending;
    json_t *answer; /* with empty lists for the rows */
    char *text;
    struct activity_row *rows;
    struct activity_row **last_row;
    size_t row_count;
    size_t waits[WAIT_PROMISE + 1];
    size_t most_waits;
    bool lacks_memory;
    struct arena arena;
};

static void activity_init(struct activity *activity, size_t most_waits)
{
    activity->last_row = &activity->rows;
    activity->most_waits = most_waits;
    arena_init(&activity->arena, SIZE_MAX);
}

static struct activity *activity_new(struct client *client, uint64_t id, const Pb__Query *query,
                                     struct error *error)
{
    struct activity *activity = calloc(1, sizeof(*activity));
    if (!activity || !(activity->pending = pending_reply_new(client, id, query, error))) {
        free(activity);
        error_no_memory(error);
        return NULL;
    }
    activity_init(activity, WAITS_SHOWN);
    return activity;
}

/* The copy is terminated. */
static struct bytes copy_bytes(struct activity *activity, struct bytes text)
{
    uint8_t *copy = arena_allocate(&activity->arena, text.size + 1);
    activity->lacks_memory |= !copy;
    if (!copy)
        return (struct bytes){0};
    if (text.size)
        memcpy(copy, text.data, text.size);
    copy[text.size] = '\0';
    return (struct bytes){copy, text.size};
}

static const char *copy_string(struct activity *activity, const char *text)
{
    return text ? (const char *)copy_bytes(activity, bytes_of_string(text)).data : NULL;
}

static void add_row(struct activity *activity, const struct caller *caller, struct activity_row row)
{
    struct activity_row *copy = arena_allocate(&activity->arena, sizeof(*copy));
    activity->lacks_memory |= !copy;
    if (!copy)
        return;
    *copy = row;
    copy->user = copy_string(activity, caller ? caller->user : row.wait.user);
    copy->process = copy_string(activity, caller ? caller->process : NULL);
    copy->pid = caller ? caller->pid : 0;
    *activity->last_row = copy;
    activity->last_row = &copy->next;
    activity->row_count++;
}

static json_t *json_of_wait(const struct activity_row *row)
{
    const struct listed_wait *wait = &row->wait;
    json_t *object = json_of_key(&wait->key, wait->kind == WAIT_PROMISE ? "prefix" : "name");
    set(object, "user", json_of_string(row->user));
    set(object, "waited_s", json_of_seconds(wait->waited));
    if (wait->peer) {
        set(object, "peer", json_of_string(wait->peer));
        set(object, "phase", json_string(wait->phase));
        set(object, "peer_boot", json_sprintf("%016" PRIx64, wait->peer_boot));
        set(object, "id", json_integer((json_int_t)(wait->id & INT64_MAX)));
    }
    if (wait->kind == WAIT_RECEIVE) {
        set(object, "deadline_s", json_of_seconds(wait->time_left));
        set(object, "blocking", json_boolean(wait->is_blocking));
    }
    if (row->suspect)
        set(object, "producer",
            json_pack("{so sI}", "process", json_of_string(row->suspect), "pid",
                      (json_int_t)row->suspect_pid));
    if (row->process)
        set(object, "line", json_of_string(row->line));
    return object;
}

static void render(struct job *job)
{
    static const char *const lists[] = {
        [WAIT_RECEIVE] = "receives", [WAIT_SERVE] = "parked", [WAIT_PROMISE] = "promises"};
    struct activity *activity = CONTAINER_OF(job, struct activity, job);
    for (const struct activity_row *row = activity->rows; row; row = row->next) {
        json_t *object = row->is_wait ? json_of_wait(row)
                                      : json_pack("{sI sI sI}", "regions", (json_int_t)row->regions,
                                                  "memory_bytes", (json_int_t)row->memory_bytes,
                                                  "receives", (json_int_t)row->receives);
        if (row->process)
            set_process(object, row->process, row->pid, row->user);
        const char *list = row->is_wait ? lists[row->wait.kind] : "clients";
        json_array_append_new(json_object_get(activity->answer, list), object);
    }
    activity->text = answer_text(activity->answer);
    arena_release(&activity->arena);
}

static void reply(struct job *job)
{
    struct activity *activity = CONTAINER_OF(job, struct activity, job);
    client_reply_text(activity->pending->client, activity->pending->id, activity->text);
    pending_reply_free(activity->pending);
    free(activity);
}

/* Takes both. */
static bool answer_with(struct activity *activity, json_t *answer)
{
    if (activity->lacks_memory)
        json_decref(answer);
    else
        activity->answer = answer;
    activity->job = (struct job){.run = render, .finish = reply};
    if (activity->row_count > ROWS_ON_THE_LOOP) {
        workers_submit(client_context(activity->pending->client)->workers, QUEUE_COMPUTE,
                       &activity->job);
    } else {
        render(&activity->job);
        reply(&activity->job);
    }
    return true;
}

static bool may_see(const struct client *asker, const struct client *other)
{
    return other->has_greeted &&
           (asker->caller.account == other->caller.account || asker->is_operator);
}

bool query_status(struct client *client, const struct call *call, const Pb__Query *query,
                  struct error *error)
{
    struct activity *activity = activity_new(client, call->tag, query, error);
    if (!activity)
        return false;
    const struct client *other;
    LIST_FOREACH (other, &client->local->clients, link)
        if (may_see(client, other))
            add_row(activity, &other->caller,
                    (struct activity_row){.regions = other->region_count,
                                          .memory_bytes = other->region_bytes,
                                          .receives = other->caller.receive_count});
    const struct local_services *services = &client->local->services;
    json_t *status = services->status(services->daemon);
    set(status, "clients", json_array());
    set(status, "users", client_describe_users(client));
    return answer_with(activity, status);
}

static bool add_wait(void *argument, const struct listed_wait *item)
{
    struct activity *activity = argument;
    if (activity->waits[item->kind] == activity->most_waits)
        return false;
    activity->waits[item->kind]++;
    char *line = item->site ? site_line(item->site) : NULL;
    struct activity_row row = {.is_wait = true, .wait = *item, .line = copy_string(activity, line)};
    free(line);
    if (item->suspect) {
        row.suspect = copy_string(activity, item->suspect->process);
        row.suspect_pid = item->suspect->pid;
    }
    row.wait.key.space = copy_bytes(activity, item->key.space);
    row.wait.key.name = copy_bytes(activity, item->key.name);
    row.wait.peer = copy_string(activity, item->peer);
    add_row(activity, item->site ? item->site->caller : NULL, row);
    return true;
}

/* One user's, or for NULL everyone's. Returns the answer, with empty lists for the rows. */
static json_t *collect_waits(struct activity *activity, struct local *local,
                             struct account *account)
{
    struct rendezvous *rv = local->services.rv;
    uint64_t omitted = 0;
    struct client *other;
    LIST_FOREACH (other, &local->clients, link)
        if (other->has_greeted && (!account || other->caller.account == account))
            omitted += rendezvous_visit_caller(rv, &other->caller, add_wait, activity);
    omitted += rendezvous_visit_serves(rv, account, add_wait, activity);
    return json_pack("{s[] s[] s[] sI}", "receives", "parked", "promises", "omitted",
                     (json_int_t)omitted);
}

bool query_waits(struct client *client, const struct call *call, const Pb__Query *query,
                 struct error *error)
{
    struct activity *activity = activity_new(client, call->tag, query, error);
    return activity &&
           answer_with(activity,
                       collect_waits(activity, client->local,
                                     client->is_operator ? NULL : client->caller.account));
}

/* With what the asker needs to go on to the next host. */
static struct bytes tell_waits(struct local *local, struct account *account, struct error *error)
{
    struct activity activity = {0};
    activity_init(&activity, WAITS_TOLD);
    json_t *answer = activity.answer = collect_waits(&activity, local, account);
    json_t *status = local->services.status(local->services.daemon);
    json_t *addresses = json_object();
    size_t i;
    json_t *peer;
    json_array_foreach (json_object_get(status, "peers"), i, peer)
        json_object_set(addresses, member_text(peer, "boot"), json_object_get(peer, "address"));
    set(answer, "addresses", addresses);
    json_object_set(answer, "host", json_object_get(status, "name"));
    json_object_set(answer, "boot", json_object_get(status, "boot"));
    json_decref(status);
    render(&activity.job);
    if (!activity.text)
        error_no_memory(error);
    return bytes_of_string(activity.text);
}

struct bytes local_answer_ask(struct local *local, struct account *account, struct bytes question,
                              struct error *error)
{
    struct arena arena;
    arena_init(&arena, 0);
    const Pb__Ask *ask = pb__ask__unpack(&arena.allocator, question.size, question.data);
    if (local->is_stopping)
        error_set(error, STATUS_UNAVAILABLE, "the daemon is stopping");
    else if (!ask || (unsigned)ask->topic > PB__ASK__TOPIC__TRACE_TAKE)
        error_set(error, STATUS_UNIMPLEMENTED,
                  "the daemon does not know this question: upgrade it");
    else
        return ask->topic == PB__ASK__TOPIC__WAITS ? tell_waits(local, account, error)
                                                   : recorder_answer(local, account, ask, error);
    return (struct bytes){0};
}
