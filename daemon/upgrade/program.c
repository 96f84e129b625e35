#include "daemon/upgrade/program.h"

#include "common/text.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define OUTPUT_SHOWN 1000
#define WAIT_INTERVAL MILLISECOND
#define DYING_TIME SECOND

/* The path as it was given to exec. /proc/self/exe has no links in it, so it would miss an
 * installation that changes a link. */
void program_init(struct program *program, char **argv)
{
    *program = (struct program){.arguments = argv};
    signal(SIGCHLD, SIG_DFL); /* if it was inherited as ignored, a check would leave no status */
    const char *given = (const char *)getauxval(AT_EXECFN);
    bool is_path = given && !strstr(given, "/dev/fd/") && !strstr(given, "/proc/self/fd/");
    if (!is_path) {
        if (readlink("/proc/self/exe", program->path, sizeof(program->path) - 1) < 0)
            snprintf(program->path, sizeof(program->path), "%s", argv[0]);
        return;
    }
    char *folder = given[0] == '/' ? NULL : getcwd(NULL, 0);
    snprintf(program->path, sizeof(program->path), "%s%s%s", folder ? folder : "",
             folder ? "/" : "", given);
    free(folder);
}

bool program_look(struct program *program, struct error *error)
{
    return stat(program->path, &program->file) == 0 ||
           error_set_errno(error, errno, "cannot find %s", program->path);
}

/* A copy of a list that ends in NULL, with `item` put in at `position`. The caller frees it. */
static char **list_with(char *const *list, size_t position, const char *item)
{
    size_t count = 0;
    while (list[count])
        count++;
    char **copy = calloc(count + 2, sizeof(*copy));
    for (size_t i = 0; copy && i <= count; i++)
        copy[i] = i == position ? (char *)item : list[i - (i > position)];
    return copy;
}

/* Returns 0 or an errno. */
static int spawn(const struct program *program, const char *flag, int output, pid_t *child)
{
    char **arguments = list_with(program->arguments, 1, flag);
    posix_spawn_file_actions_t actions;
    int failure = arguments ? posix_spawn_file_actions_init(&actions) : ENOMEM;
    if (!failure) {
        if (!(failure = posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO)) &&
            !(failure = posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null",
                                                         O_WRONLY, 0)))
            failure = posix_spawn(child, program->path, &actions, NULL, arguments, environ);
        posix_spawn_file_actions_destroy(&actions);
    }
    free(arguments);
    return failure;
}

static bool ends_within(pid_t child, int64_t patience, int *status)
{
    for (int64_t end = monotonic_now() + patience; monotonic_now() < end;) {
        pid_t ended = waitpid(child, status, WNOHANG);
        if (ended)
            return ended == child;
        nanosleep(&(struct timespec){0, WAIT_INTERVAL}, NULL);
    }
    return false;
}

/* Only the end of the output counts: the cause or the proof comes after any warnings. */
static bool judge(const struct program *program, int output, int status, const char *proof,
                  struct error *error)
{
    char text[OUTPUT_SHOWN + 1];
    off_t size = lseek(output, 0, SEEK_END);
    ssize_t got = pread(output, text, OUTPUT_SHOWN, MAX(size - OUTPUT_SHOWN, 0));
    size_t length = (size_t)MAX(got, 0);
    while (length && text[length - 1] == '\n')
        length--;
    text[length] = '\0';
    if (status == 0)
        return strstr(text, proof) ||
               error_set(error, STATUS_FAILED_PRECONDITION,
                         "%s exited with 0, but did not say that it has read the state",
                         program->path);
    return error_set(error, STATUS_FAILED_PRECONDITION, "%s %s %d%s%s", program->path,
                     WIFEXITED(status) ? "exited with" : "was killed by signal",
                     WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status), length ? ": " : "",
                     text);
}

static bool await_exit(const struct program *program, pid_t child, int64_t patience, int *status,
                       struct error *error)
{
    if (ends_within(child, patience, status))
        return true;
    kill(child, SIGKILL);
    ends_within(child, DYING_TIME, status);
    return error_set(error, STATUS_DEADLINE_EXCEEDED, "%s did not finish within %s", program->path,
                     text_of_duration(patience).text);
}

bool program_check(const struct program *program, const char *flag, const char *proof,
                   int64_t patience, struct error *error)
{
    int output = memfd_create("tensord-check", MFD_CLOEXEC);
    pid_t child = 0;
    int status = 0;
    int failure = output < 0 ? errno : spawn(program, flag, output, &child);
    bool is_good = failure ? error_set_errno(error, failure, "cannot run %s", program->path)
                           : await_exit(program, child, patience, &status, error) &&
                                 judge(program, output, status, proof, error);
    if (output >= 0)
        close(output);
    return is_good;
}

static bool is_unchanged(const struct program *program)
{
    const struct stat *then = &program->file;
    struct stat file;
    return stat(program->path, &file) == 0 && file.st_dev == then->st_dev &&
           file.st_ino == then->st_ino && file.st_size == then->st_size &&
           memcmp(&file.st_mtim, &then->st_mtim, sizeof(file.st_mtim)) == 0;
}

bool program_exec(const struct program *program, const char *variable, struct error *error)
{
    if (!is_unchanged(program))
        return error_set(error, STATUS_ABORTED, "%s changed while it was being checked",
                         program->path);
    char **environment = list_with(environ, 0, variable);
    if (!environment)
        return error_no_memory(error);
    execve(program->path, program->arguments, environment);
    error_set_errno(error, errno, "cannot run %s", program->path);
    free(environment);
    return false;
}
