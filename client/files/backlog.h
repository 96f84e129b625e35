/* An unnamed file in which a stream's tensors wait until the header before them can be written. */
#pragma once

#include "client/files/sink.h"

struct backlog {
    int fd;
    uint64_t size;
    uint8_t *buffer;
};

/* Close it whatever the result. */
bool backlog_open(struct backlog *backlog, const char *folder, struct error *error);

/* The bytes go to the offset that `size` had before. */
bool backlog_append(struct backlog *backlog, const void *data, uint64_t size, struct error *error);

/* Writes bytes to `sink` and frees their disk space, so that they are not on the disk twice. */
bool backlog_move(struct backlog *backlog, uint64_t offset, uint64_t size, struct sink *sink,
                  struct error *error);

void backlog_close(struct backlog *backlog);
