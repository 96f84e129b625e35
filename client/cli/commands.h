/* Every command. */
#pragma once

#include "client/cli/command.h"

extern const struct command put_command, get_command;
extern const struct command fail_command, abort_command, drop_command, clear_command;
extern const struct command stat_command, decline_command, renew_command;
extern const struct command ls_command, waits_command, trace_command, failures_command,
    ping_command;
extern const struct command namespaces_command, status_command, doctor_command;
extern const struct command drain_command, upgrade_command;
extern const struct command bench_command, symbolize_command, decode_command, keygen_command;

/* In the order of --help, and ending with NULL. */
extern const struct command *const all_commands[];
