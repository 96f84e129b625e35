#include "daemon/config/key_file.h"

#include <sys/stat.h>
#include <unistd.h>

bool key_file_read(const char *path, const char *original, struct cluster_keys *keys,
                   struct error *error)
{
    struct stat file;
    if (original && stat(original, &file) == 0 && !cluster_key_check_mode(original, &file, error))
        return false;
    return cluster_keys_read(path, keys, error);
}

bool key_file_load(const struct settings *settings, struct cluster_keys *keys, struct error *error)
{
    keys->count = 0;
    if (!settings->key_file)
        return true;
    if (!settings->key_file_is_default)
        return key_file_read(settings->key_file, settings->key_original, keys, error);
    return cluster_keys_read_or_generate(settings->key_file, keys, error) ||
           (settings->private_folder && access(settings->key_file, F_OK) < 0);
}

static int64_t nanoseconds_of(struct timespec time)
{
    return time.tv_sec * SECOND + time.tv_nsec;
}

/* The change time, unlike the modification time, also moves when an older file is put in place. */
bool key_file_is_stale(const char *path, const char *original)
{
    struct stat copy, file, link;
    if (stat(path, &copy) < 0 || stat(original, &file) < 0 || lstat(original, &link) < 0)
        return false;
    return MAX(nanoseconds_of(file.st_ctim), nanoseconds_of(link.st_ctim)) >
           nanoseconds_of(copy.st_mtim);
}
