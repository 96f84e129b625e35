#include "client/lib/memory/memory.h"

#include <stdlib.h>
#include <unistd.h>

#define IDLE_SHARE_OF_HOST 8
#define IDLE_AGE_MAX (60 * SECOND)
#define CHILD_CHECK_INTERVAL (100 * MILLISECOND)
#define GUESS_ALLOWANCE (32 * MIB)

void memory_init(struct memory *memory, struct connection *connection, uint64_t idle_limit)
{
    *memory = (struct memory){
        .connection = connection,
        .mappings.connection = connection,
        .idle_limit = idle_limit ? idle_limit : pages_physical_bytes() / IDLE_SHARE_OF_HOST,
    };
    memory->on_gpu.whole =
        (tensord_block){memory, &memory->on_gpu, .references = 1, .kind = BLOCK_WHOLE};
    TAILQ_INIT(&memory->idle);
}

void memory_release(struct memory *memory)
{
    unpinner_wait(&memory->unpinner);
    gpus_release(&memory->gpus);
    child_watch_release(&memory->mappings.children);
}

static struct pool *pool_of(const struct region *region)
{
    return memory_pool(region->whole.memory, region->is_for_gpu);
}

/* tensord_memory_info tells only of the host's memory. */
static void count_region(const struct region *region, int change)
{
    struct tensord_memory_info *info = &region->whole.memory->info;
    info->regions += change;
    info->region_bytes += change * region->pages.size;
}

struct region *region_new(struct memory *memory, int fd, struct pages pages, bool owns_mapping,
                          struct error *error)
{
    struct region *region = malloc(sizeof(*region));
    if (!region) {
        close(fd);
        if (owns_mapping)
            pages_unmap(pages);
        error_no_memory(error);
        return NULL;
    }
    *region = (struct region){
        .whole = {memory, region, pages.base, pages.size, .kind = BLOCK_WHOLE},
        .pages = pages,
        .fd = fd,
        .number = ++memory->last_number,
        .owns_mapping = owns_mapping,
    };
    count_region(region, +1);
    block_ref(&region->whole);
    return region;
}

struct region *region_of_gpu(struct memory *memory, int fd, struct pages addresses, struct gpu *gpu,
                             struct error *error)
{
    struct region *region = region_new(memory, fd, addresses, false, error);
    if (region) {
        count_region(region, -1);
        region->gpu = gpu;
    }
    return region;
}

static void region_free(struct region *region)
{
    struct memory *memory = region->whole.memory;
    if (region->place == REGION_POOLED)
        pool_remove(pool_of(region), region);
    else if (region->place == REGION_ATTACHED)
        pool_unindex(&memory->pool, &region->whole);
    if (connection_is(memory->connection, region->epoch)) {
        Pb__Detach detach = PB__DETACH__INIT;
        detach.region = region->number;
        Pb__Request request = REQUEST(DETACH, .detach = &detach);
        connection_tell(memory->connection, &request, -1);
    }
    if (!region->gpu)
        count_region(region, -1);
    if (region->pin.gpu)
        unpinner_add(&memory->unpinner, &region->pin, region->pages);
    else if (region->owns_mapping)
        pages_unmap(region->pages);
    close(region->fd);
    tensord_error_free(region->refusal);
    free(region);
}

static void set_idle(struct memory *memory, struct region *region, bool is_idle)
{
    if (region->is_idle == is_idle)
        return;
    region->is_idle = is_idle;
    if (is_idle) {
        region->idle_since = monotonic_now();
        memory->idle_bytes += region->pages.size;
        TAILQ_INSERT_TAIL(&memory->idle, region, idle_links);
    } else {
        memory->idle_bytes -= region->pages.size;
        TAILQ_REMOVE(&memory->idle, region, idle_links);
    }
}

static void trim_to(struct memory *memory, uint64_t limit)
{
    struct region *region;
    struct region *next;
    int64_t now = TAILQ_EMPTY(&memory->idle) ? 0 : monotonic_now();
    TAILQ_FOREACH_SAFE (region, &memory->idle, idle_links, next) {
        if (memory->idle_bytes <= limit && now - region->idle_since < IDLE_AGE_MAX)
            return;
        set_idle(memory, region, false);
        region_free(region);
    }
}

void memory_tidy(struct memory *memory)
{
    trim_to(memory, memory->idle_limit);
    mappings_collect(&memory->mappings, memory->is_closed);
}

