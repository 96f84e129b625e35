/* What the name of a file says. */
#pragma once

#include "client/files/tensord_files.h"

/* A folder, or a name that ends in a slash, is TENSORD_FORMAT_SHARDS. */
tensord_format format_of_path(const char *path);

/* A random, hidden name in `folder`, which the caller frees. NULL on failure. */
char *hidden_path_in(const char *folder);

/* In any letter case. */
bool has_suffix(const char *text, const char *suffix);
