/* The checks of this host's GPUs, which are found in sysfs, without their driver. */
#pragma once

#include "daemon/transport/verbs/gpu_rails.h"

#include <jansson.h>

#define GPUS_SHOWN 64

struct gpu_findings {
    struct gpu_rails rails;
    rail_set able; /* to register a dma-buf */
    size_t count;
    struct found_gpu {
        struct pci_address address;
        struct nearest_rails nearest;
    } gpus[GPUS_SHOWN];
};

/* Adds the GPUs of that folder to those that are there, and gives each its nearest rails. */
void gpus_find(struct gpu_findings *findings, const char *pci_folder);

/* One for each GPU, which also has "gpu", "adapters" and "path": "direct", "unproven" or "staged".
 */
void check_gpus(const struct gpu_findings *findings, const struct context *context, json_t *checks);

/* Does both, the first on a worker. `done` follows unless it is cancelled. NULL without memory. */
struct gpu_check *gpu_check_start(struct rdma *rdma, json_t *checks, void (*done)(void *owner),
                                  void *owner);
/* Accepts NULL. */
void gpu_check_cancel(struct gpu_check *check);
