/* Output that appears whole or not at all. A file is written unseen, synced, and then renamed into
 * place; a pipe or a device is written directly. Errors name the path. */
#pragma once

#include "client/files/meter.h"
#include "common/error.h"

#include <bsd/sys/queue.h>
#include <signal.h>

#define WRITE_STEP (8 * MIB)

/* Between these, no handler sees a change half made. */
sigset_t hold_signals(void);
void release_signals(sigset_t before);

struct sink;

/* Files that appear together. A signal handler may read it, so it changes only while this thread's
 * signals are held. */
struct sink_set {
    TAILQ_HEAD(, sink) open;
    const char *new_folder; /* made for these files, and removed again unless they are committed */
    struct meter meter;
};

void sink_set_init(struct sink_set *set, struct meter meter);

/* Makes the folder unless it is there. `path` must outlive the set. */
bool sink_set_make_folder(struct sink_set *set, const char *path, struct error *error);

/* Syncs all of its sinks, and only then puts them in place, in the order of their opening. */
bool sink_set_commit(struct sink_set *set, struct error *error);

/* Removes what was not committed. It is safe in a signal handler. */
void sink_set_abandon(const struct sink_set *set);

/* The same, and closes the sinks. */
void sink_set_release(struct sink_set *set);

/* "-" is standard output. */
struct sink *sink_open(struct sink_set *set, const char *path, struct error *error);

/* The same, but whatever has that name is replaced: a link is not followed, nor a device opened. */
struct sink *sink_open_in(struct sink_set *set, const char *folder, const char *name,
                          struct error *error);

/* Whether nothing has its path yet. */
bool sink_is_new_file(const struct sink *sink);

/* For those who may read it. A pipe or a device stays as it is. */
void sink_make_executable(struct sink *sink);

/* The folder of its file, or NULL for a pipe or a device. */
const char *sink_folder(const struct sink *sink);

bool sink_write(struct sink *sink, const void *data, uint64_t size, struct error *error);

/* Takes it out of its set, and removes it unless it was committed. Accepts NULL. */
void sink_close(struct sink *sink);

/* A file in `folder` to write and read back, which has no name. -1 on failure. */
int scratch_file_open(const char *folder, struct error *error);
