#include "client/files/sink.h"

#include "client/files/paths.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define PIPE_PATIENCE (2 * SECOND)

struct sink {
    struct sink_set *set;
    TAILQ_ENTRY(sink) links;
    char *label;
    int fd;
    FILE *stream; /* a buffer in front of `fd` */
    bool is_committed;

    /* Written directly. */
    bool is_unwritten_stdout;
    off_t first_size; /* of a file behind standard output, before our first byte; or -1 */

    /* Renamed into place. */
    char *path;
    char *folder;
    char *temporary;
    bool is_linked; /* `temporary` exists; until then the file has no name, and dies with us */
};

sigset_t hold_signals(void)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    return before;
}

void release_signals(sigset_t before)
{
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void remove_unfinished(const struct sink *sink)
{
    if (sink->is_committed)
        return;
    if (sink->is_linked)
        unlink(sink->temporary);
    if (sink->first_size >= 0 && ftruncate(STDOUT_FILENO, sink->first_size) == 0)
        lseek(STDOUT_FILENO, sink->first_size, SEEK_SET);
}

void sink_set_init(struct sink_set *set, struct meter meter)
{
    *set = (struct sink_set){.meter = meter};
    TAILQ_INIT(&set->open);
}

void sink_set_abandon(const struct sink_set *set)
{
    const struct sink *sink;
    TAILQ_FOREACH (sink, &set->open, links)
        remove_unfinished(sink);
    if (set->new_folder)
        rmdir(set->new_folder);
}

static bool cannot_write(const struct sink *sink, int errno_value, struct error *error)
{
    if (sink->set->meter.is_stopped)
        return meter_check(&sink->set->meter, error);
    return error_set_errno(error, errno_value, "cannot write %s", sink->label);
}

static struct sink *sink_new(struct sink_set *set, const char *label, struct error *error)
{
    struct sink *sink = calloc(1, sizeof(*sink));
    if (!sink || !(sink->label = strdup(label))) {
        free(sink);
        error_no_memory(error);
        return NULL;
    }
    sink->fd = -1;
    sink->first_size = -1;
    sink->set = set;
    sigset_t before = hold_signals();
    TAILQ_INSERT_TAIL(&set->open, sink, links);
    release_signals(before);
    return sink;
}

/* Each opener returns a descriptor, or -1 with errno set. */
static int open_standard_output(struct sink *sink)
{
    sink->is_unwritten_stdout = true;
    return fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
}

static int open_temporary(struct sink *sink)
{
    /* Naming an unnamed file takes /proc, and not every file system has such files. */
    int fd = access("/proc/self/fd", X_OK) == 0
                 ? open(sink->folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666)
                 : -1;
    if (fd >= 0)
        return fd;
    sigset_t before = hold_signals();
    fd = open(sink->temporary, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    sink->is_linked = fd >= 0;
    release_signals(before);
    return fd;
}

static int open_replacement(struct sink *sink, const char *path)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof(copy), "%s", path);
    if (!(sink->path = strdup(path)) || !(sink->folder = strdup(dirname(copy))) ||
        !(sink->temporary = hidden_path_in(sink->folder)))
        return -1;

    struct stat old;
    bool exists = lstat(path, &old) == 0;
    if (!exists && errno != ENOENT)
        return -1;
    if (exists && S_ISDIR(old.st_mode)) {
        errno = EISDIR;
        return -1;
    }
    bool is_file = exists && S_ISREG(old.st_mode);
    if (is_file && access(path, W_OK) != 0)
        return -1;
    int fd = open_temporary(sink);
    if (fd >= 0 && is_file)
        fchmod(fd, old.st_mode & 0777);
    return fd;
}

static int open_path(struct sink *sink, const char *path)
{
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode)) {
        int fd;
        do /* a FIFO waits for its reader */
            fd = open(path, O_WRONLY | O_CLOEXEC | O_NOCTTY);
        while (fd < 0 && errno == EINTR && !meter_is_stopped(&sink->set->meter));
        return fd;
    }
    char behind_links[PATH_MAX];
    return open_replacement(sink, realpath(path, behind_links) ? behind_links : path);
}

/* The stream's own write would fail whenever a signal's handler interrupts it. */
static ssize_t write_all(void *cookie, const char *data, size_t size)
{
    struct sink *sink = cookie;
    size_t done = 0;
    while (done < size && !meter_is_stopped(&sink->set->meter)) {
        ssize_t count = write(sink->fd, data + done, size - done);
        if (count < 0 && errno != EINTR)
            break;
        done += (size_t)MAX(count, 0);
    }
    return (ssize_t)done;
}

static struct sink *finish_opening(struct sink *sink, int fd, struct error *error)
{
    sink->fd = fd;
    if (fd >= 0 && isatty(fd))
        error_set(error, STATUS_INVALID_ARGUMENT,
                  "a tensor's bytes would garble the terminal; name a file, or use a pipe");
    else if (fd >= 0 &&
             (sink->stream = fopencookie(sink, "wb", (cookie_io_functions_t){.write = write_all})))
        return sink;
    else
        cannot_write(sink, errno, error);
    sink_close(sink);
    return NULL;
}

struct sink *sink_open(struct sink_set *set, const char *path, struct error *error)
{
    bool is_stdout = strcmp(path, "-") == 0 || strcmp(path, "/dev/stdout") == 0;
    struct sink *sink = sink_new(set, is_stdout ? "to standard output" : path, error);
    if (!sink)
        return NULL;
    return finish_opening(sink, is_stdout ? open_standard_output(sink) : open_path(sink, path),
                          error);
}

