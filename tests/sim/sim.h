/* A seeded simulation of several daemons' real rendezvous code.
 *
 * One step does one thing: a client's call, a delivery, a fault, or a jump of the clock. The
 * network is as unkind as RDMA may be: content overtakes messages and itself, and a write that was
 * posted lands whether or not anybody still wants it. */
#pragma once

#include "daemon/rendezvous/inspect.h"
#include "daemon/rendezvous/link.h"
#include "proto/watch.pb-c.h"

#define HOSTS 3
#define USERS 2
#define TENSOR_BYTES 48
#define TENSORS_MAX 250 /* so that one byte of content can name the tensor */
#define READS_MAX 400
#define QUEUE_MAX 2048
#define WORK_MAX 1024

#define GRACE (2 * SECOND)

struct host;

struct sim_caller {
    struct caller caller;
    struct host *host;
    uint64_t written; /* of its events */
};

/* The last three are members of the first. */
enum sim_name {
    NAME_A,
    NAME_B,
    NAME_PREFIX,
    NAME_SHARD,
    NAME_SHARD_OF_OTHER_RUN,
    NAME_ITEM,
};

struct sim_key {
    bool is_shared; /* in the namespace that every user may use */
    enum sim_name name;
    int64_t step;
};

struct tensor {
    int serial;
    struct host *host;
    uint64_t boot;
    int user;
    struct sim_key key;
    struct tensor_meta meta;
    uint8_t content[TENSOR_BYTES];
    bool has_user_data;
    bool keep;
    uint32_t readers;
    int64_t expires_at; /* at the earliest */

    bool is_answered;
    uint64_t number; /* 0 unless it was listed */
    bool is_released;
    uint32_t confirmed;
    uint32_t perhaps_confirmed;
    bool keeps_last;
    bool dies_with_caller;
    bool is_on_gpu;
    bool is_exported;
    bool is_busy;
    bool may_be_dropped;
    bool may_linger; /* it may have left the table before any removal, with its reads going on */
    size_t gone_for_reads_from; /* not 0: it was removed before read number this - 1 began */
};

struct read {
    struct host *host;
    struct host *source;
    struct sim_caller *caller;
    int user;
    struct sim_key key;
    struct read_options options;
    uint64_t required_boot;
    bool has_selection; /* then it reads every second byte of the first 16 */
    bool holds;
    bool is_on_gpu;
    Pb__Watch watch;
    int64_t latest_end;
    uint8_t buffer[TENSOR_BYTES];

    bool wants_buffer;
    bool has_ended;
    bool is_held;
    uint64_t unwritten_at; /* not 0: where its success ends among its caller's unwritten events */
    struct tensor *tensor; /* what it read, where the bytes tell */
};

struct fetch {
    struct tensor *tensor;
    uint64_t lender; /* a caller's number */
    uint64_t ticket;
    size_t size;
    uint8_t bytes[TENSOR_BYTES];
};

struct supply {
    bool is_lent;
    uint8_t bytes[TENSOR_BYTES];
};

struct host {
    int number;
    char name[8];
    uint64_t boot;
    struct settings settings;
    struct counters counters;
    struct rendezvous *rv;
    int64_t alarm;
    bool is_crashing;
    bool is_being_replaced; /* what its old rendezvous says while it is freed does not count */
    struct sim_caller *callers[USERS];
    struct rv_route *routes[HOSTS];
    struct digest *digests[WORK_MAX];
    size_t digest_count;
    struct fetch fetches[WORK_MAX];
    size_t fetch_count;
    struct supply supplies[WORK_MAX];
};

/* A message, an empty write or a chunk of content, on its way. */
struct packet {
    uint8_t *message;
    size_t size;
    uint32_t index;
    struct read *destination;
    uint64_t offset;
    uint8_t content[TENSOR_BYTES];
};

struct writing {
    struct outbound *outbound;
    bool is_finished;
};

/* One host's end of its link to another, with what is on its way to this end. */
struct end {
    struct host *host;
    struct end *other;
    struct rv_peer *peer;
    uint64_t peer_boot;
    uint64_t session;
    bool is_up;
    bool must_close;
    bool is_frozen;
    bool uses_rdma;

    struct packet ordered[QUEUE_MAX];
    size_t ordered_count;
    struct packet chunks[QUEUE_MAX];
    size_t chunk_count;
    struct writing writings[WORK_MAX];
    size_t writing_count;
    struct inbound *exposing[WORK_MAX];
    size_t exposing_count;
};

