/* Moves tensors out of the mostly empty regions of clients that have gone, so that a few small
 * tensors do not hold gigabytes. Punching holes would not do: a registration keeps the old pages.
 *
 * A worker copies a batch into a new region, and the publications then change their ranges. A read
 * in flight keeps the old ranges, and so the old region, until it ends. */
#include "daemon/local/region.h"
#include "daemon/report/log.h"
#include "daemon/transport/content.h"

#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define WASTE_ALLOWED (64 * KIB)
/* A region that readers are emptying will probably soon go by itself. */
#define PATIENCE SECOND

#define BATCH_TENSORS 1024
#define BATCH_RANGES 4096
#define BATCH_BYTES (256 * MIB)

struct tensor_move {
    uint64_t birth;
    struct range_list *from;
    struct range_list *to; /* a range that moves has no memory until the copy is done */
};

struct move_batch {
    struct job job;
    struct client *client;
    struct memory *memory;
    int failure; /* an errno */
    uint64_t size;
    size_t count;
    struct tensor_move moves[BATCH_TENSORS];
};

static bool is_wasteful(const struct client_region *region)
{
    return region->memory->kind == MEMORY_MEMFD && region->size > WASTE_ALLOWED &&
           (region->size - WASTE_ALLOWED) / 2 > region->used;
}

static void schedule(struct local *local, int64_t delay)
{
    struct timeval time = timeval_of(delay);
    if (!local->is_compacting && (!delay || !evtimer_pending(local->compaction_timer, NULL)))
        evtimer_add(local->compaction_timer, &time);
}

void compaction_consider(const struct client_region *region, bool is_urgent)
{
    struct client *owner = region->owner;
    if (owner->is_connected || !region->used || !is_wasteful(region))
        return;
    if (!owner->wants_compaction && !owner->is_being_compacted)
        TAILQ_INSERT_TAIL(&owner->local->wasteful, owner, in_wasteful);
    owner->wants_compaction = true;
    schedule(owner->local, is_urgent ? 0 : PATIENCE);
}

bool compaction_hurry(struct local *local)
{
    if (!TAILQ_EMPTY(&local->wasteful))
        schedule(local, 0);
    return local->is_compacting || !TAILQ_EMPTY(&local->wasteful);
}

void compaction_forget(struct client *client)
{
    if (client->wants_compaction || client->is_being_compacted)
        TAILQ_REMOVE(&client->local->wasteful, client, in_wasteful);
    client->wants_compaction = client->is_being_compacted = false;
}

static bool must_move(const struct range *range)
{
    return is_wasteful(region_of_memory(range->memory));
}

static void plan_move(struct move_batch *batch, uint64_t birth, const struct range_list *ranges)
{
    size_t indexes = 0;
    bool any_moves = false;
    for (const struct range *range = ranges->ranges; range < ranges->ranges + ranges->count;
         range++) {
        any_moves |= must_move(range);
        indexes += range->indexes && !must_move(range) ? range->count : 0;
    }
    struct error ignored;
    struct range_list *from = any_moves ? range_list_copy(ranges, &ignored) : NULL;
    struct range_list *to = from ? range_list_new(ranges->count, indexes, &ignored) : NULL;
    if (!to) {
        free(from);
        return;
    }
    for (const struct range *range = from->ranges; range < from->ranges + from->count; range++) {
        struct range moved = {
            .offset = batch->size, .length = range->length * range->count, .count = 1};
        range_list_add(to, must_move(range) ? &moved : range, UINT64_MAX, &ignored);
        batch->size += must_move(range) ? range_room(range) : 0;
        memory_ref(range->memory);
    }
    batch->moves[batch->count++] = (struct tensor_move){birth, from, to};
}

/* False once it has come to the end of the client's tensors. */
static bool plan_batch(struct move_batch *batch)
{
    struct client *client = batch->client;
    size_t ranges_seen = 0;
    for (int seen = 0;
         seen < BATCH_TENSORS && ranges_seen < BATCH_RANGES && batch->size < BATCH_BYTES; seen++) {
        const struct range_list *ranges;
        if (!rendezvous_next_tensor(&client->caller, &client->compacted_until, &ranges))
            return false;
        if (ranges) {
            plan_move(batch, client->compacted_until, ranges);
            ranges_seen += ranges->count;
        }
    }
    return true;
}

