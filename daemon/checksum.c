#include "daemon/checksum.h"

#include "daemon/transport/content.h"

#include <stdalign.h>
#include <stdlib.h>
#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#define INLINE_BYTES (64 * KIB)
/* A long checksum goes in turns, so that it shares the workers and can be given up. */
#define BYTES_PER_TURN (8 * MIB)
#define PIECES_PER_TURN 65536

struct checksum {
    XXH3_state_t state;
    uint64_t done;
    struct digest *digest;
    struct workers *workers;
    struct job job;
};

static void hash_some(struct job *job)
{
    struct checksum *checksum = CONTAINER_OF(job, struct checksum, job);
    struct digest *digest = checksum->digest;
    uint64_t end = MIN(digest->bytes, checksum->done + BYTES_PER_TURN);
    for (int pieces = 0; checksum->done < end && pieces < PIECES_PER_TURN; pieces++) {
        struct piece piece = range_walk_at(&digest->source, checksum->done, end - checksum->done);
        XXH3_64bits_update(&checksum->state, piece_data(piece), piece.length);
        checksum->done += piece.length;
    }
    digest->value = XXH3_64bits_digest(&checksum->state);
}

static void end_turn(struct job *job)
{
    struct checksum *checksum = CONTAINER_OF(job, struct checksum, job);
    struct digest *digest = checksum->digest;
    if (checksum->done < digest->bytes && !digest->is_abandoned) {
        workers_submit(checksum->workers, QUEUE_COMPUTE, job);
        return;
    }
    if (!digest->is_piecemeal)
        free(checksum);
    digest->finish(digest);
}

enum digest_start checksum_start(struct context *context, struct digest *digest)
{
    struct checksum start = {
        .digest = digest,
        .workers = context->workers,
        .job = {.run = hash_some, .finish = end_turn},
    };
    struct checksum *checksum = digest->carry;
    if (checksum)
        start.state = checksum->state;
    else
        XXH3_64bits_reset(&start.state);
    if (digest->bytes <= INLINE_BYTES && !digest->is_piecemeal) {
        hash_some(&start.job);
        return DIGEST_READY;
    }
    if (!checksum && !(checksum = aligned_alloc(alignof(struct checksum), sizeof(*checksum))))
        return DIGEST_NO_MEMORY;
    *checksum = start;
    digest->carry = digest->is_piecemeal ? checksum : NULL;
    workers_submit(context->workers, QUEUE_COMPUTE, &checksum->job);
    return DIGEST_PENDING;
}
