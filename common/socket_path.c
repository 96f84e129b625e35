#include "common/socket_path.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define FILE_NAME "/tensord.sock"
#define LINK_NAME "/runtime.sock"
#define HOW_TO_START                                                              \
    "start one with `tensord &` or `systemctl start tensord`, or in Python with " \
    "tensord.private_daemon()"

static_assert(sizeof(LINK_NAME) <= sizeof(FILE_NAME), "a folder has room for either name");

struct folder {
    char text[SOCKET_PATH_SIZE - sizeof(FILE_NAME) + 1];
};

bool socket_path_set(struct socket_path *path, const char *text, struct error *error)
{
    size_t size = strlen(text);
    if (size == 0)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the socket path is empty");
    if (size >= sizeof(path->text))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the socket path has %zu bytes and the limit is %zu: %s", size,
                         sizeof(path->text) - 1, text);
    memmove(path->text, text, size + 1);
    return true;
}

static const char *variable(const char *name)
{
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}

static bool is_private(const char *folder)
{
    struct stat status;
    return lstat(folder, &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
           !(status.st_mode & (S_IWGRP | S_IWOTH));
}

static bool runtime_folder(const char *runtime, struct folder *folder)
{
    return runtime && runtime[0] == '/' && is_private(runtime) &&
           (size_t)snprintf(folder->text, sizeof(folder->text), "%s/tensord", runtime) <
               sizeof(folder->text);
}

static void temporary_folder(struct folder *folder)
{
    snprintf(folder->text, sizeof(folder->text), "/tmp/tensord-%u", (unsigned)geteuid());
}

static struct socket_path path_in(const struct folder *folder, const char *name)
{
    struct socket_path path;
    stpcpy(stpcpy(path.text, folder->text), name);
    return path;
}

bool socket_path_make_folder(const char *folder, struct error *error)
{
    if (mkdir(folder, 0700) < 0 && errno != EEXIST)
        return error_set_errno(error, errno, "cannot make %s", folder);
    return is_private(folder) ||
           error_set(error, STATUS_PERMISSION_DENIED,
                     "%s is not a private folder of this user: remove it, or choose a socket "
                     "with TENSORD_SOCKET",
                     folder);
}

/* Returns the socket, or minus errno. */
static int dial(const struct socket_path *path, int64_t timeout)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    timeout = MAX(timeout, MILLISECOND);
    struct timeval limit = {timeout / SECOND, timeout % SECOND / MICROSECOND};
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));

    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, path->text, strlen(path->text));
    if (TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&address, sizeof(address))) < 0) {
        int cause = errno;
        close(fd);
        return -cause;
    }
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){0}, sizeof(limit));
    return fd;
}

static bool is_absent(int result)
{
    return result == -ENOENT || result == -ECONNREFUSED;
}

void socket_path_remove_dead_link(void)
{
    struct folder folder;
    temporary_folder(&folder);
    struct socket_path link = path_in(&folder, LINK_NAME);
    if (!is_private(folder.text))
        return;
    int result = dial(&link, 0);
    if (result >= 0)
        close(result);
    else if (is_absent(result))
        unlink(link.text);
}

/* The link of a daemon that still runs is left alone. A failure costs only those clients that
 * have another XDG_RUNTIME_DIR. */
static void leave_link(const struct socket_path *target)
{
    struct folder folder;
    temporary_folder(&folder);
    struct error ignored;
    socket_path_remove_dead_link();
    if (socket_path_make_folder(folder.text, &ignored))
        (void)!symlink(target->text, path_in(&folder, LINK_NAME).text);
}

bool socket_path_default(struct socket_path *path, bool create, struct error *error)
{
    const char *chosen = variable("TENSORD_SOCKET");
    if (chosen)
        return socket_path_set(path, chosen, error);

    struct folder folder;
    bool is_in_runtime = runtime_folder(variable("XDG_RUNTIME_DIR"), &folder);
    if (!is_in_runtime)
        temporary_folder(&folder);
    *path = path_in(&folder, FILE_NAME);
    if (create && !socket_path_make_folder(folder.text, error))
        return false;
    if (create && is_in_runtime)
        leave_link(path);
    return true;
}

static int explain(int result, const struct socket_path *path, struct error *error)
{
    if (result >= 0)
        return result;
    if (is_absent(result))
        error_set(error, STATUS_UNAVAILABLE,
                  "cannot connect to tensord at %s: %s: start one there with `tensord --set "
                  "daemon.socket=%s &`",
                  path->text, strerror(-result), path->text);
    else
        error_set_errno(error, -result, "cannot connect to tensord at %s", path->text);
    return -1;
}

struct socket_place {
    struct folder folder;
    const char *name;
};

/* Where the user's own daemon may be, the likeliest first. Returns how many there are. */
static size_t list_candidates(struct socket_place candidates[4])
{
    struct folder folder;
    size_t count = 0;
    if (runtime_folder(variable("XDG_RUNTIME_DIR"), &folder))
        candidates[count++] = (struct socket_place){folder, FILE_NAME};
    temporary_folder(&folder);
    candidates[count++] = (struct socket_place){folder, FILE_NAME};
    candidates[count++] = (struct socket_place){folder, LINK_NAME};
    /* A job may have a /tmp of its own, and a daemon of release 0.1.0 leaves no link. */
    char usual[sizeof("/run/user/4294967295")];
    snprintf(usual, sizeof(usual), "/run/user/%u", (unsigned)geteuid());
    if (runtime_folder(usual, &folder))
        candidates[count++] = (struct socket_place){folder, FILE_NAME};
    return count;
}

int socket_path_connect(const char *wanted, int64_t timeout, struct socket_path *path,
                        struct error *error)
{
    if (!wanted || !*wanted)
        wanted = variable("TENSORD_SOCKET");
    if (wanted)
        return socket_path_set(path, wanted, error) ? explain(dial(path, timeout), path, error)
                                                    : -1;

    struct socket_place candidates[4];
    size_t count = list_candidates(candidates);
    for (size_t i = 0; i < count; i++) {
        *path = path_in(&candidates[i].folder, candidates[i].name);
        int result = is_private(candidates[i].folder.text) ? dial(path, timeout) : -ENOENT;
        if (!is_absent(result))
            return explain(result, path, error);
    }

    *path = (struct socket_path){SOCKET_PATH_SYSTEM};
    int result = dial(path, timeout);
    if (!is_absent(result))
        return explain(result, path, error);
    error_set(error, STATUS_UNAVAILABLE,
              "no tensord is running at %s or %s: " HOW_TO_START "; or set TENSORD_SOCKET",
              path_in(&candidates[0].folder, FILE_NAME).text, SOCKET_PATH_SYSTEM);
    return -1;
}
