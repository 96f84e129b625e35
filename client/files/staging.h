/* A folder of files that appear only once all are whole. They are written into a hidden folder that
 * holds no link, which then becomes the target, or gives its files to a target that exists. */
#pragma once

#include "client/files/listing.h"
#include "client/files/meter.h"

#include <signal.h>

/* All zeros holds nothing. Release it whatever the result. */
struct staging {
    const struct listing *listing;
    const char *target;
    char *path;
    bool is_inside_target;
    int fd;
    volatile sig_atomic_t exists;
    volatile sig_atomic_t made; /* entries */
    int file;                   /* the last of those, while it is written; or -1 */
};

/* Fails if anything in the target is in the way. Both arguments must outlive the staging. */
bool staging_open(struct staging *staging, const char *target, const struct listing *listing,
                  struct error *error);

/* Makes the listing's next entry, to which staging_write then adds. */
bool staging_make_next(struct staging *staging, struct error *error);
bool staging_write(struct staging *staging, struct bytes data, struct meter *meter,
                   struct error *error);

bool staging_commit(struct staging *staging, struct error *error);

/* Removes what was not committed. It is safe in a signal handler. */
void staging_abandon(const struct staging *staging);

void staging_release(struct staging *staging);
