/* What the public calls share: options and errors, as tensord.h defines them. */
#pragma once

#include "client/files/tensord_files.h"
#include "common/error.h"

/* Copies the caller's options, which may be of an older or a newer size. */
bool files_copy_options(void *ours, size_t size, const void *theirs, struct error *error);

/* The same, and checks them. */
bool files_read_options(struct tensord_file_options *ours,
                        const struct tensord_file_options *theirs, struct error *error);

/* Turns a failure of libtensord into ours, frees it, and returns false. */
bool files_adopt_failure(tensord_error *failure, struct error *error);

/* Gives our error to the caller, and returns its status. */
tensord_status files_fail(const struct error *error, tensord_error **error_out);
