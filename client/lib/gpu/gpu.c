#include "client/lib/gpu/gpu.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#define TABLE_BYTES (GPU_TABLE_PIECES * sizeof(struct gpu_piece))
#define ENTER_TRIES 8

bool gpu_enter_to_free(const struct gpu_driver *driver, void *context, int *saved)
{
    struct error ignored;
    for (int i = 0; i < ENTER_TRIES; i++)
        if (driver->enter(context, saved, &ignored))
            return true;
    return false;
}

static void free_in_context(struct gpu *gpu)
{
    const struct gpu_driver *driver = gpu->driver;
    struct gpu_lane *lane;
    int saved;
    if (!gpu_enter_to_free(driver, gpu->device.context, &saved))
        return;
    SLIST_FOREACH (lane, &gpu->lanes, links) {
        driver->free_stream(lane->stream);
        if (lane->is_pinned)
            driver->unpin(lane->table);
    }
    if (gpu->has_kernel)
        driver->unload_kernel(&gpu->kernel);
    if (gpu->proof.memory)
        driver->free(gpu->proof.memory);
    driver->leave(saved);
}

void gpus_release(struct gpus *gpus)
{
    for (struct gpu *gpu; (gpu = SLIST_FIRST(&gpus->all));) {
        SLIST_REMOVE_HEAD(&gpus->all, links);
        free_in_context(gpu);
        for (struct gpu_lane *lane; (lane = SLIST_FIRST(&gpu->lanes));) {
            SLIST_REMOVE_HEAD(&gpu->lanes, links);
            munmap(lane->table, TABLE_BYTES);
            free(lane);
        }
        gpu->driver->close(&gpu->device);
        free(gpu);
    }
}

static struct gpu *find_or_open(struct gpus *gpus, const struct gpu_driver *driver,
                                const struct gpu_allocation *allocation, struct error *error)
{
    struct gpu *gpu;
    SLIST_FOREACH (gpu, &gpus->all, links)
        if (allocation->context
                ? gpu->device.context == allocation->context
                : gpu->ordinal == allocation->ordinal && gpu->device.has_retained_context)
            return gpu;
    if (!(gpu = malloc(sizeof(*gpu)))) {
        error_no_memory(error);
        return NULL;
    }
    *gpu = (struct gpu){.driver = driver,
                        .ordinal = allocation->ordinal,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .kernel_lock = PTHREAD_MUTEX_INITIALIZER};
    if (!driver->open(allocation, &gpu->device, error)) {
        free(gpu);
        return NULL;
    }
    /* Memory without a context has the primary one, which other memory may have brought. */
    struct gpu *known;
    SLIST_FOREACH (known, &gpus->all, links) {
        if (known->device.context == gpu->device.context) {
            known->device.has_retained_context = true;
            free(gpu);
            return known;
        }
    }
    SLIST_INSERT_HEAD(&gpus->all, gpu, links);
    return gpu;
}

static bool holds(const struct gpu_allocation *allocation, uintptr_t address)
{
    return allocation->is_on_gpu && address - allocation->start < allocation->size;
}

/* A kernel that passed the end would end all the process's work on the GPU. */
static bool check_end(const struct gpu_finder *finder, uintptr_t low, uintptr_t high,
                      struct error *error)
{
    const struct gpu_allocation *first = &finder->last;
    struct gpu_allocation last;
    if (first->context && holds(first, high - 1))
        return true;
    /* Memory without a context is mapped piece by piece, perhaps not up to its reserved end. */
    if (!finder->gpu->driver->locate(high - 1, &last, error))
        return false;
    return (last.is_on_gpu && !first->context && !last.context && last.ordinal == first->ordinal) ||
           error_set(error, STATUS_OUT_OF_RANGE,
                     "the %" PRIuPTR " bytes at %#" PRIxPTR " go past the end of their GPU memory",
                     high - low, low);
}

bool gpu_find(struct gpu_finder *finder, uintptr_t low, uintptr_t high, struct gpu **gpu,
              struct error *error)
{
    *gpu = NULL;
    if (!finder->gpu || !holds(&finder->last, low)) {
        const struct gpu_driver *driver = cuda_driver(error);
        struct gpu_allocation allocation;
        if (!driver || !driver->locate(low, &allocation, error))
            return false;
        if (!allocation.is_on_gpu)
            return true;
        pthread_mutex_lock(&finder->gpus->lock);
        finder->gpu = find_or_open(finder->gpus, driver, &allocation, error);
        pthread_mutex_unlock(&finder->gpus->lock);
        finder->last = allocation;
    }
    *gpu = finder->gpu;
    return *gpu && check_end(finder, low, high, error);
}

struct gpu_lane *gpu_take_lane(struct gpu *gpu, struct error *error)
{
    pthread_mutex_lock(&gpu->lock);
    struct gpu_lane *lane = SLIST_FIRST(&gpu->lanes);
    if (lane)
        SLIST_REMOVE_HEAD(&gpu->lanes, links);
    pthread_mutex_unlock(&gpu->lock);
    if (lane)
        return lane;
    lane = calloc(1, sizeof(*lane));
    void *table =
        mmap(NULL, TABLE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!lane || table == MAP_FAILED) {
        error_no_memory(error);
    } else if (gpu->driver->new_stream(&lane->stream, error)) {
        /* After a fork, our next write would go to a copy that the GPU does not see. */
        madvise(table, TABLE_BYTES, MADV_DONTFORK);
        lane->table = table;
        return lane;
    }
    if (table != MAP_FAILED)
        munmap(table, TABLE_BYTES);
    free(lane);
    return NULL;
}

void gpu_return_lane(struct gpu *gpu, struct gpu_lane *lane)
{
    pthread_mutex_lock(&gpu->lock);
    SLIST_INSERT_HEAD(&gpu->lanes, lane, links);
    pthread_mutex_unlock(&gpu->lock);
}

bool gpu_prepare_kernel(struct gpu *gpu, struct gpu_lane *lane, struct error *error)
{
    const struct gpu_driver *driver = gpu->driver;
    pthread_mutex_lock(&gpu->kernel_lock);
    bool has_kernel = gpu->has_kernel = gpu->has_kernel || driver->load_kernel(&gpu->kernel, error);
    pthread_mutex_unlock(&gpu->kernel_lock);
    if (!has_kernel || lane->table_on_gpu)
        return has_kernel;
    /* It stays pinned whatever fails next, since unpinning may wait for all work on the GPU. */
    lane->is_pinned = lane->is_pinned || driver->pin(lane->table, TABLE_BYTES, error);
    if (lane->is_pinned && driver->pinned_address(lane->table, &lane->table_on_gpu, error))
        return true;
    lane->table_on_gpu = 0;
    return false;
}
