/* The file in memory that carries a daemon's state to the next program (proto/saved.proto). */
#pragma once

#include "common/arena.h"
#include "common/byte_queue.h"
#include "common/error.h"
#include "proto/saved.pb-c.h"

/* The version that this program writes. It reads every version up to that. */
#define STATE_VERSION 1

/* Start from zeros, with `fd` set. */
struct state_file {
    int fd;
    uint64_t size; /* written or read so far */
    struct byte_queue buffer;
    int failure; /* the errno of a write */
};

/* `file` is a struct state_file. Flush after the last record. */
bool state_file_put(void *file, const Pb__SavedRecord *record);
bool state_file_flush(struct state_file *file);

/* The next record, in `arena`. NULL if there is none, or if it is damaged. */
const Pb__SavedRecord *state_file_get(struct state_file *file, struct arena *arena,
                                      struct error *error);

void state_file_close(struct state_file *file);
