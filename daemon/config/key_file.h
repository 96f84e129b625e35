/* The cluster keys that the settings name. These read files, so never call them on the loop while
 * it serves. */
#pragma once

#include "common/cluster_key.h"
#include "daemon/settings.h"

/* Makes the default file if it is missing. A private daemon that cannot make it gets no keys, and
 * no error. The caller wipes `keys` after use. */
bool key_file_load(const struct settings *settings, struct cluster_keys *keys, struct error *error);

/* As cluster_keys_read. If `path` is systemd's copy of `original`, whose content only root may
 * read, it also refuses an original that is open to other users. Otherwise `original` is NULL. */
bool key_file_read(const char *path, const char *original, struct cluster_keys *keys,
                   struct error *error);

/* Whether `original` was touched after the copy at `path` was made. */
bool key_file_is_stale(const char *path, const char *original);