static void copy_batch(struct job *job)
{
    struct move_batch *batch = CONTAINER_OF(job, struct move_batch, job);
    batch->failure = posix_fallocate(batch->memory->fd, 0, (off_t)batch->size);
    for (size_t i = 0; i < batch->count && !batch->failure; i++) {
        struct range_walk from = {.layout = batch->moves[i].from};
        const struct range_list *to = batch->moves[i].to;
        for (const struct range *range = to->ranges; range < to->ranges + to->count; range++)
            if (!range->memory)
                content_gather(&from, range->start, batch->memory->base + range->offset,
                               range->length);
    }
}

static void finish_move(struct move_batch *batch, struct tensor_move *move)
{
    struct local *local = batch->client->local;
    if (batch->memory && !batch->failure) {
        for (struct range *range = move->to->ranges; range < move->to->ranges + move->to->count;
             range++) {
            if (!range->memory) {
                range->memory = batch->memory;
                local->services.context->counters.compacted_bytes += range->length;
            }
        }
        ranges_hold(move->to);
        rendezvous_move_tensor(local->services.rv, &batch->client->caller, move->birth, move->to);
    } else {
        free(move->to);
    }
    for (size_t i = 0; i < move->from->count; i++)
        memory_unref(move->from->ranges[i].memory);
    free(move->from);
}

static void finish_batch(struct job *job)
{
    struct move_batch *batch = CONTAINER_OF(job, struct move_batch, job);
    struct local *local = batch->client->local;
    for (size_t i = 0; i < batch->count; i++)
        finish_move(batch, &batch->moves[i]);
    if (batch->failure) {
        log_warning("cannot move tensors out of a mostly empty region of %s: %s",
                    batch->client->process, strerror(batch->failure));
        compaction_forget(batch->client);
    }
    if (batch->memory)
        memory_unref(batch->memory);
    caller_unref(&batch->client->caller);
    free(batch);
    local->is_compacting = false;
    /* A pass frees ranges, and so asks for another pass over its client. That one can wait. */
    const struct client *next = TAILQ_FIRST(&local->wasteful);
    if (next)
        schedule(local, next->is_being_compacted || TAILQ_NEXT(next, in_wasteful) ? 0 : PATIENCE);
}

static bool make_region(struct move_batch *batch)
{
    struct error ignored;
    const struct client_region *region = NULL;
    int fd = memfd_create("tensord-compacted", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && ftruncate(fd, (off_t)batch->size) == 0 &&
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        region = region_new(batch->client, fd, batch->size, NULL, &ignored);
    if (region) {
        batch->memory = region->memory;
        return true;
    }
    batch->failure = errno ? errno : ENOMEM;
    if (fd >= 0)
        close(fd);
    return false;
}

void compaction_continue(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct local *local = argument;
    struct client *client = TAILQ_FIRST(&local->wasteful);
    struct move_batch *batch =
        client && !local->is_stopping && !local->is_paused ? calloc(1, sizeof(*batch)) : NULL;
    if (!batch)
        return;
    if (!client->is_being_compacted) {
        client->is_being_compacted = true;
        client->wants_compaction = false;
        client->compacted_until = 0;
    }
    batch->job = (struct job){.run = copy_batch, .finish = finish_batch};
    batch->client = client;
    client->caller.references++;
    local->is_compacting = true;
    bool has_more = plan_batch(batch);

    TAILQ_REMOVE(&local->wasteful, client, in_wasteful);
    client->is_being_compacted = has_more;
    if (has_more || client->wants_compaction)
        TAILQ_INSERT_TAIL(&local->wasteful, client, in_wasteful);
    if (batch->count && make_region(batch))
        workers_submit(local->services.context->workers, QUEUE_COMPUTE, &batch->job);
    else
        finish_batch(&batch->job);
}
