/* Which of this host's rails would serve a GPU: those that share the longest PCI path with it. */
#pragma once

#include "daemon/transport/gpu.h"
#include "daemon/transport/verbs/survey.h"

#define PCI_FOLDER "/sys/bus/pci/devices"

/* A copy of the rails in use, for a worker. */
struct gpu_rails {
    size_t count;
    struct gpu_rail {
        struct rail rail;
        struct device *device;           /* a reference */
        char folder[IBV_SYSFS_PATH_MAX]; /* the adapter's, in sysfs */
    } items[RAILS_MAX];
};

/* Loop thread only. */
void gpu_rails_take(struct gpu_rails *rails, struct rdma *rdma);
void gpu_rails_release(struct gpu_rails *rails);

struct nearest_rails {
    rail_set rails; /* empty if only the CPU joins the GPU to any */
    bool is_guess;  /* sysfs does not show their places or the GPU's, so only a proof can tell */
};

/* It reads sysfs, so it is for a worker. */
struct nearest_rails gpu_rails_nearest(const struct gpu_rails *rails, const char *pci_folder,
                                       const struct pci_address *gpu);
