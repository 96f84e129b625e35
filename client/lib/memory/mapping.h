/* Publishers' memory, mapped by a reader on their host. A mapping holds a share, so the publisher
 * cannot reuse the memory. One thread at a time. */
#pragma once

#include "client/lib/memory/forks.h"
#include "client/lib/memory/pool.h"
#include "client/lib/socket/connection.h"

/* All zeros but `connection` is empty. */
struct mappings {
    struct connection *connection;
    size_t count;                      /* of those that are mapped here */
    SLIST_HEAD(, mapping) in_children; /* unmapped here, but forked children may still read them */
    struct child_watch children;
};

/* Maps the descriptors that came with `done`, the answer to request `id`, and describes them in
 * `result`. The block has no reference yet. */
tensord_block *mapping_open(struct mappings *mappings, uint64_t id, const Pb__Done *done,
                            struct tensord_result *result, struct error *error);

/* Unmaps. The daemon is told that the reader is done once no forked child has the mapping. */
void mapping_free(struct mappings *mappings, tensord_block *block);

/* Tells it so for the mappings whose children have ended, or with `all` for every one. */
void mappings_collect(struct mappings *mappings, bool all);
