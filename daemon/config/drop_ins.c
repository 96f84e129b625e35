#include "daemon/config/drop_ins.h"

#include "daemon/config/ini_file.h"
#include "daemon/config/keys.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#define FOLDER_ENTRIES_MAX 10000

/* Editors keep their locks and swap files under such names. */
static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

static int by_bytes(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

static bool ends_with(const char *name, const char *ending)
{
    size_t size = strlen(name);
    return size >= strlen(ending) && strcasecmp(name + size - strlen(ending), ending) == 0;
}

static bool read_one(json_t *entries, const char *folder, const char *name,
                     struct string_list *ignored, struct error *error)
{
    char path[PATH_MAX + NAME_MAX + 1];
    snprintf(path, sizeof(path), "%s/%s", folder, name);
    if (ends_with(name, ".conf") || ends_with(name, ".cfg") || ends_with(name, ".ini.txt"))
        return string_list_add(ignored, error, "%s is ignored: its name must end in .ini", path);
    if (!ends_with(name, ".ini"))
        return true;
    struct stat file;
    if (stat(path, &file) == 0 && !S_ISREG(file.st_mode))
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s is not a regular file", path);
    return ini_file_read(entries, path, error);
}

bool drop_ins_read(json_t *entries, const char *file, struct string_list *ignored,
                   struct error *error)
{
    char folder[PATH_MAX];
    if ((size_t)snprintf(folder, sizeof(folder), "%s.d", file) >= sizeof(folder))
        return true;
    struct dirent **names;
    int count = scandir(folder, &names, is_visible, by_bytes);
    if (count < 0)
        return errno == ENOENT || errno == ENAMETOOLONG ||
               error_set_errno(error, errno, "cannot read the folder %s", folder);
    bool ok = count <= FOLDER_ENTRIES_MAX ||
              error_set(error, STATUS_INVALID_ARGUMENT, "%s has more than %d files", folder,
                        FOLDER_ENTRIES_MAX);
    for (int i = 0; i < count; i++) {
        ok = ok && read_one(entries, folder, names[i]->d_name, ignored, error);
        free(names[i]);
    }
    free(names);
    return ok;
}
