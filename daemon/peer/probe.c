/* `ping`, and the part of `doctor` that waits: one PING over the link's own transport. */
#include "common/json.h"
#include "common/text.h"
#include "daemon/peer/internal.h"

#include <stdlib.h>

#define PROBES_MAX 1024

struct probe {
    struct peers *peers;
    struct route *route; /* NULL: a doctor with no peer */
    LIST_ENTRY(probe) in_peers;
    bool is_doctor;
    peers_answer *done;
    void *argument;
    struct event *end; /* its deadline, made active once there is an outcome */
    uint64_t number;
    int64_t sent_at;

    bool has_outcome;
    struct error failure; /* that of the deadline, until there is another */
    json_t *answer;
};

static json_t *ping_report(const struct route *route, int64_t round_trip)
{
    return json_pack("{s:o, s:o, s:s, s:f}", "peer",
                     json_of_string(route == route->peers->local_route ? "local" : route->text),
                     "name", json_of_string(route->peer->hello.name), "transport",
                     route->peer->last_transport, "round_trip_us",
                     (double)round_trip / MICROSECOND);
}

/* The answer is made now, while the link is as it was, and given on a turn of its own. */
static void conclude(struct probe *probe, const struct error *failure)
{
    if (probe->has_outcome)
        return;
    probe->has_outcome = true;
    int64_t round_trip = monotonic_now() - probe->sent_at;
    if (probe->is_doctor)
        probe->answer = doctor_report(probe->peers, probe->route, failure, round_trip);
    else if (!failure)
        probe->answer = ping_report(probe->route, round_trip);
    if (failure)
        probe->failure = *failure;
    else
        error_no_memory(&probe->failure);
    event_active(probe->end, EV_TIMEOUT, 0);
}

static void finish(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct probe *probe = argument;
    struct error deadline = probe->failure;
    conclude(probe, &deadline);
    LIST_REMOVE(probe, in_peers);
    probe->peers->probe_count--;
    if (probe->route)
        probe->route->probe_count--;
    event_free(probe->end);
    probe->done(probe->argument, probe->answer, probe->answer ? NULL : &probe->failure);
    free(probe);
}

static void send_ping(struct probe *probe)
{
    struct link *link = working_link(probe->route->peer);
    if (!link)
        return;
    probe->sent_at = monotonic_now();
    link_ping(link, probe->number);
}

static bool start(struct peers *peers, struct route *route, bool is_doctor, int64_t timeout,
                  peers_answer *done, void *argument, struct error *error)
{
    if (peers->is_stopping)
        return error_stopping(error);
    if (peers->probe_count == PROBES_MAX)
        return error_set(error, STATUS_RESOURCE_EXHAUSTED, "%d pings are under way already",
                         PROBES_MAX);
    struct probe *probe = calloc(1, sizeof(*probe));
    if (!probe || !(probe->end = evtimer_new(peers->context->base, finish, probe))) {
        free(probe);
        return error_no_memory(error);
    }
    probe->peers = peers;
    probe->route = route;
    probe->is_doctor = is_doctor;
    probe->done = done;
    probe->argument = argument;
    probe->number = PING_PARTING + ++peers->last_probe_number;
    LIST_INSERT_HEAD(&peers->probes, probe, in_peers);
    peers->probe_count++;
    if (!route) {
        conclude(probe, NULL);
        return true;
    }
    route->probe_count++;
    error_set(&probe->failure, STATUS_DEADLINE_EXCEEDED, "%s did not answer within %s", route->text,
              text_of_duration(timeout).text);
    start_timer(probe->end, timeout);
    send_ping(probe);
    return true;
}

bool peers_ping(struct peers *peers, struct bytes peer, int64_t timeout, peers_answer *done,
                void *argument, struct error *error)
{
    struct route *route = route_use(peers, peer, error);
    return route && start(peers, route, false, timeout, done, argument, error);
}

bool peers_doctor(struct peers *peers, struct bytes peer, int64_t timeout, peers_answer *done,
                  void *argument, struct error *error)
{
    struct route *route = peer.size ? route_use(peers, peer, error) : NULL;
    return (route || peer.size == 0) && start(peers, route, true, timeout, done, argument, error);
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
        if (probe->number == number && probe->route && probe->route->peer == peer)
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
