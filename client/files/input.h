/* Finds out what a path holds, and opens it. */
#pragma once

#include "client/files/checkpoint.h"
#include "client/files/npz.h"
#include "client/files/pack.h"

enum input_kind {
    INPUT_TENSOR,
    INPUT_CHECKPOINT,
    INPUT_NPZ,
    INPUT_FILES,
};

/* Start with zeros, but for the first two fields, and close it whatever the result. */
struct file_input {
    bool is_raw; /* any file is a tensor */
    bool is_streamed;

    char *label; /* the file that was chosen, for errors */
    struct meter meter;
    enum input_kind kind;
    struct source source;
    struct checkpoint checkpoint;
    struct npz npz;
    struct pack pack;
};

/* A file's format is told by its first bytes, and shards by their folder or index. */
bool input_open(struct file_input *input, const struct tensord_file_options *options,
                struct error *error);

void input_close(struct file_input *input);
