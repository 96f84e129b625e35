/* A real tensord for each test, and shorthands for testing the library against it. */
#pragma once

#include "client/lib/tensord.h"
#include "common/util.h"
#include "tests/unit/client/patterns.h"
#include "tests/unit/suite.h"

#include <sys/types.h>

#define PATIENCE (60 * TENSORD_SECOND)

struct running_daemon {
    pid_t pid;
    char folder[64];
    char socket[96];
};

/* The test's own daemon, and two clients of it. */
extern struct running_daemon home;
extern tensord_client *writer;
extern tensord_client *reader;

/* The last failure of a call that was given `&failure`. */
extern tensord_error *failure;

/* Starts `home` and connects the clients before each test, and ends them after it. */
void use_daemon(TCase *tests);

/* `setting` may be NULL. A daemon that ran before comes back on the same socket. All daemons of a
 * test share the key of `home`. The program is $TENSORD_PROGRAM, or else that of the same build. */
void daemon_start(struct running_daemon *daemon, const char *setting);
void daemon_end(struct running_daemon *daemon, int signal);
void daemon_remove(struct running_daemon *daemon);
void daemon_freeze(const struct running_daemon *daemon);
tensord_client *daemon_connect(const struct running_daemon *daemon);

#define assert_ok(call) expect(call, TENSORD_OK, "", __FILE__, __LINE__)
#define assert_fails(call, code, phrase) expect(call, TENSORD_##code, phrase, __FILE__, __LINE__)
void expect(tensord_status status, tensord_status expected, const char *phrase, const char *file,
            int line);

#define PUBLISH(op, ...) \
    tensord_publish(writer, TENSORD_OPTIONS(publish, __VA_ARGS__), op, &failure)
#define RECEIVE(op, ...) \
    tensord_receive(reader, TENSORD_OPTIONS(receive, __VA_ARGS__), op, &failure)

/* Options for `count` bytes at `address`. */
#define BYTES(address, count) \
    .dtype = TENSORD_UINT8, .rank = 1, .dims = (const uint64_t[]){count}, .data = (address)

/* Waits for `op`, and gives its status. */
tensord_status outcome(tensord_op *op);

tensord_release wait_for_release(tensord_op *op);

/* Returns once the daemon has started all that `client` has sent. */
void synchronise(tensord_client *client);

/* How many tensors the user has in the table of the client's daemon. */
size_t count_keys(tensord_client *client);
void wait_until_empty(tensord_client *client);

tensord_block *pattern_block(tensord_client *client, size_t size, uint64_t seed);
void publish_pattern(const char *name, int64_t step, size_t size, uint64_t seed);

/* Checks what `op` received, and frees it. */
void assert_pattern(tensord_op *op, size_t size, uint64_t seed);

struct tensord_memory_info memory_of(tensord_client *client);
