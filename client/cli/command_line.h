/* From argv to a command and its invocation, and the help that the declarations give. */
#pragma once

#include "client/cli/command.h"

extern const struct flag help_flag;
extern const struct flag version_flag;

/* `commands` ends with NULL. Flags may stand anywhere, and "--" ends them. With --help or
 * --version, the command and its arguments may be missing. Free `call->given` whatever the result.
 */
bool command_line_parse(const struct command *const *commands, int argc, char *const *argv,
                        struct invocation *call, struct error *error);

void print_overview(const struct command *const *commands);
void print_command_help(const struct command *command);
