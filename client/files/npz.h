/* NumPy's .npz format: a zip archive of .npy files. */
#pragma once

#include "client/files/source.h"

#include <zip.h>

/* Start with zeros, and close it whatever the result. */
struct npz {
    zip_t *archive;
    size_t count;
    zip_file_t *member; /* the one that is being read */
    bool is_damaged;
};

bool npz_has_magic(struct bytes start);

/* Reads through a descriptor of its own. */
bool npz_open(struct npz *npz, const struct source *file, struct error *error);

/* Gives a member's contents, and its name for as long as the archive is open. Close `contents`
 * whatever the result, and before the next member is opened. */
bool npz_open_member(struct npz *npz, size_t position, const char **name, struct source *contents,
                     struct meter *meter, struct error *error);

/* After reading a member has failed: gives the zip library's cause, if it has one. Returns false.
 */
bool npz_explain(const struct npz *npz, struct error *error);

void npz_close(struct npz *npz);
