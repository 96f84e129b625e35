/* The protocol: the table of published tensors, requests in both directions, the metadata cache.
 *
 * It does no I/O and reads no clock. Events come in through this header (from local clients) and
 * link.h (from peers), and everything goes out through rendezvous_io and link_io, so the same code
 * runs in the daemon and in the simulator. No io function may call back in. */
#pragma once

#include "common/wire.h"
#include "daemon/counters.h"
#include "daemon/rendezvous/account.h"
#include "daemon/rendezvous/caller.h"
#include "daemon/report/failure.h"
#include "daemon/settings.h"

struct rendezvous;
struct rv_route;

/* As Released.Reason in proto/local.proto. */
enum release_reason {
    RELEASE_READ,
    RELEASE_DECLINED,
    RELEASE_EXPIRED,
    RELEASE_DROPPED,
    RELEASE_STOPPED,
};

/* How a publish or a receive ended. */
struct outcome {
    const struct failure *failure; /* NULL on success */
    bool deserves_report;          /* false for an answer such as "not there yet" */
    bool wants_staging;            /* as in Done */
    const struct tensor_meta *meta;
    uint64_t bytes;
    int64_t step;
    struct bytes user_data;
    uint64_t publication;
    uint64_t boot;
    const struct range_list *mapped; /* MODE_MAP: the publisher's own ranges */
    bool counts_at_close;
    bool is_evicted;       /* a publish that its own keep_last drops at once */
    const int64_t *phases; /* a receive's; or NULL */
    int64_t snapshot_time;
};

/* A checksum to compute. */
struct digest {
    struct range_walk source;
    uint64_t bytes;
    uint64_t value;
    bool is_abandoned; /* nobody wants the value any more, so `finish` may come early */
    /* It goes on from the pieces that `carry` stands for, and is never DIGEST_READY. The owner
     * frees `carry`, which starts as NULL. */
    bool is_piecemeal;
    void *carry;
    void (*finish)(struct digest *digest);
};

enum digest_start {
    DIGEST_READY,
    DIGEST_PENDING, /* the io calls `finish` later, as an event of its own */
    DIGEST_NO_MEMORY,
};

/* Who will read an encoded stack. */
enum stack_audience {
    FOR_THIS_HOST,
    FOR_PEER,
    FOR_OLD_PEER, /* it must fit ERROR_STATUS beside a message */
};

/* The reader's daemon counts a receive's time in these. */
enum phase {
    PHASE_PUBLISH, /* with the wait for a link */
    PHASE_BUFFER,  /* or a registration, or its turn to arrive */
    PHASE_WIRE,
    PHASE_COUNT,
};

/* A publish, or one side of a transfer, for a user who is tracing. */
struct traced {
    enum {
        TRACED_PUBLISH = 1,
        TRACED_RECEIVE,
        TRACED_SEND
    } kind; /* as in insight.proto */
    const struct site *site;
    struct tensor_key key;
    int64_t start;
    uint64_t bytes;
    const char *peer; /* these two may be NULL */
    const char *transport;
    uint64_t peer_boot;
    enum status status;
    int64_t snapshot_time;
    int64_t phases[PHASE_COUNT];
    int64_t copy_time;
};

struct rendezvous_io {
    int64_t (*now)(void *host);
    /* Asks for rendezvous_on_time, and replaces any earlier wish. */
    void (*wake_at)(void *host, int64_t time);
    enum digest_start (*digest)(void *host, struct digest *digest);
    /* An encoded stack, which the caller frees. */
    struct bytes (*describe)(const struct site *site, enum stack_role role, struct bytes origin,
                             enum stack_audience audience);
    /* The innermost frame as text, or NULL. The caller frees it. */
    char *(*line)(const struct site *site);
    /* Only for an account that has recorders. */
    void (*trace)(struct account *account, const struct traced *event);
    /* Why a receive has waited so long. */
    void (*hint)(struct caller *caller, uint64_t tag, const char *text);
    /* A failure that no local caller waits for. */
    void (*report)(void *host, const struct failure *failure);
    /* Lets go of a publication's or a receive's ranges, and the memory that they are in. */
    void (*free_ranges)(struct range_list *ranges);
    /* The answer to MODE_LIST, which the caller frees. As an exception, it may use inspect.h. */
    char *(*list)(struct rendezvous *rv, const struct tensor_key *prefix, struct bytes page,
                  struct error *error);

