/* Call sites. Each distinct stack becomes a debug table with one handle, which a connection is sent
 * once, just before its first use. All of these need the client's lock. */
#pragma once

#include "client/lib/tensord.h"
#include "common/ordered.h"

/* What TENSORD_HERE gives. With no file, there is no site. */
struct caller {
    const char *file;
    int line;
    const char *function;
};

/* All zeros is empty. */
struct sites {
    struct table **tables; /* table N is at N - 1 */
    size_t count;
    size_t capacity;
    struct ordered_set stacks; /* tables, by a hash of their frames */
    struct ordered_set scopes; /* each thread's innermost */
};

/* It never fails: without memory, the call has no site. */
struct tensord_site sites_of_caller(tensord_client *client, struct caller caller,
                                    const char *operation);

/* Queues the table, unless the present connection has had it. */
void sites_announce(tensord_client *client, uint32_t number);

void sites_free(struct sites *sites);
