#include "client/cli/bench/bench.h"

#include "client/cli/bench/pattern.h"
#include "common/rail_region.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define ALIGNMENT 64
#define OFFSETS_MAX 1022
#define SAMPLE_STRIDE (64 * KIB)
#define PAGE_STRIDE (4 * KIB)
#define ALWAYS_VERIFIED_SIZE 1024

/* Two steps that follow each other into one slot get different offsets, so that a receive which
 * wrote nothing fails the check. */
static uint64_t offset_of_step(const struct bench_plan *plan, uint64_t step)
{
    uint64_t prime = OFFSETS_MAX - 1;
    return ALIGNMENT * (plan->depth % prime ? step % prime : step % OFFSETS_MAX);
}

static bool allocate_on_rail(struct runner *runner, uint64_t size, tensord_block **block,
                             struct error *error)
{
    char name[NAME_MAX];
    snprintf(name, sizeof(name), RAIL_REGION_PREFIX "%s", runner->rail);
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return error_set_errno(error, errno, "cannot make shared memory");
    tensord_error *failure;
    bool is_attached =
        ((ftruncate(fd, (off_t)size) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0) ||
         error_set_errno(error, errno, "cannot size shared memory")) &&
        (tensord_attach(runner->client, fd, NULL, block, &failure) == TENSORD_OK ||
         adopt_failure(failure, error));
    close(fd);
    return is_attached;
}

static bool allocate(struct runner *runner, uint64_t size, tensord_block **block,
                     struct error *error)
{
    if (runner->rail)
        return allocate_on_rail(runner, size, block, error);
    tensord_error *failure;
    return tensord_alloc(runner->client, size, block, &failure) == TENSORD_OK ||
           adopt_failure(failure, error);
}

static bool set_up_source(struct runner *runner, const char *last_part, struct error *error)
{
    memcpy(runner->source_name, runner_name(runner, last_part).text, BENCH_NAME_SIZE);
    uint64_t size = runner->plan.size + (uint64_t)OFFSETS_MAX * ALIGNMENT;
    if (!allocate(runner, size, &runner->source, error))
        return false;
    pattern_fill(tensord_block_data(runner->source), size);
    return true;
}

/* Leaves the library's pool as large as the run's snapshots can make it. A warm-up alone would not,
 * since how many are held at once depends on timing. */
static bool make_room_for_snapshots(struct runner *runner, struct error *error)
{
    uint64_t count = 2 * runner->plan.depth + 1;
    tensord_block **blocks = calloc(count, sizeof(tensord_block *));
    bool has_room = blocks || error_no_memory(error);
    for (uint64_t i = 0; has_room && i < count; i++)
        has_room = allocate(runner, runner->plan.size, &blocks[i], error);
    for (uint64_t i = 0; blocks && i < count; i++)
        tensord_block_free(blocks[i]);
    free(blocks);
    return has_room;
}

static bool set_up_slots(struct runner *runner, const char *last_part, struct error *error)
{
    const struct bench_plan *plan = &runner->plan;
    memcpy(runner->slot_name, runner_name(runner, last_part).text, BENCH_NAME_SIZE);
    runner->slot_count = plan->is_round_trip ? BENCH_PINGS_AHEAD : plan->depth;
    runner->slot_stride = roundup(plan->size, ALIGNMENT);
    runner->receives = calloc(runner->slot_count, sizeof(tensord_op *));
    if (!runner->receives)
        return error_no_memory(error);
    if (plan->maps)
        return true;
    /* A reused block may hold an earlier run's pattern. */
    uint64_t size = runner->slot_count * runner->slot_stride;
    if (!allocate(runner, size, &runner->slots, error))
        return false;
    memset(tensord_block_data(runner->slots), 0, size);
    return true;
}

bool runner_set_up(struct runner *runner, bool serves, struct error *error)
{
    const struct bench_plan *plan = &runner->plan;
    uint32_t blocks = (uint32_t)(plan->size / plan->block_size);
    if (blocks > 1 && (!(runner->source_order = pattern_order(blocks, 1)) ||
                       !(runner->slot_order = pattern_order(blocks, 2))))
        return error_no_memory(error);
    if (serves)
        return set_up_source(runner, "data", error) &&
               (!plan->copies || make_room_for_snapshots(runner, error)) &&
               (!plan->is_round_trip || set_up_slots(runner, "ping", error));
    return set_up_slots(runner, "data", error) &&
           (!plan->is_round_trip || set_up_source(runner, "ping", error));
}

void runner_release(struct runner *runner, bool has_failed)
{
    for (uint64_t i = 0; runner->receives && i < runner->slot_count; i++)
        tensord_op_free(runner->receives[i]);
    if (has_failed)
        tensord_remove(runner->client,
                       TENSORD_OPTIONS(key, .flags = TENSORD_PREFIX, .name = runner->prefix), NULL,
                       NULL);
    tensord_block_free(runner->source);
    tensord_block_free(runner->slots);
    free(runner->receives);
    free(runner->source_order);
    free(runner->slot_order);
}

