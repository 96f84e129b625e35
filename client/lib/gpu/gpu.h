/* The GPUs that a client has met, each in the context that its memory belongs to. The library
 * touches no other. Any thread, with no lock. */
#pragma once

#include "client/lib/gpu/driver.h"

#include <bsd/sys/queue.h>
#include <pthread.h>

/* A stream of our own, and the table for its kernel. One copier has it at a time. */
struct gpu_lane {
    void *stream;
    struct gpu_piece *table;
    bool is_pinned;
    uint64_t table_on_gpu; /* 0 until it is known */
    SLIST_ENTRY(gpu_lane) links;
};

#define GPU_TABLE_PIECES ((size_t)1 << 17)

/* See op/proof.h. The client's lock guards it. */
struct gpu_proof {
    uintptr_t memory; /* kept, since freeing would wait for all work on the GPU */
    uint64_t epoch;   /* of the connection that it was tried on */
    int64_t time;
    struct error failure; /* with STATUS_OK if it has passed */
};

struct gpu {
    const struct gpu_driver *driver;
    struct gpu_device device;
    int ordinal;
    struct gpu_proof proof;
    SLIST_ENTRY(gpu) links;

    pthread_mutex_t lock; /* for the idle lanes */
    SLIST_HEAD(, gpu_lane) lanes;

    pthread_mutex_t kernel_lock;
    bool has_kernel;
    struct gpu_kernel kernel;
};

/* All zeros has none. */
struct gpus {
    pthread_mutex_t lock;
    SLIST_HEAD(, gpu) all;
};

void gpus_release(struct gpus *gpus);

/* Remembers the last allocation that it has found, so it must not outlive the caller's hold on that
 * memory. Set `gpus`, and leave the rest zero. */
struct gpu_finder {
    struct gpus *gpus;
    struct gpu *gpu;
    struct gpu_allocation last;
};

/* The GPU that has the bytes from `low` up to `high`, or NULL for the host's memory. */
bool gpu_find(struct gpu_finder *finder, uintptr_t low, uintptr_t high, struct gpu **gpu,
              struct error *error);

static inline bool gpu_enter(const struct gpu *gpu, int *saved, struct error *error)
{
    return gpu->driver->enter(gpu->device.context, saved, error);
}

/* For cleaning up, which a call that fails once must not prevent. False if the context has gone,
 * and with it all that it had. */
bool gpu_enter_to_free(const struct gpu_driver *driver, void *context, int *saved);

/* The rest need the thread to have entered the GPU. */

struct gpu_lane *gpu_take_lane(struct gpu *gpu, struct error *error);
void gpu_return_lane(struct gpu *gpu, struct gpu_lane *lane);

/* Loads the kernel and pins the lane's table, unless that has been done. */
bool gpu_prepare_kernel(struct gpu *gpu, struct gpu_lane *lane, struct error *error);
