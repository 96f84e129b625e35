/* Ordering an operation after the caller's GPU work.
 *
 * A fence is events on the caller's streams. The library looks at them from the host, and queues
 * nothing before they have passed. So one stream that is far behind holds up no other transfer, a
 * cancel or a deadline need not wait for it, and an adapter obeys the same fence as a copy does.
 * These need the client's lock. */
#pragma once

#include "client/lib/op/client.h"

struct tensord_fence {
    tensord_client *client;
    size_t references;
    bool has_passed;
    bool is_sealed;       /* it gains no more marks, so they can be read without the lock */
    void *default_stream; /* until then: the one to mark in each GPU that the operation uses */
    size_t count;
    size_t capacity;
    struct fence_mark {
        const struct gpu_driver *driver;
        void *context;
        void *event;
    } * marks;
};

/* Refuses a stream or a fence without TENSORD_GPU. */
bool fence_check_flag(const tensord_op *op, const void *stream, const tensord_fence *given,
                      struct error *error);

/* Gives the operation its fence, or its parent's, if it has TENSORD_GPU. It must then cover its
 * memory, still on the caller's thread. */
bool fence_attach(tensord_op *op, void *stream, tensord_fence *given, struct error *error);
bool fence_cover(tensord_fence *fence, const struct layout *layout, struct error *error);

/* Both, for an operation that will place its parts later. */
bool fence_attach_for_parts(tensord_op *op, void *stream, tensord_fence *given,
                            const struct tensord_part *parts, size_t count, struct error *error);

/* For one call on a stream. The caller lets go of it. */
tensord_fence *fence_of_stream(tensord_client *client, void *stream, struct error *error);

/* Sets `has_passed` if it has, and with `waits` until it has. It lets go of the lock. */
bool fence_check(tensord_fence *fence, bool waits, struct error *error);

/* When to check again, for a wait that began at `since`. */
int64_t fence_next_check(int64_t since);

void fence_unref(tensord_fence *fence); /* accepts NULL */
