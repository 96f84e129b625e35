/* An archive is read from its end, which a pipe does not allow. This needs only libc. */
#pragma once

#include "common/error.h"

#define SPOOL_SIZE_MAX (4 * GIB)

/* A new descriptor for what `fd` holds: a duplicate for a regular file, and otherwise a memfd with
 * all that can be read from it, which may block. The caller closes both. -1 on failure. */
int archive_spool(int fd, struct error *error);
