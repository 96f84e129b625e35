/* A probe is one PING over the link's own transport, for `ping` and `doctor`. */
#include "common/json.h"
#include "common/text.h"
#include "daemon/peer/internal.h"

#include <stdlib.h>

struct probe {
    struct route *route;
    LIST_ENTRY(probe) in_peers;
    probe_done *done;
    void *owner;
    struct event *end; /* its deadline, made active once there is an outcome */
    uint64_t number;
    int64_t sent_at;

    bool has_outcome;
    int64_t round_trip;   /* negative unless the PONG came */
    struct error failure; /* that of the deadline, until there is another */
};

/* A ping that a client asked for. */
struct ping {
    peers_answer *done;
    void *argument;
};

/* The owner hears on a turn of its own. */
static void conclude(struct probe *probe, const struct error *failure)
{
    if (probe->has_outcome)
        return;
    probe->has_outcome = true;
    if (failure)
        probe->failure = *failure;
    else
        probe->round_trip = monotonic_now() - probe->sent_at;
    event_active(probe->end, EV_TIMEOUT, 0);
}

void probe_cancel(struct probe *probe)
{
    if (!probe)
        return;
    LIST_REMOVE(probe, in_peers);
    probe->route->peers->probe_count--;
    probe->route->probe_count--;
    event_free(probe->end);
    free(probe);
}

static void finish(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct probe probe = *(struct probe *)argument;
    probe_cancel(argument);
    bool is_answered = probe.round_trip >= 0 && probe.route->peer;
    probe.done(probe.owner, probe.route, is_answered ? NULL : &probe.failure, probe.round_trip);
}

static void send_ping(struct probe *probe)
{
    struct link *link = working_link(probe->route->peer);
    if (!link)
        return;
    probe->sent_at = monotonic_now();
    link_ping(link, probe->number);
}

struct probe *probe_start(struct route *route, int64_t timeout, probe_done *done, void *owner,
                          struct error *error)
{
    struct peers *peers = route->peers;
    if (peers->probe_count == PROBES_MAX) {
        error_set(error, STATUS_RESOURCE_EXHAUSTED, "%d pings are under way already", PROBES_MAX);
        return NULL;
    }
    struct probe *probe = calloc(1, sizeof(*probe));
    if (!probe || !(probe->end = evtimer_new(peers->context->base, finish, probe))) {
        free(probe);
        error_no_memory(error);
        return NULL;
    }
    probe->route = route;
    probe->done = done;
    probe->owner = owner;
    probe->round_trip = -1;
    probe->number = PING_PARTING + ++peers->last_probe_number;
    LIST_INSERT_HEAD(&peers->probes, probe, in_peers);
    peers->probe_count++;
    route->probe_count++;
    error_set(&probe->failure, STATUS_DEADLINE_EXCEEDED, "%s did not answer within %s", route->text,
              text_of_duration(timeout).text);
    start_timer(probe->end, timeout);
    send_ping(probe);
    return probe;
}

static json_t *ping_report(const struct route *route, int64_t round_trip)
{
    return json_pack("{s:o, s:o, s:s, s:f}", "peer",
                     json_of_string(route == route->peers->local_route ? "local" : route->text),
                     "name", json_of_string(route->peer->hello.name), "transport",
                     route->peer->last_transport, "round_trip_us",
                     (double)round_trip / MICROSECOND);
}

static void answer_ping(void *owner, struct route *route, const struct error *failure,
                        int64_t round_trip)
{
    struct ping *ping = owner;
    json_t *answer = failure ? NULL : ping_report(route, round_trip);
    struct error no_memory;
    error_no_memory(&no_memory);
    ping->done(ping->argument, answer, failure || answer ? failure : &no_memory);
    free(ping);
}

bool peers_ping(struct peers *peers, struct bytes peer, int64_t timeout, peers_answer *done,
                void *argument, struct error *error)
{
    struct route *route = route_use(peers, peer, error);
    if (!route)
        return false;
    struct ping *ping = malloc(sizeof(*ping));
    if (!ping)
        return error_no_memory(error);
    *ping = (struct ping){done, argument};
    if (probe_start(route, timeout, answer_ping, ping, error))
        return true;
    free(ping);
    return false;
}

void probes_on_link_up(struct route *route)
{
    struct probe *probe;
    LIST_FOREACH (probe, &route->peers->probes, in_peers) {
        if (probe->route == route)
            send_ping(probe);
    }
}

void probes_on_pong(struct peer *peer, uint64_t number)
{
    struct probe *probe;
    LIST_FOREACH (probe, &peer->peers->probes, in_peers) {
        if (probe->number == number && probe->route->peer == peer)
            conclude(probe, NULL);
    }
}

void probes_on_route_failed(struct route *route, const struct error *why)
{
    struct probe *probe;
    LIST_FOREACH (probe, &route->peers->probes, in_peers) {
        if (probe->route == route)
            conclude(probe, why);
    }
}

void probes_stop(struct peers *peers)
{
    struct probe *probe;
    struct probe *next;
    LIST_FOREACH_SAFE (probe, &peers->probes, in_peers, next) {
        if (!probe->has_outcome)
            error_stopping(&probe->failure);
        finish(-1, EV_TIMEOUT, probe);
    }
}
