#include "common/cluster_key.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/vfs.h>
#include <unistd.h>

#define FILE_SIZE_MAX (16 * KIB)
#define KEY_DIGITS ((size_t)CLUSTER_KEY_SIZE * 2)

static bool write_new_key(int fd)
{
    uint8_t secret[CLUSTER_KEY_SIZE];
    char line[KEY_DIGITS + 1];
    if (getentropy(secret, sizeof(secret)) < 0)
        return false;
    for (size_t i = 0; i < sizeof(secret); i++)
        snprintf(line + 2 * i, 3, "%02x", secret[i]);
    line[KEY_DIGITS] = '\n';
    errno = ENOSPC; /* what a short write means */
    bool written = write(fd, line, sizeof(line)) == sizeof(line) && fsync(fd) == 0;
    explicit_bzero(secret, sizeof(secret));
    explicit_bzero(line, sizeof(line));
    return written;
}

/* NFS has links but no RENAME_NOREPLACE; some other file systems are the other way round. */
static bool put_in_place(const char *draft, const char *path)
{
    return link(draft, path) == 0 ||
           (errno != EEXIST && renameat2(AT_FDCWD, draft, AT_FDCWD, path, RENAME_NOREPLACE) == 0);
}

bool cluster_key_generate(const char *path, struct error *error)
{
    char draft[PATH_MAX];
    int fd = -1;
    errno = ENAMETOOLONG;
    if ((size_t)snprintf(draft, sizeof(draft), "%s.XXXXXX", path) < sizeof(draft))
        fd = mkostemp(draft, O_CLOEXEC);
    bool made = fd >= 0 && write_new_key(fd) && put_in_place(draft, path);
    if (!made)
        error_set_errno(error, errno, "cannot create the key file %s", path);
    if (fd >= 0) {
        close(fd);
        unlink(draft);
    }
    return made;
}

static bool parse_key(const char *digits, size_t size, uint8_t *secret)
{
    if (size != KEY_DIGITS || strspn(digits, "0123456789abcdefABCDEF") < size)
        return false;
    for (size_t i = 0; i < CLUSTER_KEY_SIZE; i++)
        secret[i] = (uint8_t)strtoul((char[]){digits[2 * i], digits[2 * i + 1], '\0'}, NULL, 16);
    return true;
}

static bool parse_keys(const char *path, char *text, struct cluster_keys *keys, struct error *error)
{
    keys->count = 0;
    if (strncmp(text, "\xEF\xBB\xBF", 3) == 0)
        text += 3;
    unsigned number = 1;
    for (char *line; (line = strsep(&text, "\n")); number++) {
        line += strspn(line, " \t");
        size_t size = strcspn(line, "#;");
        while (size && isspace((unsigned char)line[size - 1]))
            size--;
        if (size == 0)
            continue;
        if (keys->count == CLUSTER_KEYS_MAX)
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "the key file %s has more than %d keys", path, CLUSTER_KEYS_MAX);
        if (!parse_key(line, size, keys->secrets[keys->count++]))
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "%s:%u: a cluster key is %zu hexadecimal digits: make one with "
                             "`tensorctl keygen`",
                             path, number, KEY_DIGITS);
    }
    return keys->count ||
           error_set(error, STATUS_INVALID_ARGUMENT,
                     "the key file %s holds no key: make one with `tensorctl keygen`", path);
}

/* systemd grants a credential through an ACL, whose mask shows as the group's bits. */
static bool is_credential(const char *path)
{
    const char *folder = getenv("CREDENTIALS_DIRECTORY");
    size_t size = folder ? strlen(folder) : 0;
    return size && strncmp(path, folder, size) == 0 && strrchr(path, '/') == path + size;
}

/* Kubernetes mounts a Secret as a read-only tmpfs. */
static bool is_mounted_secret(const char *path)
{
    struct statfs mount;
    return statfs(path, &mount) == 0 && mount.f_type == TMPFS_MAGIC && (mount.f_flags & ST_RDONLY);
}

bool cluster_key_check_mode(const char *path, const struct stat *file, struct error *error)
{
    bool is_secret = is_mounted_secret(path);
    /* A pod's fsGroup becomes the file's group, which may read it, and a group of each process. */
    bool is_for_pod = is_secret && (file->st_gid == getegid() || group_member(file->st_gid));
    mode_t mode = file->st_mode & ALLPERMS;
    mode_t forbidden =
        S_IROTH | S_IWOTH | S_IWGRP | (is_for_pod || is_credential(path) ? 0 : S_IRGRP);
    return !(mode & forbidden) ||
           error_set(error, STATUS_PERMISSION_DENIED,
                     "other users can %s the key file %s (mode %04o): %s",
                     mode & (S_IROTH | S_IRGRP) ? "read" : "write", path, mode,
                     is_secret ? "mount it with mode 0400, a Secret's `defaultMode`"
                               : "run `chmod 600` on it");
}

/* `text` has room for FILE_SIZE_MAX bytes and a terminator. */
static bool read_private_file(int fd, const char *path, char *text, struct error *error)
{
    struct stat file;
    if (fstat(fd, &file) < 0)
        return error_set_errno(error, errno, "cannot read the key file %s", path);
    if (!S_ISREG(file.st_mode))
        return error_set(error, STATUS_INVALID_ARGUMENT, "the key file %s is not a regular file",
                         path);
    if (!cluster_key_check_mode(path, &file, error))
        return false;
    ssize_t size = read(fd, text, FILE_SIZE_MAX + 1);
    if (size < 0)
        return error_set_errno(error, errno, "cannot read the key file %s", path);
    if ((size_t)size > FILE_SIZE_MAX || memchr(text, '\0', (size_t)size))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s is not a key file, which is a few lines of text: make one with "
                         "`tensorctl keygen`",
                         path);
    text[size] = '\0';
    return true;
}

bool cluster_keys_read(const char *path, struct cluster_keys *keys, struct error *error)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return error_set_errno(error, errno, "cannot open the key file %s", path);
    char text[FILE_SIZE_MAX + 1];
    bool parsed = read_private_file(fd, path, text, error) && parse_keys(path, text, keys, error);
    explicit_bzero(text, sizeof(text));
    close(fd);
    return parsed;
}

/* A folder that cannot be made shows when the file is created. */
static void make_folders(const char *path)
{
    char folder[PATH_MAX];
    for (const char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        snprintf(folder, sizeof(folder), "%.*s", (int)(slash - path), path);
        mkdir(folder, S_IRWXU);
    }
}

bool cluster_keys_read_or_generate(const char *path, struct cluster_keys *keys, struct error *error)
{
    if (access(path, F_OK) < 0 && errno == ENOENT) {
        make_folders(path);
        if (!cluster_key_generate(path, error) && error->status != STATUS_ALREADY_EXISTS)
            return false;
    }
    return cluster_keys_read(path, keys, error);
}
