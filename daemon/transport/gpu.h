/* A GPU as one client has named it, and the rails that have passed that client's proof of it. The
 * daemon knows no more of a GPU. Loop thread only. */
#pragma once

#include "common/error.h"
#include "daemon/context.h"
#include "daemon/transport/verbs/rail.h"

struct pci_address {
    char text[20]; /* as sysfs spells it */
};

struct gpu {
    struct pci_address address;
    size_t proven_count;
    struct rail_name proven[RAILS_MAX];
    bool is_proving;
    char failure[256]; /* of the latest proof; empty if it has not failed on any rail */
    LIST_ENTRY(gpu) in_context;
    LIST_ENTRY(gpu) in_client;
};

bool pci_address_parse(struct bytes text, struct pci_address *address, struct error *error);

/* NULL without memory. It must outlive the references to its memories. */
struct gpu *gpu_new(struct context *context, const struct pci_address *address);
void gpu_free(struct gpu *gpu);

bool gpu_is_proven_on(const struct gpu *gpu, const struct rail *rail);
void gpu_note_failure(struct gpu *gpu, const char *why);
