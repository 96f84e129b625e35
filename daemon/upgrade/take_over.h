/* The new program's side of an upgrade. upgrade.h has the steps.
 *
 * The check and the real thing run the same code. The check only exits before the loop has run, and
 * so before it has touched a socket. After any failure here, exit without freeing anything: that
 * would end the connections of a daemon that means to carry on. */
#pragma once

#include "daemon/config/config.h"
#include "daemon/daemon.h"
#include "daemon/upgrade/state_file.h"

/* Each is followed by the descriptor of the state. Later releases must keep both. The check is a
 * flag, since a program that knows no upgrades refuses that, where it would ignore a variable. */
#define TAKE_OVER_CHECK_FLAG "--check-upgrade="
#define TAKE_OVER_VARIABLE "TENSORD_TAKE_OVER"
/* What a check that has succeeded prints on stderr. A status of 0 alone could be any program's. */
#define TAKE_OVER_PROOF "tensord: the saved state can be taken over"

struct take_over {
    bool is_check;
    struct state_file file;
    struct arena arena;
    const Pb__SavedProcess *process;
};

/* Whether this process is to take over, or to check that it could. It takes the flag out of the
 * arguments, and the variable out of the environment. */
bool take_over_is_asked(struct take_over *take_over, int *argc, char ***argv);

/* Reads the head of the state, and then loads the settings. Those that the open sockets depend on
 * keep their values. `source` then points into `take_over`. */
bool take_over_load_settings(struct take_over *take_over, struct config_source *source,
                             struct settings *settings, struct error *error);

/* As daemon_new, with all that the old program held. */
struct daemon *take_over_daemon(struct take_over *take_over, struct event_base *base,
                                struct settings *settings, struct error *error);

/* Answers whoever asked for the upgrade. */
void take_over_announce(const struct take_over *take_over, struct daemon *daemon,
                        const char *program);

void take_over_free(struct take_over *take_over);
