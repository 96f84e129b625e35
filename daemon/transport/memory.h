/* A client's shared memory, as transports see it. The `memory` of a range points to one.
 * Loop thread only, but any thread may use the fields that never change while a reference lasts. */
#pragma once

#include "common/error.h"
#include "daemon/context.h"
#include "daemon/workers.h"

/* As Attach.kind in proto/local.proto. */
enum memory_kind {
    MEMORY_MEMFD,
    MEMORY_DMA_BUF, /* a list with such memory has `is_on_gpu`, and only RDMA takes it */
};

/* A device's hold on the memory. A transport makes it on first use. */
struct registration {
    /* Called once the last reference is gone, before the memory is unmapped. */
    void (*undo)(struct registration *registration);    /* on a worker */
    void (*destroy)(struct registration *registration); /* afterwards, on the loop */
};

struct memory {
    enum memory_kind kind;
    int fd;
    uint64_t size;
    uint8_t *base;                     /* NULL for a dma-buf */
    struct gpu *gpu;                   /* of a dma-buf; otherwise NULL */
    struct registration *registration; /* NULL until a transport sets it */
    uint64_t node;                     /* its NUMA node as a bit; 0 until a transport asks */
    char *only_rail;                   /* "DEVICE:PORT", as in common/rail_region.h; or NULL */

    struct context *context;
    size_t references;
    void (*on_unused)(void *owner);
    void *owner;
    struct job teardown;
};

/* The size of a descriptor that is fit for use: not empty, and if a memfd, sealed against
 * shrinking. */
bool memory_measure(int fd, enum memory_kind kind, uint64_t *size, struct error *error);

/* Maps a measured memfd, or with a `gpu` holds a dma-buf. It takes `fd` only on success.
 * `on_unused`, which may be NULL, is called with the last unref. */
struct memory *memory_open(struct context *context, int fd, uint64_t size, struct gpu *gpu,
                           void (*on_unused)(void *owner), void *owner, struct error *error);

struct memory *memory_ref(struct memory *memory);
void memory_unref(struct memory *memory);
