#include "common/socket_path.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define FILE_NAME "/tensord.sock"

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

static bool runtime_folder(struct folder *folder)
{
    const char *runtime = variable("XDG_RUNTIME_DIR");
    return runtime && runtime[0] == '/' && is_private(runtime) &&
           (size_t)snprintf(folder->text, sizeof(folder->text), "%s/tensord", runtime) <
               sizeof(folder->text);
}

static void temporary_folder(struct folder *folder)
{
    snprintf(folder->text, sizeof(folder->text), "/tmp/tensord-%u", (unsigned)geteuid());
}

static struct socket_path socket_in(const struct folder *folder)
{
    struct socket_path path;
    stpcpy(stpcpy(path.text, folder->text), FILE_NAME);
    return path;
}

bool socket_path_default(struct socket_path *path, bool create, struct error *error)
{
    const char *chosen = variable("TENSORD_SOCKET");
    if (chosen)
        return socket_path_set(path, chosen, error);

    struct folder folder;
    if (!runtime_folder(&folder))
        temporary_folder(&folder);
    *path = socket_in(&folder);
    if (!create)
        return true;
    if (mkdir(folder.text, 0700) < 0 && errno != EEXIST)
        return error_set_errno(error, errno, "cannot make %s", folder.text);
    if (!is_private(folder.text))
        return error_set(error, STATUS_PERMISSION_DENIED,
                         "%s is not a private folder of this user: remove it, or choose a socket "
                         "with TENSORD_SOCKET",
                         folder.text);
    return true;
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

static int explain(int result, const struct socket_path *path, struct error *error)
{
    if (result >= 0)
        return result;
    error_set_errno(error, -result, "cannot connect to tensord at %s", path->text);
    if (is_absent(result))
        error->status = STATUS_UNAVAILABLE;
    return -1;
}

int socket_path_connect(const char *wanted, int64_t timeout, struct socket_path *path,
                        struct error *error)
{
    if (!wanted || !*wanted)
        wanted = variable("TENSORD_SOCKET");
    if (wanted)
        return socket_path_set(path, wanted, error) ? explain(dial(path, timeout), path, error)
                                                    : -1;

    struct folder folders[2];
    size_t count = runtime_folder(&folders[0]);
    temporary_folder(&folders[count++]);
    for (size_t i = 0; i < count; i++) {
        *path = socket_in(&folders[i]);
        int result = is_private(folders[i].text) ? dial(path, timeout) : -ENOENT;
        if (!is_absent(result))
            return explain(result, path, error);
    }

    *path = (struct socket_path){SOCKET_PATH_SYSTEM};
    int result = dial(path, timeout);
    if (!is_absent(result))
        return explain(result, path, error);
    error_set(error, STATUS_UNAVAILABLE,
              "no tensord is running at %s or %s: start one, or set TENSORD_SOCKET",
              socket_in(&folders[0]).text, SOCKET_PATH_SYSTEM);
    return -1;
}
