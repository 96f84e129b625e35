#include "daemon/doctor/tcp_trial.h"

#include "common/checks.h"
#include "daemon/doctor/tcp_checks.h"
#include "daemon/workers.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>

/* Other users' messages wait behind a burst, so it doubles only while it passes quickly. */
#define BURST_FIRST (128 * KIB)
#define BURST_MAX (4 * MIB)
#define BURST_TIME_ENOUGH (10 * MILLISECOND)
#define TIMED_BURSTS 3

struct tcp_trial {
    struct job job;
    struct route *route; /* NULL once cancelled */
    json_t *checks;
    void (*done)(void *owner);
    void *owner;
    struct probe *probe; /* NULL while the job runs */
    uint64_t burst;
    unsigned timed_bursts;
    struct tcp_facts facts;
};

static int64_t shortest_round_trip(const struct link *link)
{
    struct tcp_info info = {0};
    if (link->control)
        getsockopt(connection_socket(link->control)->fd, IPPROTO_TCP, TCP_INFO, &info,
                   &(socklen_t){sizeof(info)});
    return info.tcpi_min_rtt == UINT32_MAX ? 0 : info.tcpi_min_rtt * MICROSECOND;
}

static void end(struct tcp_trial *trial, const char *failure)
{
    if (failure) {
        checks_add(trial->checks, "speed", "read the daemon's log, and try again",
                   "the link could not be measured: %s", failure);
    } else {
        trial->facts.peer = trial->route->peer->hello.name;
        check_tcp_facts(&trial->facts, trial->checks);
    }
    trial->done(trial->owner);
    free(trial);
}

static probe_done on_burst_passed;

static void send_burst(struct tcp_trial *trial)
{
    struct link *link = working_link(trial->route->peer);
    struct error error;
    if (!link) {
        end(trial, "it was lost");
        return;
    }
    link_send_ballast(link, trial->burst);
    if (!(trial->probe = probe_start(trial->route, DURATION_MAX, on_burst_passed, trial, &error)))
        end(trial, error.message);
}

static void on_burst_passed(void *owner, struct route *route, const struct error *failure,
                            int64_t round_trip)
{
    (void)route;
    struct tcp_trial *trial = owner;
    if (failure) {
        end(trial, failure->message);
        return;
    }
    int64_t time = MAX(round_trip - trial->facts.round_trip, 1);
    if (!trial->timed_bursts && time < BURST_TIME_ENOUGH && trial->burst < BURST_MAX) {
        trial->burst *= 2;
    } else {
        trial->facts.rate = MAX(trial->facts.rate, (double)trial->burst * SECOND / (double)time);
        trial->timed_bursts++;
    }
    if (trial->timed_bursts < TIMED_BURSTS)
        send_burst(trial);
    else
        end(trial, NULL);
}

static void examine_host(struct job *job)
{
    tcp_facts_of_host(&CONTAINER_OF(job, struct tcp_trial, job)->facts);
}

static void on_host_examined(struct job *job)
{
    struct tcp_trial *trial = CONTAINER_OF(job, struct tcp_trial, job);
    if (trial->route)
        send_burst(trial);
    else
        free(trial);
}

struct tcp_trial *tcp_trial_start(struct route *route, json_t *checks, void (*done)(void *owner),
                                  void *owner)
{
    const struct link *link = route->peer->link;
    struct tcp_trial *trial = malloc(sizeof(*trial));
    if (!trial)
        return NULL;
    *trial = (struct tcp_trial){
        .job = {.run = examine_host, .finish = on_host_examined},
        .route = route,
        .checks = checks,
        .done = done,
        .owner = owner,
        .burst = BURST_FIRST,
        .facts = {.lanes = link->terms.streams,
                  .is_encrypted = link_is_encrypted(link),
                  .round_trip = shortest_round_trip(link),
                  .arriving = settings_of(route->peers)->limits.arriving},
    };
    workers_submit(route->peers->context->workers, QUEUE_COMPUTE, &trial->job);
    return trial;
}

void tcp_trial_cancel(struct tcp_trial *trial)
{
    if (!trial)
        return;
    trial->route = NULL;
    if (trial->probe) {
        probe_cancel(trial->probe);
        free(trial);
    }
}
