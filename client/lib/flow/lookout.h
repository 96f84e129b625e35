/* Keeps a watch on each of a flow's hosts, and knows which of them answer.
 *
 * It first asks every host what it has now, so that the flow can choose among them, and then waits
 * for news. A host that is down is asked again until it is back. It uses the flow's timer. All of
 * these need the client's lock. */
#pragma once

#include "client/lib/flow/flow.h"
#include "client/lib/op/watch.h"

enum host_state {
    HOST_UNHEARD,
    HOST_CURRENT,  /* it has told all that it had */
    HOST_DOWN,     /* it is being asked again */
    HOST_GIVEN_UP, /* likewise, but a plain receive would have failed by now */
    HOST_REFUSING, /* it has answered with a failure, and is not asked again */
};

struct lookout_host {
    const char *peer;
    uint64_t boot; /* with `cursor`, where its news goes on */
    uint64_t cursor;
    enum host_state state;
    bool was_silent; /* in an earlier flow, so it is not waited for */
    int64_t ask_at;
    tensord_op *watch;
    tensord_error *trouble; /* why it is down or refuses */
};

struct lookout {
    tensord_op *op;
    struct lookout_host *hosts;
    size_t count;
    Pb__Watch question;
    int64_t step;
    bool is_for_later_steps_too;
    bool waits_for_hosts;
    bool is_running;
    bool is_hurried; /* its deadline has cut its patience short */
    int64_t patience_end;

    /* Takes over `news`, which pb__news__free_unpacked frees. */
    bool (*on_news)(tensord_op *op, size_t host, Pb__News *news, struct error *error);
};

/* Copies the hosts, and gives the flow the daemon's default deadline if it has none and
 * `is_endless` is false. The caller then sets the question, the step and `on_news`. */
bool lookout_init(struct lookout *lookout, tensord_op *op, const char *const *hosts, size_t count,
                  bool is_endless, struct error *error);
void lookout_release(struct lookout *lookout);

/* Takes in the answers, after starting afresh if it was stopped. If this fails, so has the flow. */
bool lookout_listen(struct lookout *lookout);

/* Whether some host that should answer soon has not yet. */
bool lookout_expects_more(const struct lookout *lookout);

/* Asks the hosts that have no watch, and sets the timer. */
void lookout_ask(struct lookout *lookout);

/* A flow that winds down calls this too, so as not to wait for a daemon that is frozen. */
void lookout_stop(struct lookout *lookout);

/* A read has found that the host at this position is down. */
void lookout_mark_down(struct lookout *lookout, size_t position, const tensord_error *why);

size_t lookout_count(const struct lookout *lookout, enum host_state state);

/* With nothing found: why the flow must end now, or TENSORD_OK. */
tensord_status lookout_verdict(const struct lookout *lookout);

/* Fails the flow with a refusing host's own error, or else with `why` and the hosts' troubles. */
void lookout_fail(const struct lookout *lookout, const struct error *why);

/* A `timeout_ns` for a request that follows up on news, which may come just before the deadline. */
int64_t lookout_time_left(const struct lookout *lookout);