struct sink *sink_open_in(struct sink_set *set, const char *folder, const char *name,
                          struct error *error)
{
    char *path;
    if (asprintf(&path, "%s/%s", folder, name) < 0) {
        error_no_memory(error);
        return NULL;
    }
    struct sink *sink = sink_new(set, path, error);
    free(path);
    return sink ? finish_opening(sink, open_replacement(sink, sink->label), error) : NULL;
}

bool sink_is_new_file(const struct sink *sink)
{
    return sink->path && access(sink->path, F_OK) != 0;
}

void sink_make_executable(struct sink *sink)
{
    struct stat status;
    if (sink->path && fstat(sink->fd, &status) == 0)
        fchmod(sink->fd, (status.st_mode & 0777) | (status.st_mode & 0444) >> 2);
}

const char *sink_folder(const struct sink *sink)
{
    return sink->folder;
}

bool sink_write(struct sink *sink, const void *data, uint64_t size, struct error *error)
{
    struct stat status;
    if (sink->is_unwritten_stdout && fstat(STDOUT_FILENO, &status) == 0 && S_ISREG(status.st_mode))
        sink->first_size = status.st_size;
    sink->is_unwritten_stdout = false;

    for (uint64_t done = 0; done < size;) {
        size_t count = MIN(size - done, WRITE_STEP);
        if (fwrite((const uint8_t *)data + done, 1, count, sink->stream) != count)
            return cannot_write(sink, errno, error);
        done += count;
        meter_advance(&sink->set->meter, count);
    }
    return true;
}

/* Whether the pipe's reader closed it with bytes unread. Some readers start only after our exit, so
 * after PIPE_PATIENCE one that still has the pipe open counts as having read everything. */
static bool pipe_is_abandoned(int fd)
{
    struct stat status;
    if (fstat(fd, &status) != 0 || !S_ISFIFO(status.st_mode))
        return false;
    struct pollfd end = {.fd = fd};
    int unread = 0;
    for (int64_t limit = monotonic_now() + PIPE_PATIENCE; monotonic_now() < limit;) {
        bool is_closed = poll(&end, 1, 1) > 0;
        if (ioctl(fd, FIONREAD, &unread) != 0 || unread == 0)
            return false;
        if (is_closed)
            return true;
    }
    return false;
}

static bool sync_data(struct sink *sink, struct error *error)
{
    int fd = sink->fd;
    if (fflush(sink->stream) != 0 || (fsync(fd) != 0 && errno != EINVAL && errno != EROFS))
        return cannot_write(sink, errno, error);
    return !pipe_is_abandoned(fd) || cannot_write(sink, EPIPE, error);
}

static bool give_name(struct sink *sink, struct error *error)
{
    if (!sink->path || sink->is_linked)
        return true;
    char own[32];
    snprintf(own, sizeof(own), "/proc/self/fd/%d", sink->fd);
    sink->is_linked = linkat(AT_FDCWD, own, AT_FDCWD, sink->temporary, AT_SYMLINK_FOLLOW) == 0;
    return sink->is_linked || cannot_write(sink, errno, error);
}

static bool put_in_place(struct sink *sink, struct error *error)
{
    sink->is_committed = !sink->path || rename(sink->temporary, sink->path) == 0;
    return sink->is_committed || cannot_write(sink, errno, error);
}

static bool sync_folder(struct sink *sink, struct error *error)
{
    /* A folder that we may write but not read cannot be synced. */
    int fd = sink->folder ? open(sink->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (fd < 0)
        return true;
    bool is_synced = fsync(fd) == 0 || errno == EINVAL || cannot_write(sink, errno, error);
    close(fd);
    return is_synced;
}

static bool for_each(struct sink_set *set, bool (*step)(struct sink *, struct error *),
                     struct error *error)
{
    struct sink *sink;
    TAILQ_FOREACH (sink, &set->open, links)
        if (!step(sink, error))
            return false;
    return true;
}

bool sink_set_commit(struct sink_set *set, struct error *error)
{
    if (!for_each(set, sync_data, error))
        return false;
    sigset_t before = hold_signals();
    bool are_placed = for_each(set, give_name, error) && for_each(set, put_in_place, error);
    release_signals(before);
    return are_placed && for_each(set, sync_folder, error);
}

void sink_close(struct sink *sink)
{
    if (!sink)
        return;
    if (sink->stream) {
        __fpurge(sink->stream); /* what is still buffered was not committed */
        fclose(sink->stream);
    }
    if (sink->fd >= 0)
        close(sink->fd);
    sigset_t before = hold_signals();
    remove_unfinished(sink);
    TAILQ_REMOVE(&sink->set->open, sink, links);
    release_signals(before);
    free(sink->label);
    free(sink->path);
    free(sink->folder);
    free(sink->temporary);
    free(sink);
}

bool sink_set_make_folder(struct sink_set *set, const char *path, struct error *error)
{
    sigset_t before = hold_signals();
    if (!set->new_folder && mkdir(path, 0777) == 0)
        set->new_folder = path;
    bool is_there = set->new_folder || errno == EEXIST ||
                    error_set_errno(error, errno, "cannot make the folder %s", path);
    release_signals(before);
    return is_there;
}

void sink_set_release(struct sink_set *set)
{
    struct sink *sink;
    struct sink *next;
    TAILQ_FOREACH_SAFE (sink, &set->open, links, next)
        sink_close(sink);
    if (set->new_folder)
        rmdir(set->new_folder); /* fails, as it should, if files were committed there */
}

int scratch_file_open(const char *folder, struct error *error)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/.tensord-XXXXXX", folder);
    sigset_t before = hold_signals();
    int fd = mkostemp(path, O_CLOEXEC);
    if (fd >= 0)
        unlink(path);
    else
        error_set_errno(error, errno, "cannot make a temporary file in %s", folder);
    release_signals(before);
    return fd;
}
