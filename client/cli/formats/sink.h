/* Output that appears whole or not at all. A file is written unseen, synced, and then renamed into
 * place; a pipe or a device is written directly. Errors name the path. Main thread only. */
#pragma once

#include "common/error.h"

struct sink;

/* "-" is standard output. From here on, a closed pipe is an error instead of
 * a signal, and a signal that ends the program first removes what is unfinished. */
struct sink *sink_open(const char *path, struct error *error);

/* The same, but whatever has that name is replaced: a link is not followed, nor a device opened. */
struct sink *sink_open_in(const char *folder, const char *name, struct error *error);

/* Whether nothing has its path yet. */
bool sink_is_new_file(const struct sink *sink);

bool sink_write(struct sink *sink, const void *data, uint64_t size, struct error *error);

/* Syncs them all, and only then puts them in place, in order. */
bool sinks_commit(struct sink *const *sinks, size_t count, struct error *error);

/* Removes what was not committed. Accepts NULL. */
void sink_close(struct sink *sink);

/* Makes the folder unless it is there. Until sink_leave_folder, a signal removes a new one again,
 * and so does that call if it is still empty. */
bool sink_enter_folder(const char *path, struct error *error);
void sink_leave_folder(void);
