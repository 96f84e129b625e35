/* A file or a pipe, read once from start to end. Callers put its name before their errors. */
#pragma once

#include "client/files/meter.h"
#include "common/error.h"

#include <stdio.h>

#define SOURCE_PEEK_SIZE 16

struct source {
    FILE *stream;
    bool has_size; /* false for a pipe */
    uint64_t size;
    uint64_t position;
    uint8_t first[SOURCE_PEEK_SIZE]; /* the bytes that it starts with, to tell its format */
    size_t first_size;
    struct meter *meter; /* may be NULL */
};

/* "-" is standard input. Close the source whatever the result. */
bool source_open(struct source *source, const char *path, struct meter *meter, struct error *error);

/* Takes over `stream`. */
bool source_adopt(struct source *source, FILE *stream, struct meter *meter, struct error *error);

void source_close(struct source *source);

static inline struct bytes source_start(const struct source *source)
{
    return (struct bytes){source->first, source->first_size};
}

/* Returns how many bytes it got: fewer only at the end, or after an error that source_expect_end
 * then reports. */
uint64_t source_read_some(struct source *source, uint8_t *into, uint64_t size);

/* Whether another byte can be read. On a pipe, it waits to find out. */
bool source_has_more(struct source *source);

/* Fails unless it gets all `size` bytes. */
bool source_read(struct source *source, void *into, uint64_t size, struct error *error);

/* All that is left, terminated, for the caller to free. Fails if that is more than `limit`. */
uint8_t *source_read_rest(struct source *source, size_t limit, size_t *size, struct error *error);

/* Fails if the size is known and what is left is not `size` bytes: a check before allocating. */
bool source_expect(const struct source *source, uint64_t size, struct error *error);

/* Fails if any byte is left. */
bool source_expect_end(struct source *source, struct error *error);
