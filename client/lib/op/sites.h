/* Call sites. Each distinct stack becomes a debug table with one handle, which a connection is sent
 * once, just before its first use. One thread at a time. */
#pragma once

#include "client/lib/socket/connection.h"
#include "common/ordered.h"

/* What TENSORD_HERE gives. With no file, there is no site. */
struct source_line {
    const char *file;
    int line;
    const char *function;
};

/* All zeros is empty. */
struct sites {
    struct site_table **tables; /* table N is at N - 1 */
    size_t count;
    size_t capacity;
    struct ordered_set stacks; /* tables, by a hash of their frames */
    struct ordered_set scopes; /* each thread's innermost */
};

/* It never fails: without memory, the call has no site. */
struct tensord_site sites_of_caller(struct sites *sites, struct source_line caller,
                                    const char *operation);

bool sites_intern(struct sites *sites, const struct tensord_frame *frames, size_t count,
                  struct tensord_site *site, struct error *error);

bool sites_push_scope(struct sites *sites, struct source_line caller, const char *name,
                      const char *kind, struct error *error);
void sites_pop_scope(struct sites *sites);

/* The number of a new table, which takes over `fd`, or 0. The caller sends it on connection
 * `epoch`. */
uint32_t sites_add_archive(struct sites *sites, int fd, uint64_t epoch, struct error *error);
void sites_drop_archive(struct sites *sites, uint32_t number);

/* Queues the table, unless the present connection has had it. */
void sites_announce(struct sites *sites, struct connection *connection, uint32_t number);

void sites_free(struct sites *sites);
