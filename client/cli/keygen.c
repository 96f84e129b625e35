#include "client/cli/commands.h"
#include "common/cluster_key.h"

static enum exit_code run(const struct invocation *call, struct error *error)
{
    const char *path = call->arguments[0];
    if (!*path || strcmp(path, "-") == 0)
        return usage_error(error, "keygen needs the name of a file, which it makes private");
    return exit_code_of(cluster_key_generate(path, error));
}

const struct command keygen_command = {
    .name = "keygen",
    .arguments = "FILE",
    .least_arguments = 1,
    .most_arguments = 1,
    .summary = "Make a new cluster key",
    .details = "Copy FILE to every host, and name it as key_file under [daemon]. A file that is\n"
               "already there is left alone.\n",
    .run = run,
};
