/* An upgrade at any moment: the oracle's promises must hold across it, as if it were a lost link.
 */
#include "common/framing.h"
#include "daemon/rendezvous/saved.h"
#include "tests/sim/sim.h"

#define CALLERS_MAX 1024
#define STATE_SIZE_MAX MIB
#define FIRST_READ_REGION 1000

struct hand_over {
    struct host *host;
    struct byte_queue state;
    struct sim_caller *callers[CALLERS_MAX]; /* the new ones; the living come first */
    size_t caller_count;
};

static bool put(void *hand_over, const Pb__SavedRecord *record)
{
    return framing_add_message(&((struct hand_over *)hand_over)->state, &record->base);
}

static uint32_t region_number(const void *memory)
{
    if (memory >= (void *)world.reads && memory < (void *)(world.reads + READS_MAX))
        return FIRST_READ_REGION +
               (uint32_t)(CONTAINER_OF(memory, struct read, buffer) - world.reads);
    return (uint32_t)(CONTAINER_OF(memory, struct tensor, content) - world.tensors);
}

static bool find_region(void *hand_over, uint32_t number, void **memory, uint64_t *size,
                        struct error *error)
{
    (void)hand_over;
    (void)error;
    *memory = number >= FIRST_READ_REGION ? world.reads[number - FIRST_READ_REGION].buffer
                                          : world.tensors[number].content;
    *size = TENSOR_BYTES;
    return true;
}

static void hold_ranges(struct range_list *ranges)
{
    uint32_t number = ranges->count ? region_number(ranges->ranges[0].memory) : 0;
    ranges->is_on_gpu = ranges->count && (number >= FIRST_READ_REGION
                                              ? world.reads[number - FIRST_READ_REGION].is_on_gpu
                                              : world.tensors[number].is_exported);
}

static struct caller *find_caller(void *argument, uint64_t number)
{
    struct hand_over *hand_over = argument;
    size_t at = 0;
    while (at < hand_over->caller_count && hand_over->callers[at]->caller.number != number)
        at++;
    if (at == hand_over->caller_count)
        hand_over->callers[hand_over->caller_count++] = caller_new(hand_over->host, number);
    return &hand_over->callers[at]->caller;
}

static struct rv_peer *find_peer(void *hand_over, uint64_t boot)
{
    struct end *ends = world.ends[((struct hand_over *)hand_over)->host->number];
    for (int other = 0; other < HOSTS; other++)
        if (ends[other].peer && ends[other].peer_boot == boot)
            return ends[other].peer;
    return NULL;
}

static struct rv_route *find_route(void *hand_over, struct bytes name, struct error *error)
{
    (void)error;
    struct host *host = ((struct hand_over *)hand_over)->host;
    return host->routes[name.size ? name.data[0] - '0' : host->number];
}

static void come_to_rest(struct host *host)
{
    for (int other = 0; other < HOSTS; other++)
        end_close(&world.ends[host->number][other]);
    while (!rendezvous_can_save(host->rv))
        REQUIRE(host_run_slice(host) || host_finish_digest(host), "a paused daemon comes to rest");
}

/* A new rendezvous, with the old one's peers, routes and living callers, and nothing else. */
static void replace_rendezvous(struct hand_over *hand_over)
{
    struct host *host = hand_over->host;
    struct end *ends = world.ends[host->number];
    bool knew_peer[HOSTS];
    for (int other = 0; other < HOSTS; other++)
        knew_peer[other] = ends[other].peer != NULL;
    struct sim_caller old[USERS];
    for (int user = 0; user < USERS; user++)
        old[user] = *host->callers[user];
    host->is_being_replaced = true;
    host_free_rendezvous(host);
    host->is_being_replaced = false;

    host_make_rendezvous(host);
    for (int other = 0; other < HOSTS; other++) {
        if (knew_peer[other]) {
            ends[other].peer =
                rendezvous_peer_new(host->rv, ends[other].peer_boot, world.hosts[other].name);
            rendezvous_route_bind(host->routes[other], ends[other].peer);
        }
    }
    for (int user = 0; user < USERS; user++) {
        find_caller(hand_over, old[user].caller.number);
        struct sim_caller *caller = host->callers[user] = hand_over->callers[user];
        caller->written = caller->caller.events_written = old[user].written;
        caller->caller.events_end = old[user].caller.events_end;
    }
    for (struct read *read = world.reads; read < world.reads + world.read_count; read++)
        if (read->host == host && read->caller)
            read->caller = host->callers[read->user];
}

static void restore(struct hand_over *hand_over)
{
    struct rendezvous *rv = hand_over->host->rv;
    struct table_restoration restoration = {
        rv, .io = {hand_over, find_caller, find_region, hold_ranges, find_peer, find_route}};
    for (struct bytes frame; framing_take(&hand_over->state, &frame);) {
        struct arena arena;
        struct error error;
        arena_init(&arena, SIZE_MAX);
        Pb__SavedRecord *record =
            pb__saved_record__unpack(&arena.allocator, frame.size, frame.data);
        REQUIRE(record, "a saved record unpacks");
        REQUIRE(rendezvous_restore(&restoration, record, &error), error.message);
        arena_release(&arena);
    }
    for (size_t i = USERS; i < hand_over->caller_count; i++) {
        rendezvous_caller_gone(rv, &hand_over->callers[i]->caller, "has gone");
        caller_unref(&hand_over->callers[i]->caller);
    }
}

void host_upgrade(struct host *host)
{
    static uint8_t room[STATE_SIZE_MAX];
    trace("%s is upgraded", host->name);
    world.upgrades++;
    come_to_rest(host);
    lenders_check_idle(host);
    /* A real daemon that lacks the memory for this carries on as it was. */
    unsigned failures_per_thousand = world.failures_per_thousand;
    world.failures_per_thousand = 0;
    struct hand_over hand_over = {host, .state = {room, .capacity = sizeof(room)}};
    struct counters before = host->counters;
    REQUIRE(rendezvous_save(host->rv, &(struct save_io){&hand_over, put, region_number}),
            "the state can be saved");
    replace_rendezvous(&hand_over);
    restore(&hand_over);
    REQUIRE(host->counters.tensors == before.tensors &&
                host->counters.receives == before.receives &&
                host->counters.parked_requests == before.parked_requests,
            "an upgrade keeps every tensor and request");
    world.failures_per_thousand = failures_per_thousand;
    link_connect(&world.ends[host->number][host->number]);
}
