/* The key file: one key of 64 hexadecimal digits on each line. The first is used for dialling, and
 * any is accepted, so that keys rotate without an outage. Any thread may call these. */
#pragma once

#include "common/error.h"

#include <sys/stat.h>

#define CLUSTER_KEY_SIZE 32
#define CLUSTER_KEYS_MAX 8

struct cluster_keys {
    size_t count;
    uint8_t secrets[CLUSTER_KEYS_MAX][CLUSTER_KEY_SIZE];
};

/* Writes a new private file with one random key. The file appears whole or not at all, and one that
 * is already there is left alone and gives ALREADY_EXISTS. */
bool cluster_key_generate(const char *path, struct error *error);

/* Refuses a file that other users can read or write, but for a Kubernetes Secret that our own
 * group can read. The caller wipes `keys` after use. */
bool cluster_keys_read(const char *path, struct cluster_keys *keys, struct error *error);

/* That refusal alone, for a file that the caller may not open. */
bool cluster_key_check_mode(const char *path, const struct stat *file, struct error *error);

/* As cluster_keys_read, but a missing file is generated first, with its folders. Daemons that share
 * a home and start together all get one key. */
bool cluster_keys_read_or_generate(const char *path, struct cluster_keys *keys,
                                   struct error *error);
