#include "daemon/local/listener.h"

#include "common/socket_path.h"
#include "daemon/report/log.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/listener.h>
#include <grp.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define PAUSE_AFTER_FAILED_ACCEPT SECOND

struct listener {
    struct evconnlistener *socket;
    struct event *resume;
    struct socket_path path; /* empty if the file is not ours */
    listener_accepted *accepted;
    void *argument;
};

/* A socket that refuses connections was left by a daemon that died. */
static bool remove_stale_socket(const struct sockaddr_un *address, struct error *error)
{
    const char *path = address->sun_path;
    struct stat file;
    if (lstat(path, &file) < 0)
        return true;
    if (!S_ISSOCK(file.st_mode))
        return error_set(error, STATUS_ALREADY_EXISTS, "%s exists and is not a socket", path);
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (probe < 0)
        return error_set_errno(error, errno, "cannot make a socket");
    int cause = connect(probe, (const struct sockaddr *)address, sizeof(*address)) < 0 ? errno : 0;
    close(probe);
    if (cause == 0 || cause == EAGAIN)
        return error_set(error, STATUS_ALREADY_EXISTS, "another daemon is listening on %s", path);
    return (cause == ECONNREFUSED && unlink(path) == 0) ||
           error_set_errno(error, cause == ECONNREFUSED ? errno : cause, "cannot replace %s", path);
}

static bool set_access(const char *path, const struct settings *settings, struct error *error)
{
    if (settings->socket_group) {
        const struct group *group = getgrnam(settings->socket_group);
        if (!group)
            return error_set(error, STATUS_NOT_FOUND,
                             "daemon.socket_group: there is no group \"%s\"",
                             settings->socket_group);
        if (chown(path, (uid_t)-1, group->gr_gid) < 0)
            return error_set_errno(error, errno, "cannot give %s to group %s", path,
                                   settings->socket_group);
    }
    return chmod(path, (mode_t)settings->socket_mode) == 0 ||
           error_set_errno(error, errno, "cannot set the mode of %s", path);
}

static void make_folder(struct socket_path path)
{
    char *slash = strrchr(path.text, '/');
    if (slash && slash != path.text) {
        *slash = '\0';
        mkdir(path.text, 0755);
    }
}

/* Nobody can connect before `listen`, so the mode is in place in time. */
static int make_socket(struct listener *listener, const struct settings *settings,
                       struct error *error)
{
    struct socket_path path;
    if (!socket_path_set(&path, settings->socket, error))
        return -1;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, path.text, strlen(path.text));
    make_folder(path);
    if (!remove_stale_socket(&address, error))
        return -1;

    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) < 0) {
        error_set_errno(error, errno, "cannot make the socket %s", path.text);
    } else {
        listener->path = path;
        if (set_access(path.text, settings, error) &&
            (listen(fd, SOMAXCONN) == 0 ||
             error_set_errno(error, errno, "cannot listen on %s", path.text)))
            return fd;
    }
    if (fd >= 0)
        close(fd);
    return -1;
}

static void on_accept(struct evconnlistener *socket, evutil_socket_t fd, struct sockaddr *address,
                      int address_size, void *argument)
{
    (void)address;
    (void)address_size;
    struct listener *listener = argument;
    if (listener->accepted(listener->argument, fd))
        return;
    evconnlistener_disable(socket);
    event_add(listener->resume, &(struct timeval){0});
}

/* Without descriptors the socket stays readable, and trying again at once would spin. */
static void on_accept_failed(struct evconnlistener *socket, void *argument)
{
    struct listener *listener = argument;
    log_warning("cannot accept a client: %s", strerror(errno));
    evconnlistener_disable(socket);
    struct timeval pause = timeval_of(PAUSE_AFTER_FAILED_ACCEPT);
    event_add(listener->resume, &pause);
}

static void on_resume(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    evconnlistener_enable(((struct listener *)argument)->socket);
}

struct listener *listener_new(struct context *context, int inherited_fd,
                              listener_accepted *accepted, void *argument, struct error *error)
{
    struct listener *listener = calloc(1, sizeof(*listener));
    if (!listener) {
        error_no_memory(error);
        return NULL;
    }
    listener->accepted = accepted;
    listener->argument = argument;
    int fd = inherited_fd >= 0 ? inherited_fd : make_socket(listener, context->settings, error);
    if (fd < 0)
        goto fail;
    evutil_make_socket_nonblocking(fd);
    listener->resume = evtimer_new(context->base, on_resume, listener);
    listener->socket = evconnlistener_new(context->base, on_accept, listener,
                                          LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, fd);
    if (!listener->socket)
        close(fd);
    if (!listener->socket || !listener->resume) {
        error_no_memory(error);
        goto fail;
    }
    evconnlistener_set_error_cb(listener->socket, on_accept_failed);
    /* An earlier program of this process made it. */
    if (inherited_fd >= 0 && !context->settings->socket_is_given)
        socket_path_set(&listener->path, context->settings->socket, error);
    return listener;

fail:
    listener_free(listener);
    return NULL;
}

int listener_fd(const struct listener *listener)
{
    return evconnlistener_get_fd(listener->socket);
}

void listener_set_paused(struct listener *listener, bool is_paused)
{
    if (!listener)
        return;
    event_del(listener->resume);
    (is_paused ? evconnlistener_disable : evconnlistener_enable)(listener->socket);
}

void listener_free(struct listener *listener)
{
    if (!listener)
        return;
    if (listener->path.text[0])
        unlink(listener->path.text);
    if (listener->socket)
        evconnlistener_free(listener->socket);
    if (listener->resume)
        event_free(listener->resume);
    free(listener);
}
