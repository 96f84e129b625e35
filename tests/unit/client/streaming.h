/* Shorthands for testing streams. Tensor N of run R has the name "N" and the pattern 1000 R + N. */
#pragma once

#include "tests/unit/client/running_daemon.h"

#define STREAM_ITEM_BYTES 1000

/* Each tensor is a piece of its own, and the window holds four. */
#define STREAM_WINDOW (4 * STREAM_ITEM_BYTES)

tensord_client *connect_with_thread(const struct running_daemon *daemon);

tensord_status write_item(tensord_op *stream, int run, int number);

/* Reads the next piece, which must be tensor `number`. *run is its run, or -1 after the last. */
tensord_status read_item(tensord_op *stream, int number, int *run);
