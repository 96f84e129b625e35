#include "client/cli/command_line.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "client/cli/session.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

/* If a standard stream is closed, the daemon's socket must not take its number. /dev/null takes it,
 * opened for the opposite direction, so that using the stream still fails. */
static void reserve_standard_streams(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY);
}

/* put and get keep every shard of a checkpoint open until all are done. */
static void allow_many_files(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static enum exit_code run(const struct invocation *call, struct error *error)
{
    if (flag_is_set(call, &version_flag))
        puts("tensorctl " TENSORD_VERSION);
    else if (!call->command)
        print_overview(all_commands);
    else if (flag_is_set(call, &help_flag))
        print_command_help(call->command);
    else
        return call->command->run(call, error);
    return EXIT_DONE;
}

int main(int argc, char **argv)
{
    reserve_standard_streams();
    allow_many_files();
    signal(SIGXFSZ, SIG_IGN); /* `ulimit -f` is to give an error, and it covers shared memory too */
    setvbuf(stderr, NULL, _IOLBF, 0);

    struct error error;
    struct invocation call;
    enum exit_code code = command_line_parse(all_commands, argc, argv, &call, &error)
                              ? run(&call, &error)
                              : EXIT_USAGE;
    free(call.given);
    progress_end();
    if ((fflush(stdout) != 0 || ferror(stdout)) && code == EXIT_DONE)
        code = exit_code_of(error_set_errno(&error, errno, "cannot write to standard output"));

    if (code == EXIT_USAGE) {
        print_line(stderr, "tensorctl: %s", error.message);
    } else if (code == EXIT_FAILED) {
        print_line(stderr, "tensorctl: %s: %s", status_name(error.status), error.message);
        print_lines(stderr, session_failure_report());
    }
    return (int)code;
}
