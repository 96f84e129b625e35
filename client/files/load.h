/* Reads an input into shared memory. All that grows with the input is taken from there, so the
 * daemon's limits refuse a file that is too large before the memory is used. */
#pragma once

#include "client/files/input.h"

/* A pipe's pieces grow by an eighth each, so this many hold more than any memory. */
#define PAYLOAD_BLOCKS_MAX 192

/* Set `client`, leave the rest zero, and release it whatever the result. */
struct payload {
    tensord_client *client;

    tensord_block *blocks[PAYLOAD_BLOCKS_MAX];
    size_t block_count;
    struct tensor_meta meta;
    struct tensord_range *ranges;
    struct tensord_item *items;
};

/* Fills in the contents of `options`, which then point into `payload` and `input`. */
bool payload_load(struct payload *payload, struct file_input *input,
                  struct tensord_publish_options *options, struct error *error);

void payload_release(struct payload *payload);