struct world {
    uint64_t seed;
    uint64_t random;
    bool is_verbose;
    int64_t now;
    uint64_t last_identity;
    unsigned failures_per_thousand; /* of allocations, registrations and writes */
    bool has_lapsed;                /* a claim may have lapsed, so a share may be read twice */
    bool has_liars;                 /* peers garble messages, so only safety is promised */
    bool has_members;               /* clients also publish shards and items, and watch more */
    bool has_gpus;
    long live_allocations;

    struct host hosts[HOSTS];
    struct end ends[HOSTS][HOSTS];
    struct tensor tensors[TENSORS_MAX];
    size_t tensor_count;
    struct read reads[READS_MAX];
    size_t read_count;
    uint64_t promise_count;

    /* Over all schedules. */
    uint64_t outcomes[STATUS_COUNT];
    uint64_t resets;
    uint64_t parts;
    uint64_t upgrades;
    uint64_t supplies;
    uint64_t sightings; /* items of news */
};

extern struct world world;

/* chance.c */
uint64_t below(uint64_t bound);
bool one_in(uint64_t odds);
bool is_unlucky(void);
void *sure_malloc(size_t size);
PRINTF_LIKE(1) void trace(const char *format, ...);
__attribute__((noreturn)) void violated(const char *promise, const char *file, int line);
#define REQUIRE(condition, promise) ((condition) ? (void)0 : violated(promise, __FILE__, __LINE__))
#define REQUIRE_IF_HONEST(condition, promise) REQUIRE(world.has_liars || (condition), promise)

/* hosts.c */
void host_start(struct host *host);
void host_crash(struct host *host);
/* The parts of both that an upgrade uses. */
void host_make_rendezvous(struct host *host);
void host_free_rendezvous(struct host *host);
struct sim_caller *caller_new(struct host *host, uint64_t number);
void host_replace_caller(struct host *host, int user);
bool host_finish_digest(struct host *host);
/* Writes the next event of some client. False if none waits. */
bool host_write_event(struct host *host);
/* Continues the sweeps, if any is due. */
bool host_run_slice(struct host *host);
void advance_clock(int64_t duration);
/* Reads or writes a stream whose ranges lie in the simulation's own arrays. */
uint8_t *byte_at(struct range_walk *walk, uint64_t position);

/* upgrade.c: saves the host's state, and goes on with a rendezvous restored from it. */
void host_upgrade(struct host *host);

/* network.c */
void link_connect(struct end *end);
void end_close(struct end *end);
void end_forget_peer(struct end *end);
/* Does one thing that is waiting at this end. False if nothing is. */
bool end_step(struct end *end);
void close_reset_links(void);
/* By a write or a checksum. */
bool is_being_read(const struct host *host, const uint8_t *memory);

/* lenders.c */
void lender_on_fetch(struct caller *caller, uint64_t tag, uint64_t ticket,
                     const struct range_list *selection);
/* False if no Fetch waits. */
bool lender_answer(struct host *host);
void lender_on_done(struct host *host, uint64_t tag, const struct outcome *outcome);
void lenders_check_idle(const struct host *host);
#define SUPPLY_TAGS 50000

/* clients.c */
void client_act(struct host *host);
bool client_offer(struct read *read);
void client_finish(struct read *read, enum status status);
struct range_list *whole(uint8_t *memory, uint64_t size);
struct tensor_key key_of(struct sim_key key);
#define READ_TAG(read) (1000 + (uint64_t)((read)-world.reads))
#define PROMISE_TAGS 100000

/* oracle.c */
void oracle_on_done(struct caller *caller, uint64_t tag, const struct outcome *outcome);
void oracle_on_need_buffer(struct caller *caller, uint64_t tag, const struct tensor_meta *meta,
                           uint64_t bytes);
void oracle_on_released(struct caller *caller, uint64_t tag, enum release_reason reason,
                        bool is_snapshot);
void oracle_on_removed(struct caller *caller, uint64_t tag, uint64_t count,
                       const struct error *error);
/* The user is about to remove its tensors of a name or under the prefix, at one step or at all. */
void oracle_on_removal(const struct host *host, int user, struct sim_key key, bool at_all_steps,
                       bool is_certain);
void oracle_on_caller_gone(const struct host *host, int user);
void oracle_on_confirmed(struct read *read);
void oracle_check_step(void);
/* With every link up and nothing on its way. */
void oracle_check_calm(void);
void oracle_check_end(void);
