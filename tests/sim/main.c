/* sim FIRST_SEED COUNT runs schedules. With a count of 1 it prints every event. */
#include "tests/sim/sim.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define STEPS 600

struct world world;

static char replay_hint[128];

static void print_replay_hint(int signal_number)
{
    if (write(STDOUT_FILENO, replay_hint, strlen(replay_hint)) < 0)
        _exit(EXIT_FAILURE);
    signal(signal_number, SIG_DFL);
    raise(signal_number);
}

static struct end *end_at(size_t number)
{
    return &world.ends[number / HOSTS % HOSTS][number % HOSTS];
}

static bool step_machinery(void)
{
    size_t places = (size_t)HOSTS * HOSTS;
    size_t first = below(places);
    for (size_t i = first; i < first + places; i++)
        if (end_step(end_at(i)) || (i % HOSTS == 0 && host_finish_digest(end_at(i)->host)) ||
            (i % HOSTS == 0 && lender_answer(end_at(i)->host)) ||
            (i % HOSTS == 1 && host_write_event(end_at(i)->host)) ||
            (i % HOSTS == 2 && host_run_slice(end_at(i)->host)))
            return true;
    return false;
}

static void cause_fault(void)
{
    struct end *end = end_at(one_in(2) ? below(HOSTS) : below((size_t)HOSTS * HOSTS));
    end = one_in(2) ? end : end->other;
    uint64_t kind = below(15);
    if (kind == 0) {
        host_crash(end->host);
        host_start(end->host);
    } else if (kind >= 12) {
        host_upgrade(end->host);
    } else if (kind <= 3) {
        end->is_frozen = end->is_up;
    } else if (end == end->other) {
        return;
    } else if (kind <= 5) {
        end_forget_peer(end);
    } else if (kind == 6 && !end->is_up) {
        rendezvous_route_failed(end->host->routes[end->other->host->number],
                                &(struct error){STATUS_UNAVAILABLE, "refused"},
                                (enum give_up)below(GIVE_UP_ALL + 1));
    } else {
        end_close(end);
    }
}

static void mend(struct end *end)
{
    end->is_frozen = false;
    link_connect(end);
}

static void take_step(uint64_t faults_per_thousand, uint64_t calls_per_thousand)
{
    uint64_t roll = below(1000);
    if (roll < faults_per_thousand)
        cause_fault();
    else if (roll < 100)
        mend(end_at(below((size_t)HOSTS * HOSTS)));
    else if (roll < 115)
        advance_clock((int64_t)below(one_in(4) ? 3 * SECOND : 200 * MILLISECOND));
    else if (roll < 115 + calls_per_thousand || !step_machinery())
        client_act(&world.hosts[below(HOSTS)]);
    if (one_in(2))
        close_reset_links();
    oracle_check_step();
}

static void calm_down(void)
{
    for (bool is_busy = true; is_busy;) {
        close_reset_links();
        for (size_t i = 0; i < (size_t)HOSTS * HOSTS; i++)
            mend(end_at(i));
        is_busy = false;
        for (size_t i = 0; i < world.read_count; i++)
            is_busy |= client_offer(&world.reads[i]);
        while (step_machinery())
            is_busy = true;
    }
    oracle_check_step();
    oracle_check_calm();
}

static void run_schedule(uint64_t seed)
{
    snprintf(replay_hint, sizeof(replay_hint),
             "replay with: make sim SEED=%" PRIu64 " SCHEDULES=1\n", seed);
    world.seed = seed;
    world.random = world.last_identity = world.promise_count = 0;
    world.tensor_count = world.read_count = 0;
    world.now = SECOND;
    world.has_lapsed = false;
    for (struct host *host = world.hosts; host < world.hosts + HOSTS; host++)
        host_start(host);

    world.failures_per_thousand = one_in(3) ? (unsigned)below(40) : 0;
    world.has_liars = one_in(8);
    world.has_members = one_in(3);
    world.has_gpus = one_in(3);
    uint64_t faults_per_thousand = one_in(4) ? 0 : below(40);
    uint64_t calls_per_thousand = 50 + below(300);
    for (int step = 0; step < STEPS; step++)
        take_step(faults_per_thousand, calls_per_thousand);

    world.failures_per_thousand = 0;
    calm_down();
    for (size_t i = 0; i < world.read_count; i++)
        if (world.reads[i].is_held || one_in(2))
            client_finish(&world.reads[i], STATUS_CANCELLED);
    calm_down();
    for (int round = 0; round < 6; round++) {
        for (int user = 0; round == 1 && user < HOSTS * USERS; user++)
            host_replace_caller(&world.hosts[user / USERS], user % USERS);
        /* What a liar never settles stays until it is forgotten. */
        for (size_t i = 0; round == 2 && world.has_liars && i < (size_t)HOSTS * HOSTS; i++) {
            end_close(end_at(i));
            end_forget_peer(end_at(i));
        }
        advance_clock(30 * SECOND);
        calm_down();
    }
    oracle_check_end();
    for (struct host *host = world.hosts; host < world.hosts + HOSTS; host++)
        host_crash(host);
    REQUIRE(world.live_allocations == 0, "nothing leaks");
}

int main(int count, char **arguments)
{
    if (count != 3) {
        fputs("usage: sim FIRST_SEED COUNT\n", stderr);
        return 2;
    }
    uint64_t first = strtoull(arguments[1], NULL, 10);
    uint64_t schedules = strtoull(arguments[2], NULL, 10);
    world.is_verbose = schedules == 1;
    signal(SIGABRT, print_replay_hint);
    for (uint64_t seed = first; seed < first + schedules; seed++)
        run_schedule(seed);

    printf("receives by status:");
    for (int status = 0; status < STATUS_COUNT; status++)
        if (world.outcomes[status])
            printf(" %s %" PRIu64, status_name(status), world.outcomes[status]);
    printf("; link resets %" PRIu64 "; parts %" PRIu64 "; upgrades %" PRIu64 "; news %" PRIu64
           "; supplies %" PRIu64 "\nsim: %" PRIu64 " passed, 0 failed\n",
           world.resets, world.parts, world.upgrades, world.sightings, world.supplies, schedules);
    return EXIT_SUCCESS;
}
