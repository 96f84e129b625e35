/* Reads an input into shared memory. All that grows with the input is taken from there, so the
 * daemon's limits refuse a file that is too large before the memory is used. */
#pragma once

#include "client/files/input.h"
#include "common/arena.h"
#include "common/byte_queue.h"

/* Set `client`, leave the rest zero, and release it whatever the result. */
struct payload {
    tensord_client *client;

    struct byte_queue blocks;
    struct arena arena;
    struct tensor_meta meta;
};

/* Fills in the contents of `options`, which then point into `payload` and `input`. */
bool payload_load(struct payload *payload, struct file_input *input,
                  struct tensord_publish_options *options, struct error *error);

void payload_release(struct payload *payload);
