/* What a file or folder that is sent verbatim consists of.
 *
 * It travels as a group of uint8 tensors, one for each file that is not empty, or in a stream one
 * for each part of it. The group's metadata is {"tensord.files": {"folder": BOOL, "streamed": BOOL,
 * "entries": [{"path": NAME, "size": N, "executable": BOOL} or {"path": NAME, "folder": true}]}}.
 * NAME is the percent-encoded path, and also names the tensor. A folder comes before its files. */
#pragma once

#include "client/lib/tensord.h"
#include "common/error.h"

#include <limits.h>

#define LISTING_ENTRIES_MAX 1000000

struct listed {
    char *path; /* relative, and with no "." or ".." in it */
    char *name;
    uint64_t size;
    bool is_folder;
    bool is_executable;
};

/* Start with zeros, and release it whatever the result. */
struct listing {
    struct listed *entries;
    size_t count;
    size_t capacity;
    uint64_t bytes;
    bool is_folder; /* otherwise the one entry is a file */
    bool is_streamed;
};

/* Fills in the entry's path and name. */
bool listing_add(struct listing *listing, const char *path, struct listed entry,
                 struct error *error);

/* The caller frees it. NULL without memory. */
char *listing_encode(const struct listing *listing);

/* Whether the group is files, and whether their bytes come in a stream. */
bool listing_is_in(const tensord_group *group);
bool listing_says_streamed(const tensord_group *group);

/* It comes from a peer, so no path that could lead out of a folder is accepted. */
bool listing_decode(struct bytes metadata, struct listing *listing, struct error *error);

void listing_release(struct listing *listing);

static inline struct tensord_item item_of_listed(const struct listed *entry, const uint64_t *size,
                                                 void *data)
{
    return (struct tensord_item){
        .name = entry->name, .dtype = TENSORD_UINT8, .rank = 1, .dims = size, .data = data};
}
