/* Makes settings from, in rising rank: defaults, RDMA_* variables, the file, its drop-ins, and
 * --set. */
#pragma once

#include "common/error.h"
#include "daemon/settings.h"

#include <stdio.h>

struct config_source {
    const char *file;             /* or NULL */
    const char *const *overrides; /* "SECTION.KEY=VALUE" */
    size_t override_count;
    const char *given_socket;   /* the path of a socket from systemd, which outranks all; or NULL */
    const char *private_folder; /* --private, or NULL; the settings borrow it */
};

/* Free the result with config_free. On failure there is nothing to free, and `error` names the
 * file and line, the override or the variable. A zeroed source gives the defaults. */
bool config_load(const struct config_source *source, struct settings *settings,
                 struct error *error);

/* Gives `next` the current value of each key that only a restart can change, and notes in
 * `awaiting_restart` those that differed. Fails only without memory. */
bool config_keep_restart_keys(struct settings *next, const struct settings *current,
                              struct error *error);

/* Warns of everything that was asked for and is not in force. */
void config_log_ignored(const struct settings *settings);

/* Writes a file that loads as the same settings. */
void config_print(FILE *stream, const struct settings *settings);

/* Writes a file that explains every key, with its default as a comment. */
void config_print_keys(FILE *stream);

/* Frees the contents, and leaves zeros. */
void config_free(struct settings *settings);

/* Refuses a pipe, which would now be empty or would never end. */
bool config_can_be_read_again(const struct config_source *source, struct error *error);
