/* What the two ends of a stream agree on.
 *
 * The pieces are groups, NAME/0, NAME/1 and so on, and a dead one is the end. A promise on NAME/
 * tells waiting readers if the producer fails. Each piece carries the number of its run.
 *
 * Before piece K - 1, the producer publishes a dead marker for each reader, as the steps of
 * tensord/stream/RUN/K. A reader that leaves before piece K declines one, and the producer then
 * stops waiting for it. A second promise, on that folder, keeps the producer's error for readers of
 * this run even after the next run has taken over NAME/.
 *
 * Release 0.1.0 has only the pieces and the first promise, and leaves by declining a piece. */
#pragma once

#include "client/lib/flow/flow.h"

/* A piece's user data, which may grow at its end. */
struct run_mark {
    char magic[8];
    uint64_t run;           /* random, and not 0 */
    uint64_t oldest_unread; /* every reader has had the pieces before it */
};

#define RUN_MAGIC "tdstream"
#define UNREAD_PIECES_MAX 64

/* How the details of both ends begin. */
struct stream {
    struct flow flow;
    uint64_t run;
    int64_t timeout;
    bool is_awaited; /* the caller wants to write `wanted` bytes, or to read */
    bool owes_event; /* and has stopped waiting for that */
    uint64_t wanted;
};

struct stream_type {
    struct flow_type flow;
    void (*before_waiting)(tensord_op *op); /* may be NULL */
    bool (*is_ready)(const tensord_op *op);
};

static inline struct stream *stream_of(const tensord_op *op)
{
    return op_details(op);
}

struct stream_name {
    char text[TENSORD_NAME_MAX + 32];
};

/* Keys at the stream's peer, which point into `name`. STREAM_FOLDER gives their common prefix. */
#define STREAM_FOLDER UINT64_MAX
struct op_key stream_piece_key(const tensord_op *op, uint64_t number, struct stream_name *name);
struct op_key stream_marker_key(const tensord_op *op, uint64_t number, struct stream_name *name);

tensord_status stream_run(tensord_client *client, const struct stream_type *type,
                          struct source_line caller, const struct tensord_stream_options *options,
                          tensord_op **op, tensord_error **error_out);

/* The rest need the client's lock. */

/* Waits until it is ready, signals or not. If it has failed, this gives its status and its error.
 */
tensord_status stream_await(tensord_op *op, uint64_t bytes, tensord_error **error_out);

/* After advancing: tells a caller who has stopped waiting that it is ready. */
void stream_announce(tensord_op *op);
