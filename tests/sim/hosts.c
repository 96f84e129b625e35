/* A simulated daemon: the rendezvous_io around the real code, its start and its crash. */
#include "tests/sim/sim.h"

#include "daemon/rendezvous/core.h"

#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

static const char *const user_names[USERS] = {"ann", "bob"};

uint8_t *byte_at(struct range_walk *walk, uint64_t position)
{
    struct piece piece = range_walk_at(walk, position, 1);
    return (uint8_t *)piece.memory + piece.offset;
}

static int64_t read_clock(void *host)
{
    (void)host;
    return world.now;
}

static void wake_at(void *host, int64_t time)
{
    ((struct host *)host)->alarm = time;
}

struct hashed {
    size_t size;
    uint8_t bytes[TENSOR_BYTES];
};

static void compute(struct digest *digest)
{
    struct hashed *hashed = digest->is_piecemeal ? digest->carry : &(struct hashed){0};
    for (uint64_t i = 0; i < digest->bytes; i++)
        hashed->bytes[hashed->size++] = *byte_at(&digest->source, i);
    digest->value = XXH3_64bits(hashed->bytes, hashed->size);
}

static enum digest_start start_digest(void *argument, struct digest *digest)
{
    struct host *host = argument;
    REQUIRE(!digest->source.layout->is_on_gpu, "the CPU does not touch GPU memory");
    if (digest->is_piecemeal && !digest->carry)
        digest->carry = calloc(1, sizeof(struct hashed));
    if (is_unlucky() || (digest->is_piecemeal && !digest->carry))
        return DIGEST_NO_MEMORY;
    if (!digest->is_piecemeal && one_in(2)) {
        compute(digest);
        return DIGEST_READY;
    }
    host->digests[host->digest_count++] = digest;
    return DIGEST_PENDING;
}

bool host_finish_digest(struct host *host)
{
    if (host->digest_count == 0)
        return false;
    size_t chosen = below(host->digest_count);
    struct digest *digest = host->digests[chosen];
    host->digests[chosen] = host->digests[--host->digest_count];
    if (!digest->is_abandoned)
        compute(digest);
    digest->finish(digest);
    return true;
}

bool host_write_event(struct host *host)
{
    for (int user = 0; user < USERS; user++) {
        struct sim_caller *caller = host->callers[user];
        if (caller->written == caller->caller.events_end)
            continue;
        caller->written++;
        /* Only now has the reader been told, so the oracle objects to any earlier SETTLE. */
        for (struct read *read = world.reads; read < world.reads + world.read_count; read++)
            if (read->caller == caller && read->unwritten_at == caller->written)
                oracle_on_confirmed(read);
        rendezvous_on_events_written(host->rv, &caller->caller, caller->written);
        return true;
    }
    return false;
}

bool host_run_slice(struct host *host)
{
    if (host->alarm > world.now)
        return false;
    host->alarm = INT64_MAX;
    rendezvous_on_time(host->rv);
    return true;
}

static struct bytes describe(const struct site *site, enum stack_role role, struct bytes origin,
                             enum stack_audience audience)
{
    (void)origin;
    (void)audience;
    uint8_t *stack = malloc(2);
    if (stack) {
        stack[0] = (uint8_t)role;
        stack[1] = (uint8_t)site->caller->user[0];
    }
    return (struct bytes){stack, stack ? 2 : 0};
}

static char *no_line(const struct site *site)
{
    (void)site;
    return NULL;
}

static void hint(struct caller *caller, uint64_t tag, const char *text)
{
    REQUIRE(ordered_find(&caller->receives, 0, tag), "a hint is for a receive that still waits");
    trace("hint: %s", text);
}

static void report(void *host, const struct failure *failure)
{
    REQUIRE(failure->status != STATUS_OK && failure->phase, "a report names its cause");
    trace("%s reports %s: %.*s", ((struct host *)host)->name, status_name(failure->status),
          BYTES_FORMAT(failure->message));
}

static void staged(void *argument, enum staged_reason reason, const char *why)
{
    const struct host *host = argument;
    REQUIRE(host->settings.gpu.direct != GPU_DIRECT_REQUIRED,
            "nothing is staged against the setting");
    trace("%s stages for reason %d: %s", host->name, reason, why);
}

static void free_ranges(struct range_list *ranges)
{
    free(ranges);
}

static char *list(struct rendezvous *rv, const struct tensor_key *prefix, struct bytes page,
                  struct error *error)
{
    (void)rv;
    (void)page;
    char *listing = calloc(1, prefix->space.size + 1);
    if (listing)
        return memcpy(listing, prefix->space.data, prefix->space.size);
    error_no_memory(error);
    return NULL;
}

static struct bytes ask(void *host, struct account *account, struct bytes question,
                        struct error *error)
{
    (void)host;
    struct tensor_key own = {.space = account->name};
    return bytes_of_string(list(NULL, &own, question, error));
}

static const struct rendezvous_io io = {
    .ask = ask,
    .list = list,
    .now = read_clock,
    .wake_at = wake_at,
    .digest = start_digest,
    .describe = describe,
    .line = no_line,
    .hint = hint,
    .report = report,
    .free_ranges = free_ranges,
    .done = oracle_on_done,
    .need_buffer = oracle_on_need_buffer,
    .released = oracle_on_released,
    .fetch = lender_on_fetch,
    .staged = staged,
};

