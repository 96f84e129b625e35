/* All that the library asks of a GPU's driver. Any thread, with no lock.
 *
 * Handles are the driver's own. Whatever lies between `enter` and `leave` here needs the thread to
 * have entered a context. */
#pragma once

#include "common/error.h"

/* The allocation that an address lies in. */
struct gpu_allocation {
    bool is_on_gpu; /* otherwise the rest is not set */
    bool is_managed;
    int ordinal;
    void *context;   /* NULL if it belongs to none */
    uintptr_t start; /* of the reserved addresses, which need not all have memory */
    uint64_t size;
    uint64_t id; /* of the memory at this address, never used again */
};

struct gpu_device {
    void *context;
    int handle;
    bool has_retained_context;
    bool can_export; /* and make an adapter's writes visible */
    bool needs_flush;
    char pci_address[32];
};

/* An entry of the table that `launch` works through. */
struct gpu_piece {
    uint64_t to;
    uint64_t from;
    uint64_t bytes;
};

struct gpu_kernel {
    void *module;
    void *function;
};

struct gpu_driver {
    bool (*locate)(uintptr_t address, struct gpu_allocation *allocation, struct error *error);
    bool (*open)(const struct gpu_allocation *allocation, struct gpu_device *device,
                 struct error *error);
    void (*close)(const struct gpu_device *device);

    /* *context is NULL for a default stream, which means one in each context. */
    bool (*context_of_stream)(void *stream, void **context, struct error *error);

    /* `leave` restores what the thread had before, from `saved`. */
    bool (*enter)(void *context, int *saved, struct error *error);

    /* An event that passes with the work that one of the caller's streams has now. */
    bool (*mark)(void *stream, void **event, struct error *error);
    bool (*check_mark)(void *event, bool waits, bool *has_passed, struct error *error);
    void (*free_mark)(void *event);

    /* `unpin` may wait for all work on the GPU. */
    bool (*pin)(void *base, size_t size, struct error *error);
    bool (*pinned_address)(void *base, uint64_t *on_gpu, struct error *error);
    void (*unpin)(void *base);

    /* A stream of our own, which waits for no other. After `drain`, nothing of it runs any more,
     * even if that fails. */
    bool (*new_stream)(void **stream, struct error *error);
    bool (*copy)(void *stream, struct gpu_piece piece, struct error *error);
    bool (*load_kernel)(struct gpu_kernel *kernel, struct error *error);
    bool (*launch)(void *stream, const struct gpu_kernel *kernel, uint64_t table, uint64_t count,
                   struct error *error);
    bool (*drain)(void *stream, struct error *error);
    void (*unload_kernel)(const struct gpu_kernel *kernel);
    void (*free_stream)(void *stream);

    /* For adapters. An extent is the memory around an address that has one id. */
    bool (*allocate)(size_t size, uintptr_t *address, struct error *error);
    void (*free)(uintptr_t address);
    bool (*find_extent)(uintptr_t address, uintptr_t *start, size_t *size, struct error *error);
    bool (*export_pages)(uintptr_t start, size_t size, int *fd, struct error *error);
    bool (*flush)(struct error *error);

    void (*leave)(int saved);
};

/* Loads libcuda.so.1 at the first call. It never initialises CUDA: whoever has an address in a GPU
 * has done that, and a process that has could not use CUDA in its forked children. */
const struct gpu_driver *cuda_driver(struct error *error);