    /* The same for MODE_ASK. Its data is NULL on failure. */
    struct bytes (*ask)(void *host, struct account *account, struct bytes question,
                        struct error *error);

    void (*done)(struct caller *caller, uint64_t tag, const struct outcome *outcome);
    void (*need_buffer)(struct caller *caller, uint64_t tag, const struct tensor_meta *meta,
                        uint64_t bytes);
    void (*released)(struct caller *caller, uint64_t tag, enum release_reason reason,
                     bool is_snapshot);
    /* As Fetch in proto/local.proto. `selection` may be NULL. */
    void (*fetch)(struct caller *caller, uint64_t tag, uint64_t ticket,
                  const struct range_list *selection);
    /* One transfer of GPU memory goes through host memory. */
    void (*staged)(void *host, enum staged_reason reason, const char *why);
};

/* NULL without memory. `settings` and `counters` must outlive it. */
struct rendezvous *rendezvous_new(const struct rendezvous_io *io, void *host, uint64_t boot,
                                  const struct settings *settings, struct counters *counters);

/* Ends every publication, failure, promise and record, for a daemon that is stopping. */
void rendezvous_empty(struct rendezvous *rv);

/* For the same, once every link is down: readers' claims lapse, so that lenders hear their release.
 */
void rendezvous_drop_claims(struct rendezvous *rv);

/* After rendezvous_empty, with every peer and route freed. Accepts NULL. */
void rendezvous_free(struct rendezvous *rv);

/* Fires the timers that are due and continues the sweeps, for about a millisecond each. */
void rendezvous_on_time(struct rendezvous *rv);

/* Does all the work that large events have left for later slices (see sweep.h). */
void rendezvous_finish_sweeps(struct rendezvous *rv);

/* How much a sweep does at once. The simulator makes it less, so that small events are sliced. */
struct pace {
    size_t first_steps; /* during the event itself */
    size_t slice_steps; /* in one rendezvous_on_time */
    uint64_t gpu_unit;  /* the smallest slice of a loan on a GPU, and the measure of its window */
};
void rendezvous_set_pace(struct rendezvous *rv, struct pace pace);

/* Whether the caller's user has so much unfinished work that its next calls should wait. */
bool rendezvous_is_backlogged(const struct caller *caller);

/* Whether any transfer has found its tensor and is not yet settled. */
bool rendezvous_is_moving(struct rendezvous *rv);

/* Who asks, and about which key or prefix. An empty namespace is the caller's own. */
struct call {
    struct site site;
    uint64_t tag;
    struct tensor_key key;
};

/* As the fields of the same names in proto/local.proto. */
struct label {
    uint32_t tensors;
    uint32_t member_of;
    uint32_t ranks;
    uint64_t run;
};

struct publish_request {
    const struct tensor_meta *meta;
    struct range_list *ranges;
    uint64_t annex_bytes; /* at the end of the ranges; only a selection reads them */
    uint32_t readers;
    bool keep;
    uint32_t keep_last;
    int64_t ttl; /* 0: the default */
    struct bytes user_data;
    bool has_checksum;
    uint64_t checksum;
    bool is_snapshot;
    bool dies_with_caller;
    bool is_on_gpu; /* then the ranges may be empty */
    bool gpu_is_busy;
    struct label label;
    int64_t snapshot_time;
};

/* Takes the ranges. Unless it fails, one `done` comes, perhaps before it returns, and if that is a
 * success, one `released` later. */
bool rendezvous_publish(struct rendezvous *rv, const struct call *call,
                        const struct publish_request *request, struct error *error);

