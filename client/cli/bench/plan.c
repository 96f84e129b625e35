#include "client/cli/bench/bench.h"

#include "common/ranges.h"

#include <inttypes.h>
#include <stdio.h>

#define DEFAULT_TIMEOUT (60 * SECOND)
#define SLOWEST_BYTES_PER_SECOND (8 * MIB)
#define DEFAULT_DEPTH_MAX 256

void plan_fill_defaults(struct bench_plan *plan, uint64_t bytes_in_flight)
{
    plan->version = plan->task == TASK_PULL ? BENCH_VERSION : BENCH_VERSION_TASKS;
    if (!plan->block_size)
        plan->block_size = plan->size;
    if (!plan->timeout)
        plan->timeout =
            DEFAULT_TIMEOUT + MIN(plan->size, BENCH_SIZE_MAX) / SLOWEST_BYTES_PER_SECOND * SECOND;
    if (!plan->depth)
        plan->depth = MIN(bytes_in_flight / MAX(plan->size, 1), DEFAULT_DEPTH_MAX);
    if (!plan->depth || plan->is_round_trip)
        plan->depth = 1;
}

bool plan_check(const struct bench_plan *plan, struct error *error)
{
    if (plan->version < BENCH_VERSION || plan->version > BENCH_VERSION_TASKS ||
        plan->task > TASK_FACTS || (plan->task != TASK_PULL && plan->is_round_trip))
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "the two ends run different versions of tensorctl bench");
    if (plan->size == 0 || plan->size > BENCH_SIZE_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT, "--size must be from 1 to 1T");
    if (plan->depth == 0 || plan->depth > BENCH_DEPTH_MAX || plan->timeout > DURATION_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT, "--depth or --timeout is out of range");
    if (plan->block_size == plan->size)
        return true;
    if (plan->block_size == 0 || plan->block_size % 8 != 0 || plan->size % plan->block_size != 0)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "--block must be a multiple of 8 that divides the size, %" PRIu64,
                         plan->size);
    return plan->size / plan->block_size <= RANGE_LIST_PIECES_MAX ||
           error_set(error, STATUS_INVALID_ARGUMENT, "--block gives more than %u blocks",
                     RANGE_LIST_PIECES_MAX);
}

struct bench_name runner_name(const struct runner *runner, const char *last_part)
{
    struct bench_name name;
    stpcpy(stpcpy(name.text, runner->prefix), last_part);
    return name;
}

bool runner_say(struct runner *runner, const char *name, int64_t step, const void *words,
                size_t size, struct error *error)
{
    tensord_error *failure;
    return tensord_publish(runner->client,
                           TENSORD_OPTIONS(publish, .flags = TENSORD_ASYNC, .site = runner->site,
                                           .name = name, .step = step, .dtype = TENSORD_UINT64,
                                           .rank = 1, .dims = &(uint64_t){size / sizeof(uint64_t)},
                                           .data = words, .ttl_ns = (int64_t)runner->plan.timeout),
                           NULL, &failure) == TENSORD_OK ||
           adopt_failure(failure, error);
}

bool runner_listen(struct runner *runner, const char *name, int64_t step, tensord_op **op,
                   struct error *error)
{
    tensord_error *failure;
    return tensord_receive(runner->client,
                           TENSORD_OPTIONS(receive, .flags = TENSORD_NOTIFY | TENSORD_FAIL_FAST,
                                           .site = runner->site, .peer = runner->peer, .name = name,
                                           .step = step,
                                           .timeout_ns = (int64_t)runner->plan.timeout),
                           op, &failure) == TENSORD_OK ||
           adopt_failure(failure, error);
}

bool runner_hear(tensord_op *op, void *words, size_t size, struct error *error)
{
    while (tensord_wait(op, TENSORD_FOREVER) != TENSORD_READY)
        continue;
    tensord_error *failure;
    bool is_heard = tensord_op_status(op, &failure) == TENSORD_OK || adopt_failure(failure, error);
    if (is_heard) {
        const struct tensord_result *result = tensord_op_result(op);
        memset(words, 0, size);
        if (result->received)
            memcpy(words, result->tensor->data, MIN(size, result->received));
    }
    tensord_op_free(op);
    return is_heard;
}
