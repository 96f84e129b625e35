/* Writing tensors to an output. When a call succeeds, the files are whole, synced and in place. */
#pragma once

#include "client/files/safetensors.h"
#include "client/files/staging.h"
#include "client/files/tensord_files.h"

/* Files that were sent verbatim, while they are written. */
struct unpacking {
    struct listing listing;
    struct staging staging; /* unless the output is one file */
    size_t begun;           /* entries */
    uint64_t left;          /* bytes that the last of those lacks */
};

struct tensord_output {
    char *path;
    tensord_format format; /* TENSORD_FORMAT_AUTO: whatever suits what comes */
    struct sink_set sinks;
    struct sink *file; /* open already, unless the output is a folder */
    struct unpacking unpacking;
    bool is_used;
};

static inline bool output_holds_one_tensor(const tensord_output *output)
{
    return output->format == TENSORD_FORMAT_NPY || output->format == TENSORD_FORMAT_RAW;
}

/* Fails if the output has been written to before. */
bool output_begin(tensord_output *output, struct error *error);

/* Warns if the file's name promises something else than the format that was chosen for it. */
void output_warn_of_ending(const tensord_output *output, const char *format);

/* `name` is what it is called inside a .safetensors file. */
bool store_tensor(tensord_output *output, const struct tensord_tensor *tensor, const char *name,
                  struct bytes user_data, struct error *error);

struct group_contents {
    struct safetensors_entry *entries;
    size_t count;
    struct bytes metadata; /* the publisher's */
    bool is_whole;         /* every tensor that the publisher's index of shards lists, uncut */
};

/* Fails if the output's format holds only one tensor. */
bool store_check_takes_group(const tensord_output *output, struct error *error);

/* It may reorder the entries. */
bool store_group(tensord_output *output, struct group_contents *contents, struct error *error);

/* Files: the group with their listing, then each group of their bytes in turn, then the commit. */
bool unpack_begin(tensord_output *output, const tensord_group *group, struct error *error);
bool unpack_group(tensord_output *output, const tensord_group *group, const uint8_t *payload,
                  struct error *error);
bool unpack_commit(tensord_output *output, struct error *error);