int64_t memory_next_tidy(const struct memory *memory)
{
    const struct region *oldest = TAILQ_FIRST(&memory->idle);
    if (!SLIST_EMPTY(&memory->mappings.in_children))
        return monotonic_now() + CHILD_CHECK_INTERVAL;
    return oldest ? oldest->idle_since + IDLE_AGE_MAX : TENSORD_FOREVER;
}

void memory_trim(struct memory *memory)
{
    trim_to(memory, 0);
}

void memory_close(struct memory *memory)
{
    memory->is_closed = true;
    memory->idle_limit = 0;
    memory_tidy(memory);
}

tensord_block *block_ref(tensord_block *block)
{
    if (block->references++ == 0)
        block->memory->blocks++;
    return block;
}

static void give_back(struct memory *memory, tensord_block *block)
{
    /* A child that was forked meanwhile may still read it, and never says when it has finished. */
    if (block->forks != forks_count())
        memory_retire(block->region);
    memory_set_guess(block, false);
    memory->info.used_bytes -= block->size;
    pool_give_back(pool_of(block->region), block);
}

void block_unref(tensord_block *block)
{
    if (!block || --block->references)
        return;
    struct memory *memory = block->memory;
    struct region *region = block->region;
    memory->blocks--;
    if (block->kind == BLOCK_MAPPED) {
        mapping_free(&memory->mappings, block);
        memory_tidy(memory);
        return;
    }
    if (block->kind == BLOCK_CARVED)
        give_back(memory, block);
    if (region->carved || region->whole.references)
        return;
    if (region->place != REGION_POOLED || region->is_retired) {
        region_free(region);
    } else {
        set_idle(memory, region, true);
        trim_to(memory, memory->idle_limit);
    }
}

void memory_retire(struct region *region)
{
    if (region->place == REGION_POOLED)
        pool_retire(pool_of(region), region);
}

void memory_shrink(tensord_block *block, size_t size)
{
    memory_set_guess(block, false);
    block->memory->info.used_bytes -= block->size - size;
    pool_shrink(pool_of(block->region), block, size);
}

static tensord_block *take(struct memory *memory, size_t size, bool for_gpu, struct region *region)
{
    tensord_block *block = pool_take(memory_pool(memory, for_gpu), size, region);
    if (!block)
        return NULL;
    block->forks = forks_count();
    block->is_private = true;
    set_idle(memory, block->region, false);
    memory->info.used_bytes += size;
    return block_ref(block);
}

tensord_block *memory_take(struct memory *memory, size_t size, bool for_gpu)
{
    return take(memory, size, for_gpu, NULL);
}

tensord_block *memory_add(struct region *region, size_t size, bool for_gpu, struct error *error)
{
    struct memory *memory = region->whole.memory;
    region->is_for_gpu = for_gpu;
    if (!pool_add(pool_of(region), region, size)) {
        error_no_memory(error);
        return NULL;
    }
    region->place = REGION_POOLED;
    memory->info.regions_made += !region->refusal;
    tensord_block *block = take(memory, size, for_gpu, region);
    if (region->refusal)
        memory_retire(region);
    return block;
}

bool memory_may_guess(const struct memory *memory, uint64_t size)
{
    uint64_t in_use = memory->info.used_bytes - memory->guessed_bytes;
    return memory->guessed_bytes + size <= GUESS_ALLOWANCE + in_use;
}

void memory_set_guess(tensord_block *block, bool is_guess)
{
    if (block->is_guess != is_guess)
        block->memory->guessed_bytes += is_guess ? block->size : -block->size;
    block->is_guess = is_guess;
}

tensord_block *memory_block_at(struct memory *memory, uintptr_t address, uint64_t size)
{
    tensord_block *block = pool_find(&memory->pool, address, size);
    return block ? block : pool_find(&memory->gpu_pool, address, size);
}

bool memory_find(struct memory *memory, const struct span *span, tensord_block **block,
                 struct error *error)
{
    if (!span->range->base)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the address of the data is NULL");
    *block = memory_block_at(memory, span->low, 1);
    return !*block || span->high - (uintptr_t)(*block)->data <= (*block)->size ||
           error_set(error, STATUS_OUT_OF_RANGE,
                     "a range goes past the end of its block of %zu bytes", (*block)->size);
}
