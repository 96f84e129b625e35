/* The reports that `tensorctl failures` shows. Loop thread only. */
#pragma once

#include "common/ordered.h"
#include "daemon/report/failure.h"

#include <jansson.h>

/* A report's owners are its reader and its producer. Their share is limited, so that one job's
 * failures do not push out everybody's. */
#define RECENT_MAX 512
#define RECENT_BYTES_MAX (4 * MIB)
#define RECENT_PER_OWNER 100
#define RECENT_BYTES_PER_OWNER MIB

/* All zeros is an empty one. */
struct recent {
    struct ordered_set reports; /* by number */
    uint64_t last_number;
    size_t count;
    size_t bytes;
};

/* Keeps a reference to `report`, whose encoding takes about `size` bytes. Returns its number. */
uint64_t recent_add(struct recent *recent, const struct failure *failure, json_t *report,
                    size_t size);

/* The report with that number, or NULL if it is no longer kept. */
json_t *recent_find(struct recent *recent, uint64_t number);

/* A new array, oldest first, of the reports that `user` may read; all of them for NULL. */
json_t *recent_list(struct recent *recent, const char *user);

void recent_clear(struct recent *recent);