static struct tensord_range range_at(const struct bench_plan *plan, void *base,
                                     const uint32_t *order)
{
    return (struct tensord_range){.base = base,
                                  .length = plan->block_size,
                                  .count = order ? plan->size / plan->block_size : 1,
                                  .stride = plan->block_size,
                                  .indexes = order};
}

bool runner_publish(struct runner *runner, uint64_t step, uint64_t flags, tensord_op **op,
                    struct error *error)
{
    const struct bench_plan *plan = &runner->plan;
    struct tensord_publish_options *options = TENSORD_OPTIONS(
        publish, .flags = flags, .tag = step, .site = runner->site, .name = runner->source_name,
        .step = (int64_t)step, .ttl_ns = (int64_t)plan->timeout);
    uint8_t *data = (uint8_t *)tensord_block_data(runner->source) + offset_of_step(plan, step);
    struct tensord_range range = range_at(plan, data, runner->source_order);
    if (!(flags & TENSORD_DEAD)) {
        options->flags |=
            (plan->copies ? 0 : TENSORD_LEND) | (plan->has_checksum ? TENSORD_CHECKSUM : 0);
        options->dtype = TENSORD_UINT8;
        options->rank = 1;
        options->dims = &plan->size;
        options->data = range.indexes ? NULL : data;
        options->ranges = range.indexes ? &range : NULL;
        options->range_count = range.indexes != NULL;
    }
    tensord_error *failure;
    return tensord_publish(runner->client, options, op, &failure) == TENSORD_OK ||
           adopt_failure(failure, error);
}

static uint8_t *slot_of(const struct runner *runner, uint64_t step)
{
    return (uint8_t *)tensord_block_data(runner->slots) +
           step % runner->slot_count * runner->slot_stride;
}

bool runner_post(struct runner *runner, uint64_t step, struct error *error)
{
    const struct bench_plan *plan = &runner->plan;
    struct tensord_receive_options *options =
        TENSORD_OPTIONS(receive, .flags = TENSORD_MORE | TENSORD_FAIL_FAST, .site = runner->site,
                        .peer = runner->peer, .name = runner->slot_name, .step = (int64_t)step,
                        .timeout_ns = (int64_t)plan->timeout, .dtype = TENSORD_UINT8, .rank = 1,
                        .dims = &plan->size);
    struct tensord_range range;
    if (plan->maps) {
        options->mode = TENSORD_MAP;
    } else if (runner->slot_order) {
        range = range_at(plan, slot_of(runner, step), runner->slot_order);
        options->ranges = &range;
        options->range_count = 1;
    } else {
        options->data = slot_of(runner, step);
        options->bytes = plan->size;
    }
    tensord_error *failure;
    return tensord_receive(runner->client, options, &runner->receives[step % runner->slot_count],
                           &failure) == TENSORD_OK ||
           adopt_failure(failure, error);
}

const struct tensord_result *runner_await(struct runner *runner, uint64_t step, struct error *error)
{
    tensord_op *op = runner->receives[step % runner->slot_count];
    while (!tensord_op_done(op))
        tensord_wait(op, TENSORD_FOREVER);
    const struct tensord_result *result = tensord_op_result(op);
    tensord_error *failure;
    if (!result && tensord_op_status(op, &failure) != TENSORD_OK)
        adopt_failure(failure, error);
    return result;
}

static bool check_bytes(const struct runner *runner, const uint8_t *data, uint64_t step, bool fully,
                        struct error *error)
{
    const struct bench_plan *plan = &runner->plan;
    uint64_t size = plan->block_size;
    uint64_t stride = fully || plan->size <= ALWAYS_VERIFIED_SIZE ? sizeof(uint64_t)
                      : plan->maps                                ? PAGE_STRIDE
                                                                  : SAMPLE_STRIDE;
    uint64_t start = offset_of_step(plan, step);
    bool is_right = data && (runner->slot_order || pattern_matches(data, size, start, stride));
    for (uint64_t i = 0; is_right && runner->slot_order && i < plan->size / size;
         i += MAX(stride / size, 1))
        is_right = pattern_matches(data + runner->slot_order[i] * size, size,
                                   start + runner->source_order[i] * size, stride);
    return is_right || error_set(error, STATUS_DATA_LOSS,
                                 "tensor %" PRIu64 " of the run arrived with wrong bytes", step);
}

bool runner_verify(struct runner *runner, uint64_t step, bool fully, struct error *error)
{
    tensord_op **op = &runner->receives[step % runner->slot_count];
    const struct tensord_result *result = tensord_op_result(*op);
    const uint8_t *data = result->dead        ? NULL
                          : runner->plan.maps ? result->tensor->data
                                              : slot_of(runner, step);
    bool is_right = check_bytes(runner, data, step, fully || runner->plan.verifies_all, error);
    tensord_op_free(*op);
    *op = NULL;
    return is_right;
}

bool runner_verify_again(struct runner *runner, uint64_t step, struct error *error)
{
    return runner->plan.maps || check_bytes(runner, slot_of(runner, step), step, true, error);
}
