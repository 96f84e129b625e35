#include "client/files/staging.h"

#include "client/files/paths.h"
#include "client/files/shard_index.h"
#include "client/files/sink.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static bool cannot_write(const struct staging *staging, const char *path, struct error *error)
{
    return error_set_errno(error, errno, "cannot write %s/%s", staging->target, path);
}

static bool lists(const struct listing *listing, const char *path)
{
    for (size_t i = 0; i < listing->count; i++)
        if (strcmp(listing->entries[i].path, path) == 0)
            return true;
    return false;
}

/* Each folder on an entry's path is itself an entry, so no link in the target is ever followed. */
static bool check_way_is_free(const struct staging *staging, int target, const struct listed *entry,
                              struct error *error)
{
    struct stat old;
    if (fstatat(target, entry->path, &old, AT_SYMLINK_NOFOLLOW) == 0 &&
        S_ISDIR(old.st_mode) != entry->is_folder)
        return error_set(error, STATUS_ALREADY_EXISTS,
                         "%s/%s is in the way of a %s; remove it, or name another folder",
                         staging->target, entry->path, entry->is_folder ? "folder" : "file");
    char twin[PATH_MAX + NAME_MAX];
    return !shard_twin(entry->path, twin, sizeof(twin)) || faccessat(target, twin, F_OK, 0) != 0 ||
           lists(staging->listing, twin) || shard_refuse_twin(staging->target, twin, error);
}

static bool check_target(struct staging *staging, struct error *error)
{
    int target = open(staging->target, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (target < 0)
        return errno == ENOENT || cannot_write(staging, "", error);
    staging->is_inside_target = true;
    bool is_free = true;
    for (size_t i = 0; is_free && i < staging->listing->count; i++)
        is_free = check_way_is_free(staging, target, &staging->listing->entries[i], error);
    close(target);
    return is_free;
}

bool staging_open(struct staging *staging, const char *target, const struct listing *listing,
                  struct error *error)
{
    *staging = (struct staging){.listing = listing, .target = target, .fd = -1, .file = -1};
    if (!check_target(staging, error))
        return false;
    char copy[PATH_MAX];
    snprintf(copy, sizeof(copy), "%s", target);
    if (!(staging->path = hidden_path_in(staging->is_inside_target ? target : dirname(copy))))
        return error_no_memory(error);
    sigset_t before = hold_signals();
    staging->exists = mkdir(staging->path, 0777) == 0;
    if (staging->exists)
        staging->fd = open(staging->path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    bool is_open = staging->fd >= 0 || cannot_write(staging, "", error);
    release_signals(before);
    return is_open;
}

static const char *last_path(const struct staging *staging)
{
    return staging->listing->entries[staging->made - 1].path;
}

/* A network file system may report a full disk only now. */
static bool close_file(struct staging *staging, struct error *error)
{
    int file = staging->file;
    staging->file = -1;
    return file < 0 || close(file) == 0 || cannot_write(staging, last_path(staging), error);
}

bool staging_make_next(struct staging *staging, struct error *error)
{
    if (!close_file(staging, error))
        return false;
    const struct listed *entry = &staging->listing->entries[staging->made++];
    if (!entry->is_folder)
        staging->file = openat(staging->fd, entry->path, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC,
                               entry->is_executable ? 0777 : 0666);
    return (entry->is_folder ? mkdirat(staging->fd, entry->path, 0777) : staging->file) >= 0 ||
           cannot_write(staging, entry->path, error);
}

bool staging_write(struct staging *staging, struct bytes data, struct meter *meter,
                   struct error *error)
{
    for (size_t done = 0; done < data.size;) {
        if (!meter_check(meter, error))
            return false;
        ssize_t count = write(staging->file, data.data + done, MIN(data.size - done, WRITE_STEP));
        if (count < 0 && errno != EINTR)
            return cannot_write(staging, last_path(staging), error);
        done += (size_t)MAX(count, 0);
        meter_advance(meter, (uint64_t)MAX(count, 0));
    }
    return true;
}

static bool move_entries(struct staging *staging, struct error *error)
{
    int target = open(staging->target, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (target < 0)
        return cannot_write(staging, "", error);
    bool is_moved = true;
    for (size_t i = 0; is_moved && i < staging->listing->count; i++) {
        const struct listed *entry = &staging->listing->entries[i];
        /* A long transfer gives the target time to change. */
        if (entry->is_folder)
            is_moved = mkdirat(target, entry->path, 0777) == 0 ||
                       (errno == EEXIST ? check_way_is_free(staging, target, entry, error)
                                        : cannot_write(staging, entry->path, error));
        else
            is_moved = renameat(staging->fd, entry->path, target, entry->path) == 0 ||
                       cannot_write(staging, entry->path, error);
    }
    close(target);
    return is_moved;
}

static bool become_target(struct staging *staging, struct error *error)
{
    staging->exists = rename(staging->path, staging->target) != 0;
    return !staging->exists || cannot_write(staging, "", error);
}

/* Syncing each of many small files would take far longer than syncing their file system. */
bool staging_commit(struct staging *staging, struct error *error)
{
    if (!close_file(staging, error))
        return false;
    if (syncfs(staging->fd) != 0)
        return cannot_write(staging, "", error);
    sigset_t before = hold_signals();
    bool is_placed = (staging->is_inside_target ? move_entries : become_target)(staging, error);
    release_signals(before);
    return is_placed && (syncfs(staging->fd) == 0 || cannot_write(staging, "", error));
}

void staging_abandon(const struct staging *staging)
{
    if (!staging->exists)
        return;
    for (size_t i = (size_t)staging->made; i-- > 0;) {
        const struct listed *entry = &staging->listing->entries[i];
        unlinkat(staging->fd, entry->path, entry->is_folder ? AT_REMOVEDIR : 0);
    }
    rmdir(staging->path);
}

void staging_release(struct staging *staging)
{
    if (!staging->listing)
        return;
    if (staging->file >= 0)
        close(staging->file);
    staging_abandon(staging);
    staging->exists = false;
    if (staging->fd >= 0)
        close(staging->fd);
    free(staging->path);
    staging->listing = NULL;
}
