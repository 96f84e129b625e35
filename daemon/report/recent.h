/* The reports that `tensorctl failures` shows. Loop thread only. */
#pragma once

#include "common/ordered.h"
#include "daemon/report/failure.h"
#include "daemon/report/log.h"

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

/* Keeps `report` as text, so that a listing costs the loop only a copy. Returns its number, or 0
 * without memory. */
uint64_t recent_add(struct recent *recent, const struct failure *failure, const json_t *report);

/* Notes how many failures that report now stands for. Does nothing if it is no longer kept. */
void recent_set_count(struct recent *recent, uint64_t number, uint64_t count,
                      const struct log_time *last_time);

/* A JSON array, oldest first, of the reports that `user` may read; all of them for NULL. Each also
 * has "count" and "last_time". */
void recent_print(FILE *stream, struct recent *recent, const char *user);

void recent_clear(struct recent *recent);
