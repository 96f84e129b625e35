/* Finds out what a path holds, and opens it. */
#pragma once

#include "client/files/checkpoint.h"

/* Start with zeros, and close it whatever the result. */
struct file_input {
    char *label; /* the file that was chosen, for errors */
    struct meter meter;
    bool is_group;
    struct checkpoint checkpoint; /* a group */
    struct source source;         /* otherwise */
};

/* A .npy or .safetensors file, told by its first bytes; or shards, by their folder or index. With
 * `is_raw`, any file. */
bool input_open(struct file_input *input, const struct tensord_file_options *options, bool is_raw,
                struct error *error);

void input_close(struct file_input *input);
