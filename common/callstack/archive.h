/* Takes the debug records out of a PyTorch archive, and reads nothing else: its weights may be of
 * any size. The archive is not trusted, and may change while it is read. */
#pragma once

#include "common/callstack/records.h"

#define ARCHIVE_ENTRIES_MAX 200000
#define ARCHIVE_DIRECTORY_MAX (32 * MIB)

/* Both append to `records`, which the caller releases whatever the result. */
bool archive_read_bytes(struct bytes archive, struct records *records, struct error *error);

/* Refuses what is not a regular file; see spool.h. Leaves `fd` open, and its offset alone. */
bool archive_read_file(int fd, struct records *records, struct error *error);
