/* tensorctl bench: a measuring end, and a serving end that follows its plan.
 *
 * Tensors are only ever pulled, so the measuring end starts a run with a "knock": it asks for a
 * name that holds the run's id and its own address. The serving end sees that request waiting,
 * fetches the plan from that address, sets up, and publishes the name. The run's own names then
 * begin with BENCH_PREFIX and the id:
 *
 *   In a stream, the serving end publishes steps of "data", up to the number that the measuring
 *   end has last published as "credit". So no snapshot is made before the clock has started.
 *
 *   In a round trip, a step of "ping" is answered by one of "data". Two dead pings end the run.
 *
 * `doctor --full` has two more tasks. In one the ends swap roles after the knock, and the figures
 * come back as "result". In the other, the knock is answered with facts about the serving host. */
#pragma once

#include "client/cli/session.h"

#include <pthread.h>

#define BENCH_PREFIX "tensorctl-bench/"
#define BENCH_KNOCK "/knock/"
#define BENCH_ID_SIZE 16
#define BENCH_NAME_SIZE (sizeof(BENCH_PREFIX) + BENCH_ID_SIZE + 8)
#define BENCH_VERSION 1
#define BENCH_VERSION_TASKS                                              \
    2 /* for the tasks that release 0.1.0 lacks, so that it refuses them \
       */
#define BENCH_FACTS_MAX MIB
#define BENCH_DEPTH_MAX 65536
#define BENCH_SIZE_MAX (1024 * GIB)
#define BENCH_NO_MORE UINT64_MAX /* as a credit */

/* Each end keeps this many receives of round trips posted, so that one is always waiting. */
#define BENCH_PINGS_AHEAD 2

enum bench_task {
    TASK_PULL, /* tensors flow to the end that knocks */
    TASK_PUSH,
    TASK_FACTS,
};

/* What a run measures. It is sent to the serving end as a uint64 tensor. */
struct bench_plan {
    uint64_t version;
    uint64_t is_round_trip;
    uint64_t size;
    uint64_t block_size; /* less than `size`: scattered at both ends */
    uint64_t depth;
    uint64_t copies; /* snapshots instead of lending */
    uint64_t has_checksum;
    uint64_t timeout;

    /* These matter only to the measuring end. */
    uint64_t maps;
    uint64_t verifies_all;
    uint64_t count; /* 0: as many as fit in `duration` */
    uint64_t duration;

    uint64_t task;
};

/* One end of a run. */
struct runner {
    tensord_client *client;
    struct tensord_site site;
    struct bench_plan plan;
    const char *peer;
    const char *rail; /* "DEVICE:PORT", to keep this end's memory on that rail; or NULL */
    char prefix[BENCH_NAME_SIZE];
    int64_t credits; /* how many it has sent */

    /* What it publishes: tensor i is the pattern in `source`, from an offset that depends on i. So
     * no two in a row are alike, and yet nothing has to be written between them. */
    tensord_block *source;
    char source_name[BENCH_NAME_SIZE];
    uint32_t *source_order; /* of the blocks; NULL unless scattered */

    /* What it receives: step i goes to slot i % slot_count. */
    tensord_block *slots;
    tensord_op **receives;
    uint64_t slot_count;
    uint64_t slot_stride;
    char slot_name[BENCH_NAME_SIZE];
    uint32_t *slot_order;
};

struct measurement {
    uint64_t count;
    int64_t elapsed;
    int64_t *round_trips; /* `count` of them, sorted, for the caller to free; NULL for a stream */
};

/* plan.c: the messages between the ends. */
void plan_fill_defaults(struct bench_plan *plan, uint64_t bytes_in_flight);
bool plan_check(const struct bench_plan *plan, struct error *error);
bool runner_say(struct runner *runner, const char *name, int64_t step, const void *words,
                size_t size, struct error *error);
bool runner_listen(struct runner *runner, const char *name, int64_t step, tensord_op **op,
                   struct error *error);
/* Waits for what runner_listen asked for, and frees `op`. */
bool runner_hear(tensord_op *op, void *words, size_t size, struct error *error);
struct bench_name {
    char text[BENCH_NAME_SIZE];
};
struct bench_name runner_name(const struct runner *runner, const char *last_part);

/* traffic.c: the tensors. Set the runner's fields up to `prefix`, and release it in any case. */
bool runner_set_up(struct runner *runner, bool serves, struct error *error);
void runner_release(struct runner *runner, bool has_failed);
bool runner_publish(struct runner *runner, uint64_t step, uint64_t flags, tensord_op **op,
                    struct error *error);
bool runner_post(struct runner *runner, uint64_t step, struct error *error);
/* Waits for a posted step. runner_verify then checks it and frees its slot. */
const struct tensord_result *runner_await(struct runner *runner, uint64_t step,
                                          struct error *error);
bool runner_verify(struct runner *runner, uint64_t step, bool fully, struct error *error);
/* Checks every byte of a step that is still in its slot. */
bool runner_verify_again(struct runner *runner, uint64_t step, struct error *error);

/* run.c: the figures of one run, or NULL. `rail` is as in a runner. */
json_t *bench_run(struct session *session, const char *peer, const char *rail,
                  const struct bench_plan *plan, struct error *error);
/* host_facts, as the serving end gives them. */
json_t *bench_ask_facts(struct session *session, const char *peer, struct error *error);

/* facts.c: {"name", "version", "system", "ports", "counters", "checks"} of this host, or NULL. */
json_t *host_facts(struct session *session, struct error *error);

/* measure.c */
bool bench_measure(struct runner *runner, struct measurement *measurement, struct error *error);

/* serve.c: the other end of one run. `peer` is the way back. */
bool bench_answer(struct session *session, const char *knock, const char *peer,
                  struct error *error);
bool bench_serve_stream(struct runner *runner, struct error *error);

/* knocks.c: bench_answer on a thread, whose way back is the command's PEER if it has one. */
bool bench_start_answer(const struct invocation *call, const char *knock, pthread_t *thread,
                        struct error *error);

/* Answers every knock. It returns only on a failure. */
bool bench_serve(struct session *session, struct error *error);

/* bench.c: the flags that say how long a run is, and how deep. */
extern const struct flag serve_flag, bench_depth_flag, bench_count_flag, bench_duration_flag;
bool bench_parse_plan(const struct session *session, struct bench_plan *plan, struct error *error);
