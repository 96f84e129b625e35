#include "client/files/input.h"

#include "client/files/npy.h"
#include "client/files/paths.h"
#include "client/files/shard_index.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#define NAMES_SHOWN 10

static bool open_file(struct file_input *input, const char *path, struct error *error)
{
    if (!(input->label = strdup(strcmp(path, "-") == 0 ? "standard input" : path)))
        return error_no_memory(error);
    if (!input->is_raw && has_suffix(path, ".json")) {
        input->kind = INPUT_CHECKPOINT;
        return checkpoint_open_index(&input->checkpoint, path, error);
    }
    if (!source_open(&input->source, path, &input->meter, error))
        return error_prefix(error, "%s", input->label);
    struct bytes start = source_start(&input->source);
    if (input->is_raw || npy_has_magic(start))
        return true;
    input->kind = npz_has_magic(start) ? INPUT_NPZ : INPUT_CHECKPOINT;
    return input->kind == INPUT_NPZ
               ? npz_open(&input->npz, &input->source, error) ||
                     error_prefix(error, "%s", input->label)
               : checkpoint_open_file(&input->checkpoint, &input->source, input->label, error);
}

/* How far down the list of what a loader would take from a folder a file is. */
enum choice {
    CHOICE_USUAL_INDEX,
    CHOICE_OTHER_INDEX,
    CHOICE_USUAL_FILE,
    CHOICE_VARIANT_INDEX,
    CHOICE_OTHER_FILE,
    CHOICE_NONE,
};

static enum choice choice_of(const char *name)
{
    if (strcmp(name, USUAL_SHARD_INDEX) == 0)
        return CHOICE_USUAL_INDEX;
    if (strcmp(name, "model.safetensors") == 0 ||
        strcmp(name, "diffusion_pytorch_model.safetensors") == 0)
        return CHOICE_USUAL_FILE;
    if (is_shard_index_name(name))
        return has_suffix(name, SHARD_INDEX_SUFFIX) ? CHOICE_OTHER_INDEX : CHOICE_VARIANT_INDEX;
    return has_suffix(name, ".safetensors") ? CHOICE_OTHER_FILE : CHOICE_NONE;
}

struct folder {
    const char *path;
    struct dirent **entries; /* the visible ones, by name */
    size_t count;
};

static bool open_best(struct file_input *input, const struct folder *folder, struct error *error)
{
    enum choice best = CHOICE_NONE;
    const char *name = NULL;
    size_t count = 0;
    for (size_t i = 0; i < folder->count; i++) {
        enum choice choice = choice_of(folder->entries[i]->d_name);
        if (choice < best) {
            best = choice;
            name = folder->entries[i]->d_name;
            count = 0;
        }
        count += choice == best && name;
    }
    char path[PATH_MAX + NAME_MAX];
    snprintf(path, sizeof(path), "%s%s%s", folder->path, has_suffix(folder->path, "/") ? "" : "/",
             name ? name : "");
    if (count == 1)
        return open_file(input, path, error);
    if (name && is_shard_index_name(name))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s: it has %zu indexes; name one of them, such as %s", folder->path,
                         count, path);
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "%s: it has %zu .safetensors files and no *" SHARD_INDEX_SUFFIX
                     "; --files sends any folder",
                     folder->path, count);
}

static void warn_of_the_rest(const struct file_input *input, const struct folder *folder)
{
    char names[NAMES_SHOWN * (NAME_MAX + 2) + 32] = "";
    char *end = names;
    size_t count = 0;
    for (size_t i = 0; i < folder->count; i++) {
        const char *name = folder->entries[i]->d_name;
        if (strcmp(name, basename(input->label)) != 0 &&
            !checkpoint_has_file(&input->checkpoint, name) && count++ < NAMES_SHOWN)
            end = stpcpy(stpcpy(end, count > 1 ? ", " : ""), name);
    }
    if (count > NAMES_SHOWN)
        sprintf(end, " and %zu more", count - NAMES_SHOWN);
    if (count)
        meter_warn(&input->meter, "left out %s; --files sends all of %s", names, folder->path);
}

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

static bool open_folder(struct file_input *input, const char *path, struct error *error)
{
    struct folder folder = {.path = path};
    int count = scandir(path, &folder.entries, is_visible, alphasort);
    if (count < 0)
        return error_set_errno(error, errno, "%s: cannot open it", path);
    folder.count = (size_t)count;
    bool is_open = open_best(input, &folder, error);
    if (is_open)
        warn_of_the_rest(input, &folder);
    for (size_t i = 0; i < folder.count; i++)
        free(folder.entries[i]);
    free((void *)folder.entries);
    return is_open;
}

bool input_open(struct file_input *input, const struct tensord_file_options *options,
                struct error *error)
{
    const char *path = options->path;
    input->meter = meter_for(options);
    input->checkpoint.meter = &input->meter;
    if (options->format == TENSORD_FORMAT_FILES) {
        input->kind = INPUT_FILES;
        return input->is_raw
                   ? error_set(error, STATUS_INVALID_ARGUMENT, "files take no dtype")
                   : pack_open(&input->pack, path, input->is_streamed, &input->meter, error);
    }
    bool is_folder = !input->is_raw && format_of_path(path) == TENSORD_FORMAT_SHARDS;
    return (is_folder ? open_folder : open_file)(input, path, error);
}

void input_close(struct file_input *input)
{
    pack_close(&input->pack);
    npz_close(&input->npz);
    checkpoint_close(&input->checkpoint);
    source_close(&input->source);
    free(input->label);
}
