/* A client's shared memory, as this folder keeps account of it. */
#pragma once

#include "daemon/local/client.h"

/* Moved ranges start at a multiple of this, and so every range counts as one. */
#define RANGE_ALIGNMENT 64

struct client_region {
    struct ordered_node in_client; /* by its number, while it is attached */
    LIST_ENTRY(client_region) in_local;
    struct client *owner;
    uint64_t size;
    uint64_t used; /* by the ranges of tensors and receives; overlaps count twice */
    struct memory *memory;
};

static inline struct client_region *region_of_memory(const struct memory *memory)
{
    return memory->owner;
}

static inline struct client_region *region_in_client(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct client_region, in_client);
}

static inline uint64_t range_room(const struct range *range)
{
    return roundup(range->length * range->count, RANGE_ALIGNMENT);
}

/* As memory_open, and charges it to the owner's user, whatever the limits. It takes `fd` only on
 * success. The caller has the one reference to its memory. */
struct client_region *region_new(struct client *owner, int fd, uint64_t size, struct gpu *gpu,
                                 struct error *error);

struct client_region *client_find_region(struct client *client, uint32_t id, struct error *error);

/* Gives the region a number of its owner's, and takes that reference. */
void region_attach(struct client_region *region, uint32_t number);

/* Makes the list hold its memory until local_free_ranges, and sets its `is_on_gpu`. */
void ranges_hold(struct range_list *ranges);

/* compaction.c. Call it when the region may have come to waste memory. */
void compaction_consider(const struct client_region *region, bool is_urgent);
/* Returns whether it has anything to do. */
bool compaction_hurry(struct local *local);
void compaction_forget(struct client *client);
void compaction_continue(evutil_socket_t fd, short what, void *argument);