static void free_caller(struct caller *caller)
{
    account_unref(caller->account);
    free(caller);
}

static void end_caller(struct host *host, int user)
{
    struct sim_caller *caller = host->callers[user];
    for (struct read *read = world.reads; read < world.reads + world.read_count; read++)
        if (read->caller == caller && !host->is_being_replaced) {
            read->caller = NULL;
            read->is_held = read->wants_buffer = false;
        }
    if (!host->is_being_replaced)
        oracle_on_caller_gone(host, user);
    rendezvous_caller_gone(host->rv, &caller->caller, "was killed");
    caller_unref(&caller->caller);
    host->callers[user] = NULL;
}

/* A caller's number tells its user. */
struct sim_caller *caller_new(struct host *host, uint64_t number)
{
    const char *user = user_names[number % USERS];
    struct sim_caller *caller = sure_malloc(sizeof(*caller));
    *caller = (struct sim_caller){
        {.references = 1, .number = number, .user = user, .process = "job", .destroy = free_caller},
        .host = host,
    };
    while (!(caller->caller.account = account_hold(host->rv, bytes_of_string(user))))
        continue;
    return caller;
}

void host_replace_caller(struct host *host, int user)
{
    if (host->callers[user])
        end_caller(host, user);
    host->callers[user] = caller_new(host, ++world.last_identity * USERS + (uint64_t)user);
}

static struct settings choose_settings(char *name)
{
    static char *everyone[] = {"*"};
    static struct grant shared = {"shared", {everyone, 1}, {NULL, 0}};
    bool is_tight = one_in(8);
    int64_t most = is_tight ? 4 : 1000;
    return (struct settings){
        .name = name,
        .grants = &shared,
        .grant_count = 1,
        .gpu.direct = one_in(10) ? GPU_DIRECT_REQUIRED : GPU_DIRECT_YES,
        .timeouts = {.receive = 20 * SECOND,
                     .ttl = 60 * SECOND,
                     .history = 30 * SECOND,
                     .grace = GRACE},
        .limits = {.bookkeeping = is_tight ? KIB : GIB,
                   .user_share = 75,
                   .arriving = one_in(2) ? 32ULL << below(3) : GIB,
                   .tensors = most,
                   .parked_requests = most,
                   .receives = most,
                   .metadata_cache = most / 2,
                   .history = most},
    };
}

void host_make_rendezvous(struct host *host)
{
    host->counters = (struct counters){0};
    host->alarm = INT64_MAX;
    while (!(host->rv = rendezvous_new(&io, host, host->boot, &host->settings, &host->counters)))
        continue;
    if (!one_in(4))
        rendezvous_set_pace(host->rv, (struct pace){below(3), 1 + below(3), 1ULL << below(5)});
    for (int other = 0; other < HOSTS; other++)
        while (!(host->routes[other] =
                     rendezvous_route_new(host->rv, (char[]){(char)('0' + other), 0})))
            continue;
}

void host_start(struct host *host)
{
    int number = (int)(host - world.hosts);
    host->number = number;
    snprintf(host->name, sizeof(host->name), "node%d", number % HOSTS);
    host->boot = ++world.last_identity;
    host->settings = choose_settings(host->name);
    host->is_crashing = false;
    host->fetch_count = 0;
    host_make_rendezvous(host);
    /* Request indexes wrap round early in the host's life, instead of after four billion. */
    host->rv->last_receive = WIRE_IMMEDIATE_ACK - below(16);
    for (int other = 0; other < HOSTS; other++) {
        world.ends[number][other].host = host;
        world.ends[number][other].other = &world.ends[other][number];
    }
    for (int user = 0; user < USERS; user++)
        host_replace_caller(host, user);
    link_connect(&world.ends[number][number]);
}

void host_free_rendezvous(struct host *host)
{
    world.parts += host->counters.parts_requested;
    for (int user = 0; user < USERS; user++)
        end_caller(host, user);
    rendezvous_empty(host->rv);
    for (int other = 0; other < HOSTS; other++) {
        end_forget_peer(&world.ends[host->number][other]);
        rendezvous_route_free(host->routes[other]);
    }
    rendezvous_finish_sweeps(host->rv);
    while (host_finish_digest(host))
        continue;
    rendezvous_finish_sweeps(host->rv);
    lenders_check_idle(host);
    REQUIRE(host->counters.bookkeeping_bytes == 0, "the books balance");
    rendezvous_free(host->rv);
}

/* The others see a crash. Inside it is an orderly stop, so that a leak shows. */
void host_crash(struct host *host)
{
    trace("%s crashes", host->name);
    host->is_crashing = true;
    for (int other = 0; other < HOSTS; other++)
        end_close(&world.ends[host->number][other]);
    host_free_rendezvous(host);
}

void advance_clock(int64_t duration)
{
    int64_t until = world.now + duration;
    for (;;) {
        close_reset_links();
        struct host *first = world.hosts;
        for (struct host *host = world.hosts; host < world.hosts + HOSTS; host++)
            first = host->alarm < first->alarm ? host : first;
        if (first->alarm > until)
            break;
        world.now = MAX(world.now, first->alarm);
        host_run_slice(first);
    }
    world.now = until;
}
