#include "client/cli/commands.h"

const struct command *const all_commands[] = {
    &put_command,        &get_command,    &fail_command,    &ls_command,
    &namespaces_command, &drop_command,   &stat_command,    &decline_command,
    &renew_command,      &abort_command,  &clear_command,   &ping_command,
    &status_command,     &waits_command,  &trace_command,   &failures_command,
    &doctor_command,     &drain_command,  &upgrade_command, &bench_command,
    &symbolize_command,  &decode_command, &keygen_command,  NULL,
};
