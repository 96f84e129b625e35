#include "client/files/input.h"

#include "client/files/npy.h"
#include "client/files/paths.h"
#include "client/files/shard_index.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

static bool open_file(struct file_input *input, const char *path, bool is_raw, struct error *error)
{
    if (!(input->label = strdup(strcmp(path, "-") == 0 ? "standard input" : path)))
        return error_no_memory(error);
    if (!source_open(&input->source, path, &input->meter, error))
        return error_prefix(error, "%s", input->label);
    input->is_group = !is_raw && !npy_has_magic(source_start(&input->source));
    return !input->is_group ||
           checkpoint_open_file(&input->checkpoint, &input->source, input->label, error);
}

static bool open_index(struct file_input *input, const char *path, struct error *error)
{
    input->is_group = true;
    if (!(input->label = strdup(path)))
        return error_no_memory(error);
    return checkpoint_open_index(&input->checkpoint, path, error);
}

/* Counts the visible files with that ending, and gives the path of the last. */
static size_t find_files(DIR *entries, const char *folder, const char *suffix, char path[PATH_MAX])
{
    size_t count = 0;
    rewinddir(entries);
    for (const struct dirent *entry; (entry = readdir(entries));) {
        if (entry->d_name[0] != '.' && has_suffix(entry->d_name, suffix)) {
            snprintf(path, PATH_MAX, "%s%s%s", folder, has_suffix(folder, "/") ? "" : "/",
                     entry->d_name);
            count++;
        }
    }
    return count;
}

static bool open_folder(struct file_input *input, const char *folder, struct error *error)
{
    DIR *entries = opendir(folder);
    if (!entries)
        return error_set_errno(error, errno, "%s: cannot open it", folder);
    char path[PATH_MAX];
    size_t indexes = find_files(entries, folder, SHARD_INDEX_SUFFIX, path);
    size_t files = indexes ? 0 : find_files(entries, folder, ".safetensors", path);
    closedir(entries);

    if (indexes == 1)
        return open_index(input, path, error);
    if (files == 1)
        return open_file(input, path, false, error);
    if (indexes > 1)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s: it has %zu indexes; name one of them, such as %s", folder, indexes,
                         path);
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "%s: it has %zu .safetensors files and no *" SHARD_INDEX_SUFFIX, folder,
                     files);
}

bool input_open(struct file_input *input, const struct tensord_file_options *options, bool is_raw,
                struct error *error)
{
    const char *path = options->path;
    input->meter = meter_for(options);
    input->checkpoint.meter = &input->meter;
    if (!is_raw && format_of_path(path) == TENSORD_FORMAT_SHARDS)
        return open_folder(input, path, error);
    return !is_raw && has_suffix(path, SHARD_INDEX_SUFFIX) ? open_index(input, path, error)
                                                           : open_file(input, path, is_raw, error);
}

void input_close(struct file_input *input)
{
    checkpoint_close(&input->checkpoint);
    source_close(&input->source);
    free(input->label);
}
