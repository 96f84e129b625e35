/* What the library's GPU tests share. Each runs in a process of its own, with `writer` on hosts[0]
 * and `reader` on hosts[1]. Afterwards the library must have left nothing in the driver. */
#pragma once

#include "tests/gpu/guarded.h"
#include "tests/unit/client/hosts.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Long enough that what must not happen yet nearly always would have. */
#define A_WHILE (40 * MILLISECOND)

/* It is read in nine slices, which is more than a window. */
#define SLICED (8 * MIB + 24)
#define WINDOW_OF_SLICED (4 * MIB)

enum need {
    ANY_DRIVER,
    TWO_GPUS,
    TEST_DRIVER,
};

/* Each program defines the first, with the second. `_i` counts a test's rounds. */
void add_gpu_tests(void);
void add_gpu_test(const TTest *test, enum need need, int rounds);

/* Both hosts and both clients begin again, with one setting for the daemons. */
void start_again_with(const char *setting);

/* New clients, which have not met a GPU. */
void connect_again(void);

/* Opened at the first call. With one GPU, the other is a second context on that. */
struct test_gpu *gpu_numbered(int ordinal);
struct test_gpu *other_gpu(void);
struct test_gpu *own_context(void);

/* On the first GPU. */
struct guarded blank_on_gpu(size_t size);
struct guarded pattern_on_gpu(size_t size, uint64_t seed);

/* A new stream of the first GPU, which does nothing until it is released. */
struct held_stream {
    void *stream;
    struct test_hold *hold;
};
struct held_stream hold_new_stream(void);

/* Options for all of some guarded memory, under the name "x". */
#define FROM_GPU(memory, more) \
    .flags = TENSORD_GPU | (more), .name = "x", BYTES((memory).data, (memory).size)
#define INTO_GPU(memory, more)                                                           \
    .flags = TENSORD_GPU | (more), .peer = peers[0], .name = "x", .data = (memory).data, \
    .bytes = (memory).size

#define RANGE_OF(memory) (&(struct tensord_range){(memory).data, .length = (memory).size})
#define PART_IN(key, memory) \
    ((struct tensord_part){.name = (key), .data = (memory).data, .bytes = (memory).size})

/* LIST(part, a, b) sets `parts` and `part_count`. */
#define LIST(field, ...)                                       \
    .field##s = (const struct tensord_##field[]){__VA_ARGS__}, \
    .field##_count =                                           \
        sizeof((const struct tensord_##field[]){__VA_ARGS__}) / sizeof(struct tensord_##field)
#define GATHER(op, ...) tensord_gather(reader, TENSORD_OPTIONS(gather, __VA_ARGS__), op, &failure)

/* Waits for `op` to succeed, frees it, and checks the memory. */
#define assert_arrives(op, memory, seed)      \
    do {                                      \
        assert_ok(outcome(op));               \
        tensord_op_free(op);                  \
        ck_assert(guarded_has(memory, seed)); \
    } while (0)

enum flow {
    FLOW_RECEIVE,
    FLOW_GATHER,
    FLOW_BROADCAST,
    FLOW_COPY,
    FLOWS,
};

/* The reader starts to fill `to` with "x", or for a copy with `from`. */
tensord_status try_flow(enum flow flow, struct guarded from, struct guarded to, void *stream,
                        tensord_op **op);
tensord_op *start_flow(enum flow flow, struct guarded from, struct guarded to, void *stream);

/* A reader on the writer's host takes "x" into its own memory. */
void assert_still_published(size_t size, uint64_t seed);

/* Also keeps `client` moving, which needs a thread if the library's streams are held. */
#define eventually(client, condition)                                                  \
    for (int64_t give_up = monotonic_now() + PATIENCE; !(condition);) {                \
        ck_assert_msg(monotonic_now() < give_up, "it never held that %s", #condition); \
        tensord_poll(client, &(struct tensord_event){0}, 1, MILLISECOND);              \
    }

/* What the reader's host has had from its peers. */
uint64_t bytes_arrived(void);

/* How many transfers the host has staged for this reason. */
int64_t count_staged(struct host *host, const char *reason);
