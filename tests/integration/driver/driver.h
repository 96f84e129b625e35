/* A client that tests steer. Each line of standard input is a JSON command, answered by one line.
 * harness/client.py is the other end. A malformed command is the test's fault, and ends the driver.
 */
#pragma once

#include "client/lib/tensord.h"
#include "common/util.h"

#include <jansson.h>

/* Things that commands name by number, from 1. A number is never used again. */
struct handles {
    void **items;
    size_t count, capacity;
};

struct driver {
    tensord_client *client;
    struct handles buffers, ops, crowd;
    struct handles scratch; /* freed after each command */
};

typedef json_t *command(struct driver *driver, json_t *arguments);

/* fields.c */
_Noreturn void die(const char *why);
void *scratch_alloc(struct driver *driver, size_t size);
uint64_t handles_add(struct handles *handles, void *item);
void **handles_at(struct handles *handles, uint64_t number);
int64_t number_field(json_t *object, const char *key); /* 0 if it is absent */
const char *text_field(json_t *object, const char *key);
struct bytes hex_field(struct driver *driver, json_t *object, const char *key);
json_t *hex_of(const void *data, size_t size);
json_t *outcome(tensord_status status, tensord_error *error); /* frees `error` */

/* buffers.c. A buffer lies between two guard bands, which every check looks at. */
struct buffer {
    uint8_t *data;
    size_t size;
    tensord_block *block; /* NULL for private memory */
};
void pattern_fill(uint8_t *data, size_t size, uint64_t seed);
/* The offset of the first byte that is not the pattern's from `origin` on, or -1. */
int64_t pattern_difference(const uint8_t *data, size_t size, uint64_t seed, uint64_t origin);
struct buffer *buffer_field(struct driver *driver, json_t *object); /* NULL if it names none */
void buffer_free(struct buffer *buffer);
command do_alloc, do_fill, do_check, do_read, do_punch, do_free;

/* operations.c */
command do_publish, do_receive, do_fail, do_remove, do_promise, do_finish, do_query;
command do_gather, do_pull;

/* results.c */
json_t *describe_op(tensord_op *op);
command do_wait, do_wait_all, do_released, do_cancel, do_forget;