/* Answers `fetch` with ranges, which it takes, or else with a failure. One successful `done` comes,
 * perhaps before it returns. */
void rendezvous_supply(struct rendezvous *rv, const struct call *call, uint64_t ticket,
                       struct range_list *ranges, const struct error *failure);

/* For moving a caller's tensors in memory. The first sets `birth` to that of the next tensor after
 * it, and `ranges` to NULL if that one cannot move now; it gives false at the end. The second takes
 * ranges with the same content. Reads in flight go on with the old ones. */
bool rendezvous_next_tensor(struct caller *caller, uint64_t *birth,
                            const struct range_list **ranges);
void rendezvous_move_tensor(struct rendezvous *rv, struct caller *caller, uint64_t birth,
                            struct range_list *ranges);

struct receive_request {
    struct rv_route *route;
    struct read_options options;
    uint64_t boot;   /* not 0: only this run of the peer will do */
    int64_t timeout; /* 0: the default */
    struct range_list *buffer;
    struct range_list *selection;       /* or NULL */
    const struct tensor_meta *expected; /* or NULL */
    bool can_allocate;
    bool fail_fast;
    bool confirm_later;
    bool confirm_lazily;
    bool is_low_priority;
    bool waits_for_peer;
    bool is_patient;
    bool is_timed;
    struct bytes question;
};

/* Takes both lists. Unless it fails, one `done` comes, perhaps before it returns. */
bool rendezvous_receive(struct rendezvous *rv, const struct call *call,
                        const struct receive_request *request, struct error *error);

/* Answers `need_buffer`, and takes the ranges. An offer that comes too late is dropped. */
void rendezvous_offer(struct rendezvous *rv, struct caller *caller, uint64_t tag,
                      struct range_list *buffer);

struct ending {
    enum status status;
    struct bytes message;
    struct bytes origin;
    int64_t copy_time;
};

/* Cancels a receive, settles a share that is held, or ends a promise: see Finish in
 * proto/local.proto. Nothing happens if `tag` has already ended. */
void rendezvous_finish(struct rendezvous *rv, const struct site *site, uint64_t tag,
                       const struct ending *ending);

/* A thread of the caller's is blocked until that receive ends. */
void rendezvous_awaiting(struct rendezvous *rv, struct caller *caller, uint64_t tag);

/* The caller's events up to `position` have left this process. A receive is confirmed to its sender
 * only after that: otherwise a crash could use up a share whose reader was never told. */
void rendezvous_on_events_written(struct rendezvous *rv, struct caller *caller, uint64_t position);

/* Cancels the caller's receives, breaks its promises, and drops what was to die with it.
 * `how` is a constant that completes "the process ...". */
void rendezvous_caller_gone(struct rendezvous *rv, struct caller *caller, const char *how);

struct fail_request {
    enum status status;
    struct bytes message;
    struct bytes origin;
    int64_t ttl; /* 0: the default */
    bool is_abort;
};

bool rendezvous_fail(struct rendezvous *rv, const struct call *call,
                     const struct fail_request *request, struct error *error);

bool rendezvous_promise(struct rendezvous *rv, const struct call *call, struct error *error);

/* As Remove.Scope in proto/local.proto. */
enum remove_scope {
    REMOVE_KEY,
    REMOVE_NAME,
    REMOVE_PREFIX,
};

/* `error` is NULL on success. It must not call back in. */
typedef void removal_done(struct caller *caller, uint64_t tag, uint64_t count,
                          const struct error *error);

/* Both take effect at once. Unless they fail, `done` is called once, perhaps before they return. */
bool rendezvous_remove(struct rendezvous *rv, const struct call *call, enum remove_scope scope,
                       removal_done *done, struct error *error);
/* Clears the call's prefix in every namespace, of what `user` put there. It checks no right. */
bool rendezvous_clear_user(struct rendezvous *rv, const struct call *call, struct bytes user,
                           removal_done *done, struct error *error);
